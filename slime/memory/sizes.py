"""The size of each large allocation. The code that allocates and the plan that predicts both read it here."""

import math
from dataclasses import dataclass

from slime.config import Config
from slime.config.layout import ModelShard
from slime.core.units import MIB
from slime.layers.block import WEIGHT_ALIGNMENT
from slime.models import ModelSpec

_BUCKET_ALIGNMENT = 128  # elements; Megatron pads so each shard of the dense weights, a tied embedding, the experts
OPTIMIZER_PIECE = 1 << 24  # elements that are stepped at once
OPTIMIZER_SLOTS = 3
_WEIGHT_STD = 0.02  # of a usual checkpoint
_SELECTION_ROOM = 1.6  # times the expected selection, for tensors with smaller weights
_LARGEST_SELECTION = 0.375  # of a piece: its state, of 10 bytes an element, must fit in place of the gradient
DRAFT_BATCHES = 4  # the batches of a round that a draft's steps take in turn
DRAFT_STAGING_BYTES = 64 * MIB
LARGEST_GRAPH_BATCH = 256  # of an engine's CUDA graphs
USUAL_CONTEXT = 40_960  # positions: an engine's context is not cut below this, and its constants were measured at it
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int16": 2}
# For each token of a round: Python lists, arrays and transport buffers; the batch and its packed sequences.
HOST_BYTES_PER_TOKEN = 100
GPU_BYTES_PER_TOKEN = 100
PAUSED_BYTES_PER_TOKEN = 250  # of a request that a weight update holds: its JSON, as Python objects


@dataclass(frozen=True)
class Placement:
    """Which of a rank's state is not on the GPU all the time."""

    optimizer_on_host: bool = False
    reference_on_host: bool = False
    weights_sleep_on_host: bool = False  # frozen ones are then on the GPU only for training, and not for a sync
    recomputed_layers: int = 0  # of each stage, unless the flags say how to recompute
    deferred_share: float = 0.0  # of an offloaded optimizer's elements, those that have host memory for a deferred step
    selection_gpu_bytes: int = 0  # for the elements that such a step takes at once. The others wait on the host.
    keeps_logits: bool = False  # of a whole micro-batch for its backward pass, and not only those of the last chunk


@dataclass(frozen=True)
class TrainerSize:
    """The size of a rank's trained weights in elements, with the padding that aligns each."""

    dense: int
    experts: int
    shard_size: int  # of both, the most that this rank steps

    @property
    def length(self) -> int:
        return self.dense + self.experts


def trainer_size(config: Config, spec: ModelSpec, shard: ModelShard) -> TrainerSize:
    dense, experts = spec.count_trained(shard, WEIGHT_ALIGNMENT)
    if config.training.enable_mtp_training:
        mtp_dense, mtp_experts = spec.count_mtp_elements(shard, WEIGHT_ALIGNMENT)
        dense, experts = dense + mtp_dense, experts + mtp_experts
    dense += 2 * _BUCKET_ALIGNMENT
    experts += _BUCKET_ALIGNMENT if experts else 0
    tensors, expert_shards = shard.tensor.count, shard.experts.count * shard.expert_tensor.count
    stage = config.cluster.trainer_count // config.parallel.pipeline_model_parallel_size
    shard_size = dense * tensors // stage + experts * expert_shards // stage + 3 * _BUCKET_ALIGNMENT
    return TrainerSize(dense, experts, shard_size)


def draft_shard_size(parameter_count: int, world_size: int) -> int:
    """Return how many of a draft's elements each rank steps."""
    return -(-parameter_count // world_size)


def draft_batch_budget(config: Config, longest_sequence: int = 0) -> int:
    """Return the most tokens of a round, prompts included, whose hidden states a rank keeps for the draft."""
    return max(DRAFT_BATCHES * longest_sequence, 2 * config.draft.round_tokens)


def recomputation(config: Config, placement: Placement) -> tuple[str, int] | None:
    """Return Megatron's recompute method and its number of layers, or None."""
    if (training := config.training).recompute_granularity:
        return training.recompute_method, training.recompute_num_layers
    return ("block", placement.recomputed_layers) if placement.recomputed_layers else None


def drops_gradients(config: Config) -> bool:
    """Return whether gradients are released between rounds. Actor and critic take turns, so one set is enough."""
    return config.cluster.offload_train or config.algorithm.has_critic


def optimizer_dtypes(config: Config) -> dict[str, str]:
    names = {"fp32": "float32", "bf16": "bfloat16"}
    moments = {"exp_avg": names[config.optimizer.exp_avg_dtype], "exp_avg_sq": names[config.optimizer.exp_avg_sq_dtype]}
    return moments | ({"remainder": "int16"} if config.training.bf16 else {})


def state_item_bytes(config: Config) -> int:
    return sum(ITEM_BYTES[dtype] for dtype in optimizer_dtypes(config).values())


def selected_share(config: Config) -> float:
    """Estimate the share of the bfloat16 weights that a step can change, for normally distributed weights."""
    beta1, beta2 = config.optimizer.adam_beta1, config.optimizer.adam_beta2
    distance = config.optimizer.lr * math.sqrt((1 - beta1) ** 2 / (1 - beta2) + (1 - beta1) / (1 + beta1))
    # Values near w are about w / 184 apart. So all below `small` can change, and of the others `small / w`.
    small = min(1, max(1e-4, 2 * 184 * distance / _WEIGHT_STD))
    return 0.8 * small * (1 + math.log(1 / small))


def selections_fit(config: Config) -> bool:
    return _SELECTION_ROOM * selected_share(config) <= _LARGEST_SELECTION


def selection_bytes(config: Config, length: float) -> int:
    """Estimate the bytes of index and state that are selected of `length` elements."""
    return int(length * selected_share(config) * (4 + state_item_bytes(config)))


def deferred_lengths(config: Config, placement: Placement, shard_size: int) -> tuple[int, int]:
    """Return how many gradient elements a rank keeps on the host, and how many selected elements it has room for."""
    length = math.ceil(placement.deferred_share * shard_size)
    return length, math.ceil(length * min(_LARGEST_SELECTION, _SELECTION_ROOM * selected_share(config)))


def context_length(config: Config, spec: ModelSpec) -> int:
    """Return the most tokens of prompt and response together. An engine keeps a few positions for itself."""
    words = config.sglang_options.get("context_length", [])
    positions = int(words[0]) if words else spec.max_position_embeddings
    positions = min(positions, spec.max_position_embeddings) - spare_tokens(config)
    return min(positions, config.data.rollout_max_context_len or positions)


def spare_tokens(config: Config) -> int:
    engine = config.engine
    drafted = engine.sglang_speculative_num_steps * engine.sglang_speculative_eagle_topk
    return 8 + 2 * (drafted + engine.sglang_speculative_num_draft_tokens) * bool(engine.sglang_speculative_algorithm)
