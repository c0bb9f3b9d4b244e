"""Qwen2 and Qwen2.5: Llama's layer, with biases on queries, keys and values."""

from slime.layers import DecoderLayer
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    config.expect(use_mrope=False)
    config.ignore("attention_bias")  # transformers gives this family its biases in any case
    config.expect_full_attention()
    attention = config.attention(config.head_dim(), qkv_bias=True)
    return config.model(DecoderLayer(config.norm(), attention, config.mlp()))


FAMILY = ModelFamily("Qwen2ForCausalLM", read)
