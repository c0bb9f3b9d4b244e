"""Reserves the nodes of a job, and starts actors on them."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from slime.config import Config
from slime.core.errors import RunError, UsageError
from slime.observability.run_folder import send_output_to
from slime.ray.cluster import worker_environment

_ACTOR_ENVIRONMENT = {
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # so that CUDA and NVML mean the same card by a number
    "MALLOC_ARENA_MAX": "1",  # glibc trims only its main heap fully, and memory has to be flat from round to round
}


def sees_only(gpu: str | None) -> dict[str, str]:
    """The environment of an actor that reserves no card itself."""
    return {"CUDA_VISIBLE_DEVICES": gpu or "", "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


@dataclass(frozen=True)
class Workplace:
    """Makes an actor's process see paths as the driver does, and keeps its output off the terminal."""

    folder: Path
    logs: Path

    def enter(self, name: str) -> None:
        if self.folder.is_dir():
            os.chdir(self.folder)
        send_output_to(self.logs / f"{name}.log")


class Nodes:
    """One bundle for each node. Trainers and engines share cards, so the node's actor holds them for all."""

    def __init__(self, config: Config, logs: Path) -> None:
        cluster = config.cluster
        self.count, self.workplace = cluster.actor_num_nodes, Workplace(Path.cwd(), logs)
        self.gpus_each = cluster.actor_num_gpus_per_node + (0 if cluster.colocate else cluster.rollout_num_gpus)
        self.gpus_each *= config.device == "cuda"
        self._check_cluster(config)
        self._actors: list[Any] = []
        bundle = {"GPU": self.gpus_each} if self.gpus_each else {"CPU": 0.01}
        self._group = placement_group([bundle] * self.count, strategy="STRICT_SPREAD")
        minutes = cluster.distributed_timeout_minutes
        if not self._group.wait(60 * minutes):
            self.close()
            raise RunError(f"The nodes did not come free within {minutes:g} minutes. End the jobs that hold them.")

    def start(self, actor: type, node: int, *arguments: Any, env: dict[str, str] | None = None, **options: Any) -> Any:
        variables = worker_environment()["env_vars"] | _ACTOR_ENVIRONMENT | (env or {})
        remote = ray.remote(
            num_cpus=0,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, node),
            runtime_env={"env_vars": variables},
            enable_task_events=False,  # Ray would keep a record of each call
            **options,
        )
        self._actors.append(remote(actor).remote(self.workplace, *arguments))
        return self._actors[-1]

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self._group)

    def _check_cluster(self, config: Config) -> None:
        gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        if sum(count >= self.gpus_each for count in gpus) < self.count:
            raise UsageError(
                f"The job needs {self.count} node(s) with {self.gpus_each} GPU(s) each, and the cluster's nodes have "
                f"{gpus}. Lower --actor-num-nodes, --actor-num-gpus-per-node or --rollout-num-gpus."
            )
        if any(gpus) and config.device == "cpu" and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            raise UsageError(
                "The cluster has GPUs, but this process sees none, so it cannot plan for them. Start it on a node "
                "with GPUs and a CUDA build of torch, or set CUDA_VISIBLE_DEVICES='' to train on CPUs."
            )
