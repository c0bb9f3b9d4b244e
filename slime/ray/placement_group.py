"""Reserves the nodes of a job, and starts actors on them."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slime.config import Config
from slime.config.hardware import bus_position
from slime.config.layout import engine_places
from slime.config.sections import ClusterConfig
from slime.core import heartbeat
from slime.core.errors import RunError, UsageError
from slime.core.preemption import outlive_signals
from slime.observability.run_folder import send_output_to
from slime.ray.cluster import worker_environment
from slime.ray.watchdog import Watchdog, heartbeat_path

_ACTOR_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # so that CUDA and NVML mean the same GPU by a number
    "MALLOC_ARENA_MAX": "1",  # glibc trims only its main heap fully, and memory has to be flat from round to round
}


def sees_only(gpu: str | None) -> dict[str, str]:
    """Return the environment that shows one GPU, or none, to an actor that reserves no GPU in Ray."""
    return {"CUDA_VISIBLE_DEVICES": gpu or "", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def slots_by_node(cluster: ClusterConfig) -> list[int]:
    """Return how many GPUs the job takes on each of its nodes. The trainers' nodes come first."""
    slots = dict.fromkeys(range(cluster.actor_num_nodes), cluster.actor_num_gpus_per_node)
    for place in engine_places(cluster):
        for node in place.nodes:
            slots[node] = max(slots.get(node, 0), place.slots.stop)
    return [slots.get(node, 0) for node in range(max(slots) + 1)]  # a node may have only placeholders


def gpus_of_slots(granted: Iterable[int | str], slots: int) -> list[str]:
    """Map each slot to one of the GPUs that Ray granted. They are fewer if CUDA_VISIBLE_DEVICES names one twice."""
    gpus = sorted(map(str, granted), key=bus_position)
    return [gpus[slot * len(gpus) // slots] for slot in range(slots)]


@dataclass(frozen=True)
class ActorContext:
    """An actor's name, with the driver's working folder and the run's log folder, which it adopts as it starts."""

    name: str
    job_id: str
    folder: Path
    logs: Path

    def enter(self) -> None:
        """Change to the driver's folder, send this process's output to its log, and start its heartbeat."""
        outlive_signals()
        heartbeat.start(heartbeat_path(self.job_id, self.name))
        if self.folder.is_dir():
            os.chdir(self.folder)
        send_output_to(self.logs / f"{self.name}.log")


class Nodes:
    """The job's placement group, with one bundle for each node.

    Trainers and engines share GPUs, so the node's actor reserves them for all.
    """

    def __init__(self, config: Config, logs: Path) -> None:
        cluster = config.cluster
        self.gpus = [slots if config.device == "cuda" else 0 for slots in slots_by_node(cluster)]
        self._check_cluster(config)
        self._actors: list[Any] = []
        bundles = [{"GPU": count} if count else {"CPU": 0.01} for count in self.gpus]
        self._group = placement_group(bundles, strategy="STRICT_SPREAD")
        minutes = cluster.distributed_timeout_minutes
        # Ray would give up a NIXL transfer after 60 s, whatever its reader's timeout.
        self._deadlines = {"RAY_rdt_fetch_fail_timeout_milliseconds": str(int(60_000 * max(minutes, 1)))}
        self.watchdog = Watchdog(self._group.id.hex(), logs, max(60 * minutes, config.hang_seconds), 60 * minutes)
        if not self._group.wait(60 * minutes):
            self.close()
            raise RunError(f"The nodes did not come free within {minutes:g} minutes. End the jobs that hold them.")

    def start(
        self, actor: type, name: str, node: int, *arguments: Any, env: dict[str, str] | None = None, **options: Any
    ) -> Any:
        """Start an actor on a node, with the `ActorContext` as its first argument, and return its Ray handle."""
        place = {
            "num_cpus": 0,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, node),
            "enable_task_events": False,  # Ray would keep a record of each call
        }
        self.watchdog.watch(name, place | {"runtime_env": worker_environment(), "max_retries": 0})
        variables = worker_environment()["env_vars"] | _ACTOR_ENVIRONMENT | self._deadlines | (env or {})
        remote = ray.remote(runtime_env={"env_vars": variables}, **place, **options)
        context = ActorContext(name, self._group.id.hex(), Path.cwd(), self.watchdog.logs)
        self._actors.append(remote(actor).remote(context, *arguments))
        return self._actors[-1]

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self._group)

    def _check_cluster(self, config: Config) -> None:
        gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        pairs = zip(sorted(self.gpus, reverse=True), sorted(gpus, reverse=True), strict=False)
        if len(gpus) < len(self.gpus) or any(needed > there for needed, there in pairs):
            raise UsageError(
                f"The job needs {len(self.gpus)} node(s) with {self.gpus} GPUs, and the cluster has {len(gpus)} with "
                f"{gpus}. Change --actor-num-nodes, --actor-num-gpus-per-node, --rollout-num-gpus or "
                "--num-gpus-per-node."
            )
        if any(gpus) and config.device == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            raise UsageError(
                "The cluster has GPUs, but this process sees none, so it cannot plan for them. Start it on a node "
                "with GPUs and a CUDA build of torch, or set CUDA_VISIBLE_DEVICES='' to train on CPUs."
            )
