"""The C library's heap."""

import ctypes

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc only


def trim_heap() -> None:
    """Returns freed pages to the system; otherwise they would look like a leak."""
    if _malloc_trim:
        _malloc_trim(0)
