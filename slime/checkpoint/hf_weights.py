"""Reads the weights of a Hugging Face folder, one tensor at a time."""

import functools
import json
import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from slime.config.layout import Shard
from slime.core.errors import UsageError
from slime.layers import LMHead
from slime.layers.mlp import unstacked_experts
from slime.layers.weights import HfSlice, Size, Weight, slice_of
from slime.models import ModelSpec
from slime.models.hf_config import read_hf_config

if TYPE_CHECKING:
    import torch


_PLAIN_DTYPES = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}  # and how NumPy reads each
_HEAD = "lm_head.weight"
_COMPARED_VALUES = 1 << 20


class _Stored(NamedTuple):
    path: Path
    shape: Size
    dtype: str
    key: str  # its name in the file


class HuggingFaceWeights:
    """A folder's weights. The constructor checks them against `spec`, from the headers alone and without torch.

    FP8 tensors are dequantized as they are read, and stacked experts appear under their usual names.
    """

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._folder = folder
        self._stored = _headers(folder)
        if spec.head.is_tied and _HEAD in self._stored:  # a tied matrix may be stored under either name
            self._stored.setdefault(_embedding_name(spec), self._stored[_HEAD])
        self._unstacked: dict[str, HfSlice] = {}
        for name, tensor in self._stored.items():
            self._unstacked |= unstacked_experts(name, tensor.shape)
        stored = {name: tensor.shape for name, tensor in self._stored.items()}
        stored |= {name: place.shape[1:] for name, place in self._unstacked.items()}
        # The tensors as `read` gives them: each expert on its own, and no scales.
        hidden = {place.name for place in self._unstacked.values()}
        hidden |= {f"{name}{suffix}" for name in self._stored for suffix in ("_scale", "_scale_inv")}
        self.shapes = {name: shape for name, shape in stored.items() if name not in hidden}
        self.check(spec.hf_shapes() | spec.frozen_shapes())

    def check(self, needed: Mapping[str, Size]) -> None:
        """Refuse a folder that cannot give these tensors."""
        for name, size in needed.items():
            if self.shapes.get(name) != size:
                found = f"has it as {list(self.shapes[name])}" if name in self.shapes else "lacks it"
                raise UsageError(
                    f"The model needs {name} as {list(size)}, but {self._folder} {found}. Name this model's weights."
                )
            self._scales(self._unstacked[name].name if name in self._unstacked else name)

    def read_into(self, weight: Weight, tensor: "torch.Tensor") -> None:
        for hf_slice, view in weight.hf_views(tensor).items():
            view.copy_(self.read(hf_slice).reshape(view.shape))

    def read_whole(self, name: str) -> "torch.Tensor":
        return self.read(slice_of(name, self.shapes[name], Shard(), 0))

    def read(self, hf_slice: HfSlice) -> "torch.Tensor":
        if stack := self._unstacked.get(hf_slice.name):
            offset = tuple(map(operator.add, stack.offset, (0, *hf_slice.offset)))
            return self.read(replace(stack, offset=offset, shape=(1, *hf_slice.shape)))[0]
        stored = self._stored[hf_slice.name]
        with safe_open(stored.path, "pt") as file:
            values = file.get_slice(stored.key)[hf_slice.slices]
        if not (found := self._scales(hf_slice.name)):
            return values
        name, block = found
        with safe_open(self._stored[name].path, "pt") as file:
            scales = file.get_tensor(name).float().view(_block_counts(hf_slice.whole_shape, block))
        for axis, (size, own) in enumerate(zip(block, hf_slice.slices, strict=True)):
            scales = scales[*[slice(None)] * axis, [index // size for index in range(own.start, own.stop)]]
        return scales.mul_(values.float())

    def _scales(self, name: str) -> tuple[str, Size] | None:
        """For an FP8 tensor, return the name of its scales, and the shape of the block that each is for."""
        _, shape, dtype, _ = self._stored[name]
        if dtype in _PLAIN_DTYPES:
            return None
        scales = next((own for own in (f"{name}_scale_inv", f"{name}_scale") if own in self._stored), None)
        if dtype == "F8_E4M3" and scales:
            block = (1,) * (len(shape) - 2) + (self._block_size or shape[-2:])
            if math.prod(self._stored[scales].shape) == math.prod(_block_counts(shape, block)):
                return scales, block
        raise UsageError(
            f"{self._folder} holds {name} as {dtype}. slime dequantizes only F8_E4M3 with a scale for the tensor, or "
            "for each block of the config's weight_block_size. Use the model's bfloat16 or FP8 release."
        )

    @functools.cached_property
    def _block_size(self) -> Size:
        return tuple((read_hf_config(self._folder).get("quantization_config") or {}).get("weight_block_size") or ())


def as_stored(spec: ModelSpec, folder: Path) -> ModelSpec:
    """Untie the head if the folder holds one that differs from the embedding, as transformers does.

    A merged adapter that trained the head leaves such a folder. One without weights gives `spec`.
    """
    if not spec.head.is_tied or not any(folder.glob("model*.safetensors")):
        return spec
    stored = _headers(folder)
    head, embedding = stored.get(_HEAD), stored.get(_embedding_name(spec))
    if not (head and embedding):
        return spec
    is_comparable = head.shape == embedding.shape and {head.dtype, embedding.dtype} <= _PLAIN_DTYPES.keys()
    is_equal = is_comparable and all(map(np.array_equal, _values(head), _values(embedding)))
    return replace(spec, head=LMHead(is_tied=is_equal))


def _embedding_name(spec: ModelSpec) -> str:
    return f"{spec.hf_prefix}.embed_tokens.weight"


def _headers(folder: Path) -> dict[str, _Stored]:
    stored = {}
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118 (it is no mapping)
                    header = file.get_slice(name)
                    stored[name] = _Stored(path, tuple(header.get_shape()), header.get_dtype(), name)
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read {path}: {error}. Download the model again.") from None
    return stored


def _values(tensor: _Stored) -> Iterator[np.ndarray]:
    """Yield a tensor's values in pieces. safetensors would need torch for bfloat16, and the driver has none."""
    with tensor.path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        file.seek(header[tensor.key]["data_offsets"][0], 1)
        for left in range(math.prod(tensor.shape), 0, -_COMPARED_VALUES):
            piece = np.fromfile(file, _PLAIN_DTYPES[tensor.dtype], min(left, _COMPARED_VALUES))
            yield (piece.astype(np.uint32) << 16).view(np.float32) if tensor.dtype == "BF16" else piece


def _block_counts(shape: Size, block: Size) -> Size:
    return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=True))


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers reads: model.safetensors, or else those that the index names."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.is_file():
        return [single]
    if not index.is_file():
        raise UsageError(f"{folder} has no model.safetensors. Download the weights, or save them as safetensors.")
    try:
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot read {index}: {error!r}. Download the model again.") from None
