"""`stream`: any number of samples to a store, in constant memory."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dfgpu.backend import Backend
from dfgpu.backend.gpus import download_later
from dfgpu.errors import DfgpuError, TooLargeError, one_of, whole_number
from dfgpu.io.source import PathLike
from dfgpu.jobs.distributions import Running
from dfgpu.jobs.estimates import Estimates
from dfgpu.jobs.layout import KIND, Layout, Named, Tally, model_arrays
from dfgpu.jobs.packing import bits_per_digit, pack
from dfgpu.jobs.pools import Pool, open_pool
from dfgpu.jobs.solver import Solver
from dfgpu.jobs.stored import StoredSamples, open_samples
from dfgpu.jobs.writer import Staged, Writer, digest, plain, stage, writing
from dfgpu.jobs.zarr_files import encoded
from dfgpu.methods.planner import METHODS
from dfgpu.methods.problem import Problem
from dfgpu.methods.sampler import Progress, Sampler, bytes_per_row, quiet

# Counts stay exact in float64.
MOST_SAMPLES = 2**53
_MOST_CHUNK_BYTES = 1 << 30


def _usual_chunk_size(sampler: Sampler) -> int:
    """On a CPU, up to 2^21 rows or 128 MB: fewer where a row is costly, more where a call is."""
    backend, row = sampler.backend, bytes_per_row(sampler.problem)
    rows = max(2048 * backend.piece // max(row, 64), sampler.batch_size)
    visits = getattr(sampler, "visits_per_row", 1) * sampler.problem.members
    affordable = max((backend.piece << 15) / visits, sampler.block * backend.threads)
    room = min(_MOST_CHUNK_BYTES // 2, backend.budget() // 4)
    return 1 << int(math.log2(max(min(rows, affordable, room / row), 1)))


def _whole_blocks(rows: int, block: int) -> int:
    return -(-rows // block) * block


def _describe(record: dict[str, Any] | None, asked: int | None, solver: Solver) -> dict[str, Any]:
    sampler, own = solver.solve(record)
    size = _whole_blocks(asked or _usual_chunk_size(sampler), sampler.block)
    needed, way_out = size * bytes_per_row(solver.problem), "lower chunk_size, or split the batch"
    if needed > _MOST_CHUNK_BYTES:
        raise TooLargeError(f"a chunk of {size:,} rows is past the limit of 1 GiB; {way_out}")
    solver.backend.require(2 * needed, f"streaming in chunks of {size:,} rows", way_out)
    return {"plan": record or own, "chunk_size": size}


def _draw(
    header: dict[str, Any], layout: Layout, scratch: Path, solver: Solver, number: int
) -> Callable[[], tuple[int, int, Staged]]:
    """Draw and pack a chunk on the device. The function returned copies it out and writes it."""
    sampler, _ = solver.solve(header["plan"])
    start, backend = number * layout.chunk_size, sampler.backend
    rows, seed = min(layout.chunk_size, header["samples"] - start), header["settings"]["seed"]
    result = sampler.sample(rows, seed=seed, start=start, on_device=True)
    states, energies = (
        a if layout.batch else a[None, ...] for a in (result.states, result.energies)
    )
    packed = pack(sampler.problem.model, states, backend, keep_bits=bool(layout.rows))
    download, estimates = (
        download_later(backend, [*packed, energies]),
        Estimates.of(sampler, result),
    )

    def save() -> tuple[int, int, Staged]:
        bits, magnetisations, sums, energies = download()
        tally = Tally(estimates, Running.of(energies), Running.of(magnetisations), sums)
        kept = (values if layout.batch else values[0] for values in (bits.mT, energies))
        parts = dict(zip(layout.rows, kept, strict=False))
        return (
            number,
            rows,
            stage(scratch, number, parts | {layout.done: tally.record()[..., None]}),
        )

    return save


class _Run:
    """One sitting of a job: the chunks that are still to be drawn, and the store's header."""

    def __init__(self, writer: Writer, problem: Problem, fixed: Named, n: int) -> None:
        self._writer, self._problem, self._fixed = writer, problem, fixed
        self._done: dict[int, int] = {}
        self.samples, self._saved = n, 0
        if writer.header is not None:
            layout = Layout.of(writer.folder, writer.header, problem.model)
            self._done = layout.rows_done()
            self._saved = sum(self._done.values())
            # A smaller n never drops a finished row.
            ends = [number * layout.chunk_size + rows for number, rows in self._done.items()]
            self.samples = max(n, *ends, writer.header["samples"] * writer.header["finished"])

    def nothing_to_do(self) -> bool:
        header = self._writer.header
        return bool(header and header["finished"] and self._saved == self.samples)

    def _publish(self, header: dict[str, Any], layout: Layout) -> None:
        # Until every chunk is there, other readers are shown no rows at all.
        shown = self.samples if header["finished"] else 0
        lengths = dict.fromkeys(layout.rows, shown) | {layout.done: layout.chunks_for(self.samples)}
        summary = layout.summary(header, self.samples) if header["finished"] else {}
        self._writer.publish(encoded(header, lengths, self._fixed | summary))

    def _report(self) -> None:
        self._writer.saved = f"{self._saved:,} of {self.samples:,} samples are" * bool(self._saved)

    def draw(self, pool: Pool, chunk_size: int | None, progress: Progress) -> None:
        writer, model, samples = self._writer, self._problem.model, self.samples
        begun = writer.header or {}
        describe = functools.partial(
            _describe, begun.get("plan"), begun.get("chunk_size", chunk_size)
        )
        header = writer.new_header(**pool.ask(describe), samples=samples, finished=False)
        header |= {"variables": model.num_variables, "bits_per_variable": bits_per_digit(model)}
        layout = Layout.of(writer.folder, header, model)
        self._publish(header, layout)
        self._report()
        progress("sampling", self._saved / samples if samples else 1.0)

        def accept(outcome: tuple[int, int, Staged]) -> None:
            number, rows, staged = outcome
            writer.commit(staged)
            gained = rows - self._done.pop(number, 0)
            self._saved += gained
            self._report()
            progress("sampling", gained / samples)

        size = layout.chunk_size
        # A short last chunk is drawn again when n grows; its first rows come out the same.
        missing = (
            number
            for number in range(layout.chunks_for(samples))
            if self._done.get(number) != min(size, samples - number * size)
        )
        pool.run(functools.partial(_draw, header, layout, writer.scratch), missing, accept)
        self._publish(header | {"finished": True}, layout)


def stream(
    model: Any,
    n: int,
    path: PathLike,
    *,
    beta: Any = 1.0,
    method: str = "auto",
    evidence: Any = None,
    backend: str | Backend = "auto",
    seed: int = 0,
    memory: float | str | None = None,
    statistics_only: bool = False,
    chunk_size: int | None = None,
    workers: int | None = None,
    devices: str | Sequence[int] | None = None,
    scheduler: Any = None,
    progress: Progress = quiet,
    **options: Any,
) -> StoredSamples:
    """Write the rows of `dfgpu.sample(model, n, ...)` to the Zarr store `path`, and open it.

    The same call resumes an interrupted store, and a larger `n` extends it. `statistics_only`
    keeps moments and histograms, and no rows. The work runs in this process, or on Dask:
    `workers` local processes, one for each GPU of `devices` ("all" or numbers), or those of a
    `scheduler` (an address or a `Client`). `memory` is the budget of each process.
    """
    problem, n = Problem.of(model, beta, evidence), whole_number("n", n, most=MOST_SAMPLES)
    if chunk_size is not None:
        chunk_size = whole_number("chunk_size", chunk_size, least=1)
    if "weighted" in options:
        raise DfgpuError("a store holds unweighted rows; sampler.batches gives weighted ones")
    fixed = model_arrays(problem.models)
    settings = {
        "model": digest(values for _, values in fixed.values()),
        "evidence": digest([problem.clamps]),
        "beta": problem.betas.tolist(),
        "batch": problem.batch,
        "seed": whole_number("seed", seed),
        "options": plain(options),
        "statistics_only": bool(statistics_only),
    }
    fixed["problem/clamps"] = (("evidence", "variable"), problem.clamps)
    prepare = functools.partial(Solver, problem, one_of("method", method, METHODS), options)
    with writing(path, KIND, settings) as writer:
        if writer.header is not None:
            _require_same_choices(writer, writer.header, method, chunk_size)
        run = _Run(writer, problem, fixed, n)
        if run.nothing_to_do():
            progress("sampling", 1.0)
        else:
            writer.require_same_version()
            where = {"workers": workers, "devices": devices, "scheduler": scheduler}
            with open_pool(prepare, backend, memory, progress, **where) as pool:
                run.draw(pool, chunk_size, progress)
        return open_samples(path)


def _require_same_choices(
    writer: Writer, header: dict[str, Any], method: str, chunk_size: int | None
) -> None:
    plan = header["plan"]
    if method != plan["method"]:
        writer.require_same({"method": plan["asked"]}, {"method": method})
    if chunk_size is not None:
        size = _whole_blocks(chunk_size, plan["block"])
        writer.require_same({"chunk_size": header["chunk_size"]}, {"chunk_size": size})
