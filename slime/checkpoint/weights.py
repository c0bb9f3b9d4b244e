"""Loads a model's weights from either kind of folder, and writes them as Megatron does."""

import json
import math
import operator
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from slime.checkpoint.folder import (
    RELEASE,
    Manifest,
    begin_checkpoint,
    publish,
    torch_dist_folder,
    unfinished_folder,
)
from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.torch_dist import Record, TensorSlice, io_threads, write_index, write_object, write_slices
from slime.checkpoint.torch_dist_index import TorchDistIndex, is_of_tower
from slime.checkpoint.torch_dist_reader import read_slices
from slime.core import heartbeat
from slime.core.durable_files import write_durably
from slime.layers.weights import StoredSlice, Weight
from slime.models import ModelSpec

_SLICE_VALUES = 1 << 22
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def load_weights(path: Path, spec: ModelSpec, tensors: Mapping[Weight, torch.Tensor]) -> None:
    """Fills `tensors` from a torch_dist or a Hugging Face folder. Padding rows stay as they are."""
    folder = torch_dist_folder(path)
    if folder is None:
        source = HuggingFaceWeights(path, spec)
        for weight, tensor in tensors.items():
            heartbeat.beat()
            source.read_into(weight, tensor)
        return
    index = TorchDistIndex(folder)
    index.check(spec)
    if spec.tower_folder and not index.has_tower:
        load_weights(
            spec.tower_folder, spec, {weight: tensors[weight] for weight in tensors if is_of_tower(weight.key)}
        )
        tensors = {weight: tensor for weight, tensor in tensors.items() if not is_of_tower(weight.key)}
    flats = ((index.as_stored(weight), tensor.view(-1)) for weight, tensor in tensors.items())
    read_slices(index, (item for weight, flat in flats for item in slices_of(weight, flat, padded=False)))


def slices_of(
    weight: Weight, flat: torch.Tensor, start: int = 0, prefix: str = "", padded: bool = True
) -> Iterator[TensorSlice]:
    """Yield the stored slices of `flat`, which holds the elements of `weight` from `start` on.

    Read with `padded=False`, since the padding depends on the writer's layout.
    """
    first = 0
    for stored in weight.slices:
        size, columns = math.prod(stored.shape), stored.shape[-1]
        wanted = size if padded else size // stored.shape[0] * stored.unpadded_rows
        at, end = max(start, first), min(start + len(flat), first + wanted)
        while at < end:  # the end of a row, whole rows, and the start of a row
            row, column = divmod(at - first, columns)
            width = min(columns - column, end - at)
            height = (end - at) // columns if width == columns else 1
            axes, rank = len(weight.stored_shape), len(stored.shape)
            piece = flat[at - start :][: height * width].view((*[1] * (axes - rank), *(height, width)[-rank:]))
            within = (*[0] * (axes - rank), *(row, column)[-rank:])
            offset = tuple(map(operator.add, stored.stored_offset, within))
            yield TensorSlice(prefix + weight.key, weight.stored_shape, offset, piece)
            at += height * width
        first += size


def split_by_rows(weight: Weight) -> Iterator[Weight]:
    """Split `weight` by rows into small weights of one slice each. A slice that interleaves tensors stays whole."""
    for stored in weight.slices:
        (rows, *columns), (part, *others) = stored.shape, stored.hf_slices
        step = rows if others else max(1, _SLICE_VALUES // math.prod(columns))
        for start in range(0, rows, step):
            shape, offset = (min(step, rows - start), *columns), list(stored.stored_offset)
            offset[-len(shape)] += start
            unpadded = len(range(part.shape[0])[start : start + step])
            own = replace(part, offset=(part.offset[0] + start, *part.offset[1:]), shape=(unpadded, *part.shape[1:]))
            yield replace(
                weight, shape=shape, slices=(stored if others else StoredSlice(shape, tuple(offset), (own,)),)
            )


def write_files(root: Path, iteration: int | str, rank: int, files: Sequence[Iterable[TensorSlice]]) -> list[Record]:
    """Write each stream of slices to a file of its own, in a thread of its own."""
    paths = [unfinished_folder(root, iteration) / f"__{rank}_{index}.distcp" for index in range(len(files))]
    with ThreadPoolExecutor(len(files)) as pool:
        return [record for records in pool.map(write_slices, paths, files) for record in records]


def finish_checkpoint(
    root: Path, iteration: int | str, records: list[Record], spec: ModelSpec, manifest: Manifest
) -> None:
    folder = unfinished_folder(root, iteration)
    extra_state = () if spec.lora else _extra_state_keys(spec)
    write_index(folder, records + write_object(folder / "__0_objects.distcp", [None], extra_state))
    args = Namespace(**spec.flags(), padded_vocab_size=spec.embedding.padded_vocab_size())
    args.num_experts = spec.num_experts or None
    args.tensor_model_parallel_size = args.pipeline_model_parallel_size = 1
    number = 0 if iteration == RELEASE else iteration
    write_object(folder / "common.pt", {"args": args, "iteration": number, "checkpoint_version": 3.0})
    write_durably(folder / "metadata.json", json.dumps(_BACKENDS).encode())
    publish(root, iteration, replace(manifest, vocab_size=spec.vocab_size))


def convert_hf_to_torch_dist(source: HuggingFaceWeights, spec: ModelSpec, dtype: str, root: Path) -> None:
    """Write `source` as a release checkpoint. Each thread holds only a few rows at a time."""

    def slices(weights: list[Weight]) -> Iterator[TensorSlice]:
        for weight in weights:
            tensor = torch.empty(weight.shape, dtype=torch.float32 if weight.is_buffer else getattr(torch, dtype))
            for stored, view in weight.slice_views(tensor):
                view[stored.unpadded_rows :] = 0
            source.read_into(weight, tensor)
            yield from slices_of(weight, tensor.flatten())

    begin_checkpoint(root, RELEASE)
    weights, count = [piece for weight in spec.weights() for piece in split_by_rows(weight)], io_threads()
    weights.sort(key=lambda weight: -weight.numel)
    records = write_files(root, RELEASE, 0, [slices(weights[index::count]) for index in range(count)])
    finish_checkpoint(root, RELEASE, records, spec, Manifest(dtype))


def _extra_state_keys(spec: ModelSpec) -> Iterator[str]:
    """Yield the keys of Transformer Engine's extra state, which Megatron's loader asks of each linear layer."""
    for weight in spec.weights():
        if ".linear_" in weight.key and len(weight.shape) > 1 and not is_of_tower(weight.key):
            stacked = len(weight.stored_shape) - 2  # the axes of layers and experts
            sizes = ".".join(map(str, weight.stored_shape[:stacked])) or "1"
            for index in dict.fromkeys(item.stored_offset[:stacked] for item in weight.slices):
                yield f"{weight.key.removesuffix('weight')}_extra_state/shard_{'.'.join(map(str, index)) or 0}_{sizes}"
