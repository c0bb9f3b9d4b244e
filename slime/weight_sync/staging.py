"""The one area through which weights pass from a trainer to its engines: made once, opened once, reused."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slime.core.units import round_up
from slime.memory.host import SharedBuffer, open_shared_buffer
from slime.weight_sync import cuda_ipc

ALIGNMENT = 256


@dataclass(frozen=True)
class Staging:
    bytes: torch.Tensor
    handle: dict[str, Any]  # JSON, for `open_staging`
    is_own: bool = False
    owner: SharedBuffer | None = None


def create_staging(nbytes: int, on_card: bool) -> Staging:
    if on_card:
        block, handle = cuda_ipc.export_block(nbytes)
        return Staging(block, {"cuda": handle, "nbytes": nbytes}, True)
    buffer = SharedBuffer(nbytes, pin=False)
    # The id tells this area from an earlier one that had the same path.
    return Staging(buffer.bytes, {"path": buffer.path, "id": os.urandom(8).hex()}, True, buffer)


def open_staging(handle: dict[str, Any]) -> Staging:
    if "cuda" in handle:
        return Staging(cuda_ipc.open_block(handle["cuda"], handle["nbytes"]), handle)
    return Staging(open_shared_buffer(handle["path"], pin=False), handle)


def staged_views(staging: Staging, dtype: torch.dtype, shapes: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    """Tensors of these shapes, one after another. Both sides lay a bucket out with this."""
    views, offset = [], 0
    for shape in shapes:
        nbytes = math.prod(shape) * dtype.itemsize
        views.append(staging.bytes[offset : offset + nbytes].view(dtype).view(*shape))
        offset += round_up(nbytes, ALIGNMENT)
    return views
