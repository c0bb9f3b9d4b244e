"""The source of a sync: a trainer rank's weights as shards of Hugging Face tensors, and the buckets that carry them."""

import functools
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.distributed as dist

from slime.core.collectives import from_all_ranks
from slime.core.units import round_up
from slime.layers.fp8 import BLOCK, QUANTIZED_AT_ONCE, is_quantized
from slime.layers.weights import HfSlice
from slime.weight_sync.buckets import ALIGNMENT, Shard, plan_buckets
from slime.weight_sync.checksum import Sent
from slime.weight_sync.control import Loader
from slime.weight_sync.lazy_view import ComputedView, View, copy_view, summable, view_sums
from slime.weight_sync.quantization import QuantizedWeights
from slime.weight_sync.staging import Staging, create_staging


class ShardedWeights(Protocol):
    """Live views of a rank's weights. The ranks of `group` (None: all) hold each element exactly once."""

    @property
    def views(self) -> Mapping[HfSlice, View]: ...
    @property
    def group(self) -> dist.ProcessGroup | None: ...


class WeightSource:
    """Plans the buckets of the whole model, and packs those of this rank. Creating one is a collective call.

    The views are read only during a sync, and a transform of the weights is a `LazyView` among them. With `fp8`,
    the projections are quantized after that.
    """

    def __init__(self, weights: Sequence[ShardedWeights], buffer_bytes: int, fp8: bool = False) -> None:
        self.id, self.rank = uuid.uuid4().hex, dist.get_rank() if dist.is_initialized() else 0
        self.groups = [each.group for each in weights]
        self.members: list[list[int]] = []  # the global ranks of each group
        self.shards: list[Shard] = []
        self._views: dict[int, torch.Tensor | ComputedView] = {}  # of this rank's shards
        self._quantized: list[QuantizedWeights] = []
        for group, each in enumerate(weights):
            pieces = dict(_split_by_rows(each.views, buffer_bytes, fp8))
            if fp8:
                self._quantized.append(QuantizedWeights(pieces, each.group))
            own = self._quantized[-1].views if fp8 else pieces
            by_rank = from_all_ranks(
                [(key, _dtype_name(view), round_up(view.nbytes, ALIGNMENT)) for key, view in own.items()]
            )
            members = dist.get_process_group_ranks(each.group) if each.group else list(range(len(by_rank)))
            for owner, rank in enumerate(members):
                if rank == self.rank:
                    self._views |= enumerate(own.values(), len(self.shards))
                self.shards += [Shard(*item, group, owner) for item in by_rank[rank]]
            self.members.append(members)
        everyones = from_all_ranks(self.members)
        self.replicas = [sorted({tuple(own[group]) for own in everyones}) for group in range(len(weights))]
        self.buckets = plan_buckets(self.shards, buffer_bytes)
        self.staging_bytes = max(bucket.nbytes for bucket in self.buckets["direct"])
        self._on_gpu = any(from_all_ranks(any(view.is_cuda for view in self._views.values())))  # some may hold none
        self._copies: dict[tuple[Loader, int], list[tuple[torch.Tensor, torch.Tensor | ComputedView]]] = {}

    @functools.cached_property
    def staging(self) -> Staging:
        """The staging buffer. It is allocated on first use, since not every rank sends."""
        return create_staging(self.staging_bytes, self._on_gpu)

    @property
    def gpu_bytes(self) -> int:
        """The GPU memory that this holds outside torch's allocator."""
        return self.staging_bytes if self._on_gpu and "staging" in vars(self) else 0

    def manifest(self, roots: Sequence[Sequence[int]] | None = None) -> dict[str, Any]:
        """Return the arguments of `WeightReceiver.prepare`. `roots[group][owner]` broadcasts that rank's buckets."""
        slices = [shard.hf_slice for shard in self.shards]
        return {
            "sender_id": self.id,
            "dtypes": {shard.hf_slice.name: shard.dtype for shard in self.shards},
            "shapes": {each.name: each.whole_shape for each in slices},
            "shards": [(each.name, each.offset, each.shape) for each in slices],
            "buckets": {
                loader: [(roots[each.group][each.owner] if roots else 0, each.nbytes, each.shards) for each in buckets]
                for loader, buckets in self.buckets.items()
            },
        }

    def refresh(self) -> None:
        """Compute what all buckets depend on. All ranks call this before they pack the first."""
        for weights in self._quantized:
            weights.refresh()

    def pack(self, loader: Loader, index: int) -> None:
        """Start to copy a bucket into the staging buffer, if this rank owns it."""
        if (loader, index) not in self._copies:
            views = [self._views[number] for number in self.buckets[loader][index].shards if number in self._views]
            staged = self.staging.views((view.dtype, view.shape) for view in views)
            self._copies[loader, index] = list(zip(staged, views, strict=True))
        for destination, view in self._copies[loader, index]:
            copy_view(destination, view)

    def sums(self) -> Sent:
        """Return the word sums of this rank's shards."""
        names = [self.shards[number].hf_slice.name for number in self._views]
        named = zip(names, self._views.values(), strict=True)
        sums = view_sums([summable(name, view) if isinstance(view, torch.Tensor) else view for name, view in named])
        return list(zip(self._views, names, sums, strict=True))


def _dtype_name(tensor: torch.Tensor | ComputedView) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _split_by_rows(views: Mapping[HfSlice, View], limit: int, fp8: bool) -> Iterator[tuple[HfSlice, View]]:
    """Split the views that exceed `limit` along their first axis, whose entries may be groups of heads."""
    for whole, view in views.items():
        rows = whole.shape[0] // len(view)  # in each entry
        step = max(1, limit // ALIGNMENT * ALIGNMENT // view[:1].nbytes) if view.dim() > 1 else len(view)
        if fp8 and is_quantized(whole.name):  # that takes memory, and is fastest in whole blocks
            step = max(1, min(step, QUANTIZED_AT_ONCE // view.shape[1:].numel()))
            step = step // BLOCK * BLOCK if BLOCK < step < len(view) else step
        for first in range(0, len(view), step):
            entries = view[first : first + step]
            offset, shape = (whole.offset[0] + first * rows, *whole.offset[1:]), (len(entries) * rows, *whole.shape[1:])
            yield replace(whole, offset=offset, shape=shape), entries
