"""Megatron's shape flags. With a `config.json` they are only checked against it; `slime plan` can also run on them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from slime.config.section import flag_name
from slime.config.sections import ModelConfig
from slime.core.errors import UsageError
from slime.layers import (
    MLP,
    Attention,
    DecoderLayer,
    Embedding,
    Llama3Scaling,
    LMHead,
    MoE,
    RMSNorm,
    RoPE,
    SharedExpert,
    YaRN,
)
from slime.models.registry import load_spec, model_families
from slime.models.spec import ModelSpec

_DIMENSIONS = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "vocab_size")
_SWITCHES = [name for name, option in ModelConfig.model_fields.items() if option.annotation is bool]


def check_spec_flag(flags: ModelConfig) -> None:
    """Refuse a --spec that names no family. This needs no model, so a dry run does it too."""
    known = [" ".join(family.spec_flag) for family in model_families().values() if family.spec_flag]
    if flags.spec and (words := " ".join(flags.spec)) not in known:
        raise UsageError(f"--spec {words} is refused: that architecture is not built. Known: {'; '.join(known)}.")


def checked_spec(flags: ModelConfig, folder: Path) -> ModelSpec:
    """Return the model in `folder`, with which every given shape flag must agree."""
    spec = load_spec(folder)
    actual, given = spec.flags(), flags.model_dump(exclude_unset=True)
    if all(name in given for name in _DIMENSIONS):
        given = dict.fromkeys(_SWITCHES, False) | given  # in a full description, a missing switch means "off"
    for name in _without_effect(actual):
        given.pop(name, None)
    conflicts = [
        f"  {flag_name(name)}: the flags say {value}, config.json says {actual.get(name, 'none')}"
        for name, value in given.items()
        if value != actual.get(name, False)
    ]
    if conflicts:
        fix = "Leave the shape flags out, since config.json is enough, or correct them."
        raise UsageError("\n".join([f"The shape flags disagree with {folder / 'config.json'}:", *conflicts, fix]))
    return spec


def _without_effect(actual: dict[str, Any]) -> Iterator[str]:
    """Yield the flags that say nothing about a model with these flags, whatever a script sets them to."""
    yield "group_query_attention"  # --num-query-groups says it all
    if "mscale" not in actual:
        yield from ("mscale", "mscale_all_dim")


def _rope_scaling(flags: ModelConfig) -> Llama3Scaling | YaRN | None:
    if flags.use_rope_scaling:
        return Llama3Scaling(flags.rotary_scaling_factor or 8.0)
    if (factor := flags.rotary_scaling_factor or 1) == 1:
        return None
    return YaRN(factor, 4096, mscale=flags.mscale, mscale_all_dim=flags.mscale_all_dim)


def spec_from_flags(flags: ModelConfig) -> ModelSpec:
    """Return the model that the flags alone describe, with Megatron's defaults for what is not given."""
    check_spec_flag(flags)
    given = flags.model_dump()
    if flags.attention_output_gate or flags.apply_layernorm_1p:
        raise UsageError("No flag describes the linear attention of a hybrid model. Give --hf-checkpoint.")
    if missing := [flag_name(name) for name in _DIMENSIONS if given[name] is None]:
        raise UsageError(f"The model's shape is unknown. Give --hf-checkpoint, or add {', '.join(missing)}.")
    num_layers, hidden, ffn, heads, vocab_size = (given[name] for name in _DIMENSIONS)
    norm, head_dim = RMSNorm(hidden, flags.norm_epsilon or 1e-5), flags.kv_channels or hidden // heads
    scaling = _rope_scaling(flags)
    attention = Attention(
        input_size=hidden,
        hidden_size=hidden,
        num_heads=heads,
        num_kv_heads=(flags.num_query_groups or 1) if flags.group_query_attention else heads,
        head_dim=head_dim,
        rope=RoPE(
            int(head_dim * flags.rotary_percent), flags.rotary_base or 10000.0, scaling, flags.rotary_interleaved
        ),
        qkv_bias=flags.add_qkv_bias,
        qk_norm_eps=norm.eps if flags.qk_layernorm else None,
    )
    mlp: MLP | MoE = MLP(hidden, ffn)
    if flags.num_experts:
        mlp = MoE(MLP(hidden, flags.moe_ffn_hidden_size or ffn), flags.num_experts, flags.moe_router_topk or 2)
        if width := flags.moe_shared_expert_intermediate_size:
            mlp = replace(mlp, shared=SharedExpert(MLP(hidden, width), is_gated=flags.moe_shared_expert_gate))
    return ModelSpec(
        Embedding(vocab_size, hidden),
        (DecoderLayer(norm, attention, mlp, flags.post_self_attn_layernorm, flags.post_mlp_layernorm),) * num_layers,
        norm,
        LMHead(is_tied=not flags.untie_embeddings_and_output_weights),
        flags.max_position_embeddings or 32768,
        {"ffn_hidden_size": ffn},
    )
