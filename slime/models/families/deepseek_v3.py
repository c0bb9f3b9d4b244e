"""DeepSeek-V3, DeepSeek-R1 and Moonlight: MLA, a few dense layers, and then experts behind a sigmoid router."""

from dataclasses import replace

from slime.core.errors import UsageError
from slime.layers import (
    MLP,
    MTP,
    Attention,
    DecoderLayer,
    LatentAttention,
    MoE,
    MTPNames,
    RMSNorm,
    SharedExpert,
    SigmoidRouter,
)
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    return read_model(config, config.norm(), read_mla(config))


def read_mla(config: HfConfig) -> LatentAttention:
    heads, nope_dim, rope_dim = map(config.size, ("num_attention_heads", "qk_nope_head_dim", "qk_rope_head_dim"))
    config.expect(attention_bias=False, num_key_value_heads=heads, qk_head_dim=nope_dim + rope_dim)
    config.ignore("head_dim")  # transformers and SGLang overwrite it
    is_plain_query = "q_lora_rank" in config and config.get("q_lora_rank", None) is None
    return LatentAttention(
        hidden_size=config.size("hidden_size"),
        num_heads=heads,
        q_rank=None if is_plain_query else config.size("q_lora_rank"),
        kv_rank=config.size("kv_lora_rank"),
        nope_dim=nope_dim,
        value_dim=config.size("v_head_dim"),
        rope=replace(config.rope(rope_dim), interleaved=config.get("rope_interleave", True)),
    )


def read_model(
    config: HfConfig, norm: RMSNorm, attention: Attention | LatentAttention, dense_layers: int | None = None
) -> ModelSpec:
    """Return the model around `attention`, whose first layers are dense. GLM's are built like this too."""
    dense_layers = config.get("first_k_dense_replace") if dense_layers is None else dense_layers
    count, dense, sparse = config.size("num_hidden_layers"), config.mlp(), _read_moe(config)
    layers = [DecoderLayer(norm, attention, dense if number < dense_layers else sparse) for number in range(count)]
    # The MTP layers follow the others, and go on with their numbers.
    modules = [f"model.layers.{count + number}." for number in range(config.get("num_nextn_predict_layers", 0))]
    first = f"model.layers.{count}"
    names = MTPNames(f"{first}.enorm", f"{first}.hnorm", f"{first}.eh_proj", first, f"{first}.shared_head.norm")
    mtp = MTP(DecoderLayer(norm, attention, sparse), names, count=len(modules))
    return config.model(layers, ffn_hidden_size=dense.ffn_size).with_mtp(mtp, *modules)


def _read_moe(config: HfConfig) -> MoE:
    config.expect(scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, ep_size=1)
    config.ignore("aux_loss_alpha", "seq_aux")  # of the pretraining; here flags decide
    expert, count, top_k = (
        config.mlp("moe_intermediate_size"),
        *map(config.size, ("n_routed_experts", "num_experts_per_tok")),
    )
    router = SigmoidRouter(config.size("n_group"), config.size("topk_group"), config.get("routed_scaling_factor"))
    group_size, rest = divmod(count, router.num_groups)
    if rest or group_size < 2 or not top_k <= router.top_groups * group_size <= count:
        raise UsageError(
            f"{config.source}: with n_group and topk_group as they are, no {top_k} of {count} experts can be chosen. "
            "Correct the file."
        )
    shared = SharedExpert(MLP(expert.hidden_size, config.size("n_shared_experts") * expert.ffn_size))
    return MoE(expert, count, top_k, config.get("norm_topk_prob", True), shared, router)


TINY_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
}
TINY_MLA = {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 40,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 24,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16.0,
        "original_max_position_embeddings": 256,
        "mscale": 1.0,
        "mscale_all_dim": 0.5,
    },
}
FAMILY = ModelFamily("DeepseekV3ForCausalLM", read, tiny=TINY_EXPERTS | TINY_MLA)
