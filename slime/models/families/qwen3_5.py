"""Qwen3.5 and Qwen3.6, dense: Qwen3-Next's layers with a plain MLP, behind Qwen3-VL's tower without DeepStack."""

from slime.layers import MLP, MoE
from slime.models.families import qwen3_next, qwen3_vl
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    text = config.section("text_config")
    text.ignore("mlp_only_layers")
    return read_with_vision(config, text, text.mlp())


def read_with_vision(config: HfConfig, text: HfConfig, mlp: MLP | MoE) -> ModelSpec:
    config.expect(language_model_only=False)
    config.section("vision_config").expect(deepstack_visual_indexes=[])
    text.expect(mtp_use_dedicated_embeddings=False)
    spec = qwen3_next.read_hybrid(text, mlp, default_sections=(11, 11, 10))
    return qwen3_vl.with_tower(config, spec, default_ids=(248053, 248056, 248054))


FAMILY = ModelFamily(
    "Qwen3_5ForConditionalGeneration",
    read,
    tiny=qwen3_next.TINY | {"vision_config": qwen3_vl.vision_config((1, 16, 24, 2), 64, patch=4)},
    spec_flag=("slime_plugins.models.qwen3_5", "get_qwen3_5_spec"),
    random_means=qwen3_next.RANDOM_MEANS | {"norm1.weight": 1.0, "norm2.weight": 1.0, "merger.norm.weight": 1.0},
)
