"""Rotary position embeddings. `kernels/rope.py` computes them."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's scaling of the rotary frequencies."""

    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192


@dataclass(frozen=True)
class YaRN:
    """YaRN's scaling of the rotary frequencies, which also sharpens the attention."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0  # a wave that turns this often within the original context is kept
    beta_slow: float = 1.0  # and one that turns only this often is slowed by the whole factor
    mscale: float = 1.0
    mscale_all_dim: float = 0.0

    def gain(self, mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(self.factor, 1))


@dataclass(frozen=True)
class RoPE:
    dim: int  # the first so many channels of a head rotate
    base: float
    scaling: Llama3Scaling | YaRN | None = None
    interleaved: bool = False  # neighbouring channels are paired, not those of the two halves
    sections: tuple[int, ...] | None = None  # M-RoPE: how many frequencies follow time, height and width

    @property
    def amplitude(self) -> float:
        """The factor by which a rotation also stretches its channels."""
        if not isinstance(yarn := self.scaling, YaRN):
            return 1.0
        both = yarn.mscale and yarn.mscale_all_dim
        return yarn.gain(yarn.mscale) / yarn.gain(yarn.mscale_all_dim) if both else yarn.gain(1)

    def flags(self) -> dict[str, Any]:
        flags = {
            "rotary_interleaved": self.interleaved,
            "rotary_base": self.base,
            "use_rope_scaling": isinstance(self.scaling, Llama3Scaling),
            "rotary_scaling_factor": self.scaling.factor if self.scaling else 1.0,
        }
        if isinstance(self.scaling, YaRN):
            flags |= {"mscale": self.scaling.mscale, "mscale_all_dim": self.scaling.mscale_all_dim}
        return flags
