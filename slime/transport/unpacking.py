"""Turns the bytes of `packing.py` back into a batch, whose tensors are views of a few large buffers."""

import io
import pickle
from typing import Any

import numpy as np
import torch

from slime.core.batch import Batch
from slime.core.units import round_up
from slime.transport.packing import ALIGNMENT, Block, block_views


class ShardReader:
    def __init__(self, pickles: np.ndarray) -> None:
        self._file = io.BytesIO(pickles.data)
        self._blocks: dict[str, Block]
        self._blocks, self._column_count = pickle.load(self._file)
        self.widened_bytes = sum(map(_widened_bytes, self._blocks.values()))

    def read(self, arrays: torch.Tensor, widened: torch.Tensor) -> Batch:
        """`arrays` holds the blocks. Those that travelled in a narrower type are converted into `widened`."""
        views, used = {}, 0
        for name, block in self._blocks.items():
            flat = arrays[block.start : block.start + block.nbytes].view(getattr(torch, block.wire))
            if block.wire != block.dtype:
                end = used + _widened_bytes(block)
                flat, used = widened[used:end].view(getattr(torch, block.dtype))[: len(flat)].copy_(flat), end
            views[name] = list(flat.split_with_sizes(block.sizes))
            for index, shape in block.shapes.items():
                views[name][index] = views[name][index].view(shape)
        unpickler = _ViewPlacer(self._file, views)
        return dict(unpickler.load() for _ in range(self._column_count))


class _ViewPlacer(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, views: dict[str, list[torch.Tensor]]) -> None:
        super().__init__(file)
        # No bound method: in the unpickler's memo it would make a cycle, which keeps outgrown buffers alive.
        self._look_up = lambda block, index=None: views[block] if index is None else views[block][index]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._look_up if found is block_views else found


def _widened_bytes(block: Block) -> int:
    if block.wire == block.dtype:
        return 0
    return round_up(sum(block.sizes) * getattr(torch, block.dtype).itemsize, ALIGNMENT)
