"""Writes safetensors files chunk by chunk: the safetensors library would want a whole shard in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from slime.core.durable_files import durable_file, write_durably
from slime.core.units import MIB, round_up
from slime.models.hf_config import text_config, with_text_keys

INDEX = "model.safetensors.index.json"
# The name of each dtype in a header, and its size.
DTYPES = {
    "bfloat16": ("BF16", 2),
    "float16": ("F16", 2),
    "float32": ("F32", 4),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "int64": ("I64", 8),
    "bool": ("BOOL", 1),
}
_SHARD_BYTES = 512 * MIB  # small, because one thread writes one shard


@dataclass(frozen=True)
class StreamedTensor:
    dtype: str
    shape: tuple[int, ...]
    chunks: Callable[[], Iterable[np.ndarray]]  # its bytes, in order

    @property
    def nbytes(self) -> int:
        return DTYPES[self.dtype][1] * math.prod(self.shape)


Tensors = dict[str, StreamedTensor]


def whole_array(array: np.ndarray) -> StreamedTensor:
    return StreamedTensor(array.dtype.name, array.shape, lambda: [array])


def split_into_shards(tensors: Tensors) -> dict[str, Tensors]:
    """Return the shards by file name, largest first. Even a tiny model gets several, so that tests read an index."""
    from huggingface_hub import split_state_dict_into_shards_factory

    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=min(_SHARD_BYTES, _nbytes(tensors) * 2 // 3),
    )
    named = {file: {name: tensors[name] for name in names} for file, names in split.filename_to_tensors.items()}
    return dict(sorted(named.items(), key=lambda item: -_nbytes(item[1])))


def safetensors_header(tensors: Tensors) -> bytes:
    """Return what precedes the tensors' bytes in their file."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, tensor in tensors.items():
        dtype, _ = DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    text = text.ljust(round_up(len(text), 8))
    return len(text).to_bytes(8, "little") + text


def write_safetensors(path: Path, tensors: Tensors) -> None:
    with durable_file(path) as file:
        file.write(safetensors_header(tensors))
        for tensor in tensors.values():
            for chunk in tensor.chunks():
                file.write(chunk.data)


def write_shard_index(folder: Path, shards: Mapping[str, Tensors]) -> None:
    files = {name: file for file, tensors in shards.items() for name in tensors}
    write_json(folder / INDEX, {"metadata": {"total_size": sum(map(_nbytes, shards.values()))}, "weight_map": files})


def write_config(folder: Path, config: dict[str, Any], dtype: str) -> None:
    keys = {*config, *text_config(config)}
    names = keys & {"dtype", "torch_dtype"} or {"torch_dtype"}  # transformers 5 has renamed it
    write_json(folder / "config.json", with_text_keys(config, dict.fromkeys(names, dtype)))


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_durably(path, (json.dumps(content, indent=2, sort_keys=True) + "\n").encode())


def _nbytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())
