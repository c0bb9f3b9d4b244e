"""Plans an all-to-all exchange, in which each receiver gets only the slices that it wants. Pure, and needs no torch.

The exchange runs in rounds. In each, a sender packs one of its buckets and sends slices of it to several receivers,
and no rank sends or receives more than a staging buffer holds.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from slime.core.units import round_up
from slime.weight_sync.buckets import ALIGNMENT, Bucket, Shard

Span = Sequence[int]  # an axis, and the start and stop along it
Wants = Mapping[str, Sequence[Span]]  # by tensor; its spans all have the same axis
Replicas = Sequence[Sequence[Sequence[int]]]  # by group of weights and replica: the rank of each owner
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1, "int64": 8, "bool": 1}


class Transfer(NamedTuple):
    """The slices of one bucket that go to one receiver."""

    sender: int
    receiver: int
    bucket: int
    nbytes: int


Rounds = list[list[Transfer]]


def wanted_slice(
    offset: Sequence[int], shape: Sequence[int], spans: Sequence[Span]
) -> tuple[list[int], list[int]] | None:
    """Return the offset and shape of the smallest slice of a shard that has all of it that lies in `spans`."""
    low, high = math.inf, 0
    for axis, start, stop in spans:
        start, stop = max(start, offset[axis]), min(stop, offset[axis] + shape[axis])
        if start < stop:
            low, high = min(low, start), max(high, stop)
    if not high:
        return None
    own_offset, own_shape = list(offset), list(shape)
    own_offset[axis], own_shape[axis] = int(low), high - int(low)
    return own_offset, own_shape


def plan_exchange(
    shards: Sequence[Shard], buckets: Sequence[Bucket], limit: int, replicas: Replicas, wants: Mapping[int, Wants]
) -> Rounds:
    """Return the transfers of each round, for the `wants` of each receiving rank and buffers of `limit` bytes.

    Each replica serves an equal run of consecutive receivers. Receivers that are trainers are served by their own
    replica instead, unless that loads the busiest sender more, as when its pipeline stages all want the same experts.
    """
    by_name = defaultdict(list)
    for index, bucket in enumerate(buckets):
        for number in bucket.shards:
            by_name[shards[number].hf_slice.name].append((index, shards[number]))
    replica_of = [{rank: ranks for ranks in own for rank in ranks} for own in replicas]
    distinct: list[Wants] = []  # the same rank of each engine wants the same
    sizes: list[Counter[int]] = []
    near: list[Transfer] = []
    even: list[Transfer] = []
    for position, (receiver, wanted) in enumerate(wants.items()):
        if wanted not in distinct:
            distinct.append(wanted)
            sizes.append(_bytes_by_bucket(by_name, wanted))
        in_turn = [own[position * len(own) // len(wants)] for own in replicas]
        nearest = [own.get(receiver, other) for own, other in zip(replica_of, in_turn, strict=True)]
        for index, nbytes in sizes[distinct.index(wanted)].items():
            group, owner = buckets[index].group, buckets[index].owner
            near.append(Transfer(nearest[group][owner], receiver, index, nbytes))
            even.append(Transfer(in_turn[group][owner], receiver, index, nbytes))
    transfers = min(near, even, key=lambda each: max(bytes_by_rank([each])[0].values(), default=0))
    return _in_rounds(transfers, buckets, limit)


def critical_bytes(rounds: Rounds) -> int:
    """Return the sum over the rounds of what each round's busiest rank sends or receives. Time follows from that."""
    return sum(max(max(side.values()) for side in bytes_by_rank([transfers])) for transfers in rounds)


def bytes_by_rank(rounds: Rounds) -> tuple[Counter[int], Counter[int]]:
    """Return what each rank sends, and what each receives."""
    sent: Counter[int] = Counter()
    received: Counter[int] = Counter()
    for transfers in rounds:
        for sender, receiver, _, nbytes in transfers:
            sent[sender] += nbytes
            received[receiver] += nbytes
    return sent, received


def schedules_of(rounds: Rounds) -> dict[int, Rounds]:
    """Return, for each receiver, its own transfers in each round."""
    schedules: defaultdict[int, Rounds] = defaultdict(lambda: [[] for _ in rounds])
    for number, transfers in enumerate(rounds):
        for transfer in transfers:
            schedules[transfer.receiver][number].append(transfer)
    return dict(schedules)


def _bytes_by_bucket(by_name: Mapping[str, list[tuple[int, Shard]]], wanted: Wants) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for name, spans in wanted.items():
        for index, shard in by_name[name]:
            if found := wanted_slice(shard.hf_slice.offset, shard.hf_slice.shape, spans):
                sizes[index] += round_up(math.prod(found[1]) * ITEM_BYTES[shard.dtype], ALIGNMENT)
    return sizes


def _in_rounds(transfers: list[Transfer], buckets: Sequence[Bucket], limit: int) -> Rounds:
    """Fill each round greedily. Each round is sorted by sender and receiver, which is the order in the buffers.

    Senders and receivers all take the batches in the same order, so the first unfinished one can always go on.
    """
    by_bucket: defaultdict[tuple[int, int], list[Transfer]] = defaultdict(list)
    batches: defaultdict[int, Counter[int]] = defaultdict(Counter)  # by receiver: its transfers left in each, in order
    for transfer in sorted(transfers, key=lambda each: each.bucket):
        by_bucket[transfer.sender, transfer.bucket].append(transfer)
        if (batch := buckets[transfer.bucket].batch) is not None:
            batches[transfer.receiver][batch] += 1
    # A sender whose next batch has to wait sends a bucket of whole tensors meanwhile.
    queues: defaultdict[int, tuple[deque[list[Transfer]], ...]] = defaultdict(lambda: (deque(), deque()))
    for (sender, index), own in by_bucket.items():
        queues[sender][buckets[index].batch is None].append(own)
    rounds: Rounds = []
    while queues:
        open_batches = {receiver: next(iter(left)) for receiver, left in batches.items() if left}
        received: Counter[int] = Counter()
        chosen: list[Transfer] = []
        for sender in sorted(queues, key=lambda rank: -sum(map(len, queues[rank]))):  # the furthest behind first
            for queue in queues[sender]:
                if queue and (own := _take(queue, buckets, open_batches, received, limit)):
                    chosen += own
                    break
            if not any(queues[sender]):
                del queues[sender]
        for transfer in chosen:
            if (batch := buckets[transfer.bucket].batch) is not None:
                left = batches[transfer.receiver]
                left[batch] -= 1
                if not left[batch]:
                    del left[batch]
        rounds.append(sorted(chosen))
    return rounds


def _take(
    queue: deque[list[Transfer]],
    buckets: Sequence[Bucket],
    open_batches: Mapping[int, int],
    received: Counter[int],
    limit: int,
) -> list[Transfer]:
    """Remove and return those transfers of a queue's first bucket that both ends have room for in this round."""
    taken, left, room = [], [], limit
    batch = buckets[queue[0][0].bucket].batch
    for transfer in queue.popleft():
        _, receiver, _, nbytes = transfer
        if nbytes <= room and received[receiver] + nbytes <= limit and batch in (None, open_batches.get(receiver)):
            taken.append(transfer)
            received[receiver] += nbytes
            room -= nbytes
        else:
            left.append(transfer)
    if left:
        queue.appendleft(left)
    return taken
