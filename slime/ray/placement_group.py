"""Reserves the nodes of a job, and starts actors on them."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slime.config import Config
from slime.config.hardware import bus_position
from slime.config.layout import engine_places
from slime.config.sections import ClusterConfig
from slime.core import heartbeat
from slime.core.errors import RunError, UsageError
from slime.core.preemption import outlive_signals
from slime.observability.run_folder import send_output_to
from slime.ray.cluster import running_cluster_address, worker_environment, working_nodes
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


def gpus_by_node(config: Config) -> list[int]:
    return [slots if config.device == "cuda" else 0 for slots in slots_by_node(config.cluster)]


def reserve(config: Config) -> PlacementGroup:
    """Reserve a bundle on each node of the job. Wait for nodes that are busy, or that a cluster has yet to add."""
    has_gpus = any(node["Resources"].get("GPU") for node in working_nodes())
    if has_gpus and config.device == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        raise UsageError(
            "The cluster has GPUs, but this job was planned without. Install a CUDA build of torch, or set "
            "CUDA_VISIBLE_DEVICES='' to train on CPUs."
        )
    return _placed(gpus_by_node(config), config.cluster.distributed_timeout_minutes)


def wait_for_nodes(gpus: list[int], minutes: float) -> None:
    """Return once the cluster has nodes with at least these numbers of GPUs, whether or not they are free."""
    if _shortage(gpus):
        remove_placement_group(_placed(gpus, minutes))


def _placed(gpus: list[int], minutes: float) -> PlacementGroup:
    shortage = _shortage(gpus)
    fix = "Change --actor-num-nodes, --actor-num-gpus-per-node, --rollout-num-gpus or --num-gpus-per-node."
    if shortage and running_cluster_address() is None:  # a private cluster never grows
        raise UsageError(f"{shortage} {fix}")
    if shortage:
        print(f"{shortage} Waiting up to {minutes:g} minutes for more.", file=sys.stderr, flush=True)
    bundles = [{"GPU": count} if count else {"CPU": 0.01} for count in gpus]
    group = placement_group(bundles, strategy="STRICT_SPREAD")  # an autoscaler adds nodes for one that is pending
    try:
        if group.wait(60 * minutes):
            return group
        if shortage := _shortage(gpus):
            raise UsageError(f"{shortage} {fix} If nodes are only slow to start, raise --distributed-timeout-minutes.")
        raise RunError(f"The nodes did not come free within {minutes:g} minutes. End the jobs that hold them.")
    except BaseException:
        remove_placement_group(group)
        raise


def _shortage(needed: list[int]) -> str | None:
    """Return what the cluster's nodes lack for the job, even if all were free."""
    there = [int(node["Resources"].get("GPU", 0)) for node in working_nodes()]
    pairs = zip(sorted(needed, reverse=True), sorted(there, reverse=True), strict=False)
    if len(there) >= len(needed) and all(wanted <= count for wanted, count in pairs):
        return None
    if not any(needed):
        return f"The job needs {len(needed)} node(s), and the cluster has {len(there)} to run on."
    return f"The job needs {len(needed)} node(s) with {needed} GPUs, and the cluster has {len(there)} with {there}."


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

    def __init__(self, config: Config, logs: Path, group: PlacementGroup | None = None) -> None:
        cluster = config.cluster
        self.gpus, self._group = gpus_by_node(config), group or reserve(config)
        self._actors: list[Any] = []
        minutes = cluster.distributed_timeout_minutes
        # Ray would give up a NIXL transfer after 60 s, whatever its reader's timeout.
        self._deadlines = {"RAY_rdt_fetch_fail_timeout_milliseconds": str(int(60_000 * max(minutes, 1)))}
        self.watchdog = Watchdog(self._group.id.hex(), logs, max(60 * minutes, config.hang_seconds), 60 * minutes)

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
