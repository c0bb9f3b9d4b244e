"""The transform of a sync's source to block-wise FP8. Each rank quantizes its own slices while a sync reads them."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from slime.core.collectives import from_all_ranks
from slime.layers.fp8 import BLOCK, block_counts, is_quantized, scale_slice, splits_blocks
from slime.layers.kernels.fp8 import E4M3, block_absmax, quantize_blocks, scales_of
from slime.layers.weights import HfSlice, Size
from slime.weight_sync.lazy_view import ComputedView, LazyView, View


class QuantizedView(ComputedView):
    """A slice of a matrix in FP8. `scales` are those of all blocks that it touches, and are kept up by their owner."""

    def __init__(self, hf: HfSlice, source: View, scales: Tensor) -> None:
        super().__init__(torch.Size(hf.shape), E4M3, scales.device)
        self._source, self._scales, self._start = source, scales, tuple(first % BLOCK for first in hf.offset)

    def absmax(self) -> Tensor:
        return block_absmax(self._matrix(), self._start)

    def _matrix(self) -> Tensor:
        return (self._source.read() if isinstance(self._source, LazyView) else self._source).reshape(self.shape)

    def _fill(self, destination: Tensor) -> Tensor:
        return destination.copy_(quantize_blocks(self._matrix(), self._scales, self._start))


class QuantizedWeights:
    """One rank's `views` with the projections in FP8, each followed by its scales. All ranks create one together."""

    def __init__(self, views: Mapping[HfSlice, View], group: dist.ProcessGroup | None) -> None:
        chosen = [hf for hf in views if is_quantized(hf.name)]
        everyones = from_all_ranks({hf.name: block_counts(hf.whole_shape) for hf in chosen if splits_blocks(hf)})
        members = dist.get_process_group_ranks(group) if group else range(len(everyones))
        shared = {name: shape for rank in members for name, shape in everyones[rank].items()}
        # Each rank of the group has a table for each tensor whose blocks they split, in the same order.
        shapes = shared | {hf.name: block_counts(hf.whole_shape) for hf in chosen}
        on_gpu = any(from_all_ranks(any(view.is_cuda for view in views.values())))
        sizes = [rows * columns for rows, columns in shapes.values()]
        self._scales = torch.zeros(sum(sizes), device="cuda" if on_gpu else "cpu")
        tables = {name: flat.view(shapes[name]) for name, flat in zip(shapes, self._scales.split(sizes), strict=True)}
        self._shared, self._group = self._scales[: sum(sizes[: len(shared)]) * (len(members) > 1)], group
        self._quantized: list[tuple[QuantizedView, Tensor]] = []
        self.views: dict[HfSlice, Tensor | ComputedView] = {}
        for hf, view in views.items():
            if hf.name not in tables:
                self.views[hf] = view
                continue
            touched = tables[hf.name][_touched_blocks(hf)]
            self.views[hf] = values = QuantizedView(hf, view, touched)
            self._quantized.append((values, touched))
            if all((own := scale_slice(hf)).shape):
                self.views[own] = tables[hf.name][own.slices]

    def refresh(self) -> None:
        """Compute the scales of the present weights. All ranks of the group call this before they read a view."""
        self._scales.zero_()
        for view, touched in self._quantized:
            torch.maximum(touched, view.absmax(), out=touched)
        if len(self._shared):
            dist.all_reduce(self._shared, dist.ReduceOp.MAX, self._group)
        self._scales.copy_(scales_of(self._scales))


def _touched_blocks(hf: HfSlice) -> tuple[slice, ...]:
    stops: Size = block_counts(own.stop for own in hf.slices)
    return tuple(slice(first // BLOCK, stop) for first, stop in zip(hf.offset, stops, strict=True))
