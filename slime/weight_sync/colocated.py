"""The route to colocated engines: the engine's rank on a trainer's GPU reads that trainer's staging buffer."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from slime.core.collectives import from_all_ranks
from slime.core.errors import RunError
from slime.weight_sync.checksum import Arrived, Sent, verify
from slime.weight_sync.control import Loader, Receipt, Status, choose_loaders, first_fallback
from slime.weight_sync.rpc import Engine, Listener, Role, Session, attempt, results_or_raise
from slime.weight_sync.source import WeightSource

T = TypeVar("T")


class WeightSender:
    def __init__(self, source: WeightSource, role: Role = "target") -> None:
        self._source, self._role = source, role
        self.fallback: str | None = None  # why the last sync's engines use the general loader

    @torch.no_grad()
    def send(self, engine: Engine | None, version: int, rank: int = 0) -> str:
        """Sync the weights and return their checksum. All trainers call this, each with the engine `rank` on its GPU.

        The engines' weights must be resumed, and no request may come meanwhile. If an engine fails, all trainers raise
        at the same step, so their process groups stay usable.
        """
        leader = engine if rank == 0 else None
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

            def prepare() -> Status | None:
                nonlocal session
                staging = self._source.staging  # if there is no room for it, all ranks learn that here
                if not listener:
                    return None
                session = session or listener.accept(role=self._role)
                status: Status = session.call("status")
                if status["sender_id"] != self._source.id:
                    status = session.call("prepare", staging=staging.handle, **self._source.manifest())
                return status

            _on_all_ranks(listen)
            _on_all_ranks(trigger)  # only the leader would notice at once that the engine is dead
            statuses = _on_all_ranks(prepare)
            has_engine = [status is not None for status in statuses]
            for loader in choose_loaders(status for status in statuses if status):
                reports = _on_all_ranks(self._send_buckets, engine.name if engine else "", session, loader, has_engine)
                checksum = self._verify(version, reports)
        if leader and self._role == "target":
            leader.name_version(version)
        return checksum

    def _send_buckets(
        self, engine_name: str, session: Session | None, loader: Loader, has_engine: list[bool]
    ) -> tuple[str, Sent, Receipt | None]:
        """Stage each bucket in turn. The engine replies whenever it is done with the buffer, and waits for "next"."""
        source = self._source
        is_wanted = [any(has_engine[rank] for rank in members) for members in source.members]
        failure = attempt(session.call, "receive_staged", loader=loader) if session else None
        for index, bucket in enumerate(source.buckets[loader]):
            if not is_wanted[bucket.group]:
                continue
            source.pack(loader, index)
            if len(members := source.members[bucket.group]) > 1:
                staged = source.staging.bytes[: bucket.nbytes]
                dist.broadcast(staged, members[bucket.owner], source.groups[bucket.group])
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


def _on_all_ranks(step: Callable[..., T], *arguments: Any) -> list[T]:
    """Run a step and gather its results. If it fails on any rank, raise on all."""
    return results_or_raise(from_all_ranks(attempt(step, *arguments)))
