"""Reads the weights of a Hugging Face folder, one tensor at a time."""

import json
import operator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from slime.core.errors import UsageError
from slime.layers.mlp import unstacked_experts
from slime.layers.weights import HfSlice, Size, Weight
from slime.models import ModelSpec

if TYPE_CHECKING:
    import torch


class HuggingFaceWeights:
    """A folder's weights. The constructor checks them against `spec`, from the headers alone and without torch."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        self._files: dict[str, Path] = {}
        self._unstacked: dict[str, HfSlice] = {}
        stored: dict[str, Size] = {}
        for path in weight_files(folder):
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.keys():  # noqa: SIM118 (it is no mapping)
                        self._files[name], stored[name] = path, tuple(file.get_slice(name).get_shape())
                        self._unstacked |= unstacked_experts(name, stored[name])
            except (OSError, SafetensorError) as error:
                raise UsageError(f"Cannot read {path}: {error}. Download the model again.") from None
        stored |= {name: place.shape[1:] for name, place in self._unstacked.items()}
        for name, size in spec.hf_shapes().items():
            if stored.get(name) != size:
                found = f"has it as {list(stored[name])}" if name in stored else "lacks it"
                raise UsageError(
                    f"The model needs {name} as {list(size)}, but {folder} {found}. Name this model's weights."
                )

    def read_into(self, weight: Weight, tensor: "torch.Tensor") -> None:
        for part, view in weight.hf_views(tensor).items():
            view.copy_(self.read(part).reshape(view.shape))

    def read(self, part: HfSlice) -> "torch.Tensor":
        if stack := self._unstacked.get(part.name):
            offset = tuple(map(operator.add, stack.offset, (0, *part.offset)))
            return self.read(replace(stack, offset=offset, shape=(1, *part.shape)))[0]
        with safe_open(self._files[part.name], "pt") as file:
            return file.get_slice(part.name)[part.slices]


def weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files that the index names. Others in the folder may be stale."""
    index = folder / "model.safetensors.index.json"
    if index.is_file():
        try:
            return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UsageError(f"Cannot read {index}: {error!r}. Download the model again.") from None
    if not (folder / "model.safetensors").is_file():
        raise UsageError(f"{folder} has no model.safetensors. Download the weights, or save them as safetensors.")
    return [folder / "model.safetensors"]
