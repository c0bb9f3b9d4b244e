"""The plan of an all-to-all exchange, replayed on arrays whose elements are their own indices."""

import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from slime.layers.weights import HfSlice
from slime.weight_sync.buckets import Shard, plan_buckets
from slime.weight_sync.schedule import bytes_by_rank, critical_bytes, plan_exchange, wanted_slice

SIZE = 32  # of each side of a tensor. All slices then are multiples of the alignment.


def model_shards(stages, splits, layers):
    """One group of weights: each stage has its layers, which its ranks split by rows or by columns in turn."""
    shards = []
    for stage, split, layer in np.ndindex(stages, splits, layers):
        offset, shape = [0, 0], [SIZE, SIZE]
        offset[layer % 2], shape[layer % 2] = split * SIZE // splits, SIZE // splits
        hf_slice = HfSlice(f"{stage}.{layer}", (SIZE, SIZE), tuple(offset), tuple(shape))
        shards.append(Shard(hf_slice, "float32", 4 * SIZE * SIZE // splits, 0, stage * splits + split))
    return shards


@pytest.mark.parametrize("seed", range(40))
def test_each_rank_gets_what_it_wants_once_and_within_its_buffer(seed):
    draw = random.Random(seed)
    stages, splits, copies, loader = (
        draw.randint(1, 3),
        draw.choice([1, 2, 4]),
        draw.randint(1, 3),
        ("direct", "general")[seed % 2],
    )
    shards, owners = model_shards(stages, splits, draw.randint(1, 6)), stages * splits
    buckets = plan_buckets(shards, draw.choice([4096, 10_000, 1 << 20]))
    limit, buckets = max(bucket.nbytes for bucket in buckets["direct"]), buckets[loader]
    replicas = [[range(copy * owners, (copy + 1) * owners) for copy in range(copies)]]
    names, first = sorted({shard.hf_slice.name for shard in shards}), draw.choice([0, copies * owners])
    wants = {}
    for rank in range(first, first + draw.randint(1, copies * owners)):
        starts = {name: 8 * draw.randrange(4) for name in draw.sample(names, draw.randint(1, len(names)))}
        wants[rank] = {
            name: [(0, 0, SIZE) if loader == "general" else (draw.randrange(2), start, start + 8)]
            for name, start in starts.items()
        }
    arrived = defaultdict(lambda: np.zeros((SIZE, SIZE), int))
    for transfers in plan_exchange(shards, buckets, limit, replicas, wants):
        assert max(size for side in bytes_by_rank([transfers]) for size in side.values()) <= limit
        assert max(Counter(sender for sender, _ in {(each.sender, each.bucket) for each in transfers}).values()) == 1
        for sender, receiver, index, nbytes in transfers:
            assert sender % owners == buckets[index].owner
            for shard in (shards[number].hf_slice for number in buckets[index].shards):
                if found := wanted_slice(shard.offset, shard.shape, wants[receiver].get(shard.name, ())):
                    arrived[receiver, shard.name][HfSlice("", (), *found).slices] += 1
                    nbytes -= 4 * np.prod(found[1])
            assert nbytes == 0
        if loader == "general":
            incomplete = Counter(rank for (rank, _), counts in arrived.items() if not counts.all())
            assert max(incomplete.values(), default=0) <= max(1, limit // (4 * SIZE * SIZE))
    for rank, wanted in wants.items():
        for name, [(axis, start, stop)] in wanted.items():
            expected = np.zeros((SIZE, SIZE), int)
            expected.swapaxes(0, axis)[start:stop] = 1
            assert (arrived.pop((rank, name)) == expected).all()
    assert not arrived


def test_all_stages_send_at_once_and_no_rank_gets_more_than_its_share():
    shards = model_shards(stages=4, splits=2, layers=8)
    buckets, total = plan_buckets(shards, 4096)["direct"], sum(shard.nbytes for shard in shards)
    names = {shard.hf_slice.name: int(shard.hf_slice.name[-1]) % 2 for shard in shards}
    wants = {8 + rank: {name: [(axis, 4 * rank, 4 * rank + 4)] for name, axis in names.items()} for rank in range(8)}
    rounds = plan_exchange(shards, buckets, 4096, [[range(8)]], wants)
    assert all({transfer.sender for transfer in transfers} == set(range(8)) for transfers in rounds)
    assert critical_bytes(rounds) == total // 8


def test_a_trainer_is_served_by_its_own_replica_unless_that_leaves_senders_idle():
    shards, replicas = model_shards(stages=2, splits=1, layers=1), [[(0, 2), (1, 3)]]
    buckets, whole = plan_buckets(shards, 4096)["direct"], [(0, 0, SIZE)]

    def senders(names):
        rounds = plan_exchange(
            shards, buckets, 4096, replicas, {rank: {name: whole} for rank, name in enumerate(names)}
        )
        return {transfer.receiver: transfer.sender for transfers in rounds for transfer in transfers}

    assert senders(["0.0", "0.0", "1.0", "1.0"]) == {0: 0, 1: 1, 2: 2, 3: 3}
    assert senders(["0.0", "1.0", "0.0", "1.0"]) == {0: 0, 1: 2, 2: 1, 3: 3}
