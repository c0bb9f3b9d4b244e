"""Probes of the host's limits."""

import os
import resource
import shutil
from pathlib import Path

from slime.config.hardware import gpu_sizes
from slime.core.units import GIB, MIB, format_bytes
from slime.doctor.probe import Finding

SHARED_MEMORY_FIX = "Free or enlarge /dev/shm. In a container: --shm-size 16g, or --ipc host."
LOCKED_MEMORY_FIX = "Run `ulimit -l unlimited` before slime or Ray starts. In a container: --ulimit memlock=-1."
_ENOUGH_SHARED_BYTES = 2 * GIB  # a private cluster's object store takes 1 GiB and the batch
_PINNED_BYTES = 256 * MIB  # well over the usual limits of 64 KiB and 8 MiB


def shared_memory(folder: Path = Path("/dev/shm")) -> Finding:
    """Check that /dev/shm is writable and has room."""
    if not os.access(folder, os.W_OK):
        return Finding("fail", f"{folder} is missing or read-only, so no process can make a lock.", SHARED_MEMORY_FIX)
    free = shutil.disk_usage(folder).free
    text = f"{folder} has {format_bytes(free)} free."
    if free < _ENOUGH_SHARED_BYTES:
        cost = "Ray may keep batches on the disk, and NCCL may fail between GPUs."
        return Finding("warn", f"{text} {cost}", SHARED_MEMORY_FIX)
    return Finding("ok", text)


def locked_memory(rdma_devices: Path = Path("/sys/class/infiniband")) -> Finding:
    """Check the limit on locked memory. RDMA always heeds it; whether CUDA does depends on the driver, so try it."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_limited = limit != resource.RLIM_INFINITY
    text = f"The limit is {limit // 1024:,} KiB." if is_limited else "There is no limit."
    if gpu_sizes():
        from slime.memory.host import private_buffer

        private_buffer(_PINNED_BYTES, pin=True)
        text += f" CUDA pinned {format_bytes(_PINNED_BYTES)}."
    if is_limited and any(rdma_devices.glob("*")):
        return Finding("warn", f"{text} NCCL and NIXL need more to use RDMA between nodes.", LOCKED_MEMORY_FIX)
    return Finding("ok", f"{text} No RDMA device needs more." if is_limited else text)
