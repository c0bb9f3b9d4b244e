"""Cuts a trainer's weights into buckets that fit the staging area."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from slime.core.units import round_up
from slime.layers.weights import HfSlice
from slime.weight_sync.staging import ALIGNMENT


@dataclass(frozen=True)
class Piece:
    """A box of a Hugging Face tensor, as a view of the trainer's weights."""

    part: HfSlice
    view: torch.Tensor

    @property
    def staged_bytes(self) -> int:
        return round_up(self.view.nbytes, ALIGNMENT)


def cut_into_buckets(views: Mapping[HfSlice, torch.Tensor], limit: int) -> list[list[Piece]]:
    """A bucket exceeds `limit` only if a single slice along a view's first axis does."""
    buckets: list[list[Piece]] = []
    room = 0
    for piece in _pieces(views, limit):
        if piece.staged_bytes > room:
            buckets.append([])
            room = limit
        buckets[-1].append(piece)
        room -= piece.staged_bytes
    return buckets


def _pieces(views: Mapping[HfSlice, torch.Tensor], limit: int) -> Iterator[Piece]:
    for part, view in views.items():
        rows = part.shape[0] // len(view)  # of a slice, which may be a group of heads
        step = max(1, limit // ALIGNMENT * ALIGNMENT // view[0].nbytes) if view.dim() > 1 else len(view)
        for first in range(0, len(view), step):
            slices = view[first : first + step]
            offset, shape = (part.offset[0] + first * rows, *part.offset[1:]), (len(slices) * rows, *part.shape[1:])
            yield Piece(replace(part, offset=offset, shape=shape), slices)
