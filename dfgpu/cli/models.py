"""`make` and `info`."""

import functools
import importlib.util
import platform
from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable

import numpy as np

from dfgpu import __version__, io
from dfgpu.backend import format_bytes, get_backend
from dfgpu.cli import display, values
from dfgpu.cli.parser import FAMILIES, given, refuse_unused
from dfgpu.errors import one_of
from dfgpu.models import Model, generators

GENERATOR = ("couplings", "fields", "periodic", "states")
_EXTRAS = {"dask": "distributed", "dimod": "dimod", "neural": "torch", "plot": "matplotlib"}


def generator(options: Namespace, family: str, size: str) -> Callable[..., Model]:
    """A function of `seed`, which can be sent to other processes."""
    try:
        shape = values.shape(size)
    except ArgumentTypeError as error:
        options.parser.error(str(error))
    if one_of("family", family, FAMILIES) != "potts":
        refuse_unused(options, ["states"], "is for the family potts")
    if family in ("chain", "sk") and len(shape) > 1:
        options.parser.error(f"the size of {family} is one number, not {size}")
    settings = given(options, *GENERATOR)
    if family == "sk":
        refuse_unused(options, ["periodic"], "has no meaning where all pairs are coupled")
        return functools.partial(generators.sherrington_kirkpatrick, shape[0], **settings)
    if family == "potts":
        return functools.partial(generators.potts, shape, **settings)
    return functools.partial(generators.lattice, shape, **settings)


def _describe(options: Namespace, name: str, model: Model) -> None:
    if options.json:
        counts = {"variables": model.num_variables, "edges": len(model.edges)}
        energy = {"energy": model.formula, "offset": model.offset}
        display.print_json({"model": name, "kind": type(model).__name__} | counts | energy)
    else:
        display.print_facts(display.model_facts(name, model))


def make(options: Namespace) -> None:
    generate = generator(options, options.family, options.size)
    io.check_writable(options.output, overwrite=options.force)
    model = generate(seed=options.seed)
    io.save(model, options.output, overwrite=options.force)
    _describe(options, options.output, model)


def info(options: Namespace) -> None:
    if options.model is not None:
        _describe(options, options.model, io.load(options.model, options.convention))
        return
    backend = get_backend(options.backend, memory=options.memory)
    versions = {"dfgpu": __version__, "python": platform.python_version(), "numpy": np.__version__}
    extras = {extra: bool(importlib.util.find_spec(name)) for extra, name in _EXTRAS.items()}
    if options.json:
        display.print_json(versions | backend.describe() | {"extras": extras})
        return
    states = (f"{extra} {'installed' if found else 'missing'}" for extra, found in extras.items())
    found = {
        "backend": display.backend_fact(backend),
        "memory": f"{format_bytes(backend.budget())} budget",
        "extras": ", ".join(states),
    }
    display.print_facts(versions | found)
