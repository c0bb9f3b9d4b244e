"""Reads and writes boxes of tensors in PyTorch's distributed checkpoint format, which Megatron calls torch_dist.

Torch's own reader unpickles whatever `.metadata` names, and needs all ranks to take part. This one runs no code from
the files, works alone, and holds only a few boxes in memory at a time.
"""

import functools
import io
import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from slime.core.errors import UsageError
from slime.core.units import MIB
from slime.models.checkpoint_folder import write_durably

_LARGEST_STORED_BOX = 64 * MIB


@dataclass(frozen=True)
class Box:
    """`tensor` is the part of the stored tensor `key` that begins at `offset`."""

    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    tensor: torch.Tensor


@dataclass(frozen=True)
class Record:
    """Where a box was written. An object that is no tensor has no `chunk`."""

    key: str
    place: _StorageInfo
    chunk: dcp.ChunkStorageMetadata | None = None
    whole_shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.uint8


def write_boxes(path: Path, boxes: Iterable[Box]) -> list[Record]:
    records = []
    with path.open("wb") as file:
        for box in (piece for whole in boxes for piece in _small_boxes(whole)):
            start = file.tell()
            torch.save(box.tensor.detach().to("cpu", copy=True), file)  # a view would bring its whole storage
            place = _StorageInfo(path.name, start, file.tell() - start)
            chunk = dcp.ChunkStorageMetadata(torch.Size(box.offset), box.tensor.shape)
            records.append(Record(box.key, place, chunk, box.whole_shape, box.tensor.dtype))
        file.flush()
        os.fsync(file.fileno())
    return records


def write_shared_object(path: Path, keys: Iterable[str], value: Any) -> list[Record]:
    content = io.BytesIO()
    torch.save(value, content)
    write_durably(path, content.getvalue())
    return [Record(key, _StorageInfo(path.name, 0, content.tell())) for key in keys]


def write_index(folder: Path, records: Iterable[Record]) -> None:
    entries: dict[str, Any] = {}
    places = {}
    for record in records:
        if record.chunk is None:
            entries[record.key] = dcp.BytesStorageMetadata()
            places[dcp.MetadataIndex(record.key)] = record.place
            continue
        blank = dcp.TensorStorageMetadata(dcp.TensorProperties(record.dtype), torch.Size(record.whole_shape), [])
        chunks = entries.setdefault(record.key, blank).chunks
        places[dcp.MetadataIndex(record.key, record.chunk.offsets, len(chunks))] = record.place
        chunks.append(record.chunk)
    write_durably(folder / ".metadata", pickle.dumps(dcp.Metadata(entries, storage_data=places)))


class TorchDistReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                index = _IndexUnpickler(file).load()
            self._entries, self._places = index.state_dict_metadata, index.storage_data
        except Exception as error:  # a damaged pickle can raise anything
            raise UsageError(f"Cannot read {folder / '.metadata'}: {error!r}. Use another checkpoint.") from None

    def shape_of(self, key: str) -> tuple[int, ...] | None:
        entry = self._entries.get(key)
        return tuple(entry.size) if isinstance(entry, dcp.TensorStorageMetadata) else None

    def read_into(self, boxes: Sequence[Box]) -> None:
        """Fills each box from the stored chunks that overlap it, however the writer was laid out."""
        jobs: list[Callable[[], None]] = []
        for box in boxes:
            if self.shape_of(box.key) is None:
                raise UsageError(f"{self.folder} lacks the tensor {box.key}. Name a checkpoint of this model.")
            filled = 0
            for chunk in self._entries[box.key].chunks:
                if overlap := _overlap(box, chunk):
                    destination, source = overlap
                    filled += destination.numel()
                    place = self._places[dcp.MetadataIndex(box.key, chunk.offsets)]
                    jobs.append(functools.partial(self._copy, place, source, destination))
            if filled != box.tensor.numel():
                raise UsageError(f"{self.folder} holds only a part of {box.key}. Name a checkpoint of this model.")
        with ThreadPoolExecutor(io_threads()) as pool:
            list(pool.map(lambda job: job(), jobs))

    def _copy(self, place: _StorageInfo, source: tuple[slice, ...], destination: torch.Tensor) -> None:
        path = self.folder / Path(place.relative_path).name
        try:
            with path.open("rb") as file:
                file.seek(place.offset)
                stored = torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
        except (OSError, RuntimeError, ValueError, EOFError, pickle.UnpicklingError) as error:
            raise UsageError(f"Cannot read {path}: {error}. Copy the checkpoint again, or use another.") from None
        destination.detach().copy_(stored[source])


def io_threads() -> int:
    return min(8, os.cpu_count() or 1)


def _small_boxes(box: Box) -> Iterator[Box]:
    axis = next((axis for axis, size in enumerate(box.tensor.shape) if size > 1), 0)
    step = max(1, _LARGEST_STORED_BOX * box.tensor.shape[axis] // box.tensor.nbytes)
    for index, piece in enumerate(box.tensor.split(step, axis)):
        offset = (*box.offset[:axis], box.offset[axis] + index * step, *box.offset[axis + 1 :])
        yield replace(box, offset=offset, tensor=piece)


def _overlap(box: Box, chunk: dcp.ChunkStorageMetadata) -> tuple[torch.Tensor, tuple[slice, ...]] | None:
    """The common part: as a view of the box, and as slices of the chunk."""
    in_box, in_chunk = [], []
    for box_start, box_size, start, size in zip(box.offset, box.tensor.shape, chunk.offsets, chunk.sizes, strict=True):
        low, high = max(box_start, start), min(box_start + box_size, start + size)
        if low >= high:
            return None
        in_box.append(slice(low - box_start, high - box_start))
        in_chunk.append(slice(low - start, high - start))
    return box.tensor[tuple(in_box)], tuple(in_chunk)


class _Inert:
    """Stands in for the classes of Megatron, or of anything else, that an index may name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


class _IndexUnpickler(pickle.Unpickler):
    _NEEDED = frozenset(
        {
            ("collections", "OrderedDict"),
            ("torch", "Size"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            *(
                (dcp.__name__, name)
                for name in ("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata")
            ),
        }
    )

    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(module, name) if (module, name) in self._NEEDED else _Inert
