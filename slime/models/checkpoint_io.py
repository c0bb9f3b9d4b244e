"""Loads a model's weights from either kind of folder, and writes them as Megatron does."""

import json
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
        [box] = boxes_of(weight, shape, tensor[: weight.unpadded_rows].flatten())
        _check_stored_shape(reader, weight, box)
        boxes.append(box)
    reader.read_into(boxes)


def boxes_of(weight: Weight, shape: ModelShape, flat: torch.Tensor, start: int = 0, prefix: str = "") -> Iterator[Box]:
    """`flat` holds the elements of `weight` from `start` on: the end of a row, whole rows, and the start of a row."""
    layer, layers = ((), ()) if weight.layer is None else ((weight.layer,), (shape.num_layers,))
    columns = weight.shape[-1]
    while len(flat):
        row, column = divmod(start, columns)
        width = min(columns - column, len(flat))
        height = len(flat) // columns if width == columns else 1
        rank = len(weight.shape)
        piece = flat[: height * width].view(*[1] * len(layer), *(height, width)[-rank:])
        yield Box(prefix + weight.key, (*layers, *weight.shape), (*layer, *(row, column)[-rank:]), piece)
        flat, start = flat[height * width :], start + height * width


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
    args = Namespace(**asdict(shape), padded_vocab_size=shape.padded_vocab_size, num_experts=None)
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
            tensor[weight.unpadded_rows :] = 0
            source.read_into(weight, tensor)
            yield from boxes_of(weight, shape, tensor.flatten())

    begin_checkpoint(root, RELEASE)
    weights, count = sorted(model_weights(shape), key=lambda weight: -weight.numel), io_threads()
    records = write_files(root, RELEASE, 0, [boxes(weights[index::count]) for index in range(count)])
    finish_checkpoint(root, RELEASE, records, shape, Manifest(dtype))


def _check_stored_shape(reader: TorchDistReader, weight: Weight, box: Box) -> None:
    stored = reader.shape_of(box.key)
    # The padding of the vocabulary depends on the writer's layout.
    first_axis = int(weight.layer is None and len(weight.shape) == 2)
    if stored is not None and stored[first_axis:] != box.whole_shape[first_axis:]:
        raise UsageError(
            f"The model needs {box.key} as {list(box.whole_shape)}, but {reader.folder} has it as {list(stored)}. "
            "Name a checkpoint of this model."
        )
