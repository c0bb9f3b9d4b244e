"""The RMS norm of the residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from slime.config.layout import ModelShard
from slime.layers.block import Block, PassLayout
from slime.layers.weights import Weight, replicated

if TYPE_CHECKING:
    from torch import nn

    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext


@dataclass(frozen=True)
class RMSNorm(Block):
    size: int
    eps: float
    zero_centered: bool = False  # it scales by 1 + weight

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield replicated("weight", "weight", (self.size,), shard)

    def flags(self) -> dict[str, Any]:
        return {"norm_epsilon": self.eps, "apply_layernorm_1p": self.zero_centered}

    def saved_activations(self, layout: PassLayout) -> float:
        # Its input, and its output for the next GEMM. A zero-centred norm also keeps that output before it is scaled.
        return (3 if self.zero_centered else 2) * self.size / layout.sequence_parallel_size

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.decoder import norm_module

        return norm_module(self.zero_centered)(context.config, self.size, self.eps)

    def build_inference(self) -> "inference.Norm":
        from slime.layers import inference

        return inference.Norm(self.size, self.eps, self.zero_centered)
