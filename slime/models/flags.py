"""Megatron's shape flags. With a `config.json` they are only checked against it; `slime plan` can also run on them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from slime.config.section import flag_name
from slime.config.sections import Config, ModelConfig
from slime.config.sections.model import VISION_SPEC
from slime.core.errors import UsageError
from slime.layers import (
    MLP,
    MTP,
    Attention,
    DecoderLayer,
    Embedding,
    LatentAttention,
    Llama3Scaling,
    LMHead,
    MoE,
    MTPNames,
    RMSNorm,
    RoPE,
    SharedExpert,
    SigmoidRouter,
    YaRN,
)
from slime.models.registry import load_spec, model_families
from slime.models.spec import ModelSpec

_DIMENSIONS = ("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "vocab_size")
_SWITCHES = [name for name, option in ModelConfig.model_fields.items() if option.annotation is bool]
_SWITCHES.remove("moe_router_pre_softmax")  # scripts leave it out even where it applies


def check_spec_flag(flags: ModelConfig) -> None:
    """Refuse a --spec that names no family. This needs no model, so a dry run does it too."""
    known = [" ".join(family.spec_flag) for family in model_families().values() if family.spec_flag]
    known.append(" ".join(VISION_SPEC))
    if flags.spec and (words := " ".join(flags.spec)) not in known:
        raise UsageError(f"--spec {words} is refused: that architecture is not built. Known: {'; '.join(known)}.")


def checked_spec(flags: ModelConfig, folder: Path) -> ModelSpec:
    """Return the model in `folder`, with which every given shape flag must agree."""
    spec = load_spec(folder)
    actual, given = spec.flags(), flags.model_dump(exclude_unset=True)
    if all(name in given for name in _DIMENSIONS):
        given = dict.fromkeys(_SWITCHES, False) | given  # in a full description, a missing switch means "off"
    if flags.spec == VISION_SPEC:
        given["spec"] = list(model_families()["qwen3_5"].spec_flag)
    if not flags.mtp_num_layers:  # 0 only says that the run has no use for the layer
        given.pop("mtp_num_layers", None)
    for name in _without_effect(actual):
        given.pop(name, None)
    conflicts = [
        f"  {flag_name(name)}: the flags say {value}, config.json says {actual.get(name, 'none')}"
        for name, value in given.items()
        if value != actual.get(name, ModelConfig.model_fields[name].default)
    ]
    if conflicts:
        fix = "Leave the shape flags out, since config.json is enough, or correct them."
        raise UsageError("\n".join([f"The shape flags disagree with {folder / 'config.json'}:", *conflicts, fix]))
    return spec


def with_images_if_asked(config: Config, spec: ModelSpec, folder: Path) -> ModelSpec:
    """Return the model in `folder` with its vision tower among the weights, if the run reads images."""
    if not config.reads_images:
        return spec
    if not spec.vision:
        raise UsageError(f"--multimodal-keys needs a model with a vision tower, and {folder} has none. Leave it out.")
    return spec.with_images(folder)


def _without_effect(actual: dict[str, Any]) -> Iterator[str]:
    """Yield the flags that say nothing about a model with these flags, whatever a script sets them to."""
    yield "group_query_attention"  # --num-query-groups says it all
    if "mscale" not in actual:
        yield from ("mscale", "mscale_all_dim")
    if actual.get("multi_latent_attention"):
        yield "kv_channels"
    if actual.get("moe_router_score_function") == "sigmoid":
        yield "moe_router_pre_softmax"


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
    norm, attention, dense = (
        RMSNorm(hidden, flags.norm_epsilon or 1e-5),
        _attention(flags, hidden, heads),
        MLP(hidden, ffn),
    )
    pattern = flags.moe_layer_freq if isinstance(flags.moe_layer_freq, list) else [1] * num_layers
    if len(pattern) != num_layers:
        raise UsageError(
            f"--moe-layer-freq lists {len(pattern)} layers, and --num-layers is {num_layers}. Correct one."
        )
    mlps = dense, _moe(flags, dense) if flags.num_experts else dense
    sandwich = flags.post_self_attn_layernorm, flags.post_mlp_layernorm
    spec = ModelSpec(
        Embedding(vocab_size, hidden),
        tuple(DecoderLayer(norm, attention, mlps[kind], *sandwich) for kind in pattern),
        norm,
        LMHead(is_tied=not flags.untie_embeddings_and_output_weights),
        flags.max_position_embeddings or 32768,
        {"ffn_hidden_size": ffn},
    )
    return spec.with_mtp(MTP(spec.layers[-1], MTPNames(*MTPNames._fields), count=flags.mtp_num_layers or 0))


def _attention(flags: ModelConfig, hidden: int, heads: int) -> Attention | LatentAttention:
    base, scaling = flags.rotary_base or 10000.0, _rope_scaling(flags)
    if flags.multi_latent_attention:
        sizes = flags.kv_lora_rank or 32, flags.qk_head_dim or 128, flags.v_head_dim or 128
        rope = RoPE(flags.qk_pos_emb_head_dim or 64, base, scaling, interleaved=True)
        return LatentAttention(hidden, heads, flags.q_lora_rank, *sizes, rope)
    head_dim = flags.kv_channels or hidden // heads
    return Attention(
        input_size=hidden,
        hidden_size=hidden,
        num_heads=heads,
        num_kv_heads=(flags.num_query_groups or 1) if flags.group_query_attention else heads,
        head_dim=head_dim,
        rope=RoPE(int(head_dim * flags.rotary_percent), base, scaling, flags.rotary_interleaved),
        qkv_bias=flags.add_qkv_bias,
        qk_norm_eps=(flags.norm_epsilon or 1e-5) if flags.qk_layernorm else None,
    )


def _moe(flags: ModelConfig, dense: MLP) -> MoE:
    expert = replace(dense, ffn_size=flags.moe_ffn_hidden_size or dense.ffn_size)
    moe = MoE(expert, flags.num_experts or 1, flags.moe_router_topk or 2, not flags.moe_router_pre_softmax)
    if width := flags.moe_shared_expert_intermediate_size:
        moe = replace(moe, shared=SharedExpert(replace(dense, ffn_size=width), is_gated=flags.moe_shared_expert_gate))
    if flags.moe_router_score_function == "softmax":
        return moe
    groups = flags.moe_router_num_groups, flags.moe_router_group_topk
    return replace(
        moe, normalizes_top_k=True, sigmoid_router=SigmoidRouter(*groups, flags.moe_router_topk_scaling_factor)
    )
