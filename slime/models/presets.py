"""Hugging Face configs for random checkpoints: tiny ones, and one for each file in `scripts/models/`."""

from typing import Any

from slime.models.families.qwen3_vl import mrope_parameters, vision_config
from slime.models.registry import model_families


def _model(
    model_type: str, layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_act": "silu",
        "attention_dropout": 0.0,
        "initializer_range": 0.02,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000,
        "rope_scaling": None,
        "torch_dtype": "bfloat16",
        "use_cache": True,
        **rest,
    }


def _nested(config: dict[str, Any]) -> dict[str, Any]:
    """Move the language model's keys into `text_config`, if the model has a vision tower."""
    if "vision_config" not in config:
        return config
    text = {key: value for key, value in config.items() if key != "vision_config"}
    outer = {key: config[key] for key in ("model_type", "vision_config", "tie_word_embeddings")}
    return outer | {"text_config": text | {"model_type": f"{config['model_type']}_text"}}


_QWEN3 = {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960, "attention_bias": False}
# Awkward on purpose: the queries are wider than the residual stream, and the vocabulary needs padding. The weights
# are large enough for a misplaced one to show in the logits. Eagle3's aux layers differ only from seven layers on.
_TINY = {
    "head_dim": 32,
    "vocab_size": 500,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "tie_word_embeddings": True,
}
_TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
_A3B = _QWEN3 | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_LLAMA3_1 = {
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_HYBRID: dict[str, Any] = {
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "rope_theta": 10_000_000,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": False,
}
_HYBRID_EXPERTS: dict[str, Any] = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _qwen3_5(kind: str, *sizes: Any, tower: tuple[int, ...] = (27, 1152, 4304, 16), **rest: Any) -> dict[str, Any]:
    text = _model(kind, *sizes, **_HYBRID | rest, vocab_size=248320, attn_output_gate=True)
    del text["rope_scaling"]
    rope = {key: text.pop(key) for key in ("rope_theta", "partial_rotary_factor")}
    text["rope_parameters"] = rope | mrope_parameters(11, 11, 10)
    return _nested(text | {"vision_config": vision_config(tower, text["hidden_size"])})


PRESETS: dict[str, dict[str, Any]] = {
    "tiny": _model("qwen3", 7, 64, 96, 4, 2, **_TINY),
    "tiny-moe": _model("qwen3_moe", 7, 64, 96, 4, 2, **_TINY | _TINY_EXPERTS | {"tie_word_embeddings": False}),
    "qwen3-0.6B": _model("qwen3", 28, 1024, 3072, 16, 8, **_QWEN3, tie_word_embeddings=True),
    "qwen3-1.7B": _model("qwen3", 28, 2048, 6144, 16, 8, **_QWEN3, tie_word_embeddings=True),
    "qwen3-4B": _model("qwen3", 36, 2560, 9728, 32, 8, **_QWEN3, tie_word_embeddings=True),
    "qwen3-8B": _model("qwen3", 36, 4096, 12288, 32, 8, **_QWEN3, tie_word_embeddings=False),
    "qwen3-30B-A3B": _model("qwen3_moe", 48, 2048, 6144, 32, 4, **_A3B, tie_word_embeddings=False),
    "qwen3-next-80B-A3B": _model("qwen3_next", 48, 2048, 5120, 16, 2, **_HYBRID | _HYBRID_EXPERTS)
    | {"vocab_size": 151936, "num_experts": 512, "num_experts_per_tok": 10},
    "qwen3.5-0.8B": _qwen3_5(
        "qwen3_5", 24, 1024, 3584, 8, 2, tower=(12, 768, 3072, 12), linear_num_value_heads=16, tie_word_embeddings=True
    ),
    "qwen3.5-4B": _qwen3_5("qwen3_5", 32, 2560, 9216, 16, 4, tower=(24, 1024, 4096, 16), tie_word_embeddings=True),
    "qwen3.5-9B": _qwen3_5("qwen3_5", 32, 4096, 12288, 16, 4),
    "qwen3.5-27B": _qwen3_5("qwen3_5", 64, 5120, 17408, 24, 4, linear_num_value_heads=48),
    "qwen3.5-35B-A3B": _qwen3_5(
        "qwen3_5_moe", 40, 2048, 512, 16, 2, num_experts=256, num_experts_per_tok=8, **_HYBRID_EXPERTS
    ),
    "qwen2.5-0.5B": _model(
        "qwen2", 24, 896, 4864, 14, 2, vocab_size=151936, max_position_embeddings=32768, tie_word_embeddings=True
    ),
    "llama3.1-8B-Instruct": _model("llama", 32, 4096, 14336, 32, 8, **_LLAMA3_1, tie_word_embeddings=False),
}
PRESETS |= {f"qwen3.6-{size}": PRESETS[f"qwen3.5-{size}"] for size in ("27B", "35B-A3B")}

_UNTIED = {"tie_word_embeddings": False}
_QWEN2_5 = {"vocab_size": 151936, "max_position_embeddings": 32768, "tie_word_embeddings": True}
_LARGE_QWEN2_5 = {"vocab_size": 152064, "max_position_embeddings": 131072, **_UNTIED}
_GLM = {"head_dim": 128, "vocab_size": 151552, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, **_UNTIED}
_GLM4 = _GLM | {"rope_theta": 10_000, "max_position_embeddings": 32768}
_GLM4_5 = _GLM | {"attention_bias": True, "max_position_embeddings": 131072, "num_nextn_predict_layers": 1}
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, **_UNTIED}
_YARN = {"type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}


def _sigmoid_experts(
    dense_layers: int, count: int, top_k: int, width: int, scale: float, **rest: Any
) -> dict[str, Any]:
    return {
        "first_k_dense_replace": dense_layers,
        "n_routed_experts": count,
        "num_experts_per_tok": top_k,
        "moe_intermediate_size": width,
        "routed_scaling_factor": scale,
        "n_shared_experts": 1,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": True,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "moe_layer_freq": 1,
        **rest,
    }


PRESETS |= {
    "qwen2.5-1.5B": _model("qwen2", 28, 1536, 8960, 12, 2, **_QWEN2_5),
    "qwen2.5-3B": _model("qwen2", 36, 2048, 11008, 16, 2, **_QWEN2_5),
    "qwen2.5-7B": _model("qwen2", 28, 3584, 18944, 28, 4, **_LARGE_QWEN2_5),
    "qwen2.5-32B": _model("qwen2", 64, 5120, 27648, 40, 8, **_LARGE_QWEN2_5, rms_norm_eps=1e-5),
    "qwen3-4B-Instruct-2507": PRESETS["qwen3-4B"] | {"rope_theta": 5_000_000, "max_position_embeddings": 262144},
    "qwen3-14B": _model("qwen3", 40, 5120, 17408, 40, 8, **_QWEN3, **_UNTIED),
    "qwen3-32B": _model("qwen3", 64, 5120, 25600, 64, 8, **_QWEN3, **_UNTIED),
    "qwen3-235B-A22B": _model("qwen3_moe", 94, 4096, 12288, 64, 4, **_A3B | {"moe_intermediate_size": 1536}, **_UNTIED),
    "llama3.2-3B-Instruct": _model("llama", 28, 3072, 8192, 24, 8, **_LLAMA3_1, tie_word_embeddings=True)
    | {"rope_scaling": PRESETS["llama3.1-8B-Instruct"]["rope_scaling"] | {"factor": 32.0}},
    "glm4-9B": _model("glm4", 40, 4096, 13696, 32, 2, **_GLM4, attention_bias=True),
    "glm4-32B": _model("glm4", 61, 6144, 23040, 48, 2, **_GLM4, attention_bias=False),
    "glm4.5-106B-A12B": _model("glm4_moe", 46, 4096, 10944, 96, 8, **_GLM4_5) | _sigmoid_experts(1, 128, 8, 1408, 1.0),
    "glm4.5-355B-A32B": _model("glm4_moe", 92, 5120, 12288, 96, 8, **_GLM4_5, use_qk_norm=True)
    | _sigmoid_experts(3, 160, 8, 1536, 2.5),
    "glm4.7-30B-A3B": _model("glm4_moe_lite", 47, 2048, 10240, 20, 20, **_MLA, q_lora_rank=768, rms_norm_eps=1e-5)
    | {"qk_nope_head_dim": 192, "v_head_dim": 256, "vocab_size": 154880, "max_position_embeddings": 202752}
    | _sigmoid_experts(1, 64, 4, 1536, 1.8, num_nextn_predict_layers=1),
    "deepseek-v3": _model("deepseek_v3", 61, 7168, 18432, 128, 128, **_MLA, q_lora_rank=1536, rope_theta=10_000)
    | {"vocab_size": 129280, "max_position_embeddings": 163840, "rope_scaling": _YARN | {"factor": 40.0}}
    | _sigmoid_experts(3, 256, 8, 2048, 2.5, n_group=8, topk_group=4, num_nextn_predict_layers=1),
    "kimi-k2": _model("kimi_k2", 61, 7168, 18432, 64, 64, **_MLA, q_lora_rank=1536, rope_theta=50_000)
    | {"vocab_size": 163840, "max_position_embeddings": 131072}
    | {"rope_scaling": _YARN | {"factor": 32.0, "beta_fast": 1.0, "beta_slow": 1.0}}
    | _sigmoid_experts(1, 384, 8, 2048, 2.827),
    "moonlight": _model("deepseek_v3", 27, 2048, 11264, 16, 16, **_MLA, q_lora_rank=None, rope_theta=50_000)
    | {"vocab_size": 163840, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    | _sigmoid_experts(1, 64, 6, 1408, 2.446, n_shared_experts=2),
    "minimax-m2": _model("minimax_m2", 62, 3072, 1536, 48, 8, **_UNTIED, head_dim=128, rope_theta=5_000_000)
    | {"vocab_size": 200064, "max_position_embeddings": 196608, "rotary_dim": 64, "partial_rotary_factor": 0.5}
    | {"num_local_experts": 256, "num_experts_per_tok": 8}
    | {"use_qk_norm": True, "use_routing_bias": True, "scoring_func": "sigmoid"},
    "mimo-7B-rl": _model("mimo", 36, 4096, 11008, 32, 8, **_UNTIED, rope_theta=640_000, rms_norm_eps=1e-5)
    | {"vocab_size": 151680, "max_position_embeddings": 32768, "num_nextn_predict_layers": 1},
}
PRESETS["qwen3-vl-2B-Instruct"] = _nested(
    PRESETS["qwen3-1.7B"]
    | {"model_type": "qwen3_vl", "max_position_embeddings": 262144, "rope_theta": 5_000_000}
    | {"rope_scaling": mrope_parameters(24, 20, 20)}
    | {"vision_config": vision_config((24, 1024, 4096, 16), 2048, deepstack=(5, 11, 17))}
)
PRESETS["glm4.7-355B-A32B"] = PRESETS["glm4.5-355B-A32B"] | {"max_position_embeddings": 202752}


def presets() -> dict[str, dict[str, Any]]:
    """Return `PRESETS`, and a `tiny-<model_type>` for each family."""
    tiny = {
        f"tiny-{name}": _nested(PRESETS["tiny"] | {"model_type": name, **item.tiny})
        for name, item in model_families().items()
    }
    return PRESETS | tiny
