"""Mistral: Llama's layer, with attention over a sliding window."""

from dataclasses import replace

from slime.layers import DecoderLayer
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    config.ignore("attention_bias")  # transformers gives this family no biases in any case
    # Later releases turn the window off with a null. Without the key, transformers takes that of the first release.
    is_off = "sliding_window" in config and config.get("sliding_window", None) is None
    window = None if is_off else config.size("sliding_window", 4096)
    attention = config.attention(config.head_dim(), window=window)
    # SGLang serves Mistral as Llama, without the window.
    return replace(config.model(DecoderLayer(config.norm(), attention, config.mlp())), sglang_max_length=window)


FAMILY = ModelFamily("MistralForCausalLM", read, tiny={"sliding_window": 8})
