"""The actor that holds a node's GPUs, runs its engines, and measures its memory. It does not import torch."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import psutil
import ray

from slime.backends.engine_client import EngineClient
from slime.backends.engine_process import EngineProcess
from slime.backends.engine_spec import EngineAddress, EngineSpec
from slime.memory.monitor import NodeMonitor, Watched
from slime.memory.readings import DraftAudit, Reading, SelfReport
from slime.ray.placement_group import Workplace

T = TypeVar("T")


@dataclass(frozen=True)
class NodeInfo:
    ray_id: str
    address: str
    gpus: list[str]
    cores: int


@dataclass
class _Engine:
    process: EngineProcess
    client: EngineClient
    gpu: str | None
    report: SelfReport


class NodeActor:
    def __init__(self, workplace: Workplace, name: str, timeout: float) -> None:
        workplace.enter(name)
        self._name, self._logs, self._timeout = name, workplace.logs, timeout
        self._gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        self._monitor = NodeMonitor(name, self._gpus)
        self._engines: dict[str, _Engine] = {}
        self._has_drafts = False
        self._threads = ThreadPoolExecutor(max(8, len(self._gpus)))

    def describe(self) -> NodeInfo:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores = min(allowed, max(psutil.cpu_count(logical=False) or 1, 4))  # hyperthreads help only small machines
        return NodeInfo(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), self._gpus, cores)

    def start_engines(
        self, spec: EngineSpec, gpus: dict[int, str | None], host: str, environment: dict[str, str]
    ) -> dict[int, EngineAddress]:
        """`gpus` has the card of each of this node's engines, by rank."""
        self._has_drafts = spec.speculation is not None
        for rank, gpu in gpus.items():
            name, own = f"engine-{rank}", environment | {"CUDA_VISIBLE_DEVICES": gpu or ""}
            process = EngineProcess(replace(spec, seed=spec.seed + rank), self._logs / f"{name}.log", name, host, own)
            client = EngineClient(process.address, self._timeout)
            self._engines[name] = _Engine(process, client, gpu, SelfReport(process.pid))
        return dict(zip(gpus, self._each(lambda engine: engine.process.wait_until_ready(self._timeout)), strict=True))

    def call_engines(self, method: str, *arguments: object) -> None:
        """Calls that method of each engine's client."""
        self._each(lambda engine: getattr(engine.client, method)(*arguments))

    def on_engines(self, work: Callable[..., T], *arguments: object) -> dict[str, T]:
        """Calls `work(client, *arguments)` for all engines at once. Returns the results by engine name."""
        return dict(zip(self._engines, self._each(lambda engine: work(engine.client, *arguments)), strict=True))

    def check_engines(self) -> None:
        self._each(lambda engine: engine.process.check_alive())

    def stop_engines(self) -> None:
        self._each(lambda engine: engine.process.stop())
        self._engines = {}

    def read(self, rollout_id: int, phase: str, others: dict[str, Watched], visit_engines: bool) -> Reading:
        """An engine can be visited only while it has its weights."""
        audits = dict(zip(self._engines, self._each(self._visit), strict=True)) if visit_engines else {}
        engines = {name: Watched(engine.report, engine.gpu, is_engine=True) for name, engine in self._engines.items()}
        watched = others | engines | {self._name: Watched(SelfReport(os.getpid()))}
        self._monitor.watch(watched, find_children=phase in ("start", "generate"))
        drafts = {name: audit for name, audit in audits.items() if audit}
        return Reading(rollout_id, phase, *self._monitor.read(), drafts)

    def _visit(self, engine: _Engine) -> DraftAudit | None:
        audit = None
        if self._has_drafts:
            with engine.client.visits(draft=False) as conversations:
                [borrowed] = [target.ask("addresses") for target in conversations]
        with engine.client.visits(draft=self._has_drafts) as conversations:
            for conversation in conversations:
                if conversation.role == "draft":
                    audit = DraftAudit(**conversation.ask("audit", borrowed=borrowed))
                else:
                    engine.report = replace(engine.report, allocated=conversation.ask("allocator_bytes"))
        return audit

    def _each(self, work: Callable[[_Engine], T]) -> list[T]:
        return list(self._threads.map(work, self._engines.values()))
