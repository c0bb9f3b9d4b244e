"""Allocates and pins CPU memory with mmap, so that it returns to the system when it is freed."""

import contextlib
import mmap

from slime.core.errors import RunError
from slime.core.units import format_bytes


def private_mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only a hint, which not every system knows
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def pin_pages(address: int, nbytes: int) -> None:
    """Pin memory with cudaHostRegister. Torch's pinned allocator would round up to a power of two, and never free."""
    import torch

    if status := int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0)):
        raise RunError(
            f"Cannot pin {format_bytes(nbytes)} of host memory (CUDA error {status}). "
            "Free host memory, or raise the locked-memory limit (ulimit -l)."
        )
