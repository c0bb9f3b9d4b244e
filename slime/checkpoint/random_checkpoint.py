"""Hugging Face folders with random weights, for tests and for machines with no network."""

import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np

from slime.checkpoint.byte_tokenizer import special_token_ids, vision_token_ids, write_tokenizer
from slime.checkpoint.draft_folder import write_draft
from slime.checkpoint.safetensors_writer import (
    StreamedTensor,
    Tensors,
    split_into_shards,
    whole_array,
    write_json,
    write_safetensors,
    write_shard_index,
)
from slime.core.errors import UsageError
from slime.layers.weights import hf_shapes
from slime.models import model_families
from slime.models.eagle3 import draft_spec
from slime.models.hf_config import read_config_file, text_config, with_text_keys
from slime.models.presets import PRESETS, presets
from slime.models.registry import spec_of, transformers_config

_CHUNK_VALUES = 1 << 19
_DRAFT_VOCAB_SIZE = 32000

Shapes = dict[str, tuple[int, ...]]


def make_random_checkpoint(
    preset: str | Path, folder: Path, eagle3_draft: Path | None = None, seed: int = 0, **config_overrides: Any
) -> None:
    """Write a bf16 model with its tokenizer, and an Eagle3 draft for it if asked.

    `preset` is the name of a preset or the path of a `config.json`. Overrides replace its keys.
    """
    config = _hf_config(preset, config_overrides)
    if seed < 0:
        raise UsageError(f"The seed {seed} is negative. Use 0 or more.")
    _make_empty_folders([folder] if eagle3_draft is None else [folder, eagle3_draft])
    text, means = text_config(config), model_families()[config["model_type"]].random_means
    spec = spec_of(config, preset)
    # Transformers has no MTP layers.
    mtp = spec.mtp_weights() if text.get("num_nextn_predict_layers") or text.get("mtp_num_hidden_layers") else []
    tensors = _random_tensors(_model_shapes(config) | hf_shapes(mtp), means, text["initializer_range"], seed)
    for name in hf_shapes(weight for weight in spec.weights() + mtp if weight.is_buffer):
        generator = np.random.default_rng((seed, *name.encode()))
        tensors[name] = whole_array(generator.normal(0, text["initializer_range"], tensors[name].shape).astype("<f4"))
    shards = split_into_shards(tensors)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [pool.submit(_write_draft, eagle3_draft, config, seed)] if eagle3_draft else []
        jobs += [pool.submit(write_safetensors, folder / name, shard) for name, shard in shards.items()]
        try:
            write_tokenizer(folder, text["vocab_size"], text["max_position_embeddings"], "vision_config" in config)
            for job in jobs:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
    write_shard_index(folder, shards)
    write_json(folder / "generation_config.json", {key: text[key] for key in ("bos_token_id", "eos_token_id")})
    if vision := config.get("vision_config"):
        _write_preprocessors(folder, vision)
    write_json(folder / "config.json", config)  # last, so that an unfinished folder is no model


def _hf_config(preset: str | Path, overrides: dict[str, Any]) -> dict[str, Any]:
    if isinstance(preset, Path):
        config = read_config_file(preset, f"--config {preset} does not exist. Name a model's config.json.")
    elif preset in presets():
        config = presets()[preset]
    else:
        raise UsageError(f"There is no preset '{preset}'. Choose one of {', '.join(presets())}.")
    std = text_config(config).get("initializer_range", 0.02)
    config = with_text_keys(config, {"initializer_range": std} | overrides)
    special_tokens = special_token_ids(spec_of(config, preset).vocab_size)  # those of the tokenizer that we write
    if "vision_config" in config:
        config |= vision_token_ids(text_config(config)["vocab_size"])
    config.pop("quantization_config", None)
    architecture = model_families()[config["model_type"]].architecture
    return {"architectures": [architecture]} | with_text_keys(config, special_tokens | overrides)


def _write_preprocessors(folder: Path, vision: dict[str, Any]) -> None:
    """Write the settings for images and videos, without which SGLang does not start a vision-language model."""
    settings = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": vision["patch_size"],
        "temporal_patch_size": vision["temporal_patch_size"],
        "merge_size": vision["spatial_merge_size"],
    }
    token_pixels = (vision["patch_size"] * vision["spatial_merge_size"]) ** 2
    for_images = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 4 * token_pixels, "longest_edge": 16384 * token_pixels},  # areas, despite the names
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    write_json(folder / "preprocessor_config.json", settings | for_images)
    write_json(folder / "video_preprocessor_config.json", settings | {"video_processor_type": "Qwen3VLVideoProcessor"})


def _make_empty_folders(folders: list[Path]) -> None:
    if len({folder.resolve() for folder in folders}) < len(folders):
        raise UsageError(f"The model and its draft cannot share {folders[0]}. Give each a folder.")
    try:
        for folder in folders:
            if folder.exists() and any(folder.iterdir()):
                raise UsageError(f"{folder} is not empty. Remove it, or name another folder.")
        for folder in folders:
            folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot use {error.filename} as a folder: {error.strerror}. Name another.") from None


def _model_shapes(config: dict[str, Any]) -> Shapes:
    """Return the tensors that transformers would save. The `ModelSpec` is tested on these files, so it has no say."""
    import torch  # these take seconds
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
    from transformers.core_model_loading import revert_weight_conversion

    auto_class = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    with torch.device("meta"):
        model = auto_class.from_config(transformers_config(config))
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, tensors).items()}


def _write_draft(folder: Path, target: dict[str, Any], seed: int) -> None:
    """Write a random Eagle3 draft: one Llama layer, no embedding, and a head for only some of the tokens."""
    layer = spec_of(target, folder).last_attention_layer
    attention = layer.full_attention
    # A config.json may have its base in rope_parameters, and no dense width if all its layers have experts.
    target = {"rope_theta": attention.rope.base, "intermediate_size": layer.mlp.active_ffn_size, **text_config(target)}
    vocabulary = target["vocab_size"]
    size = min(_DRAFT_VOCAB_SIZE, vocabulary // 2)
    config = {key: value for key, value in target.items() if key in PRESETS["tiny"] or key.endswith("_token_id")} | {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "head_dim": attention.head_dim,
        "tie_word_embeddings": False,
        "draft_vocab_size": size,
    }
    weights = _random_tensors(
        draft_spec(config).hf_shapes(), model_families()["llama"].random_means, target["initializer_range"], seed
    )
    write_draft(folder, config, weights, np.sort(np.random.default_rng(seed).choice(vocabulary, size, replace=False)))


def _random_tensors(shapes: Shapes, means: Mapping[str, float], std: float, seed: int) -> Tensors:
    tensors = {}
    for name, shape in shapes.items():
        mean = next((mean for ending, mean in means.items() if name.endswith(ending)), 0.0)
        chunks = partial(_random_chunks, name, math.prod(shape), mean, std, seed)
        tensors[name] = StreamedTensor("bfloat16", shape, chunks)
    return tensors


def _random_chunks(name: str, count: int, mean: float, std: float, seed: int) -> Iterator[np.ndarray]:
    """Yield the bits of random bfloat16 values. Looking up quantiles is several times faster than drawing normals."""
    table = _bfloat16_quantiles(mean, std)
    generator = np.random.default_rng((seed, *name.encode()))
    for left in range(count, 0, -_CHUNK_VALUES):
        yield table.take(generator.integers(len(table), size=min(left, _CHUNK_VALUES), dtype=np.uint16))


@cache
def _bfloat16_quantiles(mean: float, std: float) -> np.ndarray:
    normal, count = NormalDist(mean, std), 1 << 16
    values = np.array([normal.inv_cdf((index + 0.5) / count) for index in range(count)], dtype=np.float32)
    return ((values.view(np.uint32) + 0x8000) >> 16).astype("<u2")
