"""Qwen3: Llama's layer, with an RMS norm on each head's queries and keys."""

from slime.layers import DecoderLayer
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    config.expect(attention_bias=False)
    config.expect_full_attention()
    norm = config.norm()
    attention = config.attention(config.head_dim(default=128), qk_norm_eps=norm.eps)
    return config.model(DecoderLayer(norm, attention, config.mlp()))


FAMILY = ModelFamily("Qwen3ForCausalLM", read)
