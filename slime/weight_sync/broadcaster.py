"""The trainers' side of a sync to engines with GPUs of their own. `engine_side` has the other."""

from typing import Any

import torch

from slime.core.collectives import from_all_trainers
from slime.weight_sync.broadcast_group import BroadcastGroup
from slime.weight_sync.checksum import Sent
from slime.weight_sync.source import WeightSource


class Broadcaster:
    """All trainers make one together. Those of the first replica send, as the first ranks of the group.

    After that nothing here uses the trainers' own groups, so a failed sync leaves them as they were.
    """

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._group: BroadcastGroup | None = None
        members = from_all_trainers(source.members)[0]
        self._senders = sorted({rank for ranks in members for rank in ranks})
        self._roots = [self._senders.index(members[bucket.share][bucket.holder]) for bucket in source.buckets]

    def offer(self) -> tuple[dict[str, Any], int]:
        """The manifest for the engines, and the number of trainers in the group."""
        return self._source.manifest(self._roots), len(self._senders)

    def join(self, meeting: dict[str, Any]) -> None:
        if self._group:
            self._group.close()
        if self._source.rank in self._senders:
            rank = self._senders.index(self._source.rank)
            self._group = BroadcastGroup(self._source.staging.bytes, rank=rank, **meeting)

    @torch.no_grad()
    def send(self) -> Sent:
        source = self._source
        if self._group:
            for index, (root, bucket) in enumerate(zip(self._roots, source.buckets, strict=True)):
                if self._senders[root] == source.rank:
                    source.pack(index)
                self._group.broadcast(root, bucket.nbytes)
        return source.sums()
