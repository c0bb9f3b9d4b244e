"""The one description of a model: an embedding, a list of layers, a norm and a head."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from slime.config.layout import ModelShard
from slime.core.units import round_up
from slime.layers import MTP, DecoderLayer, Embedding, LMHead, MoE, RMSNorm, ValueHead, VisionTower
from slime.layers.embedding import HEAD_WEIGHT
from slime.layers.lora import Adapter, LoRA, linear_modules
from slime.layers.weights import Size, Weight, hf_shapes


class Parameter(NamedTuple):
    """What choosing and counting need of a weight. A `Weight` of hundreds of experts is slow to make for each layer."""

    name: str  # as on a single rank
    is_expert: bool
    numel: int
    linear_widths: dict[str, tuple[int, int]]  # of each linear layer in it: inputs and outputs, summed over the experts


@dataclass(frozen=True)
class ModelSpec:
    embedding: Embedding
    layers: tuple[DecoderLayer, ...]
    norm: RMSNorm
    head: LMHead | ValueHead
    max_position_embeddings: int = field(compare=False)  # releases of one model differ in it
    is_fp8: bool = field(default=False, compare=False, kw_only=True)  # in its Hugging Face files
    family_flags: Mapping[str, Any] = field(default_factory=dict, compare=False)  # shape flags that no block gives
    sglang_max_length: int | None = field(default=None, compare=False)  # beyond it, SGLang runs another model
    sglang_obstacle: str | None = field(default=None, compare=False)  # why SGLang cannot serve this config.json
    vision: VisionTower | None = None
    # Set in a run with images, where the tower is among the weights: it has the tower for checkpoints that lack one.
    tower_folder: Path | None = field(default=None, compare=False, kw_only=True)
    mtp: MTP | None = field(default=None, compare=False)  # no part of `weights`: only some runs use it
    # An export copies the tensors of the original files that begin so, unless they are among the weights.
    untrained_prefixes: tuple[str, ...] = field(default=(), compare=False)
    # What a run trains of it. `tuning.py` sets both.
    frozen_names: frozenset[str] = field(default=frozenset(), compare=False, kw_only=True)
    lora: LoRA | None = field(default=None, compare=False, kw_only=True)

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def hidden_size(self) -> int:
        return self.embedding.hidden_size

    @property
    def hf_prefix(self) -> str:
        return self.embedding.hf_prefix

    @property
    def vocab_size(self) -> int:
        return self.embedding.vocab_size

    @functools.cached_property
    def num_experts(self) -> int:
        """The experts of a layer that has any; 0 in a dense model."""
        return max((layer.mlp.num_experts for layer in self.layers if isinstance(layer.mlp, MoE)), default=0)

    @functools.cached_property
    def router_top_k(self) -> int:
        return max((layer.mlp.top_k for layer in self.layers if isinstance(layer.mlp, MoE)), default=0)

    @property
    def is_recurrent(self) -> bool:
        return self.state_size(1) > 0

    @property
    def last_attention_layer(self) -> DecoderLayer:
        """The last layer that has a KV cache."""
        return next(layer for layer in reversed(self.layers) if not layer.attention.state_shapes)

    @property
    def tower(self) -> VisionTower | None:
        """The vision tower, if the trainer runs it. Else it is one of `frozen_shapes`."""
        return self.vision if self.tower_folder else None

    @functools.cached_property
    def trains_tower(self) -> bool:
        """Whether any of the vision tower's parameters, or an adapter in it, gets a gradient."""
        names = (weight.name for weight in self.tower.weights(self.unsharded)) if self.tower else ()
        adapted = self.lora.modules if self.lora else ()
        return not self.frozen_names.issuperset(names) or any(name.startswith(VisionTower.hf_name) for name in adapted)

    @property
    def is_critic(self) -> bool:
        return isinstance(self.head, ValueHead)

    @property
    def unsharded(self) -> ModelShard:
        return ModelShard(range(self.num_layers))

    @functools.cached_property
    def parameter_count(self) -> int:
        """The number of parameters on a single rank, with the vocabulary padded."""
        return sum(self.count_elements(self.unsharded))

    @functools.cached_property
    def frozen_count(self) -> int:
        return sum(map(math.prod, self.frozen_shapes().values()))

    @functools.cached_property
    def largest_tensor(self) -> int:
        """The number of elements of the largest Hugging Face tensor."""
        groups = [self._end_weights(self.unsharded), *(layer.weights(self.unsharded) for layer in set(self.layers))]
        return max(math.prod(shape) for weights in groups for shape in hf_shapes(list(weights)).values())

    def as_critic(self) -> "ModelSpec":
        return replace(self, head=ValueHead(), mtp=None, frozen_names=self.frozen_names - {HEAD_WEIGHT})

    def with_mtp(self, mtp: MTP, *hf_prefixes: str) -> "ModelSpec":
        """Return the model with its MTP layers, if it has any. Their tensors begin with `hf_prefixes`."""
        return replace(self, mtp=mtp, untrained_prefixes=hf_prefixes) if mtp.count else self

    def with_images(self, hf_folder: Path) -> "ModelSpec":
        return replace(self, tower_folder=hf_folder)

    def with_vocab_size(self, vocab_size: int) -> "ModelSpec":
        return replace(self, embedding=replace(self.embedding, vocab_size=vocab_size))

    def runs(self, numbers: range | None = None) -> list[tuple[DecoderLayer, int]]:
        """Return each run of equal layers among `numbers`, or among all, with its length."""
        layers = self.layers if numbers is None else self.layers[numbers.start : numbers.stop]
        return [(layer, len(list(run))) for layer, run in itertools.groupby(layers)]

    def weights(self, shard: ModelShard | None = None) -> list[Weight]:
        """Return the parameters and buffers of one rank, or of the whole model."""
        shard = shard or self.unsharded
        weights = [self._marked(weight, _name_on_one_rank(weight)) for weight in self._end_weights(shard)]
        stacks_layers = len(self._all_runs) == 1  # as Megatron does, and only if all are alike
        for number in shard.layers:
            module, hf_module = f"decoder.layers.{number - shard.layers.start}", f"{self.hf_prefix}.layers.{number}"
            for weight in self.layers[number].weights(shard):
                weight = self._marked(weight, f"decoder.layers.{number}.{weight.name}")
                if stacks_layers:
                    stacked = weight.within(module, hf_module, "decoder.layers").stacked(number, self.num_layers)
                    weights.append(replace(stacked, stacked_layer=number))
                else:
                    weights.append(weight.within(module, hf_module, f"decoder.layers.{number}"))
        return weights

    def adapters(self, shard: ModelShard | None = None) -> list[Adapter]:
        """Return LoRA's adapters on one rank, or in the whole model. They are no part of `weights`."""
        if not self.lora:
            return []
        shard = shard or self.unsharded
        return [adapter for weight in self.weights(shard) for adapter in self.lora.adapters(weight, shard)]

    def adapter_weights(self, shard: ModelShard | None = None) -> list[Weight]:
        return [factor for adapter in self.adapters(shard) for factor in (adapter.a, adapter.b)]

    def trained_weights(self, shard: ModelShard | None = None) -> list[Weight]:
        """Return the parameters that get gradients, apart from those of an MTP layer."""
        own = [weight for weight in self.weights(shard) if not (weight.is_frozen or weight.is_buffer)]
        return own + self.adapter_weights(shard)

    def inventory(self, shard: ModelShard | None = None) -> Iterator[Parameter]:
        """Yield a summary of each of one rank's parameters, or of the whole model's."""
        shard = shard or self.unsharded
        yield from _summaries(self._end_weights(shard))
        for number in shard.layers:
            for item in _inventory_of_layer(self.layers[number], replace(shard, layers=range(0))):
                widths = {f"{self.hf_prefix}.layers.{number}.{name}": own for name, own in item.linear_widths.items()}
                yield item._replace(name=f"decoder.layers.{number}.{item.name}", linear_widths=widths)

    def count_trained(self, shard: ModelShard, alignment: int = 1) -> tuple[int, int]:
        """Return as `count_elements` does what one rank trains: the parameters that are not frozen, and adapters."""
        (dense, experts), tuned = self.count_elements(shard, alignment), self._count_tuned(shard, alignment)
        return dense - tuned[0] + tuned[2], experts - tuned[1] + tuned[3]

    def count_frozen(self, shard: ModelShard, alignment: int = 1) -> tuple[int, int]:
        dense, experts, *_ = self._count_tuned(shard, alignment)
        return dense, experts

    def mtp_weights(self, shard: ModelShard | None = None) -> list[Weight]:
        """Return one rank's share of the MTP layer, which is on the last pipeline stage, or all of it."""
        shard = shard or self.unsharded
        return list(self.mtp.weights(shard)) if self.mtp and shard.layers.stop == self.num_layers else []

    def count_mtp_elements(self, shard: ModelShard, alignment: int) -> tuple[int, int]:
        is_held = self.mtp and shard.layers.stop == self.num_layers
        return _count_in_layer(self.mtp, replace(shard, layers=range(0)), alignment) if is_held else (0, 0)

    def hf_shapes(self) -> dict[str, Size]:
        return hf_shapes(self.weights())

    def frozen_shapes(self) -> dict[str, Size]:
        """Return the Hugging Face tensors that an engine needs beside the weights, and that no training changes."""
        return self.vision.hf_shapes() if self.vision and not self.tower else {}

    def count_elements(self, shard: ModelShard, alignment: int = 1) -> tuple[int, int]:
        """Return one rank's number of dense and of expert parameters, with each weight padded to `alignment`."""
        if (shard, alignment) not in self._element_counts:
            dense, experts = _count(self._end_weights(shard), alignment)
            for layer, count in self.runs(shard.layers):
                own_dense, own_experts = _count_in_layer(layer, replace(shard, layers=range(0)), alignment)
                dense, experts = dense + count * own_dense, experts + count * own_experts
            self._element_counts[shard, alignment] = dense, experts
        return self._element_counts[shard, alignment]

    def forward_flops(self, length: int) -> int:
        """Return the FLOPs of a forward pass over one causal sequence, the LM head included."""
        layers = sum(count * layer.flops(length) for layer, count in self._all_runs)
        return length * (layers + 2 * self.vocab_size * self.hidden_size)

    def cache_size(self, engine_tp_size: int) -> int:
        """Return the elements of KV cache that one token takes on one engine rank."""
        return sum(count * layer.attention.cache_size(engine_tp_size) for layer, count in self._all_runs)

    def state_size(self, engine_tp_size: int) -> int:
        """Return the elements of recurrent state that one request takes on one engine rank."""
        sizes = (count * math.prod(shape) for layer, count in self._all_runs for shape in layer.attention.state_shapes)
        return sum(sizes) // engine_tp_size

    def flags(self) -> dict[str, Any]:
        """Return the values of the Megatron flags that describe this model."""
        flags = {**self.family_flags, **(self.mtp.flags() if self.mtp else {"mtp_num_layers": 0})}
        for layer, _ in self._all_runs:
            flags |= layer.flags()
        pattern = [int(isinstance(layer.mlp, MoE)) for layer in self.layers]
        return flags | {
            "moe_layer_freq": pattern if any(pattern) and not all(pattern) else 1,
            "num_layers": self.num_layers,
            "hidden_size": self.hidden_size,
            "vocab_size": self.vocab_size,
            "max_position_embeddings": self.max_position_embeddings,
            "untie_embeddings_and_output_weights": not self.head.is_tied,
        }

    @functools.cached_property
    def _all_runs(self) -> list[tuple[DecoderLayer, int]]:
        return self.runs()

    @functools.cached_property
    def _element_counts(self) -> dict[tuple[ModelShard, int], tuple[int, int]]:
        return {}  # a search for a plan that fits asks thousands of times

    @functools.cached_property
    def _tuned_counts(self) -> dict[tuple[ModelShard, int], list[int]]:
        return {}

    def _count_tuned(self, shard: ModelShard, alignment: int) -> list[int]:
        """Count the frozen dense and expert parameters, and then those of the adapters."""
        if not self.frozen_names:
            return [0] * 4
        if (shard, alignment) not in self._tuned_counts:
            counts = self._tuned_counts[shard, alignment] = [0] * 4
            for item in self.inventory(shard):
                if item.name in self.frozen_names:
                    counts[item.is_expert] += round_up(item.numel, alignment)
                for module, widths in item.linear_widths.items():
                    if self.lora and module in self.lora.modules:
                        counts[2 + item.is_expert] += sum(round_up(self.lora.rank * each, alignment) for each in widths)
        return self._tuned_counts[shard, alignment]

    def _marked(self, weight: Weight, name: str) -> Weight:
        return replace(weight, is_frozen=True) if name in self.frozen_names else weight

    def _end_weights(self, shard: ModelShard) -> Iterator[Weight]:
        if shard.layers.start == 0:
            yield self.embedding.weight(shard.tensor)
            if self.tower:
                yield from self.tower.weights(shard)
        if shard.layers.stop == self.num_layers:
            for weight in self.norm.weights(shard):
                yield weight.within("decoder.final_layernorm", f"{self.hf_prefix}.norm")
            yield from self.head.weights(self.embedding, shard)


def _name_on_one_rank(weight: Weight) -> str:
    """Return the name of a weight outside the layers. The last stage's copy of a tied embedding has that one's."""
    return weight.key if weight.is_vocab_padded else weight.name


@functools.cache
def _inventory_of_layer(layer: DecoderLayer, shard: ModelShard) -> list[Parameter]:
    return list(_summaries(layer.weights(shard)))


def _summaries(weights: Iterator[Weight]) -> Iterator[Parameter]:
    for weight in weights:
        if not weight.is_buffer:
            inputs = math.prod(weight.shape[:-2]) * weight.shape[-1]
            modules = linear_modules(weight).items()
            widths = {module: (inputs, sum(hf.shape[0] for _, hf in parts)) for module, parts in modules}
            yield Parameter(_name_on_one_rank(weight), weight.is_expert, weight.numel, widths)


@functools.cache
def _count_in_layer(layer: DecoderLayer | MTP, shard: ModelShard, alignment: int) -> tuple[int, int]:
    return _count(layer.weights(shard), alignment)


def _count(weights: Iterator[Weight], alignment: int) -> tuple[int, int]:
    counts = [0, 0]
    for weight in weights:
        if not weight.is_buffer:
            counts[weight.is_expert] += round_up(weight.numel, alignment)
    return counts[0], counts[1]
