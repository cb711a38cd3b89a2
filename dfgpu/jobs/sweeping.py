"""`sweep`: many models at many betas. A cell is one model at one beta; cells run model by model."""

import functools
import math
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dfgpu.backend import Backend, derive_key
from dfgpu.errors import DfgpuError, one_of, whole_number
from dfgpu.io import load, model_to_arrays
from dfgpu.io.source import PathLike
from dfgpu.jobs.distributions import Running
from dfgpu.jobs.estimates import Estimates
from dfgpu.jobs.pools import open_pool
from dfgpu.jobs.sweep_table import NUMBERS, Sweep
from dfgpu.jobs.writer import Writer, digest, plain, stage, writing
from dfgpu.jobs.zarr_files import DONE, Chunked, encoded, for_reading
from dfgpu.methods.planner import METHODS, choose, solve_planned
from dfgpu.methods.problem import Problem
from dfgpu.methods.records import Plan
from dfgpu.methods.sampler import Progress, Sampler, quiet
from dfgpu.models import Model
from dfgpu.models.inputs import real_array, within_limit

KIND = "dfgpu sweep"
MOST_CELLS = 10**8
_FIELDS = ("model", "variables", "method", "exact", *NUMBERS)
_FLOPS_PER_SPIN_DRAWN = 200
_MOST_CELLS_PER_TASK = 1024
Cell = tuple[Hashable, Model, float]


def _checked(label: Hashable, model: Any) -> Model:
    if not isinstance(model, Model):
        kind = type(model).__name__
        raise DfgpuError(f"model {label!r} must be a dfgpu model or a file's name, not {kind}")
    return model


def _sources(
    models: Any, realisations: Any, seed: int, convention: str | None
) -> tuple[Sequence[Hashable], Callable[[int], Model], int]:
    """The labels, the model at each position, and the position of the largest that is known."""
    if callable(models) != (realisations is not None):
        raise DfgpuError("realisations goes with a function, called as models(seed=k); give both")
    if callable(models):
        seeds = range(seed, seed + whole_number("realisations", realisations, least=1, most=2**62))
        make = functools.lru_cache(2)(lambda k: _checked(seeds[k], models(seed=seeds[k])))
        return seeds, make, 0
    if isinstance(models, Mapping):
        labels, given = list(models), list(models.values())
    else:
        several = isinstance(models, Iterable) and not isinstance(models, str)
        given = list(models) if several else [models]
        labels = [
            os.fspath(m) if isinstance(m, str | os.PathLike) else k for k, m in enumerate(given)
        ]
    if not given:
        raise DfgpuError("the list of models is empty")
    loaded = [
        load(one, convention) if isinstance(one, str | os.PathLike) else _checked(label, one)
        for label, one in zip(labels, given, strict=True)
    ]
    return labels, loaded.__getitem__, int(np.argmax([len(model.edges) for model in loaded]))


def _named(cell: Cell, error: DfgpuError) -> DfgpuError:
    return type(error)(f"model {cell[0]!r} at beta {cell[2]:g}: {error}")


def _fingerprint(model: Model) -> float:
    return float(int(digest(model_to_arrays(model).values())[:13], 16))


def _measure(sampler: Sampler, n: int, seed: int) -> dict[str, Any]:
    """`NUMBERS` for each member: exact where the sampler can say, and else from `n` samples."""
    exact_means = sampler.exact and hasattr(sampler, "mean_energy")
    if n < 2 and not exact_means:
        raise DfgpuError(f"method {sampler.method!r} finds energies from samples; raise n")
    found: dict[str, Any] = {"log_z": sampler.log_z, "log_z_error": 0.0, "min_energy": np.nan}
    sampler.by_variable = True
    parts = (
        (Estimates.of(sampler, result), Running.of(result.energies))
        for result in sampler.batches(n, seed=seed)
    )
    if n:
        estimates, running = functools.reduce(lambda a, b: (a[0] + b[0], a[1] + b[1]), parts)
        energy, found = running.distribution(), estimates.fields()
        spare = np.maximum(found["effective_samples"] - 1, 1)
        found |= {
            "min_energy": energy.minimum,
            "mean_energy": energy.mean,
            "mean_energy_error": np.sqrt(energy.variance / spare),
            "specific_heat": sampler.problem.betas**2 * energy.variance * (1 + 1 / spare),
        }
    if exact_means:
        found |= {name: getattr(sampler, name)() for name in ("mean_energy", "specific_heat")}
        found["mean_energy_error"] = 0.0
    return found


@dataclass(frozen=True)
class _Solver:
    """What a process keeps for the length of a sweep."""

    method: str
    n: int
    seed: int
    options: dict[str, Any]
    backend: Backend
    progress: Progress

    def _plan_alone(self, cell: Cell) -> Plan:
        try:
            return choose(Problem.of(*cell[1:]), self.method, self.backend, self.options)
        except DfgpuError as error:
            raise _named(cell, error) from None

    def cells_per_task(self, cell: Cell) -> int:
        """Enough to fill a batch, and few enough to take about a second."""
        plan, model = self._plan_alone(cell), cell[1]
        work = plan.work + _FLOPS_PER_SPIN_DRAWN * (self.n + 100) * (model.num_variables + 1)
        cells = min((self.backend.piece << 17) / work, _MOST_CELLS_PER_TASK if plan.exact else 16)
        return 1 << int(math.log2(max(cells, 1)))

    def _batch(self, cells: Sequence[Cell], alone: Plan, seed: int) -> np.ndarray:
        """Cells on one graph, together if they fit."""
        _, models, betas = zip(*cells, strict=True)
        one_model = all(model is models[0] for model in models)
        problem = Problem.of(models[0] if one_model else models, betas)
        try:
            plan = choose(problem, alone.method, self.backend, self.options)
            plan = replace(plan, reason=alone.reason)
            sampler = solve_planned(problem, plan, self.backend)
            found = _measure(sampler, self.n, seed)
        except DfgpuError as error:
            if len(cells) == 1:
                raise _named(cells[0], error) from None
        else:
            found |= {"model": np.nan, "variables": problem.model.num_variables}
            found |= {"method": METHODS.index(sampler.method), "exact": sampler.exact}
            return np.array([np.broadcast_to(found[name], len(cells)) for name in _FIELDS])
        # Halving finds a batch that fits, or else the cell that is at fault.
        halves = enumerate([cells[: len(cells) // 2], cells[len(cells) // 2 :]])
        return np.hstack([self._batch(half, alone, derive_key(seed, k)) for k, half in halves])

    def run(self, task: tuple[int, Sequence[Cell]]) -> Callable[[], tuple[int, np.ndarray]]:
        number, cells = task
        graphs: dict[int, list[int]] = {}
        firsts_by_edges: dict[bytes, list[int]] = {}
        for place, (_, model, _) in enumerate(cells):
            firsts = firsts_by_edges.setdefault(model.edges.tobytes(), [])
            first = next((k for k in firsts if cells[k][1].same_graph(model)), place)
            firsts += [place] * (first == place)
            graphs.setdefault(first, []).append(place)
        table = np.empty((len(_FIELDS), len(cells)))
        for first, places in graphs.items():
            # Planned for one cell, since a batch's size must never be what makes it inexact.
            alone = self._plan_alone(cells[first])
            seed = derive_key(self.seed, "sweep", number, first)
            table[:, places] = self._batch([cells[k] for k in places], alone, seed)
        return lambda: (number, table)


class _Cells:
    """The table as it fills, and its copy in a store if there is one."""

    def __init__(
        self, labels: Sequence[Hashable], model: Callable[[int], Model], betas: np.ndarray
    ) -> None:
        self._labels, self._model, self._betas = labels, model, betas
        self.count, self.size = len(labels) * len(betas), 1
        within_limit("models times betas", self.count, MOST_CELLS)
        self.table = np.full((len(_FIELDS), self.count), np.nan)
        self.writer: Writer | None = None

    def _array(self) -> Chunked:
        return Chunked(DONE, ("field", "cell"), (len(_FIELDS), self.size), "float64", 1)

    def _span(self, number: int) -> range:
        return range(number * self.size, min((number + 1) * self.size, self.count))

    def _fingerprints(self, span: range) -> np.ndarray:
        places, which = np.unique(np.array(span) // len(self._betas), return_inverse=True)
        return np.array([_fingerprint(self._model(k)) for k in places.tolist()])[which]

    @property
    def done(self) -> int:
        return int(np.isfinite(self.table[1]).sum())

    def resume(self, writer: Writer, header: dict[str, Any]) -> None:
        self.size = header["cells_per_task"]
        marked = sorted(self._array().on_disk(writer.folder))
        stored = self._array().open(for_reading(writer.folder), self.count)
        for span in filter(None, map(self._span, marked)):
            part = stored[:, span.start : span.stop]
            wrong = np.flatnonzero(np.isfinite(part[0]) & (part[0] != self._fingerprints(span)))
            for cell in wrong[:1] + span.start:
                label = self._labels[cell // len(self._betas)]
                writer.require_same({f"model {label!r}": "as it was"}, {f"model {label!r}": "this"})
            if np.isfinite(part[0]).all():
                self.table[:, span.start : span.stop] = part

    def begin(self, writer: Writer) -> None:
        writer.require_same_version()
        cells = max(self.count, (writer.header or {}).get("cells", 0))
        header = writer.new_header(cells_per_task=self.size, cells=cells, fields=_FIELDS)
        writer.publish(encoded(header, {self._array(): cells}, {}))
        self.writer = writer

    def tasks(self) -> Iterator[tuple[int, list[Cell]]]:
        for number in range(-(-self.count // self.size)):
            span = self._span(number)
            if np.isnan(self.table[1, span.start]):
                pairs = [divmod(cell, len(self._betas)) for cell in span]
                yield number, [(self._labels[m], self._model(m), self._betas[b]) for m, b in pairs]

    def accept(self, number: int, part: np.ndarray) -> None:
        span = self._span(number)
        self.table[:, span.start : span.stop] = part
        if self.writer:
            part[0] = self._fingerprints(span)
            self.writer.commit(stage(self.writer.scratch, number, {self._array(): part}))
            self.writer.saved = "the finished part of the sweep is"

    def result(self) -> Sweep:
        fields = dict(
            zip(_FIELDS, self.table.reshape(len(_FIELDS), len(self._labels), -1), strict=True)
        )
        return Sweep(
            tuple(self._labels),
            self._betas,
            fields["variables"][:, 0].astype(np.int64),
            np.array(METHODS)[fields["method"].astype(np.intp)],
            fields["exact"].astype(bool),
            *(fields[name] for name in NUMBERS),
        )


def sweep(
    models: Any,
    betas: Any,
    *,
    realisations: int | None = None,
    n: int = 1000,
    method: str = "auto",
    backend: str | Backend = "auto",
    seed: int = 0,
    memory: float | str | None = None,
    convention: str | None = None,
    path: PathLike | None = None,
    workers: int | None = None,
    devices: str | Sequence[int] | None = None,
    scheduler: Any = None,
    progress: Progress = quiet,
    **options: Any,
) -> Sweep:
    """ln Z and the energy of every model at every beta, batched where graphs are shared.

    `models` is a list of models or files, a dict of them by label, or a function that is called
    as `models(seed=k)` for `realisations` seeds from `seed` on. Each model is sampled `n` times at
    each beta. With a store at `path`, the same call resumes, and more models at the end extend.
    `workers`, `devices` and `scheduler` are as in `stream`.
    """
    n, seed, betas = whole_number("n", n), whole_number("seed", seed), real_array("betas", betas)
    if betas.ndim > 1 or not betas.size:
        raise DfgpuError("betas must be a number or a flat list of at least one")
    labels, model_at, largest = _sources(models, realisations, seed, convention)
    cells = _Cells(labels, model_at, betas.reshape(-1))
    prepare = functools.partial(_Solver, one_of("method", method, METHODS), n, seed, options)

    def accept(outcome: tuple[int, np.ndarray]) -> None:
        cells.accept(*outcome)
        progress("sweeping", outcome[1].shape[1] / cells.count)

    with ExitStack() as stack:
        writer = None
        if path is not None:
            settings = {"betas": betas.ravel().tolist(), "n": n, "seed": seed, "method": method}
            writer = stack.enter_context(
                writing(path, KIND, settings | {"options": plain(options)})
            )
        if writer and writer.header:
            cells.resume(writer, writer.header)
        progress("sweeping", cells.done / cells.count)
        if cells.done < cells.count:
            where = {"workers": workers, "devices": devices, "scheduler": scheduler}
            pool = stack.enter_context(open_pool(prepare, backend, memory, quiet, **where))
            if not (writer and writer.header):
                cell = (labels[largest], model_at(largest), betas.max())
                cells.size = pool.ask(functools.partial(_Solver.cells_per_task, cell=cell))
            if writer:
                cells.begin(writer)
            pool.run(_Solver.run, cells.tasks(), accept)
    return cells.result()
