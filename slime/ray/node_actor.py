"""The actor that holds a node's GPUs, runs its engines, and measures its memory. It does not import torch."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

import ray

from slime.config.hardware import usable_cores
from slime.config.sections import FaultConfig
from slime.core import heartbeat
from slime.core.network import interface_variables
from slime.memory.monitor import NodeMonitor, Watched
from slime.memory.snapshot import SelfReport, Snapshot
from slime.ray.engine_handle import EngineHandle, EngineLaunch
from slime.ray.placement_group import ActorContext, gpus_of_slots

T = TypeVar("T")
_MOST_ENGINES = 256  # threads start only when needed


@dataclass(frozen=True)
class NodeInfo:
    ray_id: str
    address: str
    gpus: list[str]  # by slot
    cores: int


class NodeActor:
    def __init__(self, context: ActorContext, slots: int, timeout: float, faults: FaultConfig) -> None:
        context.enter()
        self._name, self._logs, self._timeout, self._faults = context.name, context.logs, timeout, faults
        self._gpus = gpus_of_slots(ray.get_gpu_ids(), slots)
        self._monitor = NodeMonitor(context.name, self._gpus)
        self._engines: dict[str, EngineHandle] = {}
        self._threads = ThreadPoolExecutor(_MOST_ENGINES)

    def describe(self) -> NodeInfo:
        node_id = ray.get_runtime_context().get_node_id()
        return NodeInfo(node_id, ray.util.get_node_ip_address(), self._gpus, usable_cores())

    def network(self, host: str) -> dict[str, str]:
        return interface_variables(host)

    def start_engines(self, launches: list[EngineLaunch]) -> None:
        for launch in launches:
            self._engines[launch.name] = EngineHandle(launch, self._logs, self._timeout, self._faults)
        self._each(EngineHandle.wait_until_ready, [launch.name for launch in launches])

    def replace_engines(self, names: list[str]) -> None:
        """Restart those of the named engines that run on this node."""
        own = [name for name in names if name in self._engines]
        self._each(EngineHandle.stop, own)
        self.start_engines([self._engines[name].launch.again() for name in own])

    def call_engines(self, method: str, *arguments: object) -> dict[str, object]:
        """Call a method of each `EngineHandle`, and return the results by engine name."""
        return self._each(lambda engine: getattr(engine, method)(*arguments))

    def on_engines(self, work: Callable[..., T], *arguments: object) -> dict[str, T]:
        """Call `work(client, *arguments)` for all engines at once, and return the results by engine name."""
        return self._each(lambda engine: work(engine.client, *arguments))

    def stop_engines(self) -> None:
        self._each(EngineHandle.stop)
        self._engines = {}

    def read(self, rollout_id: int, phase: str, others: dict[str, Watched], inspect_engines: bool) -> Snapshot:
        """Take a memory snapshot of this node: its engines, this actor, and the processes in `others`."""
        audits = self._each(EngineHandle.inspect) if inspect_engines else {}
        engines = {name: part for engine in self._engines.values() for name, part in engine.watched().items()}
        watched = others | engines | {self._name: Watched(SelfReport(os.getpid()))}
        self._monitor.watch(watched, find_children=phase in ("start", "generate"))
        drafts = {name: audit for name, audit in audits.items() if audit}
        return Snapshot(rollout_id, phase, *self._monitor.read(), drafts)

    def _each(self, work: Callable[[EngineHandle], T], names: Iterable[str] | None = None) -> dict[str, T]:
        """Run `work` on the engines in parallel. Raise only once all are done, so that recovery finds them idle."""
        names = self._engines if names is None else names
        futures = {name: self._threads.submit(work, self._engines[name]) for name in names}
        with heartbeat.beating():  # each request to an engine has a deadline
            wait(futures.values())
        return {name: future.result() for name, future in futures.items()}
