"""Host buffers that are reused from round to round."""

import mmap

import numpy as np

from slime.core.pages import private_mapping
from slime.core.units import round_up


def capacity_for(nbytes: int) -> int:
    """Return a buffer size with a quarter to spare, so that slowly growing rounds seldom need a new buffer."""
    return round_up(nbytes + nbytes // 4, 16 * mmap.PAGESIZE)


def host_buffer(nbytes: int) -> np.ndarray:
    """Allocate at least `nbytes`. All pages are resident at once, and are freed with the last view of them."""
    buffer = np.frombuffer(private_mapping(capacity_for(nbytes)), np.uint8)
    buffer[:: mmap.PAGESIZE] = 0
    return buffer
