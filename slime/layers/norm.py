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

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield replicated("weight", "weight", (self.size,), shard)

    def flags(self) -> dict[str, Any]:
        return {"norm_epsilon": self.eps}

    def saved_activations(self, layout: PassLayout) -> float:
        return 2 * self.size / layout.sequence_parallel_size  # its input, and its output for the next GEMM

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.decoder import RMSNormModule

        return RMSNormModule(context.config, self.size, self.eps)

    def build_inference(self) -> "inference.Norm":
        from slime.layers import inference

        return inference.Norm(self.size, self.eps)
