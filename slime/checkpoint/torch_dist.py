"""Writes slices of tensors in PyTorch's distributed checkpoint format, which Megatron calls torch_dist."""

import os
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from slime.core import heartbeat
from slime.core.durable_files import durable_file, write_durably
from slime.core.units import MIB

_LARGEST_STORED_SLICE = 64 * MIB


@dataclass(frozen=True)
class TensorSlice:
    """A slice of the stored tensor `key`: `tensor` holds its values from `offset` on."""

    key: str
    whole_shape: tuple[int, ...]
    offset: tuple[int, ...]
    tensor: torch.Tensor


@dataclass(frozen=True)
class Record:
    """Where a slice was written. An object that is no tensor has no `chunk`."""

    key: str
    place: _StorageInfo
    chunk: dcp.ChunkStorageMetadata | None = None
    whole_shape: tuple[int, ...] = ()
    dtype: torch.dtype = torch.uint8


def write_slices(path: Path, slices: Iterable[TensorSlice]) -> list[Record]:
    records = []
    with durable_file(path) as file:
        for item in (piece for whole in slices for piece in _small_slices(whole)):
            heartbeat.beat()
            start = file.tell()
            _save(item.tensor.detach().to("cpu", copy=True), file)  # a view would bring its whole storage
            place = _StorageInfo(path.name, start, file.tell() - start)
            chunk = dcp.ChunkStorageMetadata(torch.Size(item.offset), item.tensor.shape)
            records.append(Record(item.key, place, chunk, item.whole_shape, item.tensor.dtype))
    return records


def write_object(path: Path, value: Any, keys: Iterable[str] = ()) -> list[Record]:
    """Write `value` once, and return a record of it for each of `keys`."""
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


def _small_slices(item: TensorSlice) -> Iterator[TensorSlice]:
    axis = next((axis for axis, size in enumerate(item.tensor.shape) if size > 1), 0)
    step = max(1, _LARGEST_STORED_SLICE * item.tensor.shape[axis] // item.tensor.nbytes)
    for index, piece in enumerate(item.tensor.split(step, axis)):
        offset = (*item.offset[:axis], item.offset[axis] + index * step, *item.offset[axis + 1 :])
        yield replace(item, offset=offset, tensor=piece)
