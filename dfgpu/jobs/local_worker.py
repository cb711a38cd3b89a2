"""A Dask worker on loopback: `python -m dfgpu.jobs.local_worker SCHEDULER FOLDER`."""

import asyncio
import os
import shutil
import sys
import threading

from dfgpu.backend import get_backend
from dfgpu.jobs.cluster import LOOPBACK


def _exit_with_parent(folder: str) -> None:
    """The parent never writes to standard input, which closes when it dies, however it dies."""
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


async def _serve(scheduler: str, folder: str) -> None:
    import distributed

    async with distributed.Worker(
        scheduler,
        host=LOOPBACK,
        dashboard=False,
        dashboard_address=f"{LOOPBACK}:0",
        nthreads=get_backend("numpy").threads,
        memory_limit=0,
        local_directory=folder,
    ) as worker:
        await worker.finished()


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, args=sys.argv[2:], daemon=True).start()
    asyncio.run(_serve(*sys.argv[1:]))
