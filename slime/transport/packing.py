"""Lays a shard out as one run of bytes: blocks of array data, then a pickle of everything else.

A block holds arrays of one type back to back, so that writing it is one concatenation and reading it one split.
"""

import io
import pickle
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from slime.core.batch import COLUMNS, IMAGES, Batch, Layout, arrival_dtype
from slime.core.errors import RunError
from slime.core.units import round_up

ALIGNMENT = 64
_TENSOR_DTYPES = {
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
}


@dataclass
class Block:
    wire: str
    dtype: str  # on arrival
    start: int = 0
    nbytes: int = 0
    sizes: list[int] = field(default_factory=list)  # elements of each array
    shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)  # of those that are not flat
    stays_on_host: bool = False  # images' pixels, of which the GPU needs only a few at a time


def block_views(block: str, index: int | None = None) -> Any:
    """Stand in the pickle for one array of a block, or for all. The reader's unpickler supplies the real function."""
    raise pickle.UnpicklingError("Only a BatchReceiver can read a packed shard.")


@dataclass
class _WholeBlock:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return block_views, (self.name,)


class PackedShard:
    """A shard laid out for sending, whose size is known before it is written.

    The pickles start at `array_bytes`: first the table of blocks, then the columns.
    """

    def __init__(self, shard: Batch) -> None:
        columns = io.BytesIO()
        pickler = _ArrayLifter(columns)
        for name, values in shard.items():
            try:
                pickler.dump((name, pickler.prepare(name, values)))
            except (ValueError, TypeError, AttributeError, pickle.PicklingError) as error:
                raise RunError(f"Cannot send the column {name}: {error}. Fix the function that made it.") from error
        self._blocks, self._arrays = pickler.blocks, pickler.arrays
        self.array_bytes = 0
        for block in sorted(self._blocks.values(), key=lambda block: block.stays_on_host):
            block.start = self.array_bytes
            self.array_bytes += round_up(block.nbytes, ALIGNMENT)
        self._pickles = pickle.dumps((self._blocks, len(shard)), pickle.HIGHEST_PROTOCOL) + columns.getvalue()
        self.nbytes = self.array_bytes + len(self._pickles)

    def write(self, buffer: np.ndarray) -> None:
        for name, block in self._blocks.items():
            if block.nbytes:
                arrays = self._arrays[name]
                np.concatenate(arrays, out=buffer[block.start : block.start + block.nbytes].view(arrays[0].dtype))
        buffer[self.array_bytes : self.nbytes] = np.frombuffer(self._pickles, np.uint8)


class _ArrayLifter(pickle.Pickler):
    """Pickles any value, but moves the numeric arrays and tensors in it, however deep, to blocks."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.blocks: dict[str, Block] = {}
        self.arrays: dict[str, list[np.ndarray]] = {}
        self._pixels: set[int] = set()  # the ids of the tensors that the schedule has split by image

    def prepare(self, name: str, values: Any) -> Any:
        """Convert a declared column to its dtypes. A column of flat arrays becomes one block, which is far faster."""
        column = COLUMNS.get(name)
        if name == IMAGES:
            lists = (inputs.get("pixel_values") for inputs in values if isinstance(inputs, dict))
            self._pixels = {id(pixels) for own in lists if isinstance(own, list) for pixels in own}
        if column is None or column.layout not in (Layout.RAGGED, Layout.STACKED):
            return values
        if column.layout is Layout.STACKED:
            return column.to_array(values)
        arrays = [column.to_array(value) for value in values]
        if column.dtype is None:
            return arrays
        wire, sizes = column.wire or column.dtype, [len(array) for array in arrays]
        self.blocks[name] = Block(wire, column.dtype, nbytes=sum(sizes) * np.dtype(wire).itemsize, sizes=sizes)
        self.arrays[name] = arrays
        return _WholeBlock(name)

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")  # without it, there are no tensors
        if torch and isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_quantized:
            wire = dtype = str(value.dtype).removeprefix("torch.")
            flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
            # As bytes, for numpy lacks some of torch's types. A tensor of one element may have any stride.
            data = flat.as_strided((flat.numel(),), (1,)).view(torch.uint8).numpy()
        elif type(value) in (np.ndarray, np.memmap) and (wire := value.dtype.name) in _TENSOR_DTYPES:
            dtype = arrival_dtype(value)
            data = np.ascontiguousarray(value, wire).reshape(-1).view(np.uint8)
        else:
            return NotImplemented
        is_pixels = id(value) in self._pixels
        name = f"pixels in {dtype}" if is_pixels else f"{wire} to {dtype}"
        if name not in self.blocks:
            self.blocks[name], self.arrays[name] = Block(wire, dtype, stays_on_host=is_pixels), []
        block, index = self.blocks[name], len(self.arrays[name])
        self.arrays[name].append(data)
        block.nbytes += len(data)
        block.sizes.append(len(data) // value.itemsize)
        if value.ndim != 1:
            block.shapes[index] = tuple(value.shape)
        return block_views, (name, index)
