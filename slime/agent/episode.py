"""Records an agent's requests as samples, with the very ids that the engine was given and has sampled.

Each request either continues the last reply of one of the episode's samples, or forks a new sample in which the whole
history is prompt. So each sampled token is trained on exactly once.
"""

import asyncio
import copy
import random
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from slime.agent.chat import IMAGES, ApiError, ChatRequest, Completion, ContextFull, Reply, unsupported
from slime.agent.renderer import Prompt, Renderer, Sampled, without_images
from slime.core.sample import Sample
from slime.data.messages import Messages

# Appends an engine's reply to a sample, given SGLang's sampling parameters.
Generate = Callable[[Sample, dict[str, Any]], Awaitable[None]]

_OF_THE_RESPONSE = """tokens response response_length loss_mask rollout_log_probs rollout_routed_experts weight_versions
    spec_info prefix_cache_info""".split()


class Images(Protocol):
    """Reads the images of an episode's requests. Its methods raise ApiError."""

    async def decoded(self, messages: Messages) -> Messages:
        """Return the messages with an image in place of each URL. The same URL gives the same object."""

    def expanded(self, ids: list[int], images: list[Any]) -> list[int]:
        """Return the ids with each image's placeholder at its full length."""


@dataclass(frozen=True, eq=False)
class _Branch:
    """One sample of an episode, as of its last turn."""

    sample: Sample
    renderer: Renderer
    prompt: Prompt
    sampled: Sampled
    reply: Reply
    trained: tuple[int, ...]  # the positions of its replies among the messages

    def conversation(self) -> Messages:
        messages = without_images([*self.prompt.messages, self.reply.message()])
        for position, message in enumerate(messages):
            if message["role"] == "assistant":
                message["step_loss_mask"] = int(position in self.trained)
        return messages


class Episode:
    """The requests of one run of an agent. `complete` runs on the endpoint's event loop, and the rest on any thread.

    With `fixed_sampling`, a request cannot change how tokens are sampled: the trainer's log-probs would not match.
    """

    def __init__(
        self,
        renderer: Renderer,
        generate: Generate,
        params: dict[str, Any],
        context_length: int,
        fixed_sampling: bool,
        images: Images | None = None,
    ) -> None:
        self._renderer, self._generate, self._params, self._images = renderer, generate, params, images
        self._context_length, self._fixed_sampling = context_length, fixed_sampling
        self._branches: list[_Branch] = []  # the one with the latest reply comes last
        self._continued: set[_Branch] = set()  # by a request in flight
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_closed = self._is_cut_off = False
        self._calls = self._malformed = 0
        self.request_count = 0  # of those that went to the engine
        self.has_overflowed = False  # whether the latest request was too long for the context

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    async def count_tokens(self, request: ChatRequest) -> int:
        renderer = self._renderer.with_options(request.template_options)
        return len(self._sample(*self._prompt(renderer, await self._decoded(request))).tokens)

    async def complete(self, request: ChatRequest) -> Completion:
        """Generate a reply. A request that fails or is cancelled leaves no trace in the samples."""
        renderer, request = self._renderer.with_options(request.template_options), await self._decoded(request)
        earlier, prompt = self._prompt(renderer, request)
        sample = self._sample(earlier, prompt)
        length, text_so_far = len(sample.tokens), sample.response
        params = self._sampling_params(request, length)
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        if earlier:
            self._continued.add(earlier)
        try:
            if self._is_closed:  # looked at only now, so that `close` cannot miss the task
                raise ApiError("This episode has ended.", 404)
            self.request_count += 1
            await self._generate(sample, params)
        finally:
            self._tasks.discard(task)
            self._continued.discard(earlier)
        sampled = renderer.decode(sample.tokens[length:], has_stopped=sample.status is Sample.Status.COMPLETED)
        completion = self._completion(renderer, request, prompt, sampled, sample, length)
        sample.response = text_so_far + sampled.text + sampled.end
        if earlier and (experts := earlier.sample.rollout_routed_experts) is not None:
            # Earlier tokens keep the experts of the weights that sampled them.
            sample.rollout_routed_experts = np.concatenate([experts, sample.rollout_routed_experts[len(experts) :]])
        trained = (*(earlier.trained if earlier else ()), len(request.messages))
        branch = _Branch(sample, renderer, prompt, sampled, completion.reply, trained)
        self._branches = [*(other for other in self._branches if other is not earlier), branch]
        self._is_cut_off = completion.finish == "length"
        self._calls += len(completion.reply.calls)
        self._malformed += completion.reply.is_malformed
        return completion

    def close(self) -> None:
        """Cancel the requests in flight, and refuse further ones."""
        self._is_closed = True
        for task in self._tasks.copy():
            task.get_loop().call_soon_threadsafe(task.cancel)

    def samples(self, base: Sample) -> list[Sample]:
        """Return the samples, as copies of `base` with one `rollout_id`. The last has the episode's last reply."""
        branches, samples = self._branches, []
        turns = sum(len(branch.trained) for branch in branches)
        counts = {"turns": turns, "forks": len(branches) - 1}
        counts |= {"tool_calls": self._calls, "malformed_calls": self._malformed}
        is_truncated = self._is_cut_off or self.has_overflowed
        for number, branch in enumerate(branches):
            sample = copy.copy(base)
            vars(sample).update({name: getattr(branch.sample, name) for name in _OF_THE_RESPONSE})
            if self._images:  # what the agent has sent, which need not be the row's
                sample.multimodal_inputs = branch.sample.multimodal_inputs
            if spans := branch.sample.weight_version_spans:
                sample.weight_version_spans = spans
            sample.rollout_id = base.index if base.rollout_id is None else base.rollout_id
            sample.status = Sample.Status.TRUNCATED if is_truncated else Sample.Status.COMPLETED
            sample.metadata = {"round_number": turns} | (base.metadata or {})
            sample.agent_messages, sample.agent_episode = branch.conversation(), counts | {"sample": number}
            samples.append(sample)
        return samples

    async def _decoded(self, request: ChatRequest) -> ChatRequest:
        if not any(IMAGES in message for message in request.messages):
            return request
        if not self._images:
            raise ApiError(
                "The request has an image, and this endpoint reads only text. Images need a vision-language model, "
                "--agent-function-path and --multimodal-keys '{}'.",
                param="messages",
            )
        try:
            return replace(request, messages=await self._images.decoded(request.messages))
        except ContextFull:
            self.has_overflowed = True
            raise

    def _sample(self, earlier: _Branch | None, prompt: Prompt) -> Sample:
        """Return a new sample that ends with the prompt."""
        ids = self._images.expanded(prompt.new_ids, prompt.new_images) if self._images else prompt.new_ids
        sample = _extended(earlier.sample, ids) if earlier else Sample(tokens=ids)
        if self._images:
            so_far = (sample.multimodal_inputs or {}).get("images", [])
            sample.multimodal_inputs = {"images": so_far + prompt.new_images}
        return sample

    def _prompt(self, renderer: Renderer, request: ChatRequest) -> tuple[_Branch | None, Prompt]:
        """Return the branch that a request continues, if any, and the request's tokens."""
        for branch in reversed(self._branches):
            if branch.renderer is renderer and branch not in self._continued:
                prompt = renderer.continuation(branch.prompt, branch.sampled, request.messages, request.tools)
                if prompt:
                    return branch, prompt
        return None, renderer.prompt(request.messages, request.tools)

    def _sampling_params(self, request: ChatRequest, prompt_tokens: int) -> dict[str, Any]:
        params = dict(self._params)
        for name, value in request.sampling.items():
            value = -1 if name == "top_k" and value == 0 else value  # each is some server's "off"
            if self._fixed_sampling and value != params[name]:
                flag = f"--rollout-{name.replace('_', '-')}"
                raise unsupported(name, f"the run samples with {flag} {params[name]:g}", "Leave it out, or match them.")
            params[name] = value
        self.has_overflowed = prompt_tokens >= self._context_length
        if self.has_overflowed:
            raise ContextFull(prompt_tokens, self._context_length)
        limits = self._context_length - prompt_tokens, params.get("max_new_tokens"), request.max_tokens
        params["max_new_tokens"] = min(filter(None, limits))
        if request.stop:
            params["stop"] = [*_listed(params.get("stop")), *request.stop]
        if "sampling_seed" in params and self.request_count:  # or a repeated request would get the same reply
            params["sampling_seed"] = random.Random(f"{params['sampling_seed']} {self.request_count}").getrandbits(31)
        return params

    def _completion(
        self, renderer: Renderer, request: ChatRequest, prompt: Prompt, sampled: Sampled, sample: Sample, length: int
    ) -> Completion:
        found = [(position, stop) for stop in request.stop if (position := sampled.text.find(stop)) >= 0]
        position, stop = min(found) if found else (len(sampled.text), None)
        tools = [] if request.most_calls == 0 else request.tools
        reply = renderer.parse(sampled.text[:position], tools, prompt.is_thinking)
        # Mistral's templates insist on nine letters or digits.
        calls = tuple(replace(call, id=secrets.token_hex(5)[:9]) for call in reply.calls[: request.most_calls])
        completion = Completion(replace(reply, calls=calls), "end", length, len(sample.tokens) - length)
        if stop:
            return replace(completion, finish="stop_string", stop_string=stop)
        # Engines test the length first, so the last allowed token may have been an end.
        is_cut_off = sample.status is Sample.Status.TRUNCATED and not sampled.end
        return replace(completion, finish="length") if is_cut_off else completion


def _extended(earlier: Sample, ids: list[int]) -> Sample:
    """Return a copy of a sample, with further tokens that are masked."""
    sample = copy.copy(earlier)
    for name in "loss_mask", "rollout_log_probs", "weight_versions", "spec_info", "prefix_cache_info":
        setattr(sample, name, copy.copy(getattr(earlier, name)))
    sample.append_response_tokens(tokens=ids, trainable=False)
    return sample


def _listed(stop: str | list[str] | None) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []
