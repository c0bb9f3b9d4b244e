"""Lets an Eagle3 draft or an MTP layer guess a chain of tokens.

The draft's KV entry for a token is made from that token and the target's auxiliary hidden states of the one before. It
lies in that token's slot, so a shared prompt shares these entries too. The first token has none, so the draft's slot
tables begin one later.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from slime.engines.embedded.kv_cache import DecodePass, KvCache, PromptPass
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.mtp import MTPDraft


class Speculator:
    def __init__(self, draft: Eagle3Draft | MTPDraft, steps: int, capacity: int) -> None:
        self.draft, self.steps = draft, steps
        self.cache = KvCache([draft.block], capacity, draft.lm_head.weight.dtype)

    def read_prompt(self, tokens: Sequence[int], aux_hidden: Tensor, table: Tensor) -> None:
        if len(tokens) > 1:
            step = PromptPass(self.cache, [table[1:]])
            self.draft.follow(
                torch.tensor(tokens[1:]), self.draft.fc(aux_hidden[:-1]), step.positions, partial(step.attend, 0)
            )

    def follow(self, tokens: Tensor, aux_hidden: Tensor, tables: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
        """Return the draft's states after the target's `tokens`, [sequences, width], which begin at `starts`."""
        return self._advance(tokens, self.draft.fc(aux_hidden), tables, starts).unflatten(0, tokens.shape)

    def propose(self, states: Tensor, tables: Sequence[Tensor], lasts: Sequence[int]) -> Tensor:
        """Guess [sequences, steps] tokens to follow those at `lasts`, whose `states` these are."""
        guesses = [self.draft.guess(states)]
        for ahead in range(1, self.steps):
            states = self._advance(guesses[-1][:, None], states, tables, [last + ahead for last in lasts])
            guesses.append(self.draft.guess(states))
        return torch.stack(guesses, 1)

    def _advance(self, tokens: Tensor, states: Tensor, tables: Sequence[Tensor], starts: Sequence[int]) -> Tensor:
        step = DecodePass(self.cache, [table[1:] for table in tables], [start - 1 for start in starts], tokens.shape[1])
        return self.draft.follow(tokens.flatten(), states, step.positions, partial(step.attend, 0))
