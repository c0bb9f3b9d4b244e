"""Qwen3-VL, dense: Qwen3 with M-RoPE, behind a vision tower that also feeds its first layers (DeepStack)."""

from dataclasses import replace

from slime.core.errors import UsageError
from slime.core.image_tokens import ImageTokens
from slime.layers import DecoderLayer, LMHead, RoPE, VisionTower
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec

_TOKEN_KEYS = ("vision_start_token_id", "image_token_id", "vision_end_token_id")


def read(config: HfConfig) -> ModelSpec:
    text = config.section("text_config")
    text.expect(attention_bias=False)
    text.expect_full_attention()
    norm, head_dim = text.norm(), text.head_dim(default=128)
    rope = multimodal_rope(text, text.rope(head_dim), default=(24, 20, 20))
    spec = text.model(DecoderLayer(norm, text.attention(head_dim, rope, qk_norm_eps=norm.eps), text.mlp()))
    return with_tower(config, spec, default_ids=(151652, 151655, 151653), default_deepstack=(8, 16, 24))


def multimodal_rope(text: HfConfig, rope: RoPE, default: tuple[int, int, int]) -> RoPE:
    """Return `rope` with the sections of M-RoPE. Transformers interleaves them, whatever the config says."""
    keys = text.section("rope_parameters", "rope_scaling")
    keys.ignore("mrope_interleaved")
    sections = keys.get("mrope_section", default)
    if not isinstance(sections, list | tuple) or [type(count) for count in sections] != [int] * 3:
        raise UsageError(f"{text.source} sets mrope_section to {sections!r}. Make it a list of three whole numbers.")
    return replace(rope, sections=tuple(sections))


def with_tower(
    config: HfConfig, spec: ModelSpec, default_ids: tuple[int, ...], default_deepstack: tuple[int, ...] = ()
) -> ModelSpec:
    """Return the vision-language model whose language model is `spec`. The defaults are those of transformers."""
    vision, rope = (
        config.section("vision_config"),
        config.section("text_config").section("rope_parameters", "rope_scaling"),
    )
    start, pad, end = (config.get(key, default) for key, default in zip(_TOKEN_KEYS, default_ids, strict=True))
    patch, obstacle = vision.size("patch_size"), None
    if not (rope.get("mrope_section", None) and rope.get("mrope_interleaved", False)):
        sections = spec.last_attention_layer.full_attention.rope.sections
        obstacle = (
            f"SGLang would give images other positions than the trainer, since {config.source} does not spell out "
            f'M-RoPE. Put "mrope_interleaved": true and "mrope_section": {list(sections or ())} in the '
            "rope_parameters of its text_config."
        )
    tower = VisionTower(
        depth=vision.size("depth"),
        hidden_size=vision.size("hidden_size"),
        ffn_size=vision.size("intermediate_size"),
        output_size=vision.size("out_hidden_size"),
        num_positions=vision.size("num_position_embeddings"),
        patch_shape=(vision.size("in_channels"), vision.size("temporal_patch_size"), patch, patch),
        num_heads=vision.size("num_heads", 16),
        activation=vision.get("hidden_act", "gelu_pytorch_tanh"),
        deepstack=tuple(vision.get("deepstack_visual_indexes", default_deepstack)),
        tokens=ImageTokens(start, pad, end, vision.size("spatial_merge_size")),
        sglang_obstacle=obstacle,
    )
    vision.ignore(*vision.unread())  # transformers' tower reads no other key
    return replace(
        spec,
        head=LMHead(is_tied=bool(config.get("tie_word_embeddings", spec.head.is_tied))),
        embedding=replace(spec.embedding, hf_prefix="model.language_model"),
        vision=tower,
    )


def vision_config(
    sizes: tuple[int, ...], output: int, patch: int = 16, deepstack: tuple[int, ...] = ()
) -> dict[str, object]:
    """Return the `vision_config` of a preset."""
    return {
        **dict(zip(("depth", "hidden_size", "intermediate_size", "num_heads"), sizes, strict=True)),
        "out_hidden_size": output,
        "patch_size": patch,
        "in_channels": 3,
        "temporal_patch_size": 2,
        "spatial_merge_size": 2,
        "num_position_embeddings": 9 * patch**2,
        "deepstack_visual_indexes": list(deepstack),
    }


def mrope_parameters(*sections: int) -> dict[str, object]:
    """Return the `rope_parameters` of a preset."""
    return {"rope_type": "default", "mrope_interleaved": True, "mrope_section": list(sections)}


FAMILY = ModelFamily(
    "Qwen3VLForConditionalGeneration",
    read,
    tiny={
        "vision_config": vision_config((3, 32, 48, 2), 64, patch=4, deepstack=(0, 1)),
        "rope_scaling": mrope_parameters(6, 5, 5),
    },
    random_means={"norm.weight": 1.0, "norm1.weight": 1.0, "norm2.weight": 1.0},
    text_type="qwen3",
)
