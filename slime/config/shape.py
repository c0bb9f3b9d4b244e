"""A model's dimensions, from its `config.json` or from shape flags."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slime.config.families import families
from slime.config.section import flag_name
from slime.config.sections import ModelConfig
from slime.core.errors import UsageError
from slime.core.units import round_up

_DIMENSIONS = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "vocab_size")
_SWITCHES = ("add_qkv_bias", "qk_layernorm", "untie_embeddings_and_output_weights", "use_rope_scaling")


@dataclass(frozen=True)
class RopeScaling:
    """Llama 3's scaling of the rotary frequencies."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class ModelShape:
    """Fields are named after Megatron's flags."""

    num_layers: int
    hidden_size: int
    ffn_hidden_size: int
    num_attention_heads: int
    num_query_groups: int
    kv_channels: int
    vocab_size: int
    norm_epsilon: float
    rotary_base: float
    max_position_embeddings: int
    add_qkv_bias: bool
    qk_layernorm: bool
    untie_embeddings_and_output_weights: bool
    rope_scaling: RopeScaling | None = None
    num_experts: int = 0
    moe_router_topk: int = 0
    moe_ffn_hidden_size: int = 0
    normalizes_topk: bool = True  # the weights of a token's experts add up to 1
    has_value_head: bool = False  # a critic's, in place of the output layer

    @property
    def use_rope_scaling(self) -> bool:
        return self.rope_scaling is not None

    @property
    def rotary_scaling_factor(self) -> float:
        return self.rope_scaling.factor if self.rope_scaling else 1.0

    def as_critic(self) -> "ModelShape":
        return replace(self, has_value_head=True, untie_embeddings_and_output_weights=True)

    def padded_vocab_size(self, tensor_ranks: int = 1) -> int:
        return round_up(self.vocab_size, 128 * tensor_ranks)

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.kv_channels

    @property
    def kv_width(self) -> int:
        return self.num_query_groups * self.kv_channels

    @property
    def active_ffn_size(self) -> int:
        """The width of all the MLPs that one token passes in a layer."""
        return self.moe_router_topk * self.moe_ffn_hidden_size or self.ffn_hidden_size

    def layer_matrix_parameters(self, ffn_size: int) -> int:
        return self.hidden_size * (2 * self.query_width + 2 * self.kv_width + 3 * ffn_size + self.num_experts)

    @property
    def parameter_count(self) -> int:
        """As the trainer holds them, with the vocabulary padded."""
        ffn_size = self.num_experts * self.moe_ffn_hidden_size or self.ffn_hidden_size
        layer = self.layer_matrix_parameters(ffn_size) + 2 * self.hidden_size
        layer += self.add_qkv_bias * (self.query_width + 2 * self.kv_width) + self.qk_layernorm * 2 * self.kv_channels
        embeddings = (1 + self.untie_embeddings_and_output_weights) * self.padded_vocab_size() * self.hidden_size
        return self.num_layers * layer + embeddings + self.hidden_size

    def forward_flops(self, length: int) -> int:
        """Of one causal sequence, output layer included."""
        matrices = self.num_layers * self.layer_matrix_parameters(self.active_ffn_size)
        matrices += self.vocab_size * self.hidden_size
        return 2 * length * (matrices + self.num_layers * length * self.query_width)


def read_hf_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        raise UsageError(f"{folder} has no config.json. Name a Hugging Face model folder.") from None
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path}: {error}. Download the model again.") from None
    if not isinstance(config, dict):
        raise UsageError(f"{path} does not hold a JSON object. Download the model again.")
    return config


def shape_from_hf(folder: Path) -> ModelShape:
    config, path = read_hf_config(folder), folder / "config.json"
    kind = str(config.get("model_type"))
    if not (family := families().get(kind)):
        raise UsageError(f"{path} describes a '{kind}' model. The supported types are {', '.join(families())}.")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config", "mlp_only_layers"):
        if config.get(key):
            raise UsageError(f"{path} sets {key}, which the trainer does not support. Use a model without it.")
    if config.get("hidden_act", "silu") != "silu":
        raise UsageError(f"{path} sets hidden_act to {config['hidden_act']}; the trainer supports only silu.")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    try:
        heads = config["num_attention_heads"]
        return ModelShape(
            num_layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            ffn_hidden_size=config["intermediate_size"],
            num_attention_heads=heads,
            num_query_groups=config.get("num_key_value_heads") or heads,
            kv_channels=config.get("head_dim") or family.default_head_dim or config["hidden_size"] // heads,
            vocab_size=config["vocab_size"],
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            rotary_base=float(rope.get("rope_theta") or config.get("rope_theta", 10000)),
            max_position_embeddings=config["max_position_embeddings"],
            untie_embeddings_and_output_weights=not config.get("tie_word_embeddings", False),
            rope_scaling=_rope_scaling(rope, path),
            add_qkv_bias=family.add_qkv_bias,
            qk_layernorm=family.qk_layernorm,
            **(_experts(config, path) if family.has_experts else {}),
        )
    except KeyError as error:
        raise UsageError(f"{path} lacks {error}. Download the model again.") from None


def shape_from_flags(flags: ModelConfig) -> ModelShape:
    """With Megatron's defaults for what is not given."""
    given = flags.model_dump()
    if missing := [flag_name(name) for name in _DIMENSIONS if given[name] is None]:
        raise UsageError(f"The model's shape is unknown. Give --hf-checkpoint, or add {', '.join(missing)}.")
    heads = given["num_attention_heads"]
    return ModelShape(
        **{name: given[name] for name in (*_DIMENSIONS, *_SWITCHES) if name != "use_rope_scaling"},
        num_query_groups=(flags.num_query_groups or 1) if flags.group_query_attention else heads,
        kv_channels=flags.kv_channels or given["hidden_size"] // heads,
        norm_epsilon=flags.norm_epsilon or 1e-5,
        rotary_base=flags.rotary_base or 10000.0,
        max_position_embeddings=flags.max_position_embeddings or 32768,
        rope_scaling=RopeScaling(flags.rotary_scaling_factor or 8.0) if flags.use_rope_scaling else None,
        num_experts=flags.num_experts or 0,
        moe_router_topk=(flags.moe_router_topk or 2) if flags.num_experts else 0,
        moe_ffn_hidden_size=(flags.moe_ffn_hidden_size or given["ffn_hidden_size"]) if flags.num_experts else 0,
    )


def checked_shape(flags: ModelConfig, folder: Path) -> ModelShape:
    """The shape in `folder`, with which every given flag must agree."""
    shape = shape_from_hf(folder)
    given = flags.model_dump(exclude_unset=True, exclude={"group_query_attention"})
    if all(name in given for name in _DIMENSIONS):
        given = dict.fromkeys(_SWITCHES, False) | given  # in a full description, a missing switch means "off"
    conflicts = [
        f"  {flag_name(name)}: the flags say {value}, config.json says {getattr(shape, name)}"
        for name, value in given.items()
        if value != getattr(shape, name)
    ]
    if conflicts:
        mend = "Leave the shape flags out, since config.json is enough, or correct them."
        raise UsageError("\n".join([f"The shape flags disagree with {folder / 'config.json'}:", *conflicts, mend]))
    return shape


def _experts(config: dict[str, Any], path: Path) -> dict[str, Any]:
    if config.get("decoder_sparse_step", 1) != 1:
        raise UsageError(f"{path} sets decoder_sparse_step; the trainer needs experts in all layers or in none.")
    return {
        "num_experts": config.get("num_local_experts") or config["num_experts"],
        "moe_router_topk": config["num_experts_per_tok"],
        "moe_ffn_hidden_size": config["moe_intermediate_size"],
        "normalizes_topk": config.get("norm_topk_prob", False),
    }


def _rope_scaling(rope: dict[str, Any], path: Path) -> RopeScaling | None:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "default":
        return None
    if kind != "llama3":
        raise UsageError(f"{path} asks for '{kind}' rotary scaling; the trainer supports none, or llama3.")
    return RopeScaling(**{name: rope[name] for name in RopeScaling.__dataclass_fields__})
