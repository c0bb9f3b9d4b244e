"""The shards of a parallel layout, and where ranks and engines run."""

import itertools
from dataclasses import dataclass

from slime.config.sections import ClusterConfig, Config


@dataclass(frozen=True)
class Shard:
    """Number `index` of `count` equal shards."""

    index: int = 0
    count: int = 1

    def of(self, size: int) -> range:
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)


@dataclass(frozen=True)
class ModelShard:
    """The part of a model that one rank holds."""

    layers: range
    tensor: Shard = Shard()
    experts: Shard = Shard()
    expert_tensor: Shard = Shard()


@dataclass(frozen=True)
class EnginePlace:
    node: int
    slots: range  # among the GPUs that the job has on that node


def data_rank(config: Config, rank: int) -> int:
    """Return a rank's data-parallel rank, which is the shard of a batch that it reads."""
    parallel = config.parallel
    return rank // (parallel.tensor_model_parallel_size * parallel.context_parallel_size) % config.data_parallel_size


def engine_places(cluster: ClusterConfig) -> list[EnginePlace]:
    """Colocated engines take the trainers' GPUs in order. Others take those after the trainers', then more nodes."""
    width = cluster.rollout_num_gpus_per_engine
    end = cluster.actor_num_gpus_per_node if cluster.colocate else cluster.num_gpus_per_node
    places: list[EnginePlace] = []
    for node in itertools.count():
        first = cluster.actor_num_gpus_per_node * (node < cluster.actor_num_nodes and not cluster.colocate)
        places += [EnginePlace(node, range(slot, slot + width)) for slot in range(first, end - width + 1, width)]
        if len(places) >= cluster.engine_count:
            break
    return places[: cluster.engine_count]
