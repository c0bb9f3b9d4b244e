"""Qwen3-MoE: Qwen3's attention, and a mixture of experts in every layer."""

from dataclasses import replace

from slime.layers import DecoderLayer, MoE, SharedExpert
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    config.expect(attention_bias=False)
    config.expect(qkv_bias=False, use_qk_norm=True, shared_expert_intermediate_size=0)  # Qwen3-Coder spells these out
    config.expect_full_attention()
    norm = config.norm()
    attention = config.attention(config.head_dim(), qk_norm_eps=norm.eps)
    layer = DecoderLayer(norm, attention, read_moe(config))
    return config.model(layer, ffn_hidden_size=config.size("intermediate_size"))


def read_moe(config: HfConfig) -> MoE:
    config.expect(mlp_only_layers=[], decoder_sparse_step=1)  # SGLang gives every layer experts, whatever these say
    config.ignore("output_router_logits", "router_aux_loss_coef", "num_experts")
    return MoE(
        config.mlp("moe_intermediate_size"),
        num_experts=config.size("num_local_experts" if config.get("num_local_experts", None) else "num_experts"),
        top_k=config.size("num_experts_per_tok"),
        normalizes_top_k=config.get("norm_topk_prob", False),
    )


def read_moe_with_shared_expert(config: HfConfig) -> MoE:
    """Return the block of Qwen3-Next and Qwen3.5, which add a gated expert that all tokens pass."""
    shared = SharedExpert(config.mlp("shared_expert_intermediate_size"), "shared_expert", is_gated=True)
    return replace(read_moe(config), normalizes_top_k=config.get("norm_topk_prob", True), shared=shared)


_TINY = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": False}
FAMILY = ModelFamily("Qwen3MoeForCausalLM", read, tiny=_TINY)
