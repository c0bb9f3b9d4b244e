"""Both built-in transports, between real actors. One module, so that the tests share those actors."""

import contextlib
import gc
import os
import random
import time

import numpy as np
import psutil
import pytest
import ray
from ray._private.internal_api import get_memory_info_reply

from slime.core.errors import RunError
from slime.core.units import MIB
from slime.memory.heap import trim_heap
from slime.transport import BatchReceiver, contract
from slime.transport.contract.rig import Recipe, Rig, wait

MOST_SAMPLES, TOKENS = 128, 4000
SAMPLE_BYTES = TOKENS * 9


@pytest.fixture(scope="module", params=["object-store", "nixl"])
def rig(request, ray_address):
    with contextlib.closing(Rig(request.param)) as rig:
        yield rig


@pytest.mark.parametrize("check", contract.CHECKS, ids=lambda check: check.__name__)
def test_the_contract_is_kept(rig, check):
    check(rig)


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
    usage = dict(zip(("producer", "reader 0", "reader 1", "driver"), [*actors, read_usage()], strict=True))
    store = get_memory_info_reply(ray._private.state.state).store_stats
    return usage | {"store": {"objects": store.num_local_objects, "stored": store.object_store_bytes_used}}


@pytest.mark.slow
def test_500_rounds_of_varying_size_are_flat(rig):
    sizes = random.Random(0)
    varying = [[sizes.randint(1, MOST_SAMPLES) for _ in range(2)] for _ in range(550)]
    run_rounds(rig, 10_000, [[MOST_SAMPLES] * 2] * 2 + varying[:50])
    before = usage_of_all(rig)
    run_rounds(rig, 20_000, varying[50:])
    after = usage_of_all(rig)
    # Pages of the object store stay mapped once touched, and Ray frees in batches, so that figure is the loosest.
    sent = SAMPLE_BYTES * sum(map(sum, varying[50:]))
    allowed = {"descriptors": 3, "objects": 3, "stored": MIB, "private": 4 * MIB, "shared": sent // 8}
    growth = {(who, what): after[who][what] - before[who][what] for who in before for what in before[who]}
    assert {key: grown for key, grown in growth.items() if grown > allowed.get(key[1], 0)} == {}
    assert (after["producer"]["registrations"] > 0) == (rig.name == "nixl")


def test_an_idle_actor_leaves_the_cores_to_others(rig):
    rig.round(Recipe(0))
    before = wait(rig.producer.__ray_call__.remote(lambda peer: time.process_time()))
    time.sleep(2)
    after = wait(rig.producer.__ray_call__.remote(lambda peer: time.process_time()))
    assert after - before < 0.3  # a thread that polls would take all it can get


def receive_within(peer, name, ticket, timeout):
    BatchReceiver(name, "cpu", timeout).receive(ticket)


def test_a_producer_that_hangs_or_dies_gives_an_error(rig):
    """The last test of a rig, for it ends the producer."""
    frozen, dead = wait(rig.producer.send.remote(-1, [Recipe(0), Recipe(1, longest=50_000)]))
    process = psutil.Process(wait(rig.producer.__ray_call__.remote(lambda peer: os.getpid())))
    process.suspend()
    try:
        if rig.name == "nixl":
            with pytest.raises(RunError, match=r"round -1 did not arrive over nixl.*GetTimeoutError"):
                wait(rig.readers[0].__ray_call__.remote(receive_within, rig.name, frozen, 1))
        else:  # the batch is in this node's store already
            rig.verify(frozen, Recipe(0))
    finally:
        process.kill()
    with pytest.raises(RunError, match=r"round -1 did not arrive.*may have died"):
        for _ in range(300):  # the store keeps the batch until Ray notices the death
            wait(rig.readers[1].__ray_call__.remote(receive_within, rig.name, dead, 5))
            time.sleep(0.1)
