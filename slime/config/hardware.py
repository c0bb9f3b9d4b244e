"""Finds this machine's GPUs, memory and cores without importing torch."""

import functools
import importlib.util
import math
import os
import runpy
from pathlib import Path

import psutil
import pynvml

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


def bus_position(name: str) -> int:
    """Return a GPU's place in PCI bus order, which is NVML's. NCCL's rank order should follow it."""
    if name.isdigit():
        return int(name)
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetIndex(gpu_handle(name))


def cuda_runtime_variables() -> dict[str, str]:
    """Return an LD_LIBRARY_PATH that ends with pip's CUDA runtime, or nothing if pip has installed none.

    torch_memory_saver's hook is preloaded, so it needs libcudart before torch has loaded its copy.
    """
    package = importlib.util.find_spec("nvidia")
    roots = package.submodule_search_locations if package else None
    folders = [str(library.parent) for root in roots or [] for library in Path(root).glob("*/lib/libcudart.so.*")]
    search_path = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *folders])
    return {"LD_LIBRARY_PATH": os.pathsep.join(dict.fromkeys(search_path))} if folders else {}


def host_size() -> int:
    """Return the bytes of host memory, or the limit of a container or a Slurm job if that is lower."""
    files = [folder / name for folder in _cgroup_folders("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    limits = [file.read_text().strip() for file in files if file.is_file()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


def usable_cores() -> int:
    """Return how many threads can compute at once, within this process's affinity and its cgroups' quotas."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    counts = [allowed, max(psutil.cpu_count(logical=False) or 1, 4)]  # hyperthreads help only small machines
    for folder in _cgroup_folders("cpu"):
        files = [folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
        words = [word for file in files if file.is_file() for word in file.read_text().split()]
        if len(words) == 2 and words[0].isdigit():  # "max" and -1 are no quota
            counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)


def _cgroup_folders(controller: str) -> list[Path]:
    """Return the folders of this process's cgroup and of all above it, in cgroups v1 and v2. Each may set a limit."""
    folders: list[Path] = []
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.is_file() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root, group = _CGROUPS / controller if controllers else _CGROUPS, Path(path.lstrip("/"))
            folders += [root / level for level in (group, *group.parents)]
    return folders


def _torch_has_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return False
    return runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda") is not None
