"""Running a job's items in this process or on Dask workers, with saving beside computing."""

import contextlib
import ctypes
import functools
import itertools
import math
import platform
import queue
import threading
import time
import uuid
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, NamedTuple, Protocol, TypeAlias

import dfgpu
from dfgpu.backend import Backend, get_backend
from dfgpu.errors import DfgpuError
from dfgpu.jobs.cluster import Connection, environments_for, join_cluster, start_cluster
from dfgpu.methods.sampler import Progress, quiet

# Makes what a process keeps for the whole job, such as a solved problem.
Prepare: TypeAlias = Callable[[Backend, Progress], Any]
# Of that and an item. It computes, and returns the rest, which runs beside the next item.
Work: TypeAlias = Callable[[Any, Any], Callable[[], Any]]

_ITEMS_PER_WORKER = 3
_IDLE_SECONDS = 60


class Pool(Protocol):
    def ask(self, question: Callable[[Any], Any]) -> Any:
        """`question` of what a process keeps. Every worker starts on it, and the first answers."""

    def run(self, work: Work, items: Iterable[Any], accept: Callable[[Any], None]) -> None:
        """Handle every item, and `accept` the outcomes one at a time, in any order."""


class _ThisProcess:
    def __init__(self, kept: Any) -> None:
        self._kept = kept

    def ask(self, question: Callable[[Any], Any]) -> Any:
        return question(self._kept)

    def run(self, work: Work, items: Iterable[Any], accept: Callable[[Any], None]) -> None:
        saving: Future[None] | None = None
        # Leaving this block waits for the item being saved, so Ctrl-C does not lose it.
        with ThreadPoolExecutor(1, thread_name_prefix="dfgpu-save") as saver:
            for item in items:
                finish = work(self._kept, item)
                if saving:
                    saving.result()
                saving = saver.submit(lambda rest: accept(rest()), finish)
                del finish
            if saving:
                saving.result()


# A worker's state: one item computes and one is saved at a time, however many threads it has.
_computing, _saving = threading.Lock(), threading.Lock()
_kept: dict[str, Any] = {}
_last_used: dict[str, float] = {}


@functools.cache
def _keep_freed_memory() -> None:
    """Dask has glibc return freed memory at once, so each temporary would be paged in afresh."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, size in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, size << 20)


def _worker_backend(name: str, memory: Any, version: str) -> Backend:
    """A backend that stays within the threads and memory which Dask gave this worker."""
    import distributed

    worker, backend = distributed.get_worker(), get_backend(name, memory=memory)
    if version != dfgpu.__version__:
        raise DfgpuError(
            f"the worker {worker.address} has dfgpu {dfgpu.__version__}, not {version}; "
            "install the same version on every machine"
        )
    _keep_freed_memory()
    limit = worker.memory_manager.memory_limit
    if backend.name == "numpy" and backend.memory is None and limit:
        # Dask pauses a worker at 80% of its limit.
        backend = replace(backend, memory=min(backend.budget(), int(0.6 * limit)))
    return replace(backend, threads=min(backend.threads, worker.state.nthreads))


def _forget(job: str) -> None:
    _kept.pop(job, None)
    _last_used.pop(job, None)


class _Failure(NamedTuple):
    """An error as a value, which tells it from Dask's own and keeps it out of workers' logs."""

    error: Exception


def _handle(job: str, work: Work, item: Any, parts: tuple[Prepare, Callable[[], Backend]]) -> Any:
    import distributed

    try:
        with _computing:
            # A job that was killed could not say that it was over.
            for other, used in list(_last_used.items()):
                if other != job and time.monotonic() - used > _IDLE_SECONDS:
                    _forget(other)
            prepare, backend = parts
            kept = _kept.get(job) or _kept.setdefault(job, prepare(backend(), quiet))
            try:
                finish = work(kept, item)
            finally:
                _last_used[job] = time.monotonic()
            _saving.acquire()
        try:
            # Frees this task's place, so that the next item computes while this one is saved.
            distributed.secede()
            return finish()
        finally:
            _saving.release()
    except (DfgpuError, OSError) as error:
        return _Failure(error)


def _answer(kept: Any, question: Callable[[Any], Any]) -> Callable[[], Any]:
    answer = question(kept)
    return lambda: answer


class _Cluster:
    def __init__(self, connection: Connection, parts: tuple[Any, ...], progress: Progress) -> None:
        (self._client, self._keep_alive), self._progress = connection, progress
        self._job, self._numbers = uuid.uuid4().hex, itertools.count()
        # As a task's result, the problem travels once to a worker and outlives any one of them.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            self._parts = self._client.submit(lambda: parts, key=f"dfgpu-job-{self._job}")
        self._finished: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._out: dict[Any, str | None] = {}
        self._workers: list[str] = []
        self._counted = -math.inf

    def _submit(self, work: Work, item: Any) -> None:
        # Dask would pile items on a worker with many threads, which computes one at a time.
        load = Counter(self._out.values())
        worker, number = min(self._workers, key=load.__getitem__, default=None), next(self._numbers)
        future = self._client.submit(
            functools.partial(_handle, self._job, work, item),
            self._parts,
            key=f"dfgpu-{self._job}-{number}",
            priority=-number,
            workers=worker,
            allow_other_workers=worker is not None,
        )
        self._out[future] = worker
        future.add_done_callback(self._finished.put)

    def _count_workers(self) -> int:
        if time.monotonic() - self._counted > 1:
            self._keep_alive()
            with self._watching():
                self._workers, self._counted = list(self._client.nthreads()), time.monotonic()
            if not self._workers:
                self._progress("waiting for workers", 0.0)
        return len(self._workers)

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        import distributed

        try:
            yield
        except distributed.KilledWorker as error:
            raise DfgpuError(
                "one part of the job killed several workers in turn, as happens when memory runs "
                "out; give them more, or set a lower memory budget"
            ) from error
        except ImportError as error:
            raise DfgpuError(
                f"a worker failed ({error}); install dfgpu on every machine"
            ) from error
        except (CancelledError, OSError, distributed.client.ClosedClientError) as error:
            raise DfgpuError("the Dask scheduler was lost; start it again") from error

    def _outcomes(self) -> list[Any]:
        """The next outcome, or none if it takes more than a second."""
        try:
            future = self._finished.get(timeout=1)
        except queue.Empty:
            return []
        if future not in self._out:
            return []
        with self._watching():
            outcome = future.result()
        del self._out[future]
        if isinstance(outcome, _Failure):
            raise outcome.error
        return [outcome]

    def _drop_the_rest(self) -> None:
        while self._out:
            self._out.popitem()[0].release()

    def ask(self, question: Callable[[Any], Any]) -> Any:
        for _ in range(max(self._count_workers(), 1)):
            self._submit(_answer, question)
        while not (answers := self._outcomes()):
            self._count_workers()
        self._drop_the_rest()
        return answers[0]

    def run(self, work: Work, items: Iterable[Any], accept: Callable[[Any], None]) -> None:
        waiting = iter(items)
        while True:
            # Only a few items a worker are out at a time, so memory does not grow with the job.
            room = _ITEMS_PER_WORKER * max(self._count_workers(), 1) - len(self._out)
            for item in itertools.islice(waiting, max(room, 0)):
                self._submit(work, item)
            if not self._out:
                return
            for outcome in self._outcomes():
                accept(outcome)

    def close(self) -> None:
        self._drop_the_rest()
        self._parts.release()
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.run(_forget, self._job, on_error="ignore")


@contextlib.contextmanager
def open_pool(
    prepare: Prepare, backend: str | Backend, memory: Any, progress: Progress, **where: Any
) -> Iterator[Pool]:
    """`where` holds `workers`, `devices` and `scheduler`, of which at most one is not None."""
    given = [name for name, value in where.items() if value is not None]
    if not given:
        yield _ThisProcess(prepare(get_backend(backend, memory=memory), progress))
        return
    if len(given) > 1:
        raise DfgpuError(f"{' and '.join(given)} each say where the job runs; give only one")
    if isinstance(backend, Backend):
        memory, backend = memory or backend.memory, backend.name
    if given == ["scheduler"]:
        connecting = join_cluster(where["scheduler"])
    else:
        connecting = start_cluster(environments_for(where["workers"], where["devices"], backend))
    parts = (prepare, functools.partial(_worker_backend, backend, memory, dfgpu.__version__))
    with (
        connecting as connection,
        contextlib.closing(_Cluster(connection, parts, progress)) as pool,
    ):
        yield pool
