"""Sends the weights to colocated engines: each trainer serves the engine's rank on its card, from its staging area."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist

from slime.core.collectives import from_all_trainers
from slime.core.errors import RunError
from slime.engines.client import EngineClient
from slime.weight_sync.checksum import Arrived, Sent, prove
from slime.weight_sync.outcomes import attempt, settled
from slime.weight_sync.rpc import Conversation, Role
from slime.weight_sync.source import WeightSource

T = TypeVar("T")


class WeightSender:
    def __init__(self, source: WeightSource, role: Role = "target") -> None:
        self._source, self._role = source, role

    @torch.no_grad()
    def send(self, engine: EngineClient | None, version: int, rank: int = 0) -> str:
        """All trainers call this together, each with the engine and the `rank` of it that shares its card, if any.

        The engines' weights must be resumed, and no request may come meanwhile. Returns a checksum of them.
        If an engine fails, all trainers raise at the same step, so their process groups stay usable.
        """
        leader, door, target = engine if rank == 0 else None, None, None
        with contextlib.ExitStack() as stack:

            def listen() -> bool:
                nonlocal door
                if leader:
                    leader.flush_cache()  # SGLang would go on using prefixes that the old weights computed
                door = stack.enter_context(engine.doorstep(rank)) if engine else None
                return door is not None

            def knock() -> None:
                nonlocal target
                if leader and door:
                    target = door.admit(stack.enter_context(leader.knock(door, role=self._role)), self._role)

            def prepare() -> None:
                nonlocal target
                staging = self._source.staging  # if there is no room for it, all learn that here
                target = target or (door.admit(role=self._role) if door else None)
                if target and target.ask("prepared_for") != self._source.id:
                    manifest = self._source.manifest([0] * len(self._source.buckets))
                    target.ask("prepare", staging=staging.handle, **manifest)

            has_engine = _together(listen)
            _together(knock)  # only the leader would notice at once that the engine is dead
            _together(prepare)
            reports = _together(lambda: (engine.address.name if engine else "", *self._copy(target, has_engine)))
        engines: dict[str, list[Arrived]] = {}
        for name, _, arrived in reports:
            if name:
                engines.setdefault(name, []).append(arrived)
        checksum = prove(version, [sent for _, sent, _ in reports], engines)
        if leader and self._role == "target":
            leader.name_version(version)
        return checksum

    def _copy(self, target: Conversation | None, has_engine: list[bool]) -> tuple[Sent, Arrived]:
        source, failure = self._source, None
        is_wanted = [any(has_engine[rank] for rank in members) for members in source.members]
        for index, bucket in enumerate(source.buckets):
            if not is_wanted[bucket.share]:
                continue
            source.pack(index)
            if len(members := source.members[bucket.share]) > 1:
                staged = source.staging.bytes[: bucket.nbytes]
                dist.broadcast(staged, members[bucket.holder], source.groups[bucket.share])
            if source.on_card:
                torch.cuda.synchronize()
            if target and not failure:  # after one, the other trainers still need this one's buckets
                failure = attempt(target.ask, "copy_bucket", index=index)
        if isinstance(failure, RunError):
            raise failure
        if target:
            target.begin("fingerprints")
        return source.sums(), target.result() if target else []


def _together(step: Callable[[], T]) -> list[T]:
    return settled(from_all_trainers(attempt(step)))
