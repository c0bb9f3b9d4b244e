"""The two ends of a model: the token embedding, and a head for logits or for a critic's values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from slime.config.layout import ModelShard, Shard
from slime.core.units import round_up
from slime.layers.weights import HfSlice, StoredSlice, Weight, replicated, slice_of, weight_of

HEAD_WEIGHT = "output_layer.weight"


@dataclass(frozen=True)
class Embedding:
    vocab_size: int
    hidden_size: int
    hf_prefix: str = "model"  # the module that holds it, the layers and the last norm

    def padded_vocab_size(self, tp_size: int = 1) -> int:
        return round_up(self.vocab_size, 128 * tp_size)

    def weight(self, shard: Shard) -> Weight:
        return self.vocab_parallel("embedding.word_embeddings.weight", f"{self.hf_prefix}.embed_tokens.weight", shard)

    def vocab_parallel(self, name: str, hf_name: str, shard: Shard) -> Weight:
        """Return a matrix with a row for each token, padded as Megatron pads it and split by rows."""
        stored = slice_of(name, (self.padded_vocab_size(shard.count), self.hidden_size), shard, 0)
        rows = len(range(self.vocab_size)[stored.slices[0]])
        hf = HfSlice(hf_name, (self.vocab_size, self.hidden_size), stored.offset, (rows, self.hidden_size))
        return replace(weight_of(stored, StoredSlice(stored.shape, stored.offset, (hf,))), is_vocab_padded=True)


@dataclass(frozen=True)
class LMHead:
    is_tied: bool  # to the embedding

    def weights(self, embedding: Embedding, shard: ModelShard) -> Iterator[Weight]:
        """Yield the head's weight on a rank of the last pipeline stage, unless that rank's embedding serves as it."""
        if not self.is_tied:
            yield embedding.vocab_parallel(HEAD_WEIGHT, "lm_head.weight", shard.tensor)
        elif shard.layers.start > 0:
            yield replace(embedding.weight(shard.tensor), name=HEAD_WEIGHT, is_copy=True)


@dataclass(frozen=True)
class ValueHead:
    """A critic's head, which gives one number for each token."""

    is_tied = False

    def weights(self, embedding: Embedding, shard: ModelShard) -> Iterator[Weight]:
        yield replicated(HEAD_WEIGHT, "score.weight", (1, embedding.hidden_size), shard)
