"""Saves and restores what the trainers hold. Each writes and reads only the elements that it steps."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slime.backends.megatron_utils.optimizer import PiecewiseAdamW
from slime.backends.megatron_utils.process_group import sum_over_trainers
from slime.config import ModelShape
from slime.core.errors import RunError
from slime.models.checkpoint_folder import Manifest
from slime.models.checkpoint_io import begin_checkpoint, boxes_of, finish_checkpoint, write_files
from slime.models.torch_dist import Box, TorchDistReader, io_threads
from slime.models.weight_map import Weight


def save_checkpoint(
    root: Path,
    iteration: int,
    shape: ModelShape,
    weights: dict[Weight, torch.Tensor],
    adam: PiecewiseAdamW,
    manifest: Manifest,
) -> None:
    rank = dist.get_rank()
    boxes = [
        box
        for weight, start, span in _shares(adam)
        for box in boxes_of(weight, shape, weights[weight].data.view(-1)[start:][: span.stop - span.start], start)
    ]
    if manifest.optimizer_steps is not None:
        boxes += _optimizer_boxes(shape, adam)
    boxes.sort(key=lambda box: -box.tensor.nbytes)
    try:
        if rank == 0:
            begin_checkpoint(root, iteration)
        sum_over_trainers(torch.zeros(1))
        written = write_files(root, iteration, rank, [boxes[index :: io_threads()] for index in range(io_threads())])
        gathered: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(gathered, written)
        if rank == 0:
            finish_checkpoint(root, iteration, list(itertools.chain(*gathered)), shape, manifest)
    except OSError as error:
        raise RunError(
            f"Cannot save round {iteration} in {root}: {error}. Earlier checkpoints are whole. "
            "Make room, and give all nodes the same folder."
        ) from error


def load_optimizer(folder: Path, shape: ModelShape, adam: PiecewiseAdamW, steps: int) -> None:
    TorchDistReader(folder).read_into(list(_optimizer_boxes(shape, adam)))
    adam.steps = steps


def _optimizer_boxes(shape: ModelShape, adam: PiecewiseAdamW) -> Iterator[Box]:
    for weight, start, span in _shares(adam):
        for kind, flat in adam.adam_state.of(span).items():
            yield from boxes_of(weight, shape, flat, start, prefix=f"optimizer.state.{kind}.")


def _shares(adam: PiecewiseAdamW) -> Iterator[tuple[Weight, int, slice]]:
    """Of each weight, the first element that this trainer steps, and the span of them all in the flat state."""
    for weight, group in itertools.groupby(adam.pieces, key=lambda piece: piece.weight):
        pieces = list(group)
        yield weight, pieces[0].start, slice(pieces[0].span.start, pieces[-1].span.stop)
