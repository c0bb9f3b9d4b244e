"""Cuts a model's weights into buckets that fit the staging area."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from slime.core.units import round_up
from slime.memory.staging import ALIGNMENT


@dataclass(frozen=True)
class Piece:
    """Consecutive elements of one Hugging Face tensor, as a view of the trainer's weights."""

    name: str
    start: int
    view: torch.Tensor

    @property
    def staged_bytes(self) -> int:
        return round_up(self.view.nbytes, ALIGNMENT)


def cut_into_buckets(views: Mapping[str, torch.Tensor], limit: int) -> list[list[Piece]]:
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


def _pieces(views: Mapping[str, torch.Tensor], limit: int) -> Iterator[Piece]:
    for name, view in views.items():
        slice_size = view[0].numel()
        step = max(1, limit // ALIGNMENT * ALIGNMENT // view[0].nbytes) if view.dim() > 1 else len(view)
        for first in range(0, len(view), step):
            yield Piece(name, first * slice_size, view[first : first + step])
