"""Host buffers that are reused from round to round."""

import contextlib
import mmap

import numpy as np

from slime.core.units import round_up


def capacity_for(nbytes: int) -> int:
    """Leaves a quarter to spare, so that rounds of slowly rising size seldom need a new buffer."""
    return round_up(nbytes + nbytes // 4, 16 * mmap.PAGESIZE)


def host_buffer(nbytes: int) -> np.ndarray:
    """At least that many bytes. All are resident at once, and go back to the system with the last view of them."""
    mapping = mmap.mmap(-1, capacity_for(nbytes), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # only a hint, which not every system knows
        mapping.madvise(mmap.MADV_HUGEPAGE)
    buffer = np.frombuffer(mapping, np.uint8)
    buffer[:: mmap.PAGESIZE] = 0
    return buffer
