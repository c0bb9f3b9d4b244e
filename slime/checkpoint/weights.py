"""Loads a model's weights from either kind of folder, and writes them as Megatron does."""

import json
import math
import operator
from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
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
from slime.checkpoint.torch_dist import Box, Record, io_threads, write_boxes, write_index, write_object
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.checkpoint.torch_dist_reader import read_boxes
from slime.config.shape import ModelShape
from slime.core.durable_files import write_durably
from slime.models.weight_map import Block, Weight, model_weights

_PIECE_VALUES = 1 << 22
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
    index = TorchDistIndex(folder)
    index.check(shape)
    flats = ((index.as_stored(weight), tensor.view(-1)) for weight, tensor in tensors.items())
    read_boxes(index, (box for weight, flat in flats for box in boxes_of(weight, flat, padded=False)))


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


def row_pieces(weight: Weight) -> Iterator[Weight]:
    """`weight` as small ones of one block each. A block in which several tensors alternate stays whole."""
    for block in weight.blocks:
        (rows, *columns), (part, *others) = block.shape, block.parts
        step = rows if others else max(1, _PIECE_VALUES // math.prod(columns))
        for start in range(0, rows, step):
            shape, offset = (min(step, rows - start), *columns), list(block.stored_offset)
            offset[-len(shape)] += start
            unpadded = len(range(part.shape[0])[start : start + step])
            own = replace(part, offset=(part.offset[0] + start, *part.offset[1:]), shape=(unpadded, *columns))
            yield replace(weight, shape=shape, blocks=(block if others else Block(shape, tuple(offset), (own,)),))


def write_files(root: Path, iteration: int | str, rank: int, files: Sequence[Iterable[Box]]) -> list[Record]:
    """One thread and one file for each stream of boxes."""
    paths = [unfinished_folder(root, iteration) / f"__{rank}_{index}.distcp" for index in range(len(files))]
    with ThreadPoolExecutor(len(files)) as pool:
        return [record for records in pool.map(write_boxes, paths, files) for record in records]


def finish_checkpoint(
    root: Path, iteration: int | str, records: list[Record], shape: ModelShape, manifest: Manifest
) -> None:
    folder = unfinished_folder(root, iteration)
    write_index(folder, records + write_object(folder / "__0_objects.distcp", [None], _extra_state_keys(shape)))
    args = Namespace(**asdict(shape), padded_vocab_size=shape.padded_vocab_size())
    args.num_experts = shape.num_experts or None
    args.tensor_model_parallel_size = args.pipeline_model_parallel_size = 1
    number = 0 if iteration == RELEASE else iteration
    write_object(folder / "common.pt", {"args": args, "iteration": number, "checkpoint_version": 3.0})
    write_durably(folder / "metadata.json", json.dumps(_BACKENDS).encode())
    publish(root, iteration, replace(manifest, vocab_size=shape.vocab_size))


def convert_hf_to_torch_dist(source: HuggingFaceWeights, shape: ModelShape, dtype: str, root: Path) -> None:
    """Holds a few rows for each thread, never the model."""

    def boxes(weights: list[Weight]) -> Iterator[Box]:
        for weight in weights:
            tensor = torch.empty(weight.shape, dtype=getattr(torch, dtype))
            for block, view in weight.block_views(tensor):
                view[block.unpadded_rows :] = 0
            source.read_into(weight, tensor)
            yield from boxes_of(weight, tensor.flatten())

    begin_checkpoint(root, RELEASE)
    weights, count = [piece for weight in model_weights(shape) for piece in row_pieces(weight)], io_threads()
    weights.sort(key=lambda weight: -weight.numel)
    records = write_files(root, RELEASE, 0, [boxes(weights[index::count]) for index in range(count)])
    finish_checkpoint(root, RELEASE, records, shape, Manifest(dtype))


def _extra_state_keys(shape: ModelShape) -> Iterator[str]:
    """Megatron's loader asks for Transformer Engine's extra state of each product, though it is empty."""
    for weight in model_weights(shape):
        if weight.layer is not None and ".linear_" in weight.key and len(weight.shape) > 1:
            stem = f"{weight.key.removesuffix('weight')}_extra_state/shard_{weight.layer}"
            if weight.is_expert:
                count = shape.num_experts
                yield from (f"{stem}.{expert}_{shape.num_layers}.{count}" for expert in range(count))
            else:
                yield f"{stem}_{shape.num_layers}"
