"""The shards of a parallel layout, and where ranks and engines run."""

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
    """Where an engine runs: on the same slots of `node_count` nodes, from `node` on, with one server on each."""

    node: int
    slots: range  # among the GPUs that the job has on a node
    node_count: int = 1
    group: int = 0  # among `Config.for_groups`

    @property
    def nodes(self) -> range:
        return range(self.node, self.node + self.node_count)


@dataclass(frozen=True)
class EngineLayout:
    """How an engine shards its model. Each `*_size` below `ep_size` is the number of ranks that split such a block."""

    size: int = 1  # all its ranks
    dp_size: int = 1  # groups of DP attention. Each has its own requests and KV cache, and a copy of the attention.
    ep_size: int = 1
    attention_size: int = 1  # and the embedding
    mlp_size: int = 1
    expert_size: int = 1
    shared_expert_size: int = 1
    head_size: int = 1


def data_rank(config: Config, rank: int) -> int:
    """Return a rank's data-parallel rank, which is the shard of a batch that it reads."""
    parallel = config.parallel
    return rank // (parallel.tensor_model_parallel_size * parallel.context_parallel_size) % config.data_parallel_size


def engine_layout(config: Config) -> EngineLayout:
    """Return the layout that SGLang makes of the flags. The embedded engine has the whole model on each node."""
    cluster, engine = config.cluster, config.engine
    size = cluster.rollout_num_gpus_per_engine
    if not cluster.rollout_num_gpus or cluster.is_external:  # the flags then describe no engine
        return EngineLayout()
    if engine.rollout_engine == "embedded":
        return EngineLayout(size=cluster.nodes_per_engine)
    dp_size = engine.sglang_dp_size if engine.sglang_enable_dp_attention else 1
    attention_size = size // dp_size
    is_all_to_all = config.sglang_options.get("moe_a2a_backend", ["none"]) != ["none"]
    ep_size = size if is_all_to_all else engine.sglang_ep_size
    return EngineLayout(
        size,
        dp_size,
        ep_size,
        attention_size,
        mlp_size=engine.sglang_moe_dense_tp_size or size,
        expert_size=size // ep_size,
        shared_expert_size=1 if is_all_to_all else size,
        head_size=attention_size if engine.sglang_enable_dp_lm_head else size,
    )


def engine_places(cluster: ClusterConfig) -> list[EnginePlace]:
    """Colocated engines take the trainers' GPUs in order. Others take those after the trainers', then more nodes."""
    places: list[EnginePlace] = []
    node, slot, room, number = 0, _first_slot(cluster, 0), cluster.engine_gpus_per_node, 0
    for group in () if cluster.is_external else cluster.groups:
        node_count = -(-group.gpus_per_engine // room)
        width = group.gpus_per_engine // node_count
        for _ in range(group.num_gpus // group.gpus_per_engine):
            while slot + width > room:
                node, slot = node + 1, _first_slot(cluster, node + 1)
            if not group.is_placeholder:
                places.append(EnginePlace(node, range(slot, slot + width), node_count, number))
            node, slot = node + node_count - 1, slot + width
        number += not group.is_placeholder
    return places


def _first_slot(cluster: ClusterConfig, node: int) -> int:
    """Return the first of a node's slots that an engine may take."""
    return cluster.actor_num_gpus_per_node if node < cluster.actor_num_nodes and not cluster.colocate else 0
