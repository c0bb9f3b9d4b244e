"""Trains the Eagle3 draft on a rank. Its steps follow the policy's, once the policy's gradients are released."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.data.packing import PackedSequence
from slime.memory.sizes import DRAFT_BATCHES, Placement, draft_batch_budget, draft_shard_size, optimizer_dtypes
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.training import DraftBatch, add_gradients, default_learning_rate, learning_rates
from slime.trainer.adam_state import AdamState
from slime.trainer.draft_optimizer import DraftOptimizer
from slime.trainer.model import PolicyModel
from slime.trainer.process_group import sum_over_ranks
from slime.trainer.steps import Step


class DraftLearner:
    """The draft with its optimizer. All ranks call each method together.

    The constructor allocates only host memory, and `build` allocates on the GPU.
    """

    def __init__(self, config: Config, sources: ModelSources, placement: Placement, device: torch.device) -> None:
        assert sources.draft_folder and sources.draft
        self._config, self._sources, self._device = config, sources, device
        self._shard_size = draft_shard_size(sources.draft.parameter_count, dist.get_world_size())
        self._host_state = self._adam_state(on_host=True) if placement.optimizer_on_host else None
        is_new = not config.engine.sglang_speculative_draft_model_path
        self._peak_rate = config.draft.draft_lr or default_learning_rate(sources.spec.hidden_size, is_new)
        dtype, positions = getattr(torch, config.training.dtype), sources.spec.max_position_embeddings
        self.model = Eagle3Draft(sources.draft_folder, sources.spec, dtype, positions)

    def build(self) -> None:
        self.optimizer = DraftOptimizer(self.model, self._host_state or self._adam_state(on_host=False), self._device)
        self.model.to(self._device)

    def initialize(self, policy: PolicyModel) -> None:
        self.model.initialize(policy.decoder.final_layernorm.weight, policy.whole_head(), self._config.training.seed)

    def watching(
        self, rollout_id: int, policy: PolicyModel, steps: Sequence[Step]
    ) -> contextlib.AbstractContextManager[list[DraftBatch]]:
        """Return a context that captures draft batches while the policy trains.

        It draws a few micro-batches, or as many small ones as the draft can use.
        """
        micro_batches = [packed for step in steps for packed in step.micro_batches if packed.samples]
        kept: list[PackedSequence] = []
        random.Random(self._config.training.seed + rollout_id).shuffle(micro_batches)
        budget = draft_batch_budget(self._config, max((len(packed.tokens) for packed in micro_batches), default=0))
        lacking = self._config.draft.round_tokens
        for packed in micro_batches:
            if len(packed.tokens) <= budget and (lacking > 0 or len(kept) < DRAFT_BATCHES):
                kept.append(packed)
                budget, lacking = budget - len(packed.tokens), lacking - len(packed.trained)
        return capture_draft_batches(policy, self.model.aux_layers, kept)

    def train(self, rollout_id: int, policy: PolicyModel, draft_batches: list[DraftBatch]) -> dict[str, float]:
        """Take the draft's steps, with the policy's current embedding and head, which an engine shares with it."""
        config, parts = self._config, min(len(draft_batches), DRAFT_BATCHES, self._config.draft.draft_steps)
        joined = (DraftBatch.joined(draft_batches[index::parts]) for index in range(parts))
        draft_batches[:] = [item for item in joined if len(item.start_positions)]  # which frees the micro-batches
        sizes = [float(draft_batch.aux_rms) for draft_batch in draft_batches]
        total_size, count = sum_over_ranks(torch.tensor([sum(sizes), len(sizes)]))
        if not count:
            return {}
        head, depth = self.model.rows_of(policy.whole_head()), config.engine.sglang_speculative_num_steps
        batches = self._batches(rollout_id, policy, draft_batches)
        totals = torch.zeros(3)
        self.optimizer.gradients.allocate()
        with self.optimizer.adam.adam_state.visiting():
            for batch in batches:
                sums = torch.zeros(3)
                if batch:
                    draft_batch, embeddings, start_positions = batch
                    sums = add_gradients(
                        self.model,
                        draft_batch,
                        embeddings,
                        head,
                        start_positions,
                        depth,
                        config.rollout.rollout_temperature,
                    )
                totals += (sums := torch.tensor(sum_over_ranks(sums)))
                if chains := float(sums[2]):
                    rates = learning_rates(self._peak_rate, self.optimizer.adam.steps, total_size / count)
                    self.optimizer.step(rates, chains)
        self.optimizer.gradients.release()
        return {"draft_loss": float(totals[0] / totals[2]), "draft_accuracy": float(totals[1] / totals[2])}

    def _batches(
        self, rollout_id: int, policy: PolicyModel, draft_batches: list[DraftBatch]
    ) -> list[tuple[DraftBatch, torch.Tensor, torch.Tensor] | None]:
        """Return for each step a draft batch, its embeddings and this rank's start positions, or None.

        No start position is used twice.
        """
        steps, most = self._config.draft.draft_steps, self._config.draft.draft_batch_tokens
        peers = parallel_state.get_tensor_model_parallel_group()  # same batches, different start positions
        generator = torch.Generator().manual_seed(self._config.training.seed + rollout_id)
        batches: list[tuple[DraftBatch, torch.Tensor, torch.Tensor] | None] = [None] * steps
        for index, draft_batch in enumerate(draft_batches):
            embeddings, turns = policy.embeddings(draft_batch.tokens), range(index, steps, len(draft_batches))
            order = torch.randperm(len(draft_batch.start_positions), generator=generator)
            shuffled = draft_batch.start_positions[order.to(self._device)]
            for step, start_positions in zip(turns, shuffled.tensor_split(len(turns)), strict=True):
                own = start_positions[:most][peers.rank() :: peers.size()]
                batches[step] = (draft_batch, embeddings, own) if len(own) else None
        return batches

    def _adam_state(self, on_host: bool) -> AdamState:
        return AdamState(optimizer_dtypes(self._config), self._shard_size, self._device, on_host)


@contextlib.contextmanager
def capture_draft_batches(
    model: PolicyModel, aux_layers: Sequence[int], micro_batches: Sequence[PackedSequence]
) -> Iterator[list[DraftBatch]]:
    """Capture a `DraftBatch` into the yielded list whenever the policy runs one of `micro_batches`.

    A layer that is recomputed later adds nothing.
    """
    draft_batches: list[DraftBatch] = []
    wanted, aux_hidden = {id(packed) for packed in micro_batches}, list[torch.Tensor]()
    passing: PackedSequence | None = None

    def whole(hidden: torch.Tensor) -> torch.Tensor:
        return model.of_all_tokens(hidden.detach()).squeeze(1)

    def begin(_decoder: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
        nonlocal passing
        packed = keywords["packed_seq_params"].packed
        passing = packed if id(packed) in wanted else None

    def capture(_layer: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        if passing:  # by position in megatron-core 0.21
            aux_hidden.append((arguments[0] if arguments else keywords["hidden_states"]).detach())

    def end(_decoder: Any, _arguments: Any, hidden: torch.Tensor) -> None:
        nonlocal passing
        if passing:
            draft_batches.append(_draft_batch(passing, whole(torch.cat(aux_hidden, -1)), whole(hidden)))
        passing = None
        aux_hidden.clear()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.decoder.register_forward_pre_hook(begin, with_kwargs=True))
        hooks.enter_context(model.decoder.register_forward_hook(end))
        for number in aux_layers:
            hooks.enter_context(model.decoder.layers[number].register_forward_pre_hook(capture, with_kwargs=True))
        yield draft_batches


def _draft_batch(packed: PackedSequence, aux_hidden: torch.Tensor, hidden: torch.Tensor) -> DraftBatch:
    device, queries, keys = hidden.device, torch.tensor(packed.query_lengths), torch.tensor(packed.key_lengths)
    run_starts, first_keys = (
        (lengths.cumsum(0) - lengths).repeat_interleave(queries).to(device, non_blocking=True)
        for lengths in (queries, keys)
    )
    prompt_starts = run_starts if packed.key_rows is None else packed.key_rows[first_keys]
    is_label = torch.zeros_like(packed.tokens, dtype=torch.bool).index_fill_(0, packed.trained_rows, True)
    return DraftBatch(packed.tokens, packed.positions, run_starts, prompt_starts, is_label, aux_hidden, hidden)
