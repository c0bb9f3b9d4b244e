"""MiniMax-M2: norms over all heads' queries and keys together, and experts behind a sigmoid router in each layer."""

from dataclasses import replace

from slime.layers import DecoderLayer, MoE, SigmoidRouter, WideNormAttention
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    config.expect(use_qk_norm=True, qk_norm_type="per_layer", attention_bias=False, sliding_window=None)
    config.expect(scoring_func="sigmoid", use_routing_bias=True, router_jitter_noise=0.0, shared_intermediate_size=0)
    config.expect(attn_type_list=[1] * config.size("num_hidden_layers"))
    config.expect(layernorm_full_attention_beta=1.0, layernorm_linear_attention_beta=1.0, layernorm_mlp_beta=1.0)
    config.ignore("mlp_intermediate_size", "shared_moe_mode", "output_router_logits", "router_aux_loss_coef")
    config.ignore("use_mtp", "num_mtp_modules", "mtp_transformer_layers")  # the published files lack those layers
    norm, head_dim = config.norm(), config.head_dim(default=128)
    # SGLang and the publisher's code read rotary_dim, and transformers reads partial_rotary_factor.
    rope = config.rope(head_dim, default_share=config.size("rotary_dim", head_dim) / head_dim)
    config.expect(rotary_dim=rope.dim)
    attention = WideNormAttention(**vars(config.attention(head_dim, rope, qk_norm_eps=norm.eps)))
    expert = config.mlp(hf_names=("w1", "w3", "w2"))
    experts = MoE(
        expert,
        num_experts=config.size("num_local_experts"),
        top_k=config.size("num_experts_per_tok"),
        sigmoid_router=SigmoidRouter(hf_bias_name="e_score_correction_bias"),
        hf_name="block_sparse_moe",
    )
    spec = config.model(DecoderLayer(norm, attention, experts), ffn_hidden_size=expert.ffn_size)
    if config.size("rotary_dim", head_dim) == rope.dim:
        return spec
    obstacle = f'SGLang would rotate whole heads. Put "rotary_dim": {rope.dim} into {config.source}.'
    return replace(spec, sglang_obstacle=obstacle)


_TINY = {
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 32,
    "rotary_dim": 16,
    "partial_rotary_factor": 0.5,
    "use_qk_norm": True,
    "use_routing_bias": True,
    "scoring_func": "sigmoid",
}
FAMILY = ModelFamily(
    "MiniMaxM2ForCausalLM", read, tiny=_TINY, spec_flag=("slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec")
)
