"""Finds this machine's GPUs and memory without importing torch."""

import functools
import importlib.util
import os
import runpy
from pathlib import Path

import psutil
import pynvml

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@functools.cache
def gpu_sizes() -> tuple[int, ...]:
    """Return the usable bytes of each GPU that torch would see."""
    if not _torch_has_cuda():
        return ()
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return ()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [str(index) for index in range(pynvml.nvmlDeviceGetCount())] if visible is None else visible.split(",")
    sizes = []
    for name in names:
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(gpu_handle(name.strip()), version=pynvml.nvmlMemory_v2)
        except pynvml.NVMLError:
            break  # CUDA too stops at the first name that is no GPU, such as "" or "-1"
        sizes.append(memory.total - memory.reserved)
    return tuple(sizes)


def gpu_handle(name: str) -> object:
    """Return NVML's handle of a GPU, named as in CUDA_VISIBLE_DEVICES."""
    if name.isdigit():
        return pynvml.nvmlDeviceGetHandleByIndex(int(name))
    return pynvml.nvmlDeviceGetHandleByUUID(name)


def host_size() -> int:
    """Return the bytes of host memory, or the container's limit if that is lower."""
    limits = [Path(path).read_text().strip() for path in _CGROUP_LIMITS if os.path.exists(path)]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") is not None
