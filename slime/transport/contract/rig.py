"""A producer and two readers, as real actors, which a check drives from the driver."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import psutil
import ray

from slime.core.batch import Batch
from slime.transport.base import actor_options
from slime.transport.contract.batches import assert_identical, odd_batch
from slime.transport.receiver import BatchReceiver
from slime.transport.sender import BatchSender, Ticket

CALL_TIMEOUT = 120  # seconds; the first call waits for the actor to start


class Recipe(NamedTuple):
    """The seed and size of a test batch. Both ends build it, so the expected batch bypasses the transport."""

    seed: int
    samples: int = 8
    longest: int = 200


class Peer:
    def __init__(self, name: str, device: str, timeout: float = 30) -> None:
        self.sender, self.receiver, self.device = BatchSender(name), BatchReceiver(name, device, timeout), device

    def send(self, rollout_id: int, recipes: Sequence[Recipe]) -> list[Ticket]:
        return self.sender.send(rollout_id, [odd_batch(*recipe)[0] for recipe in recipes])

    def release(self, rollout_id: int) -> None:
        self.sender.release(rollout_id)

    def verify(self, ticket: Ticket, recipe: Recipe) -> None:
        batch: Batch = self.receiver.receive(ticket)
        assert_identical(batch, odd_batch(*recipe)[1], self.device)
        for log_probs in batch["rollout_log_probs"]:
            log_probs.zero_()  # a trainer's hook may write to its batch, and no other reader may see that

    def descriptors(self) -> int:
        return psutil.Process().num_fds()


class Rig:
    """Starts the producer and the readers. `placement` has further Ray options for the former and for the latter."""

    def __init__(self, name: str, device: str = "cpu", placement: Sequence[dict[str, Any]] = ({}, {})) -> None:
        self.name, self._placement = name, placement
        self._rollout_ids = itertools.count()
        self.producer = self.new_producer()
        self.readers = [self._start(device, placement[1]) for _ in range(2)]

    def new_producer(self) -> Any:
        return self._start("cpu", self._placement[0])

    @contextlib.contextmanager
    def sent(self, *recipes: Recipe) -> Iterator[list[Ticket]]:
        """Send one round and yield its handles. The round is released at the end of the block."""
        rollout_id = next(self._rollout_ids)
        try:
            yield wait(self.producer.send.remote(rollout_id, recipes))
        finally:
            wait(self.producer.release.remote(rollout_id))

    def verify(self, ticket: Ticket, recipe: Recipe) -> None:
        """Have both readers receive the shard at once, and compare it with the recipe's."""
        wait([reader.verify.remote(ticket, recipe) for reader in self.readers])

    def round(self, *recipes: Recipe) -> None:
        with self.sent(*recipes) as tickets:
            for ticket, recipe in zip(tickets, recipes, strict=True):
                self.verify(ticket, recipe)

    def close(self) -> None:
        for actor in self.producer, *self.readers:
            ray.kill(actor)

    def _start(self, device: str, placement: dict[str, Any]) -> Any:
        options = {"num_cpus": 0} | placement | actor_options(self.name)
        return ray.remote(**options)(Peer).remote(self.name, device)


def wait(references: Any) -> Any:
    return ray.get(references, timeout=CALL_TIMEOUT)
