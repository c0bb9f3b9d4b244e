"""What the rest of the library may ask of a block. Sizes are in elements, not bytes."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from slime.config.layout import ModelShard
from slime.layers.weights import Weight

if TYPE_CHECKING:
    from torch import nn

    from slime.layers.megatron.decoder import BuildContext

WEIGHT_ALIGNMENT = 64  # Megatron starts each parameter at a multiple of this


@dataclass(frozen=True)
class PassLayout:
    """How one rank runs a training pass, as far as its activations depend on that."""

    shard: ModelShard
    sequence_parallel_size: int
    context_parallel_size: int
    is_fused: bool  # plain torch also keeps what lies between the steps of a fused kernel


class Divisor(NamedTuple):
    """The parallel size `option` must divide `size`, which is the model's `what`."""

    option: str
    what: str
    size: int
    split_by: str | None = None  # another parallel size, which has divided `size` before


class Block(ABC):
    """A part of a model. Subclasses are frozen dataclasses, so that blocks can be compared."""

    @abstractmethod
    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        """Yield one rank's parameters, with names that are relative to the block."""

    @abstractmethod
    def flags(self) -> dict[str, Any]:
        """Return the values of the Megatron flags that describe this block."""

    @abstractmethod
    def saved_activations(self, layout: PassLayout) -> float:
        """Return what one rank keeps of each token for the backward pass."""

    @abstractmethod
    def build(self, context: "BuildContext") -> "nn.Module":
        """Build the trainer's module for one rank."""

    @abstractmethod
    def build_inference(self) -> "nn.Module":
        """Build the embedded engine's module, whose parameters have their Hugging Face names and shapes."""

    def flops(self, length: int) -> int:
        """Return the forward FLOPs for each token of a causal sequence of this length."""
        return 0

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        """Yield what a parallel layout must respect."""
        yield from ()
