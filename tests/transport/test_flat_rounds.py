"""Nothing that a round uses may pile up, in the producer, the readers or the driver."""

import gc
import random
import time

import numpy as np
import psutil
import ray

from slime.core.units import MIB
from slime.memory.heap import trim_heap
from slime.transport.contract.rig import wait

MOST_SAMPLES, TOKENS = 128, 4000
ROUND_BYTES = 2 * MOST_SAMPLES * TOKENS * 9


def read_usage(peer=None):
    from ray.experimental.rdt.util import transport_managers

    gc.collect()
    trim_heap()
    worker, process = ray._private.worker.global_worker, psutil.Process()
    nixl, memory = transport_managers.get("NIXL"), process.memory_info()
    return {
        "descriptors": process.num_fds(),
        "registrations": len(nixl._tensor_desc_cache) if nixl else 0,
        "transfers": len(worker.rdt_manager._managed_rdt_metadata),
        "objects": len(worker.core_worker.get_all_reference_counts()),
        "held": peer.sender.held_bytes + peer.receiver.held_bytes if peer else 0,
        "private": memory.rss - memory.shared,
        "shared": memory.shared,
    }


def send(peer, rollout_id, counts):
    tokens, mask = np.full(TOKENS, rollout_id, np.int32), np.ones(TOKENS, np.uint8)
    columns = {"tokens": tokens, "loss_masks": mask, "rollout_log_probs": np.zeros(TOKENS, np.float32)}
    return peer.sender.send(rollout_id, [{name: [row] * count for name, row in columns.items()} for count in counts])


def receive(peer, ticket):
    tokens = peer.receiver.receive(ticket)["tokens"]
    return len(tokens), int(tokens[-1][-1])


def run_rounds(rig, first_id, shard_sizes):
    """Each round is sent before the one before it is read, as with prefetching."""
    ahead = wait(rig.producer.__ray_call__.remote(send, first_id, shard_sizes[0]))
    for rollout_id, (counts, following) in enumerate(zip(shard_sizes, [*shard_sizes[1:], []], strict=True), first_id):
        tickets, ahead = ahead, wait(rig.producer.__ray_call__.remote(send, rollout_id + 1, following))
        calls = [reader.__ray_call__.remote(receive, t) for reader, t in zip(rig.readers, tickets, strict=True)]
        assert wait(calls) == [(count, rollout_id) for count in counts]
        wait(rig.producer.release.remote(rollout_id))
    wait(rig.producer.release.remote(rollout_id + 1))


def usage_of_all(rig):
    time.sleep(1)  # Ray frees objects in the background
    actors = [wait(actor.__ray_call__.remote(read_usage)) for actor in (rig.producer, *rig.readers)]
    return dict(zip(("producer", "reader 0", "reader 1", "driver"), [*actors, read_usage()], strict=True))


def test_500_rounds_of_varying_size_are_flat(rig):
    sizes = random.Random(0)
    varying = [[sizes.randint(1, MOST_SAMPLES) for _ in range(2)] for _ in range(550)]
    run_rounds(rig, 10_000, [[MOST_SAMPLES] * 2] * 2 + varying[:50])
    before = usage_of_all(rig)
    run_rounds(rig, 20_000, varying[50:])
    after = usage_of_all(rig)
    # Readers and producer keep the object store's pages mapped, up to the most that was in it at once.
    allowed = {"descriptors": 3, "objects": 3, "private": 4 * MIB, "shared": 3 * ROUND_BYTES}
    growth = {(who, what): after[who][what] - before[who][what] for who in before for what in before[who]}
    print({key: (before[key[0]][key[1]], grown) for key, grown in growth.items()})
    assert {key: grown for key, grown in growth.items() if grown > allowed.get(key[1], 0)} == {}
    assert (after["producer"]["registrations"] > 0) == (rig.name == "nixl")
