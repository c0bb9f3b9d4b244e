"""Maps a rank's shard of a parameter to its torch_dist key and its Hugging Face tensors, in both directions."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from slime.config.layout import ModelShard, Shard

if TYPE_CHECKING:
    import torch

Size = tuple[int, ...]


@dataclass(frozen=True)
class HfSlice:
    """A rectangular slice of a Hugging Face tensor."""

    name: str
    whole_shape: Size
    offset: Size
    shape: Size

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.shape, strict=True))


@dataclass(frozen=True)
class StoredSlice:
    """Consecutive rows of a parameter that are one slice of its torch_dist tensor.

    The rows form `groups` equal runs, and each run takes rows from each HF slice in turn. Rows left over are padding.
    """

    shape: Size
    stored_offset: Size
    hf_slices: tuple[HfSlice, ...]
    groups: int = 1

    @property
    def unpadded_rows(self) -> int:
        return sum(hf_slice.shape[0] for hf_slice in self.hf_slices)


@dataclass(frozen=True)
class Weight:
    """One rank's shard of a parameter."""

    name: str  # of the parameter in the trainer's model
    shape: Size
    key: str  # in torch_dist, where equal layers, and then experts, are stacked along the first axes
    stored_shape: Size
    slices: tuple[StoredSlice, ...] = field(compare=False)
    stacked_layer: int | None = None  # its index along the axis of layers, if the stored tensor has one
    is_expert: bool = False
    is_copy: bool = False  # another rank has the same values, and saves and sends them
    is_vocab_padded: bool = False  # the number of stored rows then depends on the writer's layout
    is_buffer: bool = False  # no parameter: it has no gradient, and is in float32 whatever the run's dtype
    is_linear: bool = False  # the matrix of one or more linear layers, to which LoRA can add adapters
    is_frozen: bool = field(default=False, compare=False)  # a parameter that the run does not train

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def within(self, module: str, hf_module: str, key_module: str | None = None) -> "Weight":
        """Return this weight with its names prefixed by those of the module that holds it."""
        slices = tuple(
            replace(item, hf_slices=tuple(replace(hf, name=f"{hf_module}.{hf.name}") for hf in item.hf_slices))
            for item in self.slices
        )
        return replace(self, name=f"{module}.{self.name}", key=f"{key_module or module}.{self.key}", slices=slices)

    def stacked(self, index: int, count: int) -> "Weight":
        """Return this weight as entry `index` of a stored tensor that has a new first axis of length `count`."""
        slices = tuple(replace(item, stored_offset=(index, *item.stored_offset)) for item in self.slices)
        return replace(self, stored_shape=(count, *self.stored_shape), slices=slices)

    def slice_views(self, tensor: "torch.Tensor") -> Iterator[tuple[StoredSlice, "torch.Tensor"]]:
        flats = tensor.view(-1).split([math.prod(item.shape) for item in self.slices])
        return ((item, flat.view(item.shape)) for item, flat in zip(self.slices, flats, strict=True))

    def hf_views(self, tensor: "torch.Tensor") -> dict[HfSlice, "torch.Tensor"]:
        """Return the views of `tensor` that hold each HF slice. With several groups, a view has an axis for them."""
        found: dict[HfSlice, torch.Tensor] = {}
        for item, view in self.slice_views(tensor):
            rows, counts = view[: item.unpadded_rows], [hf.shape[0] // item.groups for hf in item.hf_slices]
            views = rows.split(counts) if item.groups == 1 else rows.unflatten(0, (item.groups, -1)).split(counts, 1)
            found |= {hf: view for hf, view in zip(item.hf_slices, views, strict=True) if hf.shape[0]}
        return found


def hf_shapes(weights: Iterable[Weight]) -> dict[str, Size]:
    """Return the whole shape of each Hugging Face tensor that `weights` come from."""
    return {hf.name: hf.whole_shape for weight in weights for item in weight.slices for hf in item.hf_slices}


def slice_of(name: str, size: Size, shard: Shard, axis: int) -> HfSlice:
    """Return one shard of a tensor that is split along `axis`."""
    ranges = [shard.of(length) if index == axis else range(length) for index, length in enumerate(size)]
    return HfSlice(name, size, tuple(own.start for own in ranges), tuple(map(len, ranges)))


def weight_of(stored: HfSlice, *slices: StoredSlice) -> Weight:
    """Return the weight that is the slice `stored` of a torch_dist tensor of the same name."""
    return Weight(stored.name, stored.shape, stored.name, stored.whole_shape, slices)


def column_parallel(name: str, hf_name: str, size: Size, shard: Shard) -> Weight:
    """Return a weight that is split along its output axis, as in Megatron's ColumnParallelLinear."""
    hf = slice_of(hf_name, size, shard, 0)
    return weight_of(replace(hf, name=name), StoredSlice(hf.shape, hf.offset, (hf,)))


def row_parallel(name: str, hf_name: str, size: Size, shard: Shard) -> Weight:
    """Return a weight that is split along its input axis, as in Megatron's RowParallelLinear."""
    hf = slice_of(hf_name, size, shard, len(size) - 1)
    return weight_of(replace(hf, name=name), StoredSlice(hf.shape, hf.offset, (hf,)))


def replicated(name: str, hf_name: str, size: Size, shard: ModelShard) -> Weight:
    """Return a weight that each tensor-parallel rank holds whole."""
    return replace(row_parallel(name, hf_name, size, Shard()), is_copy=shard.tensor.index > 0)
