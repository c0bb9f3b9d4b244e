"""LoRA's adapters, whose shapes, shards and names all follow from the weights that they adapt."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from slime.config.layout import ModelShard
from slime.layers.weights import HfSlice, StoredSlice, Weight

MERGED_AT_ONCE = 1 << 24  # elements of a bfloat16 weight, which a merge widens to float32
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")


@dataclass(frozen=True)
class Adapter:
    """One rank's shard of the two factors of a Hugging Face linear layer. Those of a layer's experts are stacked."""

    base: Weight  # which may fuse several such layers
    module: str
    a: Weight
    b: Weight
    partial: Weight | None  # the factor that tensor parallelism does not split, so that ranks add up its gradient


@dataclass(frozen=True)
class LoRA:
    rank: int
    alpha: float
    modules: frozenset[str]  # as `module_of` names them

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    def adapts(self, hf_name: str) -> bool:
        return hf_name.endswith(".weight") and module_of(hf_name) in self.modules

    def a_slice(self, base: HfSlice) -> HfSlice:
        """Return the columns of A that a slice of a base matrix needs."""
        name = f"{base.name.removesuffix('weight')}lora_A.weight"
        return HfSlice(name, (self.rank, base.whole_shape[1]), (0, base.offset[1]), (self.rank, base.shape[1]))

    def b_slice(self, base: HfSlice) -> HfSlice:
        """Return the rows of B that a slice of a base matrix needs."""
        name = f"{base.name.removesuffix('weight')}lora_B.weight"
        return HfSlice(name, (base.whole_shape[0], self.rank), (base.offset[0], 0), (base.shape[0], self.rank))

    def adapters(self, base: Weight, shard: ModelShard) -> Iterator[Adapter]:
        for module, parts in linear_modules(base).items():
            if module in self.modules:
                a = _factor(base, module, "A", [(expert, self.a_slice(hf)) for expert, hf in parts])
                b = _factor(base, module, "B", [(expert, self.b_slice(hf)) for expert, hf in parts])
                is_later = (shard.expert_tensor if base.is_expert else shard.tensor).index > 0
                a, b = (replace(factor, is_copy=is_later and _is_whole(factor)) for factor in (a, b))
                partial = None if _is_whole(a) == _is_whole(b) else a if _is_whole(a) else b
                yield Adapter(base, module, a, b, partial)


def module_of(hf_name: str) -> str:
    """Return the module of a Hugging Face weight. All experts of a layer count as one, as in `mlp.experts.up_proj`."""
    return _EXPERT_NUMBER.sub("", hf_name.removesuffix(".weight"))


def linear_modules(weight: Weight) -> dict[str, list[tuple[int | None, HfSlice]]]:
    """Return the Hugging Face linear layers in `weight`, each with its slices and their experts."""
    modules: dict[str, list[tuple[int | None, HfSlice]]] = {}
    if weight.is_linear:
        for item in weight.slices:
            for hf in item.hf_slices:
                expert = item.stored_offset[-3] if weight.is_expert else None
                modules.setdefault(module_of(hf.name), []).append((expert, hf))
    return modules


def _factor(base: Weight, module: str, kind: str, parts: list[tuple[int | None, HfSlice]]) -> Weight:
    """Return the parameter that holds these slices in turn. Its key is PEFT's name, so it is the same in any layout."""
    slices = tuple(
        StoredSlice(hf.shape, hf.offset if expert is None else (expert, *hf.offset), (hf,))
        for expert, hf in dict.fromkeys(parts)
    )
    local, stored = (base.shape[:1], base.stored_shape[-3:-2]) if base.is_expert else ((), ())
    shape = *local, sum(item.shape[0] for item in slices) // math.prod(local), slices[0].shape[1]
    name = f"{base.name.removesuffix('weight')}lora.{kind}.{module.rpartition('.')[2]}"
    key, whole_shape = f"{module}.lora_{kind}.weight", parts[0][1].whole_shape
    return Weight(name, shape, key, (*stored, *whole_shape), slices, is_expert=base.is_expert)


def _is_whole(factor: Weight) -> bool:
    return factor.shape[-2:] == factor.stored_shape[-2:]
