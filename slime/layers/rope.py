"""Rotary position embeddings. `kernels/rope.py` computes them."""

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
class RoPE:
    dim: int  # the first so many channels of a head rotate
    base: float
    scaling: Llama3Scaling | None = None
    interleaved: bool = False  # neighbouring channels are paired, not those of the two halves

    def flags(self) -> dict[str, Any]:
        return {
            "rotary_interleaved": self.interleaved,
            "rotary_base": self.base,
            "use_rope_scaling": self.scaling is not None,
            "rotary_scaling_factor": self.scaling.factor if self.scaling else 1.0,
        }
