"""The size of each large allocation. The code that allocates and the plan that predicts both read it here."""

from dataclasses import dataclass

from slime.config import Config, ModelShape
from slime.config.layout import ModelSlice
from slime.core.units import MIB

WEIGHT_ALIGNMENT = 64  # elements; Megatron aligns each parameter so
_BUCKET_ALIGNMENT = 128  # and each trainer's share of the dense weights, a tied table and the experts
OPTIMIZER_PIECE = 1 << 24  # elements that are stepped at once
OPTIMIZER_SLOTS = 3
DRAFT_LESSONS = 4  # the parts of a round that a draft's steps take in turn
DRAFT_STAGING_BYTES = 64 * MIB
LARGEST_GRAPH_BATCH = 256  # of an engine's CUDA graphs
ITEM_BYTES = {"float32": 4, "bfloat16": 2, "int16": 2}
# For each token of a round: Python lists, arrays and transport buffers; the batch and its packed rows.
HOST_BYTES_PER_TOKEN = 100
CARD_BYTES_PER_TOKEN = 100


@dataclass(frozen=True)
class Placement:
    """Which of a trainer's state is not on the card all the time."""

    optimizer_on_host: bool = False
    reference_on_host: bool = False
    weights_sleep_on_host: bool = False
    recomputed_layers: int = 0  # of each stage, unless the flags say how to recompute


@dataclass(frozen=True)
class TrainerSize:
    """In elements, with room to align each weight."""

    dense: int
    experts: int
    share: int  # of both, the most that this trainer steps

    @property
    def length(self) -> int:
        return self.dense + self.experts


def trainer_size(config: Config, shape: ModelShape, held: ModelSlice) -> TrainerSize:
    hidden, layers, tensors = shape.hidden_size, len(held.layers), held.tensor.count
    is_first, is_last = held.layers.start == 0, held.layers.stop == shape.num_layers
    has_head = is_last and not shape.has_value_head and (shape.untie_embeddings_and_output_weights or not is_first)
    tables = is_first + has_head
    cut = hidden * (2 * shape.query_width + 2 * shape.kv_width + 3 * shape.ffn_hidden_size * (not shape.num_experts))
    cut += shape.add_qkv_bias * (shape.query_width + 2 * shape.kv_width)
    uncut = hidden * (2 + shape.num_experts) + shape.qk_layernorm * 2 * shape.kv_channels + 10 * WEIGHT_ALIGNMENT
    dense = (layers * cut + tables * shape.padded_vocab_size(tensors) * hidden) // tensors + layers * uncut
    dense += 2 * hidden + 3 * WEIGHT_ALIGNMENT
    expert_cuts = held.experts.count * held.expert_tensor.count
    expert = 3 * hidden * shape.moe_ffn_hidden_size * shape.num_experts // expert_cuts
    experts = layers * (expert + 2 * WEIGHT_ALIGNMENT * bool(expert))
    stage = config.cluster.trainer_count // config.parallel.pipeline_model_parallel_size
    share = dense * tensors // stage + experts * expert_cuts // stage + 3 * _BUCKET_ALIGNMENT
    return TrainerSize(dense, experts, share)


def draft_share(parameter_count: int, trainers: int) -> int:
    """The elements of a draft that each trainer steps."""
    return -(-parameter_count // trainers)


def lesson_tokens(config: Config, longest_row: int = 0) -> int:
    """The most tokens of a round, prompts included, whose features a trainer keeps for the draft."""
    return max(DRAFT_LESSONS * longest_row, 2 * config.draft.round_tokens)


def recomputation(config: Config, placement: Placement) -> tuple[str, int] | None:
    """Megatron's method, and its number of layers."""
    if (training := config.training).recompute_granularity:
        return training.recompute_method, training.recompute_num_layers
    return ("block", placement.recomputed_layers) if placement.recomputed_layers else None


def drops_gradients(config: Config) -> bool:
    """Between rounds. Actor and critic take turns, so one set is enough."""
    return config.cluster.offload_train or config.algorithm.has_critic


def optimizer_dtypes(config: Config) -> dict[str, str]:
    names = {"fp32": "float32", "bf16": "bfloat16"}
    moments = {"exp_avg": names[config.optimizer.exp_avg_dtype], "exp_avg_sq": names[config.optimizer.exp_avg_sq_dtype]}
    return moments | ({"remainder": "int16"} if config.training.bf16 else {})


def context_length(config: Config, shape: ModelShape) -> int:
    """Most tokens of prompt and response together. An engine keeps a few positions for itself."""
    words = config.sglang_options.get("context_length", [])
    positions = int(words[0]) if words and words[0].isdecimal() else shape.max_position_embeddings
    positions = min(positions, shape.max_position_embeddings) - spare_tokens(config)
    return min(positions, config.data.rollout_max_context_len or positions)


def spare_tokens(config: Config) -> int:
    engine = config.engine
    drafted = engine.sglang_speculative_num_steps * engine.sglang_speculative_eagle_topk
    return 8 + 2 * (drafted + engine.sglang_speculative_num_draft_tokens) * bool(engine.sglang_speculative_algorithm)
