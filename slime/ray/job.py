"""All the actors of a run, and the steps that a round is made of."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray

from slime.backends.engine_client import CACHES, WEIGHTS
from slime.backends.engine_spec import EngineSpec, Speculation
from slime.config import Config
from slime.config.layout import data_rank
from slime.memory.heap import trim_heap
from slime.memory.monitor import Watched
from slime.memory.plan import Plan
from slime.memory.readings import Reading, SelfReport
from slime.models.sources import ModelSources
from slime.ray import rollout
from slime.ray.actor_group import ActorGroup, NodeGroup, TrainerGroup
from slime.ray.placement_group import Nodes, sees_only
from slime.ray.rollout import Prompts, Rollout, RolloutManager
from slime.ray.sync import WeightSync
from slime.transport import actor_options

_CLOSING_SECONDS = 10


class Job(contextlib.AbstractContextManager["Job"]):
    def __init__(self, config: Config, sources: ModelSources, logs: Path) -> None:
        self._config, self._sources, self._logs = config, sources, logs
        self._reserved = Nodes(config, logs)
        self._manager_report: SelfReport | None = None
        self._is_started = False

    def __exit__(self, *_: object) -> None:
        try:
            if self._is_started:  # the engines would follow their actor in any case, but a moment later
                stopping = list(self.nodes.begin("stop_engines").values())
                ray.wait(stopping, num_returns=len(stopping), timeout=_CLOSING_SECONDS)
        finally:
            self._reserved.close()

    def load_prompts(self) -> Prompts:
        """The trainers do their imports meanwhile."""
        config, options = self._config, actor_options(self._config.cluster.rollout_data_transport)
        manager = self._reserved.start(RolloutManager, 0, config, self._sources, env=sees_only(None), **options)
        self._manager = ActorGroup({rollout.NAME: manager}, self._logs)
        loading = self._manager.begin("load_prompts")
        self.nodes = NodeGroup(config, self._reserved)
        self.trainers = TrainerGroup(config, self._sources, self._reserved, self.nodes)
        return self._manager.wait(loading)[0]

    def start(self, plan: Plan) -> list[str]:
        """Engines take the cards while trainers take the host. Returns notices."""
        self._releases = plan.workload.engines_release
        starting = self.nodes.begin_engines(_engine_spec(plan, self._sources))
        self.trainers.prepare(plan)
        self.engines = [address for by_rank in self.nodes.wait(starting) for address in by_rank.values()]
        self._is_started = True
        return self._manager.call("connect", [address.url for address in self.engines])[0]

    def build_trainers(self, rounds: int) -> None:
        self.trainers.call("build", rounds)
        self._sync = WeightSync(self._config, self.trainers, self.nodes)
        self._sync.connect(self.engines)

    def generate(self, rollout_id: int) -> Rollout:
        self._manager_report = None
        return self._manager.call("generate", rollout_id)[0]

    def release_engines(self) -> None:
        """Engines that keep their memory still forget their prefix cache, which the next weights would outdate."""
        self.nodes.call("call_engines", "release" if self._releases else "flush_cache")

    def wake_trainers(self) -> None:
        self.trainers.call("wake")

    def train(self, rollout_id: int, batch: Rollout) -> tuple[list[dict[str, float]], float]:
        """Returns the metrics of each step, and the longest that a trainer took to receive its shard."""
        tickets = [batch.tickets[data_rank(self._config, rank)] for rank in range(len(self.trainers.actors))]
        results = self.trainers.call_each("train", [(rollout_id, ticket) for ticket in tickets])
        return results[0][0], max(seconds for _, seconds in results)

    def save(self, rollout_id: int, wait: bool = True) -> None:
        """The cursor comes first: a checkpoint is in force only when all of it is there."""
        self._manager.call("save", rollout_id)
        self.trainers.call("save", rollout_id, wait)

    def resume_engine_weights(self) -> None:
        if self._releases:
            self.nodes.call("call_engines", "resume", WEIGHTS)

    def sync(self, version: int) -> str | None:
        """Returns the checksum of the weights that the engines now hold."""
        return self._sync.send(version)

    def sleep_trainers(self) -> None:
        self.trainers.call("sleep")

    def resume_engine_caches(self) -> None:
        if self._releases:
            self.nodes.call("call_engines", "resume", CACHES)

    def stop_engines(self) -> None:
        self.nodes.call("stop_engines")

    def check_engines(self) -> None:
        """Raises with the end of its log if one has died."""
        if self._is_started:
            self.nodes.call("check_engines")

    def read_memory(self, rollout_id: int, phase: str) -> Reading:
        asked = self.trainers.begin("report")
        if self._manager_report is None:
            [self._manager_report] = self._manager.call("report")
        watched: list[dict[str, Watched]] = [{} for _ in self.nodes.infos]
        watched[0][rollout.NAME] = Watched(self._manager_report)
        for (name, (node, gpu)), report in zip(self.trainers.places.items(), self.trainers.wait(asked), strict=True):
            watched[node][name] = Watched(report, gpu)
        trim_heap()
        for own, info in zip(watched, self.nodes.infos, strict=True):
            if info.ray_id == ray.get_runtime_context().get_node_id():
                own["driver"] = Watched(SelfReport(os.getpid()))
        visit = phase in ("start", "generate", "resume_weights", "sync", "resume_cache")
        first, *rest = self.nodes.call_each("read", [(rollout_id, phase, own, visit) for own in watched])
        merged: dict[str, Any] = {
            part: {name: value for reading in (first, *rest) for name, value in getattr(reading, part).items()}
            for part in ("processes", "pools", "drafts")
        }
        return replace(first, **merged)


def _engine_spec(plan: Plan, sources: ModelSources) -> EngineSpec:
    config = plan.workload.config
    engine, speculation = config.engine, None
    if sources.draft_folder:
        speculation = Speculation(
            sources.draft_folder,
            engine.sglang_speculative_num_steps,
            engine.sglang_speculative_eagle_topk,
            engine.sglang_speculative_num_draft_tokens,
        )
    return EngineSpec(
        kind=engine.rollout_engine,
        model_dir=sources.hf_folder,
        device=config.device,
        dtype=config.training.dtype,
        # A resumed run must not repeat the random numbers of its start.
        seed=config.training.seed + sources.first_round * config.cluster.rollout_num_gpus,
        max_total_tokens=plan.kv_tokens,
        max_running_requests=plan.workload.running_requests,
        releases_memory=plan.workload.engines_release,
        speculation=speculation,
        sglang_options=config.sglang_options,
    )
