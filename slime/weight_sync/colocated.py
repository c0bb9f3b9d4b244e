"""The route to colocated engines: the engine's rank on a trainer's GPU reads that trainer's staging buffer.

The trainers fill it with each bucket in turn or, if that is faster, with only that rank's slices, by an `exchange`.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from slime.core.collectives import from_all_ranks
from slime.core.errors import RunError
from slime.weight_sync.checksum import Arrived, Sent, verify
from slime.weight_sync.control import Loader, Receipt, Status, choose_loaders, first_fallback
from slime.weight_sync.exchange import Exchange, faster_exchanges
from slime.weight_sync.rpc import Engine, Listener, Role, Session, attempt, results_or_raise
from slime.weight_sync.schedule import schedules_of
from slime.weight_sync.source import WeightSource

T = TypeVar("T")


class WeightSender:
    def __init__(self, source: WeightSource, role: Role = "target") -> None:
        self._source, self._role = source, role
        self.fallback: str | None = None  # why the last sync's engines use the general loader
        self.exchanges: dict[Loader, Exchange] | None = None  # as the engines of the last sync know them

    @torch.no_grad()
    def send(self, engine: Engine | None, version: int, rank: int = 0) -> str:
        """Sync the weights and return their checksum. All trainers call this, each with the engine `rank` on its GPU.

        The engines' weights must be resumed, and no request may come meanwhile. If an engine fails, all trainers raise
        at the same step, so their process groups stay usable.
        """
        leader = engine if rank == 0 else None
        exchanges, self.exchanges = self.exchanges, None  # after a failure, they are planned anew
        self._source.refresh()
        with contextlib.ExitStack() as stack:
            listener: Listener | None = None
            session: Session | None = None

            def listen() -> None:
                nonlocal listener
                if leader:
                    leader.flush_cache()  # SGLang would go on using prefixes that the old weights computed
                if engine:
                    listener = stack.enter_context(engine.listen(rank))

            def trigger() -> None:
                nonlocal session
                if leader and listener:
                    request = stack.enter_context(leader.trigger(listener, role=self._role))
                    session = listener.accept(request, self._role)

            def prepare() -> tuple[Status | None, bool]:
                nonlocal session
                staging = self._source.staging  # if there is no room for it, all ranks learn that here
                if not listener:
                    return None, False
                session = session or listener.accept(role=self._role)
                status: Status = session.call("status")
                if is_new := status["sender_id"] != self._source.id:
                    status = session.call("prepare", staging=staging.handle, **self._source.manifest())
                return status, is_new

            on_all_ranks(listen)
            on_all_ranks(trigger)  # only the leader would notice at once that the engine is dead
            statuses, are_new = zip(*on_all_ranks(prepare), strict=True)
            has_engine = [status is not None for status in statuses]
            loaders = choose_loaders(status for status in statuses if status)
            if exchanges is None or any(are_new):
                exchanges = self._plan(session, is_wide=bool(engine and engine.tp_size > 1))
            for loader in loaders:
                if loader in exchanges:
                    steps = exchanges[loader].run(dist.all_to_all_single)
                else:
                    steps = self._broadcast(loader, has_engine)
                reports = on_all_ranks(self._feed, engine.name if engine else "", session, loader, steps)
                checksum = self._verify(version, reports)
        self.exchanges = exchanges
        if leader and self._role == "target":
            leader.name_version(version)
        return checksum

    def _plan(self, session: Session | None, is_wide: bool) -> dict[Loader, Exchange]:
        """Plan an exchange for each loader where that beats the broadcasts within a replica, and tell the engines."""
        source, own = self._source, None

        def ask() -> bytes | None:
            nonlocal own
            if not session:
                return None
            own = session.call("wants") if is_wide else {}
            return hashlib.sha256(json.dumps(own).encode()).digest()

        # The same rank of each engine wants the same, so only one copy of each answer is gathered.
        digests = on_all_ranks(ask)
        answers: list[Any] = from_all_ranks(own if digests.index(digests[source.rank]) == source.rank else None)
        wants = {rank: answers[digests.index(digest)] for rank, digest in enumerate(digests) if digest}
        broadcast_bytes = sum(shard.nbytes for shard in source.shards if len(source.members[shard.group]) > 1)
        exchanges, schedules = {}, {}
        for loader, rounds, wanted in faster_exchanges(source, wants, broadcast_bytes):
            exchanges[loader] = Exchange(source, loader, rounds, wanted, len(answers))
            schedules[loader] = schedules_of(rounds).get(source.rank)
        on_all_ranks(lambda: session and is_wide and session.call("follow", schedules=schedules))
        return exchanges

    def _broadcast(self, loader: Loader, has_engine: list[bool]) -> Iterator[None]:
        """Yield whenever the next bucket is in the staging buffers of this replica."""
        source = self._source
        is_wanted = [any(has_engine[rank] for rank in members) for members in source.members]
        for index, bucket in enumerate(source.buckets[loader]):
            if is_wanted[bucket.group]:
                source.pack(loader, index)
                if len(members := source.members[bucket.group]) > 1:
                    staged = source.staging.bytes[: bucket.nbytes]
                    dist.broadcast(staged, members[bucket.owner], source.groups[bucket.group])
                yield

    def _feed(
        self, engine_name: str, session: Session | None, loader: Loader, steps: Iterator[None]
    ) -> tuple[str, Sent, Receipt | None]:
        """Run the steps that fill the buffer. The engine replies whenever it is done with it, and waits for "next"."""
        source = self._source
        failure = attempt(session.call, "receive_staged", loader=loader) if session else None
        for _ in steps:
            source.staging.synchronize()
            if session and not failure:  # after a failure, the other ranks still need this one's buckets
                failure = attempt(session.call, "next")
        if isinstance(failure, RunError):
            raise failure
        if session:
            session.begin("next")  # both sides compute their sums at once
        return engine_name, source.sums(), session.result() if session else None

    def _verify(self, version: int, reports: list[tuple[str, Sent, Receipt | None]]) -> str:
        engines: dict[str, list[Arrived]] = {}
        for name, _, receipt in reports:
            if receipt:
                engines.setdefault(name, []).append(receipt["sums"])
        self.fallback = first_fallback(receipt for _, _, receipt in reports if receipt)
        return verify(version, [sent for _, sent, _ in reports], engines)


def on_all_ranks(step: Callable[..., T], *arguments: Any) -> list[T]:
    """Run a step and gather its results. If it fails on any rank, raise on all."""
    return results_or_raise(from_all_ranks(attempt(step, *arguments)))
