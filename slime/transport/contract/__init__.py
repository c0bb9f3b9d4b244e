"""The contract suite for transports. Run `check_contract` on your own class, in a process that is connected to Ray."""

import contextlib
import random
from typing import Any

import ray

from slime.core.errors import RunError
from slime.transport.base import check_transport
from slime.transport.contract.rig import Recipe, Rig, wait


def odd_batches_arrive_bit_for_bit(rig: Rig) -> None:
    for seed in range(0, 60, 2):
        sizes = random.Random(seed)
        rig.round(*(Recipe(seed + rank, sizes.randint(1, 12), sizes.randint(1, 500)) for rank in range(2)))


def empty_columns_and_shards_arrive(rig: Rig) -> None:
    rig.round(Recipe(0, samples=0), Recipe(1, longest=0), Recipe(2))


def a_shard_can_be_read_again_after_readers_wrote_to_theirs(rig: Rig) -> None:
    with rig.sent(Recipe(0)) as [ticket]:
        for _ in range(3):
            rig.verify(ticket, Recipe(0))


def later_rounds_leave_a_prefetched_one_alone(rig: Rig) -> None:
    with rig.sent(Recipe(0)) as [first], rig.sent(Recipe(1)) as [second]:
        rig.round(Recipe(2))
        rig.round(Recipe(3, longest=20_000))
        rig.verify(second, Recipe(1))
        rig.verify(first, Recipe(0))


def batches_may_grow_and_shrink(rig: Rig) -> None:
    for longest in 10, 30_000, 10, 300_000, 30_000:
        rig.round(Recipe(longest, longest=longest))


def rounds_leave_no_descriptors_open(rig: Rig) -> None:
    counts = []
    for rounds in 5, 30:
        for seed in range(rounds):
            rig.round(Recipe(seed, samples=1))
        counts.append(wait([peer.descriptors.remote() for peer in (rig.producer, *rig.readers)]))
    # Ray opens a few connections of its own at any time.
    assert all(after - before < 10 for before, after in zip(*counts, strict=True)), (
        f"Over 30 rounds, the open descriptors of producer and readers rose from {counts[0]} to {counts[1]}."
    )


def a_dead_producer_gives_an_error_or_the_batch(rig: Rig) -> None:
    producer = rig.new_producer()
    first, second = wait(producer.send.remote(0, [Recipe(0), Recipe(1)]))
    wait(rig.readers[0].verify.remote(first, Recipe(0)))  # one reader is connected, the other is not
    ray.kill(producer)
    with contextlib.suppress(ray.exceptions.RayActorError):
        for _ in range(10_000):  # the kill takes a moment
            wait(producer.descriptors.remote())
    for reader in rig.readers:
        with contextlib.suppress(RunError):
            wait(reader.verify.remote(second, Recipe(1)))
    rig.round(Recipe(2))  # the readers are still sound


CHECKS = (
    odd_batches_arrive_bit_for_bit,
    empty_columns_and_shards_arrive,
    a_shard_can_be_read_again_after_readers_wrote_to_theirs,
    later_rounds_leave_a_prefetched_one_alone,
    batches_may_grow_and_shrink,
    rounds_leave_no_descriptors_open,
    a_dead_producer_gives_an_error_or_the_batch,
)


def check_contract(name: str, options: dict[str, Any] | None = None) -> None:
    """Run the suite on a transport: print each check that passes, and raise at the first that fails.

    `name` is what --rollout-data-transport takes, and `options` has further Ray options for the actors.
    """
    check_transport(name)
    with contextlib.closing(Rig(name, placement=[options or {}] * 2)) as rig:
        for check in CHECKS:
            check(rig)
            print(f"ok: {check.__name__.replace('_', ' ')}", flush=True)
