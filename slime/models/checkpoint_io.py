"""Loads a model's weights from either kind of folder, and writes them as Megatron does."""

import json
import math
import operator
import shutil
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import torch

from slime.config.shape import ModelShape
from slime.core.errors import UsageError
from slime.models.checkpoint_folder import RELEASE, Manifest, publish, torch_dist_folder, unfinished_folder
from slime.models.hf_weights import HuggingFaceWeights
from slime.models.torch_dist import (
    Box,
    Record,
    TorchDistReader,
    io_threads,
    write_boxes,
    write_index,
    write_shared_object,
)
from slime.models.weight_map import Weight, model_weights

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def load_weights(path: Path, shape: ModelShape, tensors: Mapping[Weight, torch.Tensor]) -> None:
    """Fills `tensors` from a torch_dist or a Hugging Face folder. Padding rows stay as they are."""
    folder = torch_dist_folder(path)
    if folder is None:
        source = HuggingFaceWeights(path, shape)
        for weight, tensor in tensors.items():
            source.read_into(weight, tensor)
        return
    reader = TorchDistReader(folder)
    boxes = []
    for weight, tensor in tensors.items():
        _check_stored_shape(reader, weight)
        boxes += boxes_of(weight, tensor.view(-1), padded=False)
    reader.read_into(boxes)


def boxes_of(
    weight: Weight, flat: torch.Tensor, start: int = 0, prefix: str = "", padded: bool = True
) -> Iterator[Box]:
    """`flat` holds elements of `weight`, from `start` on. Read without padding: that depends on the writer's layout."""
    first = 0
    for block in weight.blocks:
        size, columns = math.prod(block.shape), block.shape[-1]
        wanted = size if padded else size // block.shape[0] * block.unpadded_rows
        at, end = max(start, first), min(start + len(flat), first + wanted)
        while at < end:  # the end of a row, whole rows, and the start of a row
            row, column = divmod(at - first, columns)
            width = min(columns - column, end - at)
            height = (end - at) // columns if width == columns else 1
            axes, rank = len(weight.stored_shape), len(block.shape)
            piece = flat[at - start :][: height * width].view((*[1] * (axes - rank), *(height, width)[-rank:]))
            within = (*[0] * (axes - rank), *(row, column)[-rank:])
            offset = tuple(map(operator.add, block.stored_offset, within))
            yield Box(prefix + weight.key, weight.stored_shape, offset, piece)
            at += height * width
        first += size


def begin_checkpoint(root: Path, iteration: int | str) -> None:
    folder = unfinished_folder(root, iteration)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)


def write_files(root: Path, iteration: int | str, rank: int, files: Sequence[Iterable[Box]]) -> list[Record]:
    """One thread and one file for each stream of boxes."""
    paths = [unfinished_folder(root, iteration) / f"__{rank}_{index}.distcp" for index in range(len(files))]
    with ThreadPoolExecutor(len(files)) as pool:
        return [record for records in pool.map(write_boxes, paths, files) for record in records]


def finish_checkpoint(
    root: Path, iteration: int | str, records: list[Record], shape: ModelShape, manifest: Manifest
) -> None:
    folder = unfinished_folder(root, iteration)
    # Megatron's loader asks for Transformer Engine's extra state of each product, though it is empty.
    extra_state = [
        f"{weight.key.removesuffix('weight')}_extra_state/shard_{weight.layer}_{shape.num_layers}"
        for weight in model_weights(shape)
        if weight.layer is not None and len(weight.shape) == 2
    ]
    write_index(folder, records + write_shared_object(folder / "__0_objects.distcp", extra_state, [None]))
    args = Namespace(**asdict(shape), padded_vocab_size=shape.padded_vocab_size())
    args.num_experts = shape.num_experts or None
    args.tensor_model_parallel_size = args.pipeline_model_parallel_size = 1
    number = 0 if iteration == RELEASE else iteration
    torch.save({"args": args, "iteration": number, "checkpoint_version": 3.0}, folder / "common.pt")
    (folder / "metadata.json").write_text(json.dumps(_BACKENDS))
    publish(root, iteration, manifest)


def convert_hf_to_torch_dist(source: HuggingFaceWeights, shape: ModelShape, dtype: str, root: Path) -> None:
    """Holds one parameter for each thread, never the model."""

    def boxes(weights: list[Weight]) -> Iterator[Box]:
        for weight in weights:
            tensor = torch.empty(weight.shape, dtype=getattr(torch, dtype))
            for block, view in weight.block_views(tensor):
                view[block.unpadded_rows :] = 0
            source.read_into(weight, tensor)
            yield from boxes_of(weight, tensor.flatten())

    begin_checkpoint(root, RELEASE)
    weights, count = sorted(model_weights(shape), key=lambda weight: -weight.numel), io_threads()
    records = write_files(root, RELEASE, 0, [boxes(weights[index::count]) for index in range(count)])
    finish_checkpoint(root, RELEASE, records, shape, Manifest(dtype))


def _check_stored_shape(reader: TorchDistReader, weight: Weight) -> None:
    stored = reader.shape_of(weight.key)
    # The padding of the vocabulary depends on the writer's layout.
    first_axis = int(weight.layer is None and len(weight.shape) == 2)
    if stored is not None and stored[first_axis:] != weight.stored_shape[first_axis:]:
        raise UsageError(
            f"The model needs {weight.key} as {list(weight.stored_shape)}, but {reader.folder} has it as "
            f"{list(stored)}. Name a checkpoint of this model."
        )
