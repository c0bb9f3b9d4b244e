"""Qwen3.5 and Qwen3.6, dense: Qwen3-Next's layers with a plain MLP, inside a vision-language model."""

from dataclasses import replace

from slime.layers import MLP, LMHead, MoE, VisionTower
from slime.models.families import qwen3_next
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec


def read(config: HfConfig) -> ModelSpec:
    text = config.section("text_config")
    text.ignore("mlp_only_layers")
    return read_with_vision(config, text, text.mlp())


def read_with_vision(config: HfConfig, text: HfConfig, mlp: MLP | MoE) -> ModelSpec:
    config.expect(language_model_only=False)
    text.expect(mtp_use_dedicated_embeddings=False)
    spec = qwen3_next.read_hybrid(text, mlp)
    return replace(
        spec,
        head=LMHead(is_tied=bool(config.get("tie_word_embeddings", spec.head.is_tied))),
        embedding=replace(spec.embedding, hf_prefix="model.language_model"),
        vision=_vision_tower(config.section("vision_config")),
    )


def _vision_tower(config: HfConfig) -> VisionTower:
    config.expect(deepstack_visual_indexes=[])
    patch = config.size("patch_size")
    tower = VisionTower(
        depth=config.size("depth"),
        hidden_size=config.size("hidden_size"),
        ffn_size=config.size("intermediate_size"),
        output_size=config.size("out_hidden_size"),
        num_positions=config.size("num_position_embeddings"),
        patch_shape=(config.size("in_channels"), config.size("temporal_patch_size"), patch, patch),
        merged_patches=config.size("spatial_merge_size") ** 2,
    )
    config.ignore(*config.unread())  # the trainer never runs it
    return tower


def vision_config(sizes: tuple[int, ...], output: int, patch: int = 16) -> dict[str, object]:
    """Return the `vision_config` of a preset."""
    return {
        **dict(zip(("depth", "hidden_size", "intermediate_size", "num_heads"), sizes, strict=True)),
        "out_hidden_size": output,
        "patch_size": patch,
        "in_channels": 3,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 9 * patch**2,
        "deepstack_visual_indexes": [],
    }


FAMILY = ModelFamily(
    "Qwen3_5ForConditionalGeneration",
    read,
    tiny=qwen3_next.TINY | {"vision_config": vision_config((1, 16, 24, 2), 64, patch=4)},
    spec_flag=("slime_plugins.models.qwen3_5", "get_qwen3_5_spec"),
    random_means=qwen3_next.RANDOM_MEANS,
)
