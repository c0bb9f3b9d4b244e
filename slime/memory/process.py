"""Frees the current process's cached memory, and reports what remains."""

import gc
import os

import psutil
import torch

from slime.core.units import GIB
from slime.memory.heap import trim_heap
from slime.memory.monitor import host_bytes


def settled_allocator_bytes() -> int:
    """Free the cached GPU and heap memory, and return the GPU bytes that torch still has allocated."""
    trim_heap()
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()


def clear_memory(clear_host_memory: bool = False) -> None:
    """Collect garbage and free cached memory. The guard never collects: that takes longer than a colocation switch."""
    gc.collect()
    settled_allocator_bytes()
    if clear_host_memory and torch.cuda.is_initialized():
        torch._C._host_emptyCache()


def available_memory() -> dict[str, float]:
    """Return the free and used memory in GiB. The GPU's figures are there only if this process uses one."""
    figures = {"host_free_GB": psutil.virtual_memory().available, "host_process_GB": host_bytes(os.getpid())}
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        figures |= {"total_GB": total, "free_GB": free, "used_GB": total - free}
        figures |= {"allocated_GB": torch.cuda.memory_allocated(), "reserved_GB": torch.cuda.memory_reserved()}
    return {name: round(nbytes / GIB, 2) for name, nbytes in figures.items()}


def print_memory(message: str, clear_before_print: bool = False) -> dict[str, float]:
    if clear_before_print:
        clear_memory()
    figures = available_memory()
    print(f"Memory {message}: {figures}", flush=True)
    return figures
