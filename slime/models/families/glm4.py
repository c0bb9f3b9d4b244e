"""GLM-4 (0414) and GLM-Z1: sandwich norms, and rotary positions on neighbouring channels of half of each head."""

from dataclasses import replace

from slime.layers import DecoderLayer
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    head_dim = config.head_dim(default=128)
    rope = replace(config.rope(head_dim, default_share=0.5), interleaved=True)
    layer = DecoderLayer(
        config.norm(default_eps=1.5625e-7),
        config.attention(head_dim, rope, qkv_bias=config.get("attention_bias", True)),
        config.mlp(hf_fused=True),
        has_post_attention_norm=True,
        has_post_mlp_norm=True,
    )
    return config.model(layer)


FAMILY = ModelFamily(
    "Glm4ForCausalLM",
    read,
    tiny={"pad_token_id": None},  # the default lies outside a tiny vocabulary
    spec_flag=("slime_plugins.models.glm4", "get_glm_spec"),
)
