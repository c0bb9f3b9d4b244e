"""How rotary positions turn a head, in the trainer and in the embedded engine."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Both are [tokens, 1, width]."""

    cos: Tensor
    signed_sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> "Rotation":
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
        return cls(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1))

    def apply(self, heads: Tensor) -> Tensor:
        return torch.addcmul(heads * self.cos, heads.roll(heads.shape[-1] // 2, -1), self.signed_sin)
