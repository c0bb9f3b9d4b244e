"""Continuous batching: each step admits the requests that fit, or else extends all that run."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from slime.engines.embedded.generation import Generation
from slime.engines.embedded.kv_cache import DecodePass, KvCache, PromptPass, SlotPool
from slime.engines.embedded.policy import Policy
from slime.engines.embedded.sampling import chance, sample
from slime.engines.embedded.speculator import Speculator

_PREFILL_TOKENS = 2048  # of one pass; a longer prompt goes alone
_LOGIT_ROWS = 64  # that exist at once


@dataclass
class _Prompt:
    """Prefilled once, and kept while a request uses it. `hidden` and `features` are those of its last token."""

    tokens: tuple[int, ...]
    slots: Tensor
    is_scored: bool
    users: int = 0
    log_probs: list[float] = field(default_factory=list)
    hidden: Tensor = field(init=False)
    features: Tensor = field(init=False)


@dataclass
class _Row:
    generation: Generation
    prompt: _Prompt
    table: Tensor  # the slot of each position, reserved to the end so that no request is ever evicted
    draft_state: Tensor = field(init=False)

    @property
    def last(self) -> int:
        """The position of the newest token, which the policy has not read yet."""
        return len(self.prompt.tokens) + len(self.generation.output) - 1


class Batcher:
    def __init__(self, policy: Policy, speculator: Speculator | None, capacity: int, max_rows: int, seed: int) -> None:
        self._policy, self._speculator, self._max_rows = policy, speculator, max_rows
        self._taps, self._lookahead = (speculator.draft.taps, speculator.steps) if speculator else ([], 0)
        self.cache = KvCache(policy.spec.layers, capacity, policy.lm_head.weight.dtype)
        self.longest = min(policy.spec.max_position_embeddings, capacity - self._lookahead)
        self._slots = SlotPool(capacity)
        self._random = random.Random(seed)
        # By slot, as keys and values are: a shared prompt's are shared, and a wrong guess's are overwritten.
        self._experts = torch.zeros(capacity, policy.spec.num_layers, policy.spec.router_top_k, dtype=torch.int32)
        self._prompts: dict[tuple[tuple[int, ...], bool], _Prompt] = {}  # by tokens and `is_scored`
        self.running: dict[Generation, _Row] = {}

    @torch.inference_mode()
    def step(self, waiting: Sequence[Generation]) -> None:
        self._drop_finished()
        rows, prompts = self._admit(waiting)
        if prompts:
            self._prefill(prompts)
        if rows:
            hidden = torch.cat([row.prompt.hidden for row in rows])
            features = torch.cat([row.prompt.features for row in rows])
            self._extend(rows, hidden, features, guesses=torch.empty(len(rows), 0, dtype=torch.int64))
        elif self.running:
            self._decode(list(self.running.values()))
        self._drop_finished()

    def _admit(self, waiting: Sequence[Generation]) -> tuple[list[_Row], list[_Prompt]]:
        """First come, first served. Returns the new rows, and those of their prompts that are new."""
        rows: list[_Row] = []
        prompts: list[_Prompt] = []
        for generation in waiting[: self._max_rows - len(self.running)]:
            tokens, own = generation.prompt, generation.budget + self._lookahead
            key = tokens, generation.wants_prompt_scored
            fresh = 0 if key in self._prompts else len(tokens)
            pass_is_full = fresh and prompts and fresh + sum(len(prompt.tokens) for prompt in prompts) > _PREFILL_TOKENS
            if fresh + own > self._slots.free_count or pass_is_full:
                break
            if fresh:
                self._prompts[key] = _Prompt(tokens, self._slots.take(fresh), generation.wants_prompt_scored)
                prompts.append(self._prompts[key])
            prompt = self._prompts[key]
            prompt.users += 1
            generation.cached_tokens = len(tokens) - fresh
            self.running[generation] = _Row(generation, prompt, torch.cat([prompt.slots, self._slots.take(own)]))
            rows.append(self.running[generation])
        return rows, prompts

    def _drop_finished(self) -> None:
        for generation in [generation for generation in self.running if generation.done]:
            row = self.running.pop(generation)
            generation.prompt_log_probs = row.prompt.log_probs
            if generation.wants_experts and self._policy.spec.num_experts:
                generation.experts = self._experts[row.table[: row.last]].numpy().tobytes()
            self._slots.give_back(row.table[len(row.prompt.tokens) :])
            row.prompt.users -= 1
            if not row.prompt.users:
                self._slots.give_back(self._prompts.pop((row.prompt.tokens, row.prompt.is_scored)).slots)

    def _prefill(self, prompts: Sequence[_Prompt]) -> None:
        step = PromptPass(self.cache, [prompt.slots for prompt in prompts])
        tokens = torch.tensor([token for prompt in prompts for token in prompt.tokens])
        lengths = [len(prompt.tokens) for prompt in prompts]
        outputs = [output.split(lengths) for output in self._forward(tokens, step)]
        for prompt, hidden, features in zip(prompts, *outputs, strict=True):
            prompt.hidden, prompt.features = hidden[-1:].clone(), features[-1:].clone()
            if prompt.is_scored:
                prompt.log_probs = self._score(hidden[:-1], torch.tensor(prompt.tokens[1:], dtype=torch.int64))
            if self._speculator:
                self._speculator.read_prompt(prompt.tokens, features, prompt.slots)

    def _score(self, hidden: Tensor, tokens: Tensor) -> list[float]:
        """As in SGLang, the temperature does not apply to a prompt."""
        chunks = zip(hidden.split(_LOGIT_ROWS), tokens.split(_LOGIT_ROWS), strict=True)
        scores = [self._policy.logits(rows).log_softmax(-1).gather(1, wanted[:, None]) for rows, wanted in chunks]
        return torch.cat(scores).flatten().tolist()

    def _decode(self, rows: Sequence[_Row]) -> None:
        tables, lasts = [row.table for row in rows], [row.last for row in rows]
        tokens = torch.tensor([row.generation.output[-1:] for row in rows])
        if self._speculator:
            states = torch.stack([row.draft_state for row in rows])
            tokens = torch.cat([tokens, self._speculator.propose(states, tables, lasts)], 1)
        step = DecodePass(self.cache, tables, lasts, tokens.shape[1])
        hidden, features = self._forward(tokens.flatten(), step)
        self._extend(rows, hidden, features, guesses=tokens[:, 1:])

    def _forward(self, tokens: Tensor, step: PromptPass | DecodePass) -> tuple[Tensor, Tensor]:
        hidden, features, experts = self._policy(tokens, step, self._taps)
        for layer, chosen in experts.items():
            self._experts[step.slots, layer] = chosen.int()
        return hidden, features

    def _extend(self, rows: Sequence[_Row], hidden: Tensor, features: Tensor, guesses: Tensor) -> None:
        """Every token is drawn from the policy. A right guess only means that the next draw had the right context."""
        steps, starts = guesses.shape[1], [row.last + 1 for row in rows]
        tokens, log_probs = self._sample(rows, hidden)
        accepted = (tokens[:, :-1] == guesses).cumprod(1).sum(1).tolist()
        for row, count, *drawn in zip(rows, accepted, tokens.tolist(), log_probs.tolist(), strict=True):
            for token, log_prob in list(zip(*drawn, strict=True))[: count + 1]:
                if not row.generation.done:
                    row.generation.append(token, log_prob)
            if steps:
                row.generation.speculation.update(
                    spec_num_correct_drafts=count, spec_num_proposed_drafts=steps, spec_verify_ct=1
                )
        if self._speculator:
            states = self._speculator.follow(tokens, features, [row.table for row in rows], starts)
            for row, count, row_states in zip(rows, accepted, states, strict=True):
                row.draft_state = row_states[count]

    def _sample(self, rows: Sequence[_Row], hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and log-probs, [rows, width]."""
        draws = [(row, row.last + 1 + ahead) for row in rows for ahead in range(len(hidden) // len(rows))]
        params = [row.generation.params for row, _ in draws]
        chances = [chance(row.generation.params.sampling_seed, position, self._random) for row, position in draws]
        chunks = [slice(start, start + _LOGIT_ROWS) for start in range(0, len(hidden), _LOGIT_ROWS)]
        drawn = [sample(self._policy.logits(hidden[chunk]), params[chunk], chances[chunk]) for chunk in chunks]
        tokens, log_probs = (torch.cat(parts).view(len(rows), -1) for parts in zip(*drawn, strict=True))
        return tokens, log_probs
