"""Llama 2 and 3, and the models that share their architecture, such as SmolLM2."""

from slime.layers import DecoderLayer
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    config.expect(attention_bias=False, bias=False)  # models converted from InternLM keep its key
    config.expect_full_attention()
    return config.model(DecoderLayer(config.norm(), config.attention(config.head_dim()), config.mlp()))


# The tiny model's original context is short, so that the scaling shows in a test's sequences.
_TINY_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FAMILY = ModelFamily("LlamaForCausalLM", read, tiny={"rope_scaling": _TINY_SCALING})
