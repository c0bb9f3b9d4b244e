"""Which part of a model each trainer holds, and where trainers and engines run."""

import itertools
from dataclasses import dataclass

from slime.config.section import flag_name
from slime.config.sections import ClusterConfig, Config, ParallelConfig
from slime.config.shape import ModelShape
from slime.core.errors import UsageError

_ALIGNED_COLUMNS = 4  # a sync is proved by sums of 8-byte words, which no cut may split


@dataclass(frozen=True)
class Cut:
    """Number `index` of `count` equal pieces."""

    index: int = 0
    count: int = 1

    def of(self, size: int) -> range:
        return range(self.index * size // self.count, (self.index + 1) * size // self.count)


@dataclass(frozen=True)
class ModelSlice:
    layers: range
    tensor: Cut = Cut()
    experts: Cut = Cut()
    expert_tensor: Cut = Cut()


@dataclass(frozen=True)
class EnginePlace:
    node: int
    slots: range  # among the GPUs that the job has on that node


def model_slice(config: Config, shape: ModelShape, rank: int) -> ModelSlice:
    """Ranks are in Megatron's order. Fastest first: tensor, context, data, pipeline; or expert tensor, expert, ..."""
    parallel = config.parallel
    stage, rank = divmod(rank, config.cluster.trainer_count // parallel.pipeline_model_parallel_size)
    tensors, experts = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
    expert_tensors = parallel.expert_tensor_parallel_size
    return ModelSlice(
        stage_layers(parallel, shape)[stage],
        Cut(rank % tensors, tensors),
        Cut(rank // expert_tensors % experts, experts),
        Cut(rank % expert_tensors, expert_tensors),
    )


def data_rank(config: Config, rank: int) -> int:
    """The shard of a batch that a trainer reads."""
    parallel = config.parallel
    return rank // (parallel.tensor_model_parallel_size * parallel.context_parallel_size) % config.data_parallel_size


def splits_sequences(parallel: ParallelConfig, shape: ModelShape) -> bool:
    """Without it, trainers that share a matrix would each send the same tokens to the experts."""
    return parallel.tensor_model_parallel_size > 1 and (parallel.sequence_parallel or shape.num_experts > 0)


def stage_layers(parallel: ParallelConfig, shape: ModelShape) -> list[range]:
    counts = [0] * parallel.pipeline_model_parallel_size
    counts[-1] = parallel.decoder_last_pipeline_num_layers or 0
    counts[0] = parallel.decoder_first_pipeline_num_layers or 0
    left, stages = shape.num_layers - sum(counts), counts.count(0)
    if (left < stages or left % stages) if stages else left:
        raise UsageError(
            f"Of the model's {shape.num_layers} layers, {left} are left for {stages} pipeline stages to share evenly. "
            "Change --pipeline-model-parallel-size, --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers."
        )
    edges = itertools.accumulate((count or left // stages for count in counts), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(edges)))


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


def check_layout(config: Config, shape: ModelShape) -> None:
    """The rules that need the model's shape."""
    training = config.training
    for layers in stage_layers(config.parallel, shape):
        if training.recompute_method == "uniform" and len(layers) % training.recompute_num_layers:
            raise UsageError(
                f"--recompute-num-layers {training.recompute_num_layers} does not divide a trainer's {len(layers)} "
                "layers. Choose a number that does, or --recompute-method block."
            )
    args, engines = vars(config.flat()), "rollout_num_gpus_per_engine"
    mlp = {"MLP width": (shape.moe_ffn_hidden_size or shape.ffn_hidden_size) // _ALIGNED_COLUMNS}
    divides = {
        "tensor_model_parallel_size": {"key and value heads": shape.num_query_groups},
        engines: {"query heads": shape.num_attention_heads} | mlp,
    }
    if shape.num_experts:
        divides |= {"expert_model_parallel_size": {"experts": shape.num_experts}, "expert_tensor_parallel_size": mlp}
    else:
        divides["tensor_model_parallel_size"] |= mlp
        for name, unset in ("expert_model_parallel_size", 1), ("use_rollout_routing_replay", False):
            if args[name] != unset:
                raise UsageError(f"{flag_name(name)} is for a mixture of experts, and this is none. Leave it out.")
    if args[engines] % shape.num_query_groups:  # an engine with more GPUs than such heads copies them
        divides[engines]["key and value heads"] = shape.num_query_groups
    for name, sizes in divides.items():
        for what, size in sizes.items():
            if size % args[name]:
                raise UsageError(
                    f"{flag_name(name)} {args[name]} does not divide the model's {what} evenly. "
                    f"Use a divisor of {size}."
                )
