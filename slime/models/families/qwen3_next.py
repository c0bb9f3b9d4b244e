"""Qwen3-Next: Gated DeltaNet with gated attention in every few layers, zero-centred norms, and experts."""

from dataclasses import replace

from slime.core.errors import UsageError
from slime.layers import MLP, MTP, DecoderLayer, GatedDeltaNet, MoE, MTPNames
from slime.models.families import qwen3_moe, qwen3_vl
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec

_MTP_NAMES = MTPNames("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm")


def read(config: HfConfig) -> ModelSpec:
    config.expect(use_sliding_window=False)
    spec = read_hybrid(config, qwen3_moe.read_moe_with_shared_expert(config), hf_grouped=True)
    return replace(spec, family_flags={"ffn_hidden_size": config.size("intermediate_size")})


def read_hybrid(
    config: HfConfig, mlp: MLP | MoE, hf_grouped: bool = False, default_sections: tuple[int, int, int] | None = None
) -> ModelSpec:
    """Return the language model that Qwen3-Next and Qwen3.5 have in common. With `default_sections`, it has M-RoPE."""
    config.expect(attention_bias=False, attn_output_gate=True, output_gate_type="swish", mamba_ssm_dtype="float32")
    norm, head_dim = replace(config.norm(), zero_centered=True), config.head_dim(default=256)
    # Text has the same position on each axis of multimodal RoPE, which is then the plain one.
    config.section("rope_parameters", "rope_scaling").ignore("mrope_section", "mrope_interleaved")
    rope = config.rope(head_dim, default_share=0.25)
    if default_sections:
        rope = qwen3_vl.multimodal_rope(config, rope, default_sections)
    full = config.attention(head_dim, rope, qk_norm_eps=norm.eps, qk_norm_zero_centered=True, has_output_gate=True)
    linear = GatedDeltaNet(
        hidden_size=norm.size,
        num_key_heads=config.size("linear_num_key_heads"),
        num_value_heads=config.size("linear_num_value_heads"),
        key_dim=config.size("linear_key_head_dim"),
        value_dim=config.size("linear_value_head_dim"),
        conv_size=config.size("linear_conv_kernel_dim"),
        eps=norm.eps,
        hf_grouped=hf_grouped,
    )
    if linear.num_value_heads % linear.num_key_heads:
        raise UsageError(f"{config.source}: linear_num_key_heads must divide linear_num_value_heads. Correct the file.")
    is_full, obstacle = _layer_pattern(config)
    spec = config.model([DecoderLayer(norm, full if each else linear, mlp) for each in is_full])
    # Qwen3-Next has an MTP layer, and no key for it.
    mtp = MTP(DecoderLayer(norm, full, mlp), _MTP_NAMES, count=config.get("mtp_num_hidden_layers", 1))
    return replace(spec, sglang_obstacle=obstacle).with_mtp(mtp, "mtp.")


def _layer_pattern(config: HfConfig) -> tuple[list[bool], str | None]:
    """Return which layers have full attention, and why SGLang, which reads only the interval, would not agree."""
    count, interval = config.size("num_hidden_layers"), config.size("full_attention_interval", 4)
    regular = ["linear_attention" if number % interval else "full_attention" for number in range(1, count + 1)]
    kinds = config.get("layer_types", regular)
    if len(kinds) != count or "full_attention" not in kinds or set(kinds) - {"full_attention", "linear_attention"}:
        raise UsageError(
            f"{config.source}: layer_types or full_attention_interval must give each of the {count} layers "
            "linear_attention or full_attention, and at least one the latter. Correct the file."
        )
    obstacle = None
    if "full_attention_interval" not in config or kinds != regular:
        obstacle = (
            f"SGLang places the layers by full_attention_interval, which {config.source} lacks or sets against its "
            f'layer_types. Put "full_attention_interval": {kinds.index("full_attention") + 1} beside layer_types.'
        )
    return [kind == "full_attention" for kind in kinds], obstacle


TINY = {
    "full_attention_interval": 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 4,
}
TINY_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
# The only norm that is not zero-centred, and a decay slow enough for the state to matter.
RANDOM_MEANS = {"linear_attn.norm.weight": 1.0, "A_log": -3.0}
FAMILY = ModelFamily(
    "Qwen3NextForCausalLM",
    read,
    tiny=TINY | TINY_EXPERTS,
    spec_flag=("slime_plugins.models.qwen3_next", "get_qwen3_next_spec"),
    random_means=RANDOM_MEANS,
)
