"""Whole processes, from start to exit, and the Metropolis-Hastings that `compare` runs."""

import functools
import subprocess
import sys
from pathlib import Path

import dfgpu
from asv_bench.peers import Sides, register

EXAMPLE = Path(__file__).parents[2] / "examples" / "glass.txt"


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return functools.partial(subprocess.run, command, check=True, stdout=subprocess.DEVNULL)


@register("command line: --help", target=1)
def show_help(backend):
    return Sides(python("-m", "dfgpu", "--help"), {"import numpy": python("-c", "import numpy")})


@register("command line: 100,000 samples of the example", target=2)
def sample_example(backend):
    import dwave.samplers  # noqa: F401

    model = dfgpu.load(EXAMPLE)
    h, couplings = (-model.h).tolist(), {pair: -value for pair, value in model.J.items()}
    script = (
        "import dimod; from dwave.samplers import TreeDecompositionSampler as Sampler; "
        f"Sampler().sample(dimod.BQM.from_ising({h}, {couplings}), num_reads=100_000, beta=1.0, "
        "marginals=False, elimination_order=list(range(100)))"
    )
    ours = python("-m", "dfgpu", "sample", EXAMPLE, "-n", "1e5", "--backend", backend)
    return Sides(ours, {"a dwave-samplers script": python("-c", script)})


@register("compare's Metropolis-Hastings: 4,096 chains of 160 sweeps", target=1)
def hastings(backend):
    """The rival in `compare` is fair only if it is at least as fast as a compiled one."""
    from dwave.samplers import SimulatedAnnealingSampler

    from dfgpu.analysis.hastings import Hastings

    model = dfgpu.load(EXAMPLE)
    draw = Hastings(4096, 32, 4).prepare(model, 1.0, dfgpu.get_backend(backend))
    theirs = functools.partial(
        SimulatedAnnealingSampler().sample,
        dfgpu.convert(model, to="dimod"),
        num_reads=4096,
        beta_schedule_type="custom",
        beta_schedule=[1.0] * 160,
    )
    return Sides(lambda: draw(4096 * 32, 0), {"dwave-samplers": theirs})
