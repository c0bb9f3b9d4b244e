"""Memory that goes back to the system while its tensors keep their addresses, as with torch_memory_saver."""

import itertools
import math
import mmap
from collections.abc import Sequence

import torch

from slime.core.pages import private_mapping
from slime.core.units import round_up

_CACHE_LINE = 64


class Region:
    """Holds one tensor for each of `shapes`. They are zero at first, and after a `resume`."""

    def __init__(self, shapes: Sequence[Sequence[int]], dtype: torch.dtype | Sequence[torch.dtype]) -> None:
        dtypes = [dtype] * len(shapes) if isinstance(dtype, torch.dtype) else dtype
        sizes = [
            round_up(math.prod(shape) * own.itemsize, _CACHE_LINE) for shape, own in zip(shapes, dtypes, strict=True)
        ]
        self._mapping = private_mapping(max(sum(sizes), _CACHE_LINE))  # a mapping cannot be empty
        self.tensors = [
            torch.frombuffer(self._mapping, dtype=own, count=math.prod(shape), offset=offset).view(*shape)
            for shape, own, offset in zip(shapes, dtypes, itertools.accumulate(sizes, initial=0), strict=False)
        ]
        self.resume()

    def release(self) -> None:
        self._mapping.madvise(mmap.MADV_DONTNEED)

    def resume(self) -> None:
        """Touch every page now, so that the process does not seem to grow later."""
        torch.frombuffer(self._mapping, dtype=torch.uint8).zero_()
