"""Saves and restores the training state. Each rank writes and reads only its optimizer shard."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slime.checkpoint import folder as checkpoint_folder
from slime.checkpoint import stop_tokens
from slime.checkpoint.draft_folder import DRAFT_FOLDER
from slime.checkpoint.export_folder import discard_unfinished_export, export_path
from slime.checkpoint.folder import Manifest, iteration_folder
from slime.checkpoint.hf_export import HuggingFaceExport
from slime.checkpoint.lora_source import write_record
from slime.checkpoint.lora_weights import MergedExport
from slime.checkpoint.rng_states import generator_states, restore_generators, seed_generators
from slime.checkpoint.sources import ModelSources
from slime.checkpoint.torch_dist import Record, TensorSlice, io_threads
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.checkpoint.torch_dist_reader import read_slices
from slime.checkpoint.weights import finish_checkpoint, slices_of, write_files
from slime.config import Config
from slime.config.sections.rollout import SFT
from slime.core.batch import Batch
from slime.core.collectives import from_all_ranks
from slime.core.durable_files import write_durably
from slime.core.errors import RunError
from slime.layers.weights import Weight
from slime.models.fp8 import serves_fp8
from slime.trainer.draft_learner import DraftLearner
from slime.trainer.optimizer import PiecewiseAdamW

_BACKGROUND_FILES = 2  # each holds a slice in memory, and the guard must not take them for a leak
_PATIENCE = timedelta(hours=2)  # for the slowest writer; a dead one closes its sockets at once


class _Failure(Exception):
    """Raised on all ranks at once."""


class Checkpoints:
    """Saves and restores one model's checkpoints.

    A save reads the live state without copying it, so the next optimizer step must wait for `finish`.
    """

    def __init__(
        self,
        config: Config,
        sources: ModelSources,
        adam: PiecewiseAdamW,
        draft: DraftLearner | None,
        unstepped: Mapping[Weight, torch.Tensor],  # buffers and frozen parameters, to be saved too
    ) -> None:
        self._unstepped = unstepped
        self._config, self._sources, self._adam, self._draft = config, sources, adam, draft
        self._rank, self._on_gpu = dist.get_rank(), config.device != "cpu"
        self._generator_file = f"rng_state_{self._rank}.json"
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        if config.checkpoint.save:  # the writer's collectives must not mix with those of the training
            self._root = Path(config.checkpoint.save).expanduser()
            self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)
            specials = stop_tokens.special_tokens(sources.hf_folder)
            self._special_ids = set(specials.values())
            self._stop_ids = stop_tokens.engine_stop_ids(config, sources.hf_folder, specials)
            self._stop_ids |= stop_tokens.read_stop_ids(sources.policy)

    def note_turn_ends(self, data: Batch) -> None:
        """In SFT, remember the special tokens that end the trained turns. All ranks call this."""
        config, ends = self._config, set()
        is_sft = config.algorithm.loss_type == "sft_loss" or config.rollout_plugins.rollout_function_path == SFT
        if not (is_sft and config.checkpoint.save):
            return
        are_cut = data.get("truncated") or [False] * len(data["tokens"])
        for tokens, mask, is_cut in zip(data["tokens"], data["loss_masks"], are_cut, strict=True):
            is_last = (mask != 0) & (torch.nn.functional.pad(mask, (0, 1), value=is_cut)[1:] == 0)
            ends.update(tokens[len(tokens) - len(mask) :][is_last].tolist())
        self._stop_ids = self._stop_ids.union(*from_all_ranks(ends & self._special_ids))

    def restore(self) -> None:
        """Restore what a checkpoint holds beside the weights: the optimizer and RNG states."""
        sources = self._sources
        is_resumed = sources.first_round or sources.optimizer_steps is not None
        manifest = checkpoint_folder.read_manifest(sources.policy) if is_resumed else None
        if sources.optimizer_steps is not None:
            self._restore(self._adam, sources.optimizer_steps)
            if self._draft and manifest and manifest.draft_steps is not None:
                self._restore(self._draft.optimizer.adam, manifest.draft_steps)
        if sources.first_round:
            seed_generators(self._config.training.seed, sources.first_round)
            if manifest and manifest.trainers == dist.get_world_size():
                restore_generators(sources.policy / self._generator_file, self._on_gpu)
        if self._config.checkpoint.save:
            with self._failing_as(f"Cannot prepare {self._root}", "", lambda: None):
                self._together(lambda: None)  # all have loaded, so the checkpoint is good
                self._on_first(self._take_over)

    def save(self, rollout_id: int, steady: Callable[[torch.Tensor], torch.Tensor], wait: bool) -> None:
        """Save a checkpoint, in the background unless `wait` is set.

        `steady` maps a view of the weights to the same values in memory that stays valid until the next step.
        """
        self.finish()
        steps = None if self._config.checkpoint.no_save_optim else self._adam.steps
        pieces = (piece for piece in self._adam.pieces if not piece.weight.is_copy)
        slices = [item for piece in pieces for item in slices_of(piece.weight, steady(piece.values), piece.start)]
        dense_rank = parallel_state.get_data_parallel_rank(with_context_parallel=True)
        for weight, own in self._unstepped.items():
            replica = parallel_state.get_expert_data_parallel_rank() if weight.is_expert else dense_rank
            if replica == 0 and not weight.is_copy:
                slices += slices_of(weight, own.view(-1))
        draft_steps = None
        if steps is not None:
            if self._adam.deferred:
                self._adam.deferred.complete(steady)
            slices += _state_slices(self._adam, to_write=True)
            if self._draft:
                slices += _state_slices(self._draft.optimizer.adam, to_write=True)
                draft_steps = self._draft.optimizer.adam.steps
        slices.sort(key=lambda item: -item.tensor.nbytes)
        count = io_threads() if wait else _BACKGROUND_FILES
        files = [slices[index::count] for index in range(count)]
        manifest = Manifest(self._config.training.dtype, steps, dist.get_world_size(), draft_steps=draft_steps)
        self._pending = self._writer.submit(self._write, rollout_id, files, manifest, generator_states(self._on_gpu))
        if wait:
            self.finish()

    def finish(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _restore(self, adam: PiecewiseAdamW, steps: int) -> None:
        read_slices(TorchDistIndex(self._sources.policy), _state_slices(adam, to_write=False))
        adam.steps = steps

    def _take_over(self) -> None:
        """Discard unfinished saves, and point the tracker at the resumed round: later ones will be written anew."""
        checkpoint_folder.discard_unfinished(self._root)
        if (last := self._sources.resumed_round) is not None:
            if checkpoint_folder.latest_iteration(self._root) not in (None, last):
                checkpoint_folder.set_latest_iteration(self._root, last)
            if template := self._config.checkpoint.save_hf:
                discard_unfinished_export(export_path(template, last))

    def _write(self, iteration: int, files: list[list[TensorSlice]], manifest: Manifest, generators: bytes) -> None:
        root, unfinished = self._root, checkpoint_folder.unfinished_folder(self._root, iteration)
        clean_up = functools.partial(checkpoint_folder.discard_unfinished, root)

        def write_own() -> list[Record]:
            write_durably(unfinished / self._generator_file, generators)
            if self._draft and self._rank == 0:
                self._draft.model.save(unfinished / DRAFT_FOLDER)
            if self._rank == 0:
                stop_tokens.write_stop_ids(unfinished, stop_tokens.unlisted(self._stop_ids, self._sources.hf_folder))
            if self._rank == 0 and self._sources.spec.lora and self._sources.base:
                write_record(unfinished, self._sources.spec.lora, self._sources.base)
            return write_files(root, iteration, self._rank, files)

        with self._failing_as(f"Cannot save round {iteration} in {root}", "Earlier checkpoints are whole.", clean_up):
            self._on_first(lambda: checkpoint_folder.begin_checkpoint(root, iteration))
            records = list(itertools.chain(*self._together(write_own)))
            self._on_first(lambda: finish_checkpoint(root, iteration, records, self._sources.spec, manifest))
        if template := self._config.checkpoint.save_hf:
            self._export(iteration_folder(root, iteration), export_path(template, iteration), threads=len(files))

    def _export(self, folder: Path, final: Path, threads: int) -> None:
        """Export to Hugging Face from the files just written, so that no rank gathers another's weights."""

        @functools.cache  # made within the first step, since that can fail too
        def export() -> HuggingFaceExport:
            sources, index = self._sources, TorchDistIndex(folder)
            fp8 = serves_fp8(self._config, sources.spec)
            if sources.base:
                return MergedExport(index, sources.spec, sources.hf_folder, final, sources.base.path, fp8)
            return HuggingFaceExport(index, sources.spec, sources.hf_folder, final, fp8)

        state = f"{folder} is whole, and `slime convert-torch-dist-to-hf` can export it."
        with self._failing_as(f"Cannot export to {final}", state, lambda: discard_unfinished_export(final)):
            self._on_first(lambda: export().begin())
            self._together(lambda: export().write(threads, self._rank, self._group.size()))
            self._on_first(lambda: export().finish())

    @contextlib.contextmanager
    def _failing_as(self, what: str, state: str, clean_up: Callable[[], None]) -> Iterator[None]:
        try:
            yield
        except _Failure as failure:
            with contextlib.suppress(_Failure):
                self._on_first(clean_up)  # what was written may be what fills the disk
            raise RunError(f"{what}: {failure}\n{state}".strip()) from None

    def _on_first(self, work: Callable[[], None]) -> None:
        self._together(lambda: None if self._rank else work())

    def _together(self, work: Callable[[], Any]) -> list[Any]:
        """Run `work` on all ranks and gather the results. If one rank fails, all raise, or they would hang."""
        try:
            outcome = work(), ""
        except Exception as error:
            fix = ". Make room, and give all nodes the same folder." if isinstance(error, OSError) else ""
            outcome = None, f"rank {self._rank}: {type(error).__name__}: {error}{fix}"
        outcomes: list[Any] = [None] * self._group.size()
        dist.all_gather_object(outcomes, outcome, group=self._group)
        if failure := next((error for _, error in outcomes if error), None):
            raise _Failure(failure)
        return [result for result, _ in outcomes]


def _state_slices(adam: PiecewiseAdamW, to_write: bool) -> Iterator[TensorSlice]:
    """Yield the slices of Adam's state. A replicated weight's are only read, and padding is only written."""
    for weight, group in itertools.groupby(adam.pieces, key=lambda piece: piece.weight):
        if to_write and weight.is_copy:
            continue
        pieces = list(group)
        state = adam.adam_state.of(slice(pieces[0].span.start, pieces[-1].span.stop))
        for kind, flat in state.items():
            yield from slices_of(weight, flat, pieces[0].start, f"optimizer.state.{kind}.", padded=to_write)
