"""Writes boxes of tensors in PyTorch's distributed checkpoint format, which Megatron calls torch_dist."""

import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from slime.core.durable_files import durable_file, write_durably
from slime.core.units import MIB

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
    with durable_file(path) as file:
        for box in (piece for whole in boxes for piece in _small_boxes(whole)):
            start = file.tell()
            _save(box.tensor.detach().to("cpu", copy=True), file)  # a view would bring its whole storage
            place = _StorageInfo(path.name, start, file.tell() - start)
            chunk = dcp.ChunkStorageMetadata(torch.Size(box.offset), box.tensor.shape)
            records.append(Record(box.key, place, chunk, box.whole_shape, box.tensor.dtype))
    return records


def write_object(path: Path, value: Any, keys: Iterable[str] = ()) -> list[Record]:
    """All `keys` share the one copy."""
    with durable_file(path) as file:
        _save(value, file)
        return [Record(key, _StorageInfo(path.name, 0, file.tell())) for key in keys]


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


def io_threads() -> int:
    return min(8, os.cpu_count() or 1)


def _save(value: Any, file: BinaryIO) -> None:
    try:
        torch.save(value, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # after a failed write, torch complains of the file's position
            raise error.__context__ from None
        raise


def _small_boxes(box: Box) -> Iterator[Box]:
    axis = next((axis for axis, size in enumerate(box.tensor.shape) if size > 1), 0)
    step = max(1, _LARGEST_STORED_BOX * box.tensor.shape[axis] // box.tensor.nbytes)
    for index, piece in enumerate(box.tensor.split(step, axis)):
        offset = (*box.offset[:axis], box.offset[axis] + index * step, *box.offset[axis + 1 :])
        yield replace(box, offset=offset, tensor=piece)
