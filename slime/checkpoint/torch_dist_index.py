"""What a torch_dist checkpoint holds, and where. Needs no torch, and runs no code from the files."""

import functools
import pickle
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from slime.checkpoint.folder import damaged, read_manifest
from slime.core.errors import UsageError
from slime.layers import VisionTower
from slime.layers.weights import Size, Weight
from slime.models import ModelSpec

_LAYERS = "decoder.layers."
_FIX = "Name a checkpoint of this model."


@dataclass(frozen=True)
class Chunk:
    """A slice of a stored tensor. The `length` bytes from `start` in `file` are a `torch.save` of it."""

    offset: Size
    shape: Size
    file: str
    start: int
    length: int


@dataclass(frozen=True)
class StoredTensor:
    shape: Size
    dtype: str
    chunks: list[Chunk]

    def overlapping(self, offset: Size, shape: Size) -> list[Chunk]:
        nodes = [self._tree]
        for low, size in zip(offset, shape, strict=True):
            high = low + size
            nodes = [child for node in nodes for (start, end), child in node.items() if start < high and low < end]
        return [node["chunk"] for node in nodes]

    @functools.cached_property
    def _tree(self) -> dict[Any, Any]:
        """The chunks in a tree with a level for each axis, so that a search need not visit them all."""
        root: dict[Any, Any] = {}
        for chunk in self.chunks:
            node = root
            for start, size in zip(chunk.offset, chunk.shape, strict=True):
                node = node.setdefault((start, start + size), {})
            node["chunk"] = chunk
        return root


class TorchDistIndex:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                self.tensors = dict(_tensors(unpickle_inert(file)))
        except Exception as error:  # a damaged pickle can raise anything
            raise damaged(folder / ".metadata", repr(error)) from None
        self._stacks_layers = not any(key.startswith(f"{_LAYERS}0.") for key in self.tensors)
        self.has_tower = any(map(is_of_tower, self.tensors))  # only a run with images stores it

    def tensor(self, key: str) -> StoredTensor:
        if key not in self.tensors:
            raise UsageError(f"{self.folder} lacks the tensor {key}. {_FIX}")
        return self.tensors[key]

    def as_stored(self, weight: Weight) -> Weight:
        """Return `weight` with the key and the offsets that it has in this checkpoint."""
        if self._stacks_layers or weight.stacked_layer is None:
            return weight
        key = weight.key.replace(_LAYERS, f"{_LAYERS}{weight.stacked_layer}.")
        slices = tuple(replace(item, stored_offset=item.stored_offset[1:]) for item in weight.slices)
        return replace(weight, key=key, stored_shape=weight.stored_shape[1:], slices=slices)

    def check(self, spec: ModelSpec) -> None:
        """Check that the checkpoint holds the weights of `spec` and no others, and that its files are all there."""
        manifest = read_manifest(self.folder)
        if manifest and manifest.vocab_size is not None and manifest.vocab_size < spec.vocab_size:
            raise UsageError(f"{self.folder} has {manifest.vocab_size} tokens, not {spec.vocab_size}. {_FIX}")
        if self.has_tower and not spec.tower:
            raise UsageError(
                f"{self.folder} was trained on images, and a run on text would put the original vision tower back. "
                "Add --multimodal-keys '{}', or start from a Hugging Face export of it."
            )
        stored_weights = (weight for weight in spec.weights() if self.has_tower or not is_of_tower(weight.key))
        weights = {weight.key: weight for weight in map(self.as_stored, stored_weights)}
        for key, weight in weights.items():
            needed = weight.stored_shape
            found = stored = self.tensor(key).shape
            if weight.is_vocab_padded and len(stored) == len(needed):
                needed, found = (spec.vocab_size, needed[1]), (min(stored[0], spec.vocab_size), stored[1])
            if found != needed:
                raise UsageError(
                    f"The model needs {key} as {[*needed]}, but {self.folder} has it as {[*stored]}. {_FIX}"
                )
        for key in sorted(self.tensors.keys() - weights.keys()):
            if key.startswith(("embedding.", "decoder.", "output_layer.")) and "_extra_state" not in key:
                raise UsageError(f"{self.folder} holds {key}, for which the model has no place. {_FIX}")
        self.check_files([self.tensors[key] for key in weights])

    def check_files(self, tensors: list[StoredTensor]) -> None:
        ends = sorted((chunk.start + chunk.length, chunk.file) for tensor in tensors for chunk in tensor.chunks)
        for name, size in {name: end for end, name in ends}.items():
            if not (path := self.folder / name).is_file() or path.stat().st_size < size:
                raise damaged(path, "it is missing or cut short")


def is_of_tower(key: str) -> bool:
    return key.startswith(f"{VisionTower.name}.")


def unpickle_inert(file: IO[bytes]) -> Any:
    """Unpickle without importing anything. Each object keeps its attributes and its constructor's `arguments`."""
    return _Unpickler(file).load()


def _tensors(index: Any) -> Iterator[tuple[str, StoredTensor]]:
    places = {(at.fqn, getattr(at, "offset", None)): place for at, place in index.storage_data.items()}
    for key, entry in index.state_dict_metadata.items():
        if hasattr(entry, "chunks"):
            found = ((chunk, places[key, chunk.offsets]) for chunk in entry.chunks)
            chunks = [
                Chunk(chunk.offsets, chunk.sizes, place.relative_path.rpartition("/")[2], place.offset, place.length)
                for chunk, place in found
            ]
            yield key, StoredTensor(entry.size, entry.properties.state[0], chunks)


class _Inert:
    """Stands in for the classes and functions of torch, of Megatron, or of anything else that a pickle names."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name.startswith(("float", "bfloat", "int", "uint", "bool")):
            return name  # a dtype
        return {"torch.Size": tuple, "collections.OrderedDict": dict}.get(f"{module}.{name}", _Inert)

    def persistent_load(self, pid: Any) -> Any:
        return pid
