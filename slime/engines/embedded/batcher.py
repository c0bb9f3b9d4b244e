"""Continuous batching: each step admits the requests that fit, or else extends all that run."""

import functools
import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from slime.data.image_batches import Image, PackedImages, SampleImages, pack_images
from slime.engines.embedded.generation import Generation
from slime.engines.embedded.kv_cache import DecodePass, KvCache, PromptPass, SlotPool
from slime.engines.embedded.ngrams import LONGEST_MATCH, NgramTable
from slime.engines.embedded.policy import Policy
from slime.engines.embedded.recurrent_states import RecurrentStates
from slime.engines.embedded.sampling import chance, sample
from slime.engines.embedded.speculator import Speculator

_PREFILL_TOKENS = 2048  # of one pass; a longer prompt goes alone
_LOGIT_ROWS = 64  # that exist at once


@dataclass
class _Prompt:
    """A prompt, prefilled once and kept while a request uses it. The hidden states are those of its last token."""

    tokens: tuple[int, ...]
    slots: Tensor
    is_scored: bool
    state: Tensor  # the slot of the recurrent layers' state after it
    images: tuple[Image, ...] = ()
    rope_offset: int = 0  # of the positions after it: an image has more tokens than positions
    users: int = 0
    log_probs: list[float] = field(default_factory=list)
    hidden: Tensor = field(init=False)
    aux_hidden: Tensor = field(init=False)

    @property
    def key(self) -> Hashable:
        return self.tokens, self.images, self.is_scored


@dataclass
class _Request:
    generation: Generation
    prompt: _Prompt
    table: Tensor  # the slot of each position, reserved to the end so that no request is ever evicted
    ring: Tensor  # the slots of the recurrent layers' states
    draft_state: Tensor = field(init=False)

    @property
    def last(self) -> int:
        """The position of the newest token, which the policy has not read yet."""
        return len(self.prompt.tokens) + len(self.generation.output) - 1

    def newest(self, count: int) -> list[int]:
        return [*self.prompt.tokens[-count:], *self.generation.output[-count:]][-count:]


class Batcher:
    def __init__(
        self,
        policy: Policy,
        speculator: Speculator | None,
        capacity: int,
        max_requests: int,
        seed: int,
        ngrams: NgramTable | None = None,
        max_drafting_batch: int | None = None,
    ) -> None:
        self._policy, self._speculator, self._max_requests = policy, speculator, max_requests
        self._aux_layers, self._lookahead = (speculator.draft.aux_layers, speculator.steps) if speculator else ([], 0)
        self._ngrams, self._max_drafting_batch = ngrams, max_drafting_batch or max_requests
        if ngrams:
            self._lookahead = ngrams.steps
        self.cache = KvCache(policy.spec.layers, capacity, policy.lm_head.weight.dtype)
        self.states = RecurrentStates(policy.spec.layers, max_requests, ring_size=1 + self._lookahead)
        self.longest = min(policy.spec.max_position_embeddings, capacity - self._lookahead)
        self._slots = SlotPool(capacity)
        self._random = random.Random(seed)
        # By slot, as keys and values are: a shared prompt's are shared, and a wrong guess's are overwritten.
        self._experts = torch.zeros(capacity, policy.spec.num_layers, policy.spec.router_top_k, dtype=torch.int32)
        self._prompts: dict[Hashable, _Prompt] = {}  # by their keys
        self.running: dict[Generation, _Request] = {}

    @torch.inference_mode()
    def step(self, waiting: Sequence[Generation]) -> None:
        self._drop_finished()
        requests, prompts = self._admit(waiting)
        if prompts:
            self._prefill(prompts)
        for request in requests:
            self.states.copy(request.prompt.state, request.ring[request.last % len(request.ring)][None])
        if requests:
            hidden = torch.cat([request.prompt.hidden for request in requests])
            aux_hidden = torch.cat([request.prompt.aux_hidden for request in requests])
            self._extend(requests, hidden, aux_hidden, guesses=torch.empty(len(requests), 0, dtype=torch.int64))
        elif self.running:
            self._decode(list(self.running.values()))
        self._drop_finished()
        if self._ngrams and not self.running:
            self._ngrams.clear()

    def _admit(self, waiting: Sequence[Generation]) -> tuple[list[_Request], list[_Prompt]]:
        """Admit waiting requests in order while they fit. Return them, and those of their prompts that are new."""
        requests: list[_Request] = []
        prompts: list[_Prompt] = []
        for generation in waiting[: self._max_requests - len(self.running)]:
            tokens, own = generation.prompt, generation.budget + self._lookahead
            key = tokens, generation.images, generation.wants_prompt_scored
            fresh = 0 if key in self._prompts else len(tokens)
            pass_is_full = fresh and prompts and fresh + sum(len(prompt.tokens) for prompt in prompts) > _PREFILL_TOKENS
            if fresh + own > self._slots.free_count or pass_is_full:
                break
            if fresh:
                slots, state = self._slots.take(fresh), self.states.slots.take(1)
                self._prompts[key] = _Prompt(tokens, slots, generation.wants_prompt_scored, state, generation.images)
                prompts.append(self._prompts[key])
            prompt = self._prompts[key]
            prompt.users += 1
            generation.cached_tokens = len(tokens) - fresh
            table, ring = torch.cat([prompt.slots, self._slots.take(own)]), self.states.slots.take(1 + self._lookahead)
            self.running[generation] = _Request(generation, prompt, table, ring)
            requests.append(self.running[generation])
        return requests, prompts

    def _drop_finished(self) -> None:
        for generation in [generation for generation in self.running if generation.done]:
            request = self.running.pop(generation)
            generation.prompt_log_probs = request.prompt.log_probs
            if generation.wants_experts and self._policy.spec.num_experts:
                generation.experts = self._experts[request.table[: request.last]].numpy().tobytes()
            self._slots.give_back(request.table[len(request.prompt.tokens) :])
            self.states.slots.give_back(request.ring)
            request.prompt.users -= 1
            if not request.prompt.users:
                self.states.slots.give_back(request.prompt.state)
                self._slots.give_back(self._prompts.pop(request.prompt.key).slots)

    def _prefill(self, prompts: Sequence[_Prompt]) -> None:
        step = PromptPass(self.cache, [prompt.slots for prompt in prompts])
        tokens = torch.tensor([token for prompt in prompts for token in prompt.tokens])
        lengths = [len(prompt.tokens) for prompt in prompts]
        recur = functools.partial(self.states.prefill, torch.cat([prompt.state for prompt in prompts]), lengths)
        outputs = [output.split(lengths) for output in self._forward(tokens, step, recur, self._packed_images(prompts))]
        for prompt, hidden, aux_hidden in zip(prompts, *outputs, strict=True):
            prompt.hidden, prompt.aux_hidden = hidden[-1:].clone(), aux_hidden[-1:].clone()
            if prompt.is_scored:
                prompt.log_probs = self._score(hidden[:-1], torch.tensor(prompt.tokens[1:], dtype=torch.int64))
            if self._speculator:
                self._speculator.read_prompt(prompt.tokens, aux_hidden, prompt.slots)
            if self._ngrams:
                self._ngrams.learn(prompt.tokens, len(prompt.tokens))

    def _packed_images(self, prompts: Sequence[_Prompt]) -> PackedImages | None:
        if not any(prompt.images for prompt in prompts):
            return None
        assert self._policy.spec.vision
        segments = []
        for prompt in prompts:
            images = SampleImages.among(prompt.tokens, prompt.images, self._policy.spec.vision.tokens)
            prompt.rope_offset = int(images.rope_positions.max()) + 1 - len(prompt.tokens)
            segments.append((images, range(len(prompt.tokens))))
        return pack_images(segments, slice(None), torch.device("cpu"))

    def _score(self, hidden: Tensor, tokens: Tensor) -> list[float]:
        """Return the log-probs of a prompt's tokens. As in SGLang, the temperature does not apply."""
        chunks = zip(hidden.split(_LOGIT_ROWS), tokens.split(_LOGIT_ROWS), strict=True)
        scores = [self._policy.logits(chunk).log_softmax(-1).gather(1, wanted[:, None]) for chunk, wanted in chunks]
        return torch.cat(scores).flatten().tolist()

    def _decode(self, requests: Sequence[_Request]) -> None:
        tables, lasts = [request.table for request in requests], [request.last for request in requests]
        tokens = torch.tensor([request.generation.output[-1:] for request in requests])
        if len(requests) > self._max_drafting_batch:
            for request in requests:  # SGLang too counts a step without guesses as a verification
                request.generation.speculation.update(spec_num_proposed_drafts=self._lookahead, spec_verify_ct=1)
        elif self._ngrams:
            guesses = [self._ngrams.propose(request.newest(LONGEST_MATCH)) for request in requests]
            tokens = torch.cat([tokens, torch.tensor(guesses)], 1)
        elif self._speculator:
            states = torch.stack([request.draft_state for request in requests])
            tokens = torch.cat([tokens, self._speculator.propose(states, tables, lasts)], 1)
        step = DecodePass(self.cache, tables, lasts, tokens.shape[1])
        offsets = [request.prompt.rope_offset for request in requests]
        if any(offsets):
            step.positions = step.positions + torch.tensor(offsets).repeat_interleave(tokens.shape[1])
        rings = torch.stack([request.ring for request in requests])
        recur = functools.partial(self.states.decode, rings, torch.tensor(lasts))
        hidden, aux_hidden = self._forward(tokens.flatten(), step, recur)
        self._extend(requests, hidden, aux_hidden, guesses=tokens[:, 1:])

    def _forward(
        self,
        tokens: Tensor,
        step: PromptPass | DecodePass,
        recur: Callable[..., Tensor],
        images: PackedImages | None = None,
    ) -> tuple[Tensor, Tensor]:
        hidden, aux_hidden, experts = self._policy(tokens, step, self._aux_layers, recur, images)
        for layer, chosen in experts.items():
            self._experts[step.slots, layer] = chosen.int()
        return hidden, aux_hidden

    def _extend(self, requests: Sequence[_Request], hidden: Tensor, aux_hidden: Tensor, guesses: Tensor) -> None:
        """Append tokens sampled from the policy. A right guess only gives the next sample the right context."""
        steps, starts = guesses.shape[1], [request.last + 1 for request in requests]
        tokens, log_probs = self._sample(requests, hidden)
        accepted = (tokens[:, :-1] == guesses).cumprod(1).sum(1).tolist()
        for request, count, *drawn in zip(requests, accepted, tokens.tolist(), log_probs.tolist(), strict=True):
            for token, log_prob in list(zip(*drawn, strict=True))[: count + 1]:
                if not request.generation.done:
                    request.generation.append(token, log_prob)
            if self._ngrams:
                self._ngrams.learn(request.newest(LONGEST_MATCH + count + 1), count + 1)
            if steps:
                request.generation.speculation.update(
                    spec_num_correct_drafts=count, spec_num_proposed_drafts=steps, spec_verify_ct=1
                )
        if self._speculator:
            states = self._speculator.follow(tokens, aux_hidden, [request.table for request in requests], starts)
            for request, count, request_states in zip(requests, accepted, states, strict=True):
                request.draft_state = request_states[count]

    def _sample(self, requests: Sequence[_Request], hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Sample tokens, and return them with their log-probs, both [requests, width]."""
        draws = [
            (request, request.last + 1 + ahead) for request in requests for ahead in range(len(hidden) // len(requests))
        ]
        params = [request.generation.params for request, _ in draws]
        chances = [
            chance(request.generation.params.sampling_seed, position, self._random) for request, position in draws
        ]
        chunks = [slice(start, start + _LOGIT_ROWS) for start in range(0, len(hidden), _LOGIT_ROWS)]
        drawn = [sample(self._policy.logits(hidden[chunk]), params[chunk], chances[chunk]) for chunk in chunks]
        tokens, log_probs = (torch.cat(parts).view(len(requests), -1) for parts in zip(*drawn, strict=True))
        return tokens, log_probs
