"""Computes rotary position embeddings, for the trainer and the embedded engine."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from slime.layers.rope import RoPE, YaRN


class Rotation(NamedTuple):
    """The rotation of each token's heads. Both tensors are [tokens, 1, rotary dim]."""

    cos: Tensor
    signed_sin: Tensor
    interleaved: bool = False

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, dtype: torch.dtype, rope: RoPE) -> "Rotation":
        """Return the rotations at `positions`, which are [tokens], or for M-RoPE [tokens, 3]."""
        by_frequency = positions[:, None] if positions.dim() == 1 else positions[:, _position_axes(rope)]
        angles = by_frequency[:, None] * frequencies
        cos, sin = (angles.cos() * rope.amplitude).to(dtype), (angles.sin() * rope.amplitude).to(dtype)
        interleaved = rope.interleaved
        axis = -1 if interleaved else -2
        return cls(torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2), interleaved)

    def apply(self, heads: Tensor) -> Tensor:
        dim = self.cos.shape[-1]
        if dim < heads.shape[-1]:
            return torch.cat([self.apply(heads[..., :dim]), heads[..., dim:]], -1)
        partners = heads.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if self.interleaved else heads.roll(dim // 2, -1)
        return torch.addcmul(heads * self.cos, partners, self.signed_sin)


def inverse_frequencies(rope: RoPE) -> Tensor:
    frequencies = 1.0 / rope.base ** (torch.arange(0, rope.dim, 2).float() / rope.dim)
    if (scaling := rope.scaling) is None:
        return frequencies
    if isinstance(scaling, YaRN):
        return torch.lerp(frequencies, frequencies / scaling.factor, _yarn_ramp(rope, scaling))
    # Llama 3 slows the waves that turn only a few times within the original context, and blends in between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


def _position_axes(rope: RoPE) -> list[int]:
    """Return the axis that each frequency follows. They take turns, and time has all that the others leave."""
    assert rope.sections
    return [index % 3 if index < 3 * rope.sections[index % 3] else 0 for index in range(rope.dim // 2)]


def _yarn_ramp(rope: RoPE, yarn: YaRN) -> Tensor:
    """Return how much of the scaling each wave gets, from 0 for the fast ones to 1 for the slow ones."""

    def wave_that_turns(times: float) -> float:
        return rope.dim / 2 * math.log(yarn.original_max_position_embeddings / (2 * math.pi * times), rope.base)

    first = max(math.floor(wave_that_turns(yarn.beta_fast)), 0)
    last = min(math.ceil(wave_that_turns(yarn.beta_slow)), rope.dim - 1)
    return ((torch.arange(rope.dim // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def cos_sin_cache(rope: RoPE, length: int, dtype: torch.dtype) -> Tensor:
    """Return the rotations of the first `length` positions, as [position, cosine or signed sine, rotary dim]."""
    rotation = Rotation.at(torch.arange(length), inverse_frequencies(rope), dtype, rope)
    return torch.cat([rotation.cos, rotation.signed_sin], 1)


def look_up(rope: RoPE, cache: Tensor, positions: Tensor) -> Rotation:
    """Return the rotations at `positions` from a `cos_sin_cache`."""
    rows = cache[positions]
    return Rotation(rows[:, :1], rows[:, 1:], rope.interleaved)
