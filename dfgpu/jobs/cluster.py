"""Reaching a Dask cluster: joining one, or starting one on loopback."""

import contextlib
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dfgpu.backend import get_backend
from dfgpu.backend.gpus import gpu_environments
from dfgpu.errors import DfgpuError, import_extra, whole_number

LOOPBACK = "127.0.0.1"
MOST_WORKERS = 1024
_RESTARTS_PER_WORKER = 3
_SECONDS_TO_START = 300
# A client, and a function to call now and then that keeps its workers alive.
Connection = tuple[Any, Callable[[], None]]


def environments_for(workers: Any, devices: Any, backend: Any) -> list[dict[str, str]]:
    """The variables that give each local worker its share of this machine."""
    if devices is not None:
        if getattr(backend, "name", backend) == "numpy":
            raise DfgpuError("devices are GPUs, and backend 'numpy' uses none; drop one of the two")
        return [gpu | {"DFGPU_BACKEND": "cupy"} for gpu in gpu_environments(devices)]
    count = whole_number("workers", workers, least=1, most=MOST_WORKERS)
    host, device = get_backend("numpy"), get_backend(backend)
    host.require(count * 150e6, f"starting {count} workers", "use fewer workers")
    threads = os.environ.get("DFGPU_THREADS") or str(max(host.threads // count, 1))
    names = ("DFGPU_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
    memory = str(device.memory or max(device.budget() // count, 1))
    return [dict.fromkeys(names, threads) | {"DFGPU_MEMORY": memory}] * count


class _Workers:
    """Worker processes. Unlike Dask's own spawning, this does not import the caller's script
    again or change its environment, and it leaves Ctrl-C to the caller."""

    def __init__(self, address: str, environments: list[dict[str, str]], folder: Path) -> None:
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "dfgpu.jobs.local_worker",
            address,
            str(folder),
        ]
        self._environments, self._log = environments, folder / "workers.log"
        self._restarts = _RESTARTS_PER_WORKER * len(environments)
        self.processes: list[subprocess.Popen[bytes]] = []

    def _start(self, environment: dict[str, str]) -> "subprocess.Popen[bytes]":
        shared = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            "DASK_LOGGING__DISTRIBUTED": "error",
        }
        with self._log.open("ab") as log:
            return subprocess.Popen(
                self._command,
                env={**os.environ, **shared, **environment},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def keep_alive(self) -> None:
        for number, environment in enumerate(self._environments):
            if number == len(self.processes):
                self.processes.append(self._start(environment))
            elif self.processes[number].poll() is not None:
                self.processes[number].communicate()
                self._restarts -= 1
                if self._restarts < 0:
                    raise self.failure("keep dying")
                self.processes[number] = self._start(environment)

    def failure(self, what: str) -> DfgpuError:
        last = self._log.read_text(errors="replace").strip().splitlines()[-1:]
        cause = last[0] if last else "with no message, as when memory runs out"
        return DfgpuError(f"the workers {what} ({cause}); use fewer workers, or none")

    def stop(self) -> None:
        # They hold nothing worth saving, and a gentler stop would wait for the running task.
        for process in self.processes:
            with process:
                process.kill()


@contextlib.contextmanager
def start_cluster(environments: list[dict[str, str]]) -> Iterator[Connection]:
    """A scheduler in this process, and a worker process for each of `environments`."""
    distributed = import_extra("distributed", "dask")
    settings = {"distributed.worker.profile.enabled": False}
    with contextlib.ExitStack() as stack:
        stack.enter_context(import_extra("dask", "dask").config.set(settings))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dfgpu-workers-")))
        cluster = distributed.LocalCluster(
            n_workers=0,
            host=LOOPBACK,
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            silence_logs="CRITICAL",
        )
        stack.enter_context(cluster)
        workers = _Workers(cluster.scheduler_address, environments, folder)
        stack.callback(workers.stop)
        workers.keep_alive()
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        deadline = time.monotonic() + _SECONDS_TO_START
        while len(client.nthreads()) < len(environments):
            if time.monotonic() > deadline:
                raise workers.failure(f"did not start within {_SECONDS_TO_START} s")
            workers.keep_alive()
            time.sleep(0.05)
        yield client, workers.keep_alive


@contextlib.contextmanager
def join_cluster(scheduler: Any) -> Iterator[Connection]:
    """A `distributed.Client` is used and left open; an address or a cluster is connected to."""
    distributed = import_extra("distributed", "dask")
    if isinstance(scheduler, distributed.Client):
        yield scheduler, lambda: None
        return
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, TypeError, ValueError) as error:
        raise DfgpuError(
            f"cannot join the Dask scheduler {scheduler!r} ({error}); "
            "give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786"
        ) from error
    try:
        yield client, lambda: None
    finally:
        # Closing a client that is trying to reconnect would log a traceback.
        with distributed.utils.silence_logging_cmgr(logging.CRITICAL):
            client.close()
