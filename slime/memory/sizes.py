"""The size of each large allocation. The code that allocates and the plan that predicts both read it here."""

from dataclasses import dataclass

from slime.config import Config, ModelShape
from slime.core.units import round_up

WEIGHT_ALIGNMENT = 64  # elements; Megatron aligns each parameter so
OPTIMIZER_PIECE = 1 << 24  # elements that are stepped at once
OPTIMIZER_SLOTS = 3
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


def flat_length(shape: ModelShape) -> int:
    """Elements of a buffer for all weights, with room to align each."""
    most_tensors = 10 * shape.num_layers + 3
    return shape.parameter_count + WEIGHT_ALIGNMENT * most_tensors


def share_length(shape: ModelShape, trainers: int) -> int:
    """Most elements of that buffer that fall to one trainer."""
    return round_up(flat_length(shape), 128 * trainers) // trainers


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
