"""Trains an Eagle3 draft beside a frozen target that transformers runs, on one device."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from slime.core.errors import RunError
from slime.models import load_spec
from slime.models.registry import load_language_model
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.training import (
    ADAM_BETAS,
    LARGEST_GRADIENT_NORM,
    DraftBatch,
    add_gradients,
    learning_rates,
    parameter_groups,
)

_TOKENS_PER_LABEL = 4


class Passage(NamedTuple):
    tokens: list[int]
    is_label: list[bool]  # for each token, whether what follows it is to be learnt


class WarmUp:
    def __init__(self, model: Path, draft: Eagle3Draft, is_blank: bool, seed: int) -> None:
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._dtype = torch.bfloat16 if self._device.type == "cuda" else torch.float32
        target = load_language_model(model, dtype=self._dtype, trust_remote_code=False)
        self._target = target.requires_grad_(False).to(self._device)
        self._is_recurrent = load_spec(model).is_recurrent
        self._draft, self._random = draft.requires_grad_().to(self._device), random.Random(seed)
        if is_blank:
            draft.initialize(target.model.norm.weight, target.lm_head.weight, seed)

    def steps(
        self, passages: Sequence[Passage], count: int, batch_tokens: int, peak_rate: float, depth: int
    ) -> Iterator[tuple[float, float]]:
        """Yields the loss and the share of right first guesses, before each step."""
        draft, waiting = self._draft, self._shuffled(passages)
        adam = torch.optim.AdamW(parameter_groups(draft), 0, ADAM_BETAS, weight_decay=0)
        head = draft.rows_of(self._target.lm_head.weight)
        for step in range(count):
            draft_batch = self._draft_batch(_batch(waiting, batch_tokens, len(passages)))
            start_positions = draft_batch.start_positions[
                self._random.sample(range(len(draft_batch.start_positions)), len(draft_batch.start_positions))[
                    :batch_tokens
                ]
            ]
            embeddings = self._target.model.embed_tokens(draft_batch.tokens)
            with torch.autocast(self._device.type, self._dtype, enabled=self._dtype != torch.float32):
                loss, hits, chains = add_gradients(
                    draft, draft_batch, embeddings, head, start_positions, depth, 1.0
                ).tolist()
            torch._foreach_div_([weight.grad for weight in draft.parameters() if weight.grad is not None], chains)
            if not torch.nn.utils.clip_grad_norm_(draft.parameters(), LARGEST_GRADIENT_NORM).isfinite():
                raise RunError(f"The gradient of step {step} is not finite. Lower --lr.")
            rates = learning_rates(peak_rate, step, float(draft_batch.aux_rms))
            for group, rate in zip(adam.param_groups, rates, strict=True):
                group["lr"] = rate
            adam.step()
            adam.zero_grad()
            yield loss / chains, hits / chains

    def _shuffled(self, passages: Sequence[Passage]) -> Iterator[Passage]:
        while True:
            yield from self._random.sample(passages, len(passages))

    @torch.no_grad()
    def _draft_batch(self, batch: Sequence[Passage]) -> DraftBatch:
        """Run the target on the packed passages. Transformers starts a new sequence where the positions restart."""
        tokens, positions, is_label = (
            torch.tensor([item for own in column for item in own], device=self._device)
            for column in zip(*((item.tokens, range(len(item.tokens)), item.is_label) for item in batch), strict=True)
        )
        # Its recurrent layers do not, and would carry their state into the next passage.
        lengths = [len(item.tokens) for item in batch] if self._is_recurrent else [len(tokens)]
        aux_hidden, hidden = [], []
        for own, places in zip(tokens[None].split(lengths, 1), positions[None].split(lengths, 1), strict=True):
            output = self._target.model(own, position_ids=places, output_hidden_states=True, use_cache=False)
            aux_hidden.append(torch.cat([output.hidden_states[layer][0] for layer in self._draft.aux_layers], 1))
            hidden.append(output.last_hidden_state[0])
        starts = torch.arange(len(tokens), device=self._device) - positions
        return DraftBatch(tokens, positions, starts, starts, is_label, torch.cat(aux_hidden), torch.cat(hidden))


def _batch(waiting: Iterator[Passage], labels: int, most: int) -> list[Passage]:
    """Take passages until they have `labels` labels. Their length is bounded too, since prompts may be long."""
    batch, budget = list[Passage](), _TOKENS_PER_LABEL * labels
    while labels > 0 and budget > 0 and len(batch) < most:
        batch.append(passage := next(waiting))
        labels, budget = labels - sum(passage.is_label), budget - len(passage.tokens)
    return batch
