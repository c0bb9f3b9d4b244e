"""GLM-4.5 to 4.7: DeepSeek-V3's experts, and grouped-query attention in which half of each head rotates."""

from slime.models.families import deepseek_v3
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    norm, head_dim = config.norm(default_eps=1e-5), config.head_dim()
    attention = config.attention(
        head_dim,
        config.rope(head_dim, default_share=0.5),
        qkv_bias=config.get("attention_bias", False),
        qk_norm_eps=norm.eps if config.get("use_qk_norm", False) else None,
    )
    return deepseek_v3.read_model(config, norm, attention)


_TINY = {"attention_bias": True, "use_qk_norm": True, "partial_rotary_factor": 0.5}
FAMILY = ModelFamily("Glm4MoeForCausalLM", read, tiny=deepseek_v3.TINY_EXPERTS | _TINY)
