"""Several GPUs: which there are, giving a process one, and copying from one while it computes."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from dfgpu.backend.cuda import CudaBackend, why_no_gpu
from dfgpu.backend.device import Array, Backend
from dfgpu.errors import DfgpuError, whole_number

_VISIBLE = "CUDA_VISIBLE_DEVICES"


def gpu_count() -> int:
    if obstacle := why_no_gpu():
        raise DfgpuError(f"there is no GPU to give a worker: {obstacle}; use workers, not devices")
    import cupy

    return int(cupy.cuda.runtime.getDeviceCount())


def gpu_environments(devices: str | int | Sequence[int]) -> list[dict[str, str]]:
    """For each of `devices` ("all", "0,2" or a list), the variables that give a process that GPU.

    GPUs are numbered as this process sees them, so a batch system's allocation is respected.
    """
    count = gpu_count()
    if isinstance(devices, str):
        words = range(count) if devices == "all" else devices.split(",")
        asked = [int(word) if str(word).strip().isdecimal() else word for word in words]
    else:
        asked = np.ravel(devices).tolist()
    numbers = [whole_number("a device", number, most=count - 1) for number in asked]
    if not numbers or len(set(numbers)) < len(numbers):
        raise DfgpuError(f"devices must be 'all' or distinct numbers such as 0,1, not {devices!r}")
    names = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else range(count)
    return [{_VISIBLE: str(names[number]).strip()} for number in numbers]


def download_later(backend: Backend, arrays: Sequence[Array]) -> Callable[[], list[np.ndarray]]:
    """A function, for another thread, that brings `arrays` to the host beside later kernels."""
    if not isinstance(backend, CudaBackend):
        return lambda: [backend.to_numpy(array) for array in arrays]
    import cupy

    computed = cupy.cuda.get_current_stream().record()

    def download() -> list[np.ndarray]:
        # On the default stream, the copy would queue behind whatever is being drawn by then.
        with backend.device, cupy.cuda.Stream(non_blocking=True) as stream:
            stream.wait_event(computed)
            return [array.get(stream=stream) for array in arrays]

    return download
