"""The Eagle3 draft in a trainer. It takes its steps after the policy's, when the gradients have left the card."""

import contextlib
import random
from collections.abc import Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.data.packing import PackedRow
from slime.memory.sizes import DRAFT_LESSONS, Placement, draft_share, lesson_tokens, optimizer_dtypes
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.training import Lesson, add_gradients, default_learning_rate, learning_rates
from slime.trainer.adam_state import AdamState
from slime.trainer.draft_batches import kept_lessons
from slime.trainer.draft_optimizer import DraftOptimizer
from slime.trainer.model import PolicyModel
from slime.trainer.process_group import sum_over_trainers
from slime.trainer.steps import Step


class DraftLearner:
    """Making one takes only host memory. `build` then takes the card. All trainers call each method together."""

    def __init__(self, config: Config, sources: ModelSources, placement: Placement, device: torch.device) -> None:
        assert sources.draft_folder and sources.draft
        self._config, self._sources, self._device = config, sources, device
        self._share = draft_share(sources.draft.parameter_count, dist.get_world_size())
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
    ) -> contextlib.AbstractContextManager[list[Lesson]]:
        """Around the policy's training. Draws a few micro-batches, or as many small ones as the draft can use."""
        rows, kept = [row for step in steps for row in step.rows if row.samples], list[PackedRow]()
        random.Random(self._config.training.seed + rollout_id).shuffle(rows)
        room = lesson_tokens(self._config, max((len(row.tokens) for row in rows), default=0))
        lacking = self._config.draft.round_tokens
        for row in rows:
            if len(row.tokens) <= room and (lacking > 0 or len(kept) < DRAFT_LESSONS):
                kept.append(row)
                room, lacking = room - len(row.tokens), lacking - len(row.trained)
        return kept_lessons(policy, self.model.taps, kept)

    def train(self, rollout_id: int, policy: PolicyModel, lessons: list[Lesson]) -> dict[str, float]:
        """With the policy's embedding and head as they are now, since those are what an engine will lend the draft."""
        config, parts = self._config, min(len(lessons), DRAFT_LESSONS, self._config.draft.draft_steps)
        joined = (Lesson.joined(lessons[index::parts]) for index in range(parts))
        lessons[:] = [lesson for lesson in joined if len(lesson.anchors)]  # which frees the micro-batches
        sizes = [float(lesson.feature_size) for lesson in lessons]
        total_size, count = sum_over_trainers(torch.tensor([sum(sizes), len(sizes)]))
        if not count:
            return {}
        head, depth = self.model.rows_of(policy.whole_head()), config.engine.sglang_speculative_num_steps
        batches = self._batches(rollout_id, policy, lessons)
        totals = torch.zeros(3)
        self.optimizer.gradients.enter()
        with self.optimizer.adam.adam_state.visiting():
            for batch in batches:
                sums = torch.zeros(3)
                if batch:
                    lesson, embeddings, anchors = batch
                    sums = add_gradients(
                        self.model, lesson, embeddings, head, anchors, depth, config.rollout.rollout_temperature
                    )
                totals += (sums := torch.tensor(sum_over_trainers(sums)))
                if chains := float(sums[2]):
                    rates = learning_rates(self._peak_rate, self.optimizer.adam.steps, total_size / count)
                    self.optimizer.step(rates, chains)
        self.optimizer.gradients.leave()
        return {"draft_loss": float(totals[0] / totals[2]), "draft_accuracy": float(totals[1] / totals[2])}

    def _batches(
        self, rollout_id: int, policy: PolicyModel, lessons: list[Lesson]
    ) -> list[tuple[Lesson, torch.Tensor, torch.Tensor] | None]:
        """For each step: a lesson, its embeddings and this trainer's anchors, if it has any. No anchor serves twice."""
        steps, most = self._config.draft.draft_steps, self._config.draft.draft_batch_tokens
        peers = parallel_state.get_tensor_model_parallel_group()  # they have the same lessons, and share out anchors
        generator = torch.Generator().manual_seed(self._config.training.seed + rollout_id)
        batches: list[tuple[Lesson, torch.Tensor, torch.Tensor] | None] = [None] * steps
        for index, lesson in enumerate(lessons):
            embeddings, turns = policy.embeddings(lesson.tokens), range(index, steps, len(lessons))
            shuffled = lesson.anchors[torch.randperm(len(lesson.anchors), generator=generator).to(self._device)]
            for step, anchors in zip(turns, shuffled.tensor_split(len(turns)), strict=True):
                own = anchors[:most][peers.rank() :: peers.size()]
                batches[step] = (lesson, embeddings, own) if len(own) else None
        return batches

    def _adam_state(self, on_host: bool) -> AdamState:
        return AdamState(optimizer_dtypes(self._config), self._share, self._device, on_host)
