"""Reads slices of tensors from a torch_dist checkpoint, however its writer was laid out.

Torch's own reader unpickles whatever the files name, needs all ranks to take part, and loads each stored chunk whole.
This one runs no code from the files, works alone, and reads only the wanted bytes, a few MiB at a time.
"""

import io
import os
import struct
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from slime.checkpoint.folder import damaged
from slime.checkpoint.torch_dist import TensorSlice, io_threads
from slime.checkpoint.torch_dist_index import Chunk, TorchDistIndex, unpickle_inert
from slime.core import heartbeat
from slime.core.errors import UsageError
from slime.core.units import MIB

_LARGEST_READ = 8 * MIB
_SMALLEST_SKIP = 2048  # bytes between two wanted rows; over fewer, one long read beats many short ones


def read_slices(index: TorchDistIndex, slices: Iterable[TensorSlice], in_threads: bool = True) -> None:
    """Fills each slice from the stored chunks that overlap it, converting to its dtype."""
    jobs = []
    for item in slices:
        stored = index.tensor(item.key)
        chunks = stored.overlapping(item.offset, tuple(item.tensor.shape))
        overlaps = [(chunk, *_overlap(item, chunk)) for chunk in chunks]
        if sum(destination.numel() for _, _, destination in overlaps) != item.tensor.numel():
            raise UsageError(f"{index.folder} holds only a part of {item.key}. Name a checkpoint of this model.")
        jobs += [(stored.dtype, *overlap) for overlap in overlaps]

    def read(dtype: str, chunk: Chunk, corner: list[int], destination: torch.Tensor) -> None:
        heartbeat.beat()
        path = index.folder / chunk.file
        try:
            with path.open("rb", buffering=0) as file:
                _ChunkFile(file.fileno(), chunk, getattr(torch, dtype)).copy(corner, destination)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # what a damaged file raises depends on where it is damaged
            raise damaged(path, error) from None

    with ThreadPoolExecutor(io_threads()) as pool:
        list((pool.map if in_threads else map)(lambda job: read(*job), jobs))


def _overlap(item: TensorSlice, chunk: Chunk) -> tuple[list[int], torch.Tensor]:
    """Return where the overlap of a slice and a chunk begins in the chunk, and that overlap as a view of the slice."""
    corner, in_slice = [], []
    for item_start, start, size in zip(item.offset, chunk.offset, chunk.shape, strict=True):
        corner.append(max(0, item_start - start))
        in_slice.append(slice(max(0, start - item_start), start + size - item_start))
    return corner, item.tensor.detach()[tuple(in_slice)]


class _ChunkFile(io.RawIOBase):
    """A chunk as a file of its own: an uncompressed zip, with a pickle of the strides and a member for the values."""

    def __init__(self, descriptor: int, chunk: Chunk, dtype: torch.dtype) -> None:
        self._descriptor, self._chunk, self._dtype, self._at = descriptor, chunk, dtype, 0
        with zipfile.ZipFile(self) as archive:
            members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            pickled = io.BytesIO(archive.read(members["data.pkl"]))
        (_, _, name, _, count), first, shape, self._strides = unpickle_inert(pickled).arguments[:4]
        values = members[f"data/{name}"]
        fits = 0 <= first <= count - _extent(shape, self._strides) and values.file_size == count * dtype.itemsize
        if shape != chunk.shape or values.compress_type != zipfile.ZIP_STORED or not fits:
            raise ValueError("a tensor in it is not what .metadata describes")
        self.seek(values.header_offset + 26)  # the lengths of the name and the padding, which precede the values
        self._first_byte = values.header_offset + 30 + sum(struct.unpack("<2H", self.read(4))) + first * dtype.itemsize

    def copy(self, corner: list[int], destination: torch.Tensor) -> None:
        shape, strides, size = tuple(destination.shape), list(self._strides), self._dtype.itemsize
        axis = max(range(len(shape)), key=lambda axis: strides[axis] * (shape[axis] > 1))  # the outermost
        extent, rows, step = _extent(shape, self._strides), shape[axis], strides[axis]
        if extent * size > _LARGEST_READ:
            first, second = destination.chunk(2, axis)
            self.copy(corner, first)
            self.copy([at + first.shape[axis] * (each == axis) for each, at in enumerate(corner)], second)
            return
        start = self._first_byte + size * sum(at * stride for at, stride in zip(corner, strides, strict=True))
        run = extent - (rows - 1) * step
        if (step - run) * size < _SMALLEST_SKIP:
            rows, run = 1, extent
        else:
            strides[axis] = run
        buffer = np.empty((rows, run * size), np.uint8)  # torch's aligned blocks would fragment the heap
        for row, line in enumerate(buffer):
            if os.preadv(self._descriptor, [line], self._chunk.start + start + row * step * size) != len(line):
                raise EOFError("it is cut short")
        destination.copy_(torch.from_numpy(buffer).view(self._dtype).as_strided(shape, strides))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._chunk.length)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._chunk.length - self._at)
        content = os.pread(self._descriptor, left if size < 0 else min(size, left), self._chunk.start + self._at)
        self._at += len(content)
        return content


def _extent(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The number of stored elements from the first of a slice to its last."""
    return 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
