"""Saves and restores what the trainers hold. Each writes and reads only the elements that it steps."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slime.backends.megatron_utils.optimizer import PiecewiseAdamW
from slime.config import Config
from slime.core.errors import RunError
from slime.models.checkpoint_folder import Manifest
from slime.models.checkpoint_io import begin_checkpoint, boxes_of, finish_checkpoint, write_files
from slime.models.sources import ModelSources
from slime.models.torch_dist import Box, TorchDistReader, io_threads
from slime.models.weight_map import Weight

_BACKGROUND_FILES = 2  # each holds a box in memory, and the guard must not take them for a leak
_PATIENCE = timedelta(hours=2)  # for the slowest writer; a dead one closes its sockets at once


class Checkpoints:
    """A save reads the live state and takes no copy of it, so the next optimizer step must wait for `finish`."""

    def __init__(self, config: Config, sources: ModelSources, adam: PiecewiseAdamW) -> None:
        self._config, self._sources, self._adam = config, sources, adam
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        if config.checkpoint.save:  # the writer's collectives must not mix with those of the training
            self._root = Path(config.checkpoint.save).expanduser()
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def restore(self) -> None:
        """What a checkpoint holds beside the weights."""
        if self._sources.optimizer_steps is not None:
            boxes = [box for share in self._shares() for box in self._optimizer_boxes(*share, padded=False)]
            TorchDistReader(self._sources.policy).read_into(boxes)
            self._adam.steps = self._sources.optimizer_steps

    def save(self, rollout_id: int, steady: Callable[[torch.Tensor], torch.Tensor], wait: bool) -> None:
        """`steady` gives, for a view of the weights, the same values in a place where they stay until the next step."""
        self.finish()
        steps = None if self._config.checkpoint.no_save_optim else self._adam.steps
        pieces = (piece for piece in self._adam.pieces if not piece.weight.is_copy)
        boxes = [box for piece in pieces for box in boxes_of(piece.weight, steady(piece.values), piece.start)]
        if steps is not None:
            boxes += [box for share in self._shares() if not share[0].is_copy for box in self._optimizer_boxes(*share)]
        boxes.sort(key=lambda box: -box.tensor.nbytes)
        count = io_threads() if wait else _BACKGROUND_FILES
        files = [boxes[index::count] for index in range(count)]
        self._pending = self._writer.submit(
            self._write, rollout_id, files, Manifest(self._config.training.dtype, steps)
        )
        if wait:
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, iteration: int, files: list[list[Box]], manifest: Manifest) -> None:
        root, rank, shape = self._root, dist.get_rank(), self._sources.shape
        self._together(iteration, lambda: rank or begin_checkpoint(root, iteration))
        records = list(itertools.chain(*self._together(iteration, lambda: write_files(root, iteration, rank, files))))
        self._together(iteration, lambda: rank or finish_checkpoint(root, iteration, records, shape, manifest))

    def _together(self, iteration: int, work: Callable[[], Any]) -> list[Any]:
        """The results of all trainers. If one fails, all do."""
        try:
            outcome = work(), None
        except OSError as error:
            outcome = None, str(error)
        outcomes: list[Any] = [None] * self._group.size()
        dist.all_gather_object(outcomes, outcome, group=self._group)
        if failure := next((error for _, error in outcomes if error), None):
            raise RunError(
                f"Cannot save round {iteration} in {self._root}: {failure}. Earlier checkpoints are whole. "
                "Make room, and give all nodes the same folder."
            )
        return [result for result, _ in outcomes]

    def _optimizer_boxes(self, weight: Weight, start: int, span: slice, padded: bool = True) -> Iterator[Box]:
        for kind, flat in self._adam.adam_state.of(span).items():
            yield from boxes_of(weight, flat, start, f"optimizer.state.{kind}.", padded)

    def _shares(self) -> Iterator[tuple[Weight, int, slice]]:
        """Of each weight, the first element that this trainer steps, and the span of them all in the flat state."""
        for weight, group in itertools.groupby(self._adam.pieces, key=lambda piece: piece.weight):
            pieces = list(group)
            yield weight, pieces[0].start, slice(pieces[0].span.start, pieces[-1].span.stop)
