"""A trainer's side of an all-to-all exchange, which `schedule` plans. All routes use it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import torch

from slime.weight_sync.control import Loader
from slime.weight_sync.schedule import Rounds, Transfer, Wants, critical_bytes, plan_exchange, wanted_slice
from slime.weight_sync.source import WeightSource
from slime.weight_sync.staging import Staging

# As torch's all_to_all_single: the output, the input, and the bytes from and to each rank.
AllToAll = Callable[[torch.Tensor, torch.Tensor, list[int], list[int]], object]


class _Step(NamedTuple):
    bucket: int | None  # that this rank sends from
    slices: list[tuple[int, tuple[slice, ...]]]  # in the outbox's order: a shard's place in the bucket, and its slice
    sent: dict[int, int]  # bytes, by rank
    received: dict[int, int]


class Exchange:
    """This rank's steps in the `rounds` of an exchange among `size` ranks."""

    def __init__(
        self, source: WeightSource, loader: Loader, rounds: Rounds, wants: Mapping[int, Wants], size: int
    ) -> None:
        self._source, self._loader, self._size = source, loader, size
        self._steps = [self._step(transfers, wants) for transfers in rounds]

    def run(self, all_to_all: AllToAll) -> Iterator[None]:
        """Yield after each round. What this rank has received is then at the start of its staging buffer."""
        source, staging, packed = self._source, self._source.staging, None
        most = max((sum(step.sent.values()) for step in self._steps), default=0)
        outbox = Staging(staging.bytes.new_empty(most), {})
        for step in self._steps:
            if step.bucket is not None:
                if step.bucket != packed:
                    source.pack(self._loader, packed := step.bucket)
                self._fill(outbox, step.bucket, step.slices)
            sent, received = (by_rank(sizes, self._size) for sizes in (step.sent, step.received))
            all_to_all(staging.bytes[: sum(received)], outbox.bytes[: sum(sent)], received, sent)
            if step.received:
                packed = None
            yield

    def _fill(self, outbox: Staging, bucket: int, slices: list[tuple[int, tuple[slice, ...]]]) -> None:
        source = self._source
        shards = [source.shards[number] for number in source.buckets[self._loader][bucket].shards]
        staged = source.staging.views((getattr(torch, shard.dtype), shard.hf_slice.shape) for shard in shards)
        views = [staged[place][index] for place, index in slices]
        for destination, view in zip(outbox.views((view.dtype, view.shape) for view in views), views, strict=True):
            destination.copy_(view, non_blocking=True)

    def _step(self, transfers: list[Transfer], wants: Mapping[int, Wants]) -> _Step:
        source, slices = self._source, []
        own = [transfer for transfer in transfers if transfer.sender == source.rank]
        for transfer in own:
            for place, number in enumerate(source.buckets[self._loader][transfer.bucket].shards):
                shard = source.shards[number].hf_slice
                if found := wanted_slice(shard.offset, shard.shape, wants[transfer.receiver].get(shard.name, ())):
                    bounds = zip(shard.offset, *found, strict=True)
                    slices.append((place, tuple(slice(at - base, at - base + size) for base, at, size in bounds)))
        sent = {transfer.receiver: transfer.nbytes for transfer in own}
        received = {transfer.sender: transfer.nbytes for transfer in transfers if transfer.receiver == source.rank}
        return _Step(own[0].bucket if own else None, slices, sent, received)


def by_rank(sizes: Mapping[int, int], size: int) -> list[int]:
    return [sizes.get(rank, 0) for rank in range(size)]


def rounds_for(source: WeightSource, loader: Loader, wants: Mapping[int, Wants]) -> Rounds:
    return plan_exchange(source.shards, source.buckets[loader], source.staging_bytes, source.replicas, wants)


def faster_exchanges(
    source: WeightSource, wants: Mapping[int, Mapping[Loader, Wants]], broadcast_bytes: int
) -> Iterable[tuple[Loader, Rounds, dict[int, Wants]]]:
    """Yield each loader whose exchange beats a broadcast of that many bytes, with its rounds and each rank's wants.

    A rank that needs the whole model names no wants, and then a broadcast is the least that can be sent.
    """
    for loader in source.buckets:
        if all(loader in own for own in wants.values()):
            wanted = {rank: own[loader] for rank, own in wants.items()}
            if critical_bytes(rounds := rounds_for(source, loader, wanted)) < broadcast_bytes:
                yield loader, rounds, wanted
