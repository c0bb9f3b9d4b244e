"""GLM-4.7-Flash: DeepSeek-V3's architecture, with one dense layer."""

from slime.models.families import deepseek_v3
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    # Transformers reads the list, and SGLang the number.
    kinds = ["dense"] + ["sparse"] * (config.size("num_hidden_layers") - 1)
    config.expect(mlp_layer_types=kinds, first_k_dense_replace=1)
    return deepseek_v3.read_model(config, config.norm(default_eps=1e-5), deepseek_v3.read_mla(config), dense_layers=1)


_TINY = {"v_head_dim": 48, "norm_topk_prob": False}  # values that are wider than the keys
FAMILY = ModelFamily("Glm4MoeLiteForCausalLM", read, tiny={**deepseek_v3.FAMILY.tiny, **_TINY})
