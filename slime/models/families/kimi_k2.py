"""Kimi-K2: DeepSeek-V3's architecture under another `model_type`."""

from dataclasses import replace

from slime.models.families import deepseek_v3

# The tiny model is like Moonlight: one group of experts, queries without a latent, no YaRN and no MTP layer.
_TINY = {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "rope_scaling": None, "num_nextn_predict_layers": 0}
FAMILY = replace(deepseek_v3.FAMILY, tiny={**deepseek_v3.FAMILY.tiny, **_TINY}, transformers_type="deepseek_v3")
