"""The actor that holds a node's GPUs, runs its engines, and measures its memory. It does not import torch."""

import os
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import ray

from slime.config.hardware import usable_cores
from slime.config.sections import FaultConfig
from slime.core import heartbeat
from slime.core.network import interface_variables
from slime.engines.spec import EngineAddress, Rendezvous
from slime.memory.monitor import NodeMonitor, Watched
from slime.memory.snapshot import SelfReport, Snapshot
from slime.ray.engine_handle import EngineHandle, EngineLaunch, ExternalHandle, ServerHandle
from slime.ray.placement_group import ActorContext, gpus_of_slots

T = TypeVar("T")
Handle = TypeVar("Handle")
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
        self._servers: dict[str, ServerHandle | ExternalHandle] = {}  # by engine
        self._threads = ThreadPoolExecutor(_MOST_ENGINES)

    def describe(self) -> NodeInfo:
        node_id = ray.get_runtime_context().get_node_id()
        return NodeInfo(node_id, ray.util.get_node_ip_address(), self._gpus, usable_cores())

    def network(self, host: str) -> dict[str, str]:
        return interface_variables(host)

    def start_servers(self, launches: list[EngineLaunch]) -> dict[str, Rendezvous]:
        """Start these servers without waiting for them. Return, by engine, where followers can join."""
        started = {}
        for launch in launches:
            arguments = launch, self._logs, self._timeout
            server = ServerHandle(*arguments) if launch.node_rank else EngineHandle(*arguments, self._faults)
            self._servers[launch.engine], started[launch.engine] = server, server.rendezvous()
        return started

    def adopt_engines(self, addresses: list[EngineAddress]) -> None:
        """Control these external engines from this node."""
        self._servers |= {address.name: ExternalHandle(address, self._timeout) for address in addresses}

    def call_servers(self, method: str, engines: list[str] | None = None) -> dict[str, object]:
        """Call a method of each `ServerHandle`, or of those of `engines`. Return the results by engine name."""
        servers = {name: server for name, server in self._servers.items() if engines is None or name in engines}
        return self._each(servers, lambda server: getattr(server, method)())

    def call_engines(self, method: str, *arguments: object) -> dict[str, object]:
        """Call a method of each `EngineHandle`, and return the results by engine name."""
        return self._each(self._engines(), lambda engine: getattr(engine, method)(*arguments))

    def on_engines(self, work: Callable[..., T], *arguments: object) -> dict[str, T]:
        """Call `work(client, *arguments)` for all the policy's engines at once, and return the results by name."""
        synced = {name: engine for name, engine in self._engines().items() if engine.is_synced}
        return self._each(synced, lambda engine: work(engine.client, *arguments))

    def stop_engines(self) -> None:
        self.call_servers("stop")
        self._servers = {}

    def remove_folder(self, folder: Path) -> None:
        """Remove a sync's files. All nodes do, since a hook may have copied them, so each may find some gone."""
        with heartbeat.beating():
            shutil.rmtree(folder, ignore_errors=True)

    def read(
        self, rollout_id: int, phase: str, others: dict[str, Watched], allocated: dict[str, list[int]]
    ) -> Snapshot:
        """Take a memory snapshot of this node: its engines, this actor, and the processes in `others`.

        `allocated` has, by engine, what each rank's allocator last reported.
        """
        watched = dict(others)
        for engine, server in self._servers.items():
            watched |= server.watched(allocated.get(engine, []))
        watched[self._name] = Watched(SelfReport(os.getpid()))
        self._monitor.watch(watched, find_children=phase in ("start", "generate"))
        return Snapshot(rollout_id, phase, *self._monitor.read())

    def _engines(self) -> dict[str, EngineHandle | ExternalHandle]:
        """Return the engines whose first server is on this node."""
        return {name: own for name, own in self._servers.items() if isinstance(own, EngineHandle | ExternalHandle)}

    def _each(self, handles: Mapping[str, Handle], work: Callable[[Handle], T]) -> dict[str, T]:
        """Run `work` on the handles in parallel. Raise only once all are done, so that recovery finds them idle."""
        futures = {name: self._threads.submit(work, handle) for name, handle in handles.items()}
        with heartbeat.beating():  # each request to an engine has a deadline
            wait(futures.values())
        return {name: future.result() for name, future in futures.items()}
