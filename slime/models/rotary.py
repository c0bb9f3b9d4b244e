"""How fast a model's rotary positions turn."""

import math

import torch
from torch import Tensor

from slime.config.shape import ModelShape
from slime.layers.kernels.rope import Rotation


def rotary_frequencies(shape: ModelShape) -> Tensor:
    frequencies = 1.0 / shape.rotary_base ** (torch.arange(0, shape.kv_channels, 2).float() / shape.kv_channels)
    if (scaling := shape.rope_scaling) is None:
        return frequencies
    # Llama 3 slows the waves that turn only a few times within the original context, and blends in between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


def rotary_cache(shape: ModelShape, length: int, dtype: torch.dtype) -> Tensor:
    """[position, cosine or signed sine, head width]."""
    return torch.cat(Rotation.at(torch.arange(length), rotary_frequencies(shape), dtype), 1)
