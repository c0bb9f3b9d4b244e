"""All the actors of a run, and the operations on them that the training loop calls."""

import contextlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.config.layout import data_rank
from slime.core.errors import RunError
from slime.engines.client import CACHES, WEIGHTS
from slime.memory.heap import trim_heap
from slime.memory.monitor import Watched
from slime.memory.plan import Plan
from slime.memory.snapshot import SelfReport, Snapshot
from slime.ray import rollout
from slime.ray.actor_group import NodeGroup, TrainerGroup
from slime.ray.calls import wait_for_any
from slime.ray.engine_group import EngineGroup
from slime.ray.placement_group import Nodes
from slime.ray.rollout import Evaluation, Prompts, Rollout
from slime.ray.rollout_client import RolloutClient
from slime.ray.sync import WeightSync
from slime.ray.watchdog import ActorDied
from slime.weight_sync.rpc import Role

_CLOSING_SECONDS, _ANSWER_SECONDS, _DEATH_SECONDS = 10, 15, 3
# After these phases the engines are idle and have their weights.
_ENGINES_AT_REST = (
    "start",
    "generate",
    "prefetch",
    "evaluate",
    "resume_weights",
    "sync_draft",
    "sync",
    "resume_cache",
)


class Job(contextlib.AbstractContextManager["Job"]):
    """Owns the placement group and its actors. Call `load_prompts` and then `start` before any other method."""

    def __init__(self, config: Config, sources: ModelSources, logs: Path, group: PlacementGroup | None = None) -> None:
        self._config, self.sources = config, sources
        self._reserved = Nodes(config, logs, group)
        self.watchdog = self._reserved.watchdog
        self._is_started = False
        self._is_producing = False  # whether a continuous rollout may have requests in the engines
        self._collected: tuple[int, Rollout] | None = None

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if self._is_started:  # engines and router would follow their actors in any case, but a moment later
                stopping = [*self.nodes.begin("stop_engines").values(), *self._rollouts.begin("close_router").values()]
                ray.wait(stopping, num_returns=len(stopping), timeout=_CLOSING_SECONDS)
            if isinstance(error, ActorDied) and self._config.faults.use_fault_tolerance:  # a new job needs their GPUs
                self.watchdog.kill_all()
        finally:
            self._reserved.close()

    def load_prompts(self) -> Prompts:
        """Create all actors and load the prompts. The trainers do their imports meanwhile."""
        self._rollouts = RolloutClient(self._config, self.sources, self._reserved)
        loading = self._rollouts.begin("load_prompts")
        self.nodes = NodeGroup(self._config, self._reserved)
        self.trainers = TrainerGroup(self._config, self.sources, self._reserved, self.nodes)
        self._sync = WeightSync(self._config, self.trainers, self.nodes)
        self._rollouts.call("open_router", self.nodes.host(0))
        return self._rollouts.wait(loading)[0]

    def start(self, plan: Plan) -> list[str]:
        """Start the engines while the trainers allocate CPU memory. Return the notices for the user."""
        self.engines = EngineGroup(plan, self.sources, self.nodes)
        self.trainers.prepare(plan)
        self.engines.wait_until_ready()
        self._is_started = True
        return self._connect_rollouts()

    def build_trainers(self, rounds: int) -> None:
        self.trainers.call("build", rounds)

    def connect_trainers(self) -> None:
        """Connect the trainers, which must be awake, to the engines for weight sync."""
        self._sync.connect(self.engines.addresses_by_node() if self.trainers.actors else [])

    def begin_rollout(self, rollout_id: int) -> None:
        """Start generating a rollout, without waiting for it."""
        self._is_producing = self._config.is_continuous
        self.engines.call("set_serving", True)
        self._rollouts.start("generate", rollout_id)

    def collect_rollout(self, rollout_id: int) -> Rollout:
        """Wait for a rollout and return it. Start it first, unless it is under way or done."""
        if not self._collected or self._collected[0] != rollout_id:
            if not self._rollouts.is_busy:
                self.begin_rollout(rollout_id)
            self._collected = rollout_id, self._rollouts.finish(self._check_processes)
            if self._config.checkpoint.save:
                with self.watchdog.preemptible():  # a continuous rollout's reward may hold the GIL
                    self._rollouts.keep_cursor(rollout_id)
            if self._config.generates_while_training or self._config.rollout.debug_rollout_only:
                self.engines.call("set_serving", self._is_producing)
            else:
                self.pause_generation()
        return self._collected[1]

    def evaluate(self, rollout_id: int) -> Evaluation:
        self.engines.call("set_serving", True)
        self._rollouts.start("evaluate", rollout_id)
        evaluation = self._rollouts.finish(self._check_processes)
        self.engines.call("set_serving", self._is_producing)
        return evaluation

    def pause_generation(self) -> None:
        """Leave the engines idle. The requests of a continuous rollout wait in the rollout manager."""
        self.engines.call("set_serving", False)
        if self._is_producing:
            with self.watchdog.preemptible():  # it waits for the requests that cannot be continued
                self._rollouts.pause()
            self._is_producing = False

    def resume_generation(self, weight_version: int) -> None:
        """Let a continuous rollout go on, with the weights that the engines have just been given."""
        if self._config.is_continuous:
            self._is_producing = True
            self.engines.call("set_serving", True)
            self._rollouts.call("resume", weight_version)

    def release_engines(self) -> None:
        if self._is_producing:
            self.pause_generation()
        self.engines.call("release")

    def wake_trainers(self, for_training: bool = False) -> None:
        """Bring the trainers' state back to the GPUs. With `for_training`, the weights may be missing until `train`."""
        self.trainers.call("wake", for_training)

    def train(self, rollout_id: int, batch: Rollout) -> tuple[list[dict[str, float]], float]:
        """Train on a rollout. Return the metric records, and the longest time that a rank took to receive its shard."""
        handles = [batch.handles[data_rank(self._config, rank)] for rank in range(len(self.trainers.actors))]
        results = self.trainers.call_each("train", [(rollout_id, handle) for handle in handles])
        return results[0][0], max(seconds for _, seconds in results)

    def save(self, rollout_id: int, wait: bool = True) -> list[str]:
        """Save the data cursor and then the checkpoint, which counts only once all of it is there. Return warnings."""
        [warnings] = self._rollouts.call("save", rollout_id)
        self.trainers.call("save", rollout_id, wait)
        return warnings

    def save_after_failure(self, rollout_id: int) -> list[str]:
        """Save like `save`, even without the rollout manager. Raise unless all ranks hold exactly that round."""
        calls = self.trainers.begin("return_to_round", rollout_id)
        busy = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_ANSWER_SECONDS)[1]
        if not all(self.trainers.wait({name: call for name, call in calls.items() if call not in busy})):
            raise RunError("the trainers have begun the optimizer steps of the next round.")
        if busy:  # as in a collective that a failed rank has left
            raise RunError(f"{next(name for name, call in calls.items() if call in busy)} does not answer.")
        warnings = self._rollouts.save_kept_cursor(rollout_id, self._config.is_async)
        self.trainers.call("save", rollout_id, True)
        return warnings

    def finish_saving(self) -> None:
        """Wait until one rank reports how the async save ended. After a failure, others may hang in a collective."""
        calls = self.trainers.begin("finish_saving")
        name = wait_for_any(calls, self.watchdog.deadline())
        self.trainers.wait({name: calls[name]})

    def resume_engine_weights(self) -> None:
        self.engines.call("resume", WEIGHTS)

    def sync(self, version: int, role: Role = "target") -> str | None:
        """Send the policy's or the draft's weights to the engines. Return the checksum of what they now hold."""
        return self._sync.send(version, role)

    def take_sync_warnings(self) -> list[str]:
        return self._sync.take_warnings()

    def sleep_trainers(self) -> None:
        self.trainers.call("sleep")

    def resume_engine_caches(self) -> None:
        self.engines.call("resume", CACHES)

    def replace_engines(self, names: list[str]) -> None:
        """Restart the named engines. This leaves all engines idle and released and the trainers awake, for a sync."""
        with self.watchdog.preemptible():
            self._rollouts.interrupt()
        self.pause_generation()
        self.sleep_trainers()  # an engine starts with all its memory
        with self.watchdog.preemptible():
            self.engines.replace(names)
        self.engines.call("abort_requests")
        self._connect_rollouts()
        self.release_engines()
        self.wake_trainers()
        self.connect_trainers()

    def check_actors(self) -> None:
        """Raise ActorDied if an actor has died. Those that are busy are not waited for."""
        groups = self._rollouts, self.trainers, self.nodes
        calls = {name: call for group in groups for name, call in group.begin("__ray_ready__").items()}
        answered = ray.wait(list(calls.values()), num_returns=len(calls), timeout=_DEATH_SECONDS)[0]
        self.nodes.wait({name: call for name, call in calls.items() if call in answered})

    def read_memory(self, rollout_id: int, phase: str) -> Snapshot:
        """Take a memory snapshot of all processes on all nodes."""
        asked = self.trainers.begin("report")
        watched: list[dict[str, Watched]] = [{} for _ in self.nodes.infos]
        watched[0][rollout.NAME] = Watched(self._rollouts.report())
        for (name, (node, gpu)), report in zip(self.trainers.places.items(), self.trainers.wait(asked), strict=True):
            watched[node][name] = Watched(report, gpu)
        trim_heap()
        for own, info in zip(watched, self.nodes.infos, strict=True):
            if info.ray_id == ray.get_runtime_context().get_node_id():
                own["driver"] = Watched(SelfReport(os.getpid()))
        drafts = self.engines.inspect() if phase in _ENGINES_AT_REST and not self._is_producing else {}
        allocated = self.engines.allocated
        first, *rest = self.nodes.call_each("read", [(rollout_id, phase, own, allocated) for own in watched])
        merged: dict[str, Any] = {
            part: {name: value for snapshot in (first, *rest) for name, value in getattr(snapshot, part).items()}
            for part in ("processes", "pools")
        }
        generating = (rollout.NAME, *(name for parts in self.engines.parts.values() for name in parts))
        busy = generating if self._rollouts.is_busy or self._is_producing else ()
        return replace(first, **merged, drafts=drafts, busy=busy)

    def _connect_rollouts(self) -> list[str]:
        return self._rollouts.call("connect", self.engines.addresses_by_model())[0]

    def _check_processes(self) -> None:
        self.trainers.call("__ray_ready__")
        self.engines.check_alive()
