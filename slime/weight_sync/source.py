"""A trainer's side of any sync: the buckets of the whole model in order, and the packing of its own."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.distributed as dist

from slime.core.collectives import from_all_trainers
from slime.layers.weights import HfSlice
from slime.memory.fingerprint import word_sums
from slime.weight_sync.buckets import Piece, cut_into_buckets
from slime.weight_sync.checksum import Sent
from slime.weight_sync.staging import Staging, create_staging, staged_views


class Share(Protocol):
    """Live views of weights. Those of all trainers in `group` hold each element once. None stands for all trainers."""

    @property
    def views(self) -> Mapping[HfSlice, torch.Tensor]: ...
    @property
    def group(self) -> dist.ProcessGroup | None: ...


@dataclass(frozen=True)
class Bucket:
    """Boxes that one trainer holds. Every replica of the model has the same list of buckets."""

    share: int
    holder: int  # its rank in the share's group
    nbytes: int
    parts: list[HfSlice]


class WeightSource:
    """All trainers make one together."""

    def __init__(self, shares: Sequence[Share], buffer_bytes: int) -> None:
        self.id, self.rank = uuid.uuid4().hex, dist.get_rank() if dist.is_initialized() else 0
        self.groups = [share.group for share in shares]
        self.members: list[list[int]] = []  # of each group
        self.buckets: list[Bucket] = []
        self._own: dict[int, list[Piece]] = {}  # by the bucket's index
        for number, share in enumerate(shares):
            own = cut_into_buckets(share.views, buffer_bytes)
            lists = from_all_trainers(
                [(sum(p.staged_bytes for p in pieces), [p.part for p in pieces]) for pieces in own]
            )
            members = dist.get_process_group_ranks(share.group) if share.group else list(range(len(lists)))
            for holder, rank in enumerate(members):
                if rank == self.rank:
                    self._own |= enumerate(own, len(self.buckets))
                self.buckets += [Bucket(number, holder, *contents) for contents in lists[rank]]
            self.members.append(members)
        self._pieces = [piece for pieces in self._own.values() for piece in pieces]
        holders = (index for index, bucket in enumerate(self.buckets) for _ in bucket.parts)
        self._numbers = [number for number, index in enumerate(holders) if index in self._own]
        self._dtype, self.on_card = self._pieces[0].view.dtype, self._pieces[0].view.is_cuda

    @functools.cached_property
    def staging(self) -> Staging:
        """Made on first use: not every trainer needs one."""
        return create_staging(max(bucket.nbytes for bucket in self.buckets), self.on_card)

    @property
    def card_bytes(self) -> int:
        """What this holds on the card, unknown to torch's allocator."""
        return len(self.staging.bytes) if self.on_card and "staging" in vars(self) else 0

    def manifest(self, roots: Sequence[int]) -> dict[str, Any]:
        """For `WeightReceiver.prepare`. `roots` has the rank from which each bucket is broadcast."""
        return {
            "sender_id": self.id,
            "dtype": str(self._dtype).removeprefix("torch."),
            "shapes": {part.name: part.whole_shape for bucket in self.buckets for part in bucket.parts},
            "buckets": [
                (root, bucket.nbytes, [(part.name, part.offset, part.shape) for part in bucket.parts])
                for root, bucket in zip(roots, self.buckets, strict=True)
            ],
        }

    def pack(self, index: int) -> None:
        """Starts to copy a bucket into the staging area, if it is this trainer's."""
        for staged, view in self._copies.get(index, ()):
            staged.copy_(view, non_blocking=True)

    def sums(self) -> Sent:
        sums = word_sums([piece.view for piece in self._pieces])
        return list(zip(self._numbers, (piece.part.name for piece in self._pieces), sums, strict=True))

    @functools.cached_property
    def _copies(self) -> dict[int, list[tuple[torch.Tensor, torch.Tensor]]]:
        views = {index: [piece.view for piece in pieces] for index, pieces in self._own.items()}
        return {
            index: list(zip(staged_views(self.staging, self._dtype, [view.shape for view in own]), own, strict=True))
            for index, own in views.items()
        }
