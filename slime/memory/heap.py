"""Trims the C heap, and freezes Python's."""

import atexit
import ctypes
import gc

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def trim_heap() -> None:
    """Give freed pages back to the system; otherwise they would look like a leak."""
    if _malloc_trim:
        _malloc_trim(0)


def freeze_objects() -> None:
    """Exempt all existing objects from garbage collection. After large imports, a full one takes half a second."""
    gc.collect()
    gc.freeze()
    atexit.register(gc.unfreeze)  # or extension modules would report their objects as leaked
