"""Multi-token prediction (MTP): one more layer after the model, which predicts the token after the next."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from slime.config.layout import ModelShard
from slime.layers.block import Block, Divisor, PassLayout
from slime.layers.decoder import DecoderLayer
from slime.layers.weights import Weight, replicated

if TYPE_CHECKING:
    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext
    from slime.layers.megatron.mtp import MTPModule


class MTPNames(NamedTuple):
    """The Hugging Face names of an MTP layer's modules."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    final_norm: str


@dataclass(frozen=True)
class MTP(Block):
    """It reads the model's normed output beside the next token's embedding, and borrows the embedding and the head."""

    layer: DecoderLayer
    hf_names: MTPNames
    hidden_first: bool = False  # in the input of the projection
    count: int = 1  # of such layers in the checkpoint. Only the first is ever run.

    borrowed_embeddings = 2

    @property
    def hidden_size(self) -> int:
        return self.layer.norm.size

    @property
    def parameter_count(self) -> int:
        return sum(weight.numel for weight in self.weights(ModelShard(range(1))))

    def cache_size(self, engine_tp_size: int) -> int:
        return self.layer.attention.cache_size(engine_tp_size)

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        """Yield one rank's parameters, with their full names."""
        names, hidden, module = self.hf_names, self.hidden_size, "mtp.layers.0"
        norms = {"enorm": names.embedding_norm, "hnorm": names.hidden_norm, "final_layernorm": names.final_norm}
        for name, hf_name in norms.items():
            yield from (weight.within(f"{module}.{name}", hf_name) for weight in self.layer.norm.weights(shard))
        yield replicated(f"{module}.eh_proj.weight", f"{names.projection}.weight", (hidden, 2 * hidden), shard)
        yield from (weight.within(f"{module}.transformer_layer", names.layer) for weight in self.layer.weights(shard))

    def flags(self) -> dict[str, Any]:
        return {"mtp_num_layers": self.count}

    def saved_activations(self, layout: PassLayout) -> float:
        return self.layer.saved_activations(layout) + 3 * self.layer.norm.saved_activations(layout)

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        return self.layer.divisors(engine_tp_size)

    def build(self, context: "BuildContext") -> "MTPModule":
        from slime.layers.megatron.mtp import MTPModule

        return MTPModule(self, context)

    def build_inference(self) -> "inference.MTP":
        from slime.layers import inference

        return inference.MTP(self)
