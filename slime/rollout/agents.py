"""--agent-function-path: runs an agent against the endpoint, and returns its episode as samples."""

import asyncio
import contextlib
import contextvars
import inspect
import os
import threading
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from slime.agent.chat import ApiError
from slime.agent.endpoint import Endpoint
from slime.agent.episode import Episode
from slime.agent.renderer import Renderer
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.engines.server_process import allow_open_files
from slime.rollout.agent_images import EpisodeImages, KnownImages
from slime.rollout.engines import Engine
from slime.rollout.event_loop import EventLoopThread, cancel_tasks
from slime.rollout.groups import Member, independent_copy
from slime.rollout.hooks import AGENT_FLAG, Hook, describe
from slime.rollout.http import routing_key
from slime.rollout.validation import check_reward_of

if TYPE_CHECKING:
    from slime.rollout.state import GenerateState

_CLOSING_SECONDS = 5
_SOCKETS_PER_EPISODE = 8  # both ends of two hops, the engine's, and some for the agent's own use


class Agents:
    """Owns the endpoint. It has a thread of its own, so an agent that blocks the rollout's loop still gets replies."""

    def __init__(self, state: "GenerateState") -> None:
        self._state, self._endpoint = state, Endpoint()
        self._thread: EventLoopThread | None = None
        self._renderers: dict[str, Renderer] = {}  # by the template's options
        self._known_images = KnownImages()

    def start(self, args: Namespace) -> Renderer:
        """Open the endpoint unless it is open, and return the renderer for these flags."""
        key = repr(options := args.apply_chat_template_kwargs)
        if key not in self._renderers:
            parsers = args.agent_tool_call_parser, args.agent_reasoning_parser
            self._renderers[key] = Renderer(self._state.tokenizer, options, *parsers)
        if self._thread is None:
            self._thread = EventLoopThread()
            self._thread.submit(self._endpoint.start(args.agent_endpoint_host)).result()
            _bypass_proxies(str(urlsplit(self._endpoint.url).hostname))
        return self._renderers[key]

    def close(self) -> None:
        async def close() -> None:
            await self._endpoint.stop()
            await cancel_tasks()

        if thread := self._thread:
            self._thread = None
            with contextlib.suppress(TimeoutError):
                thread.submit(close()).result(_CLOSING_SECONDS)
            thread.stop()

    async def run(
        self, args: Namespace, sample: Sample, params: dict[str, Any], evaluation: bool, engine: Engine
    ) -> Member:
        """Run an episode under --on-sample-error. If it is dropped or aborted, return `sample` without a response."""
        allow_open_files(_SOCKETS_PER_EPISODE * len(self._state.pool.addresses) * args.sglang_server_concurrency + 1024)
        samples = await self._state.errors.attempt(
            lambda: self._episode(args, sample, params, evaluation, engine),
            "agent",
            [sample],
            self._state.pool.check_engines,
        )
        if not samples:
            return sample
        return samples if len(samples) > 1 else samples[0]

    async def _episode(
        self, args: Namespace, sample: Sample, params: dict[str, Any], evaluation: bool, engine: Engine
    ) -> list[Sample]:
        hook, own = Hook(AGENT_FLAG, args.agent_function_path), independent_copy(sample)
        link, context, images = _EngineLink(self._state, engine, args, sample.index), self._state.context_length, None
        if self._state.images:
            images = EpisodeImages(self._state.images, self._known_images, args, context)
            own.prompt = await images.prompt_of(own)
        episode = Episode(self.start(args), link.generate, params, context, not evaluation, images)
        base_url, reward, failure = self._endpoint.open(episode), None, None
        try:
            async with link.interruption:
                reward = await _call(hook, args, own, base_url, evaluation)
        except TimeoutError:  # the interruption. The agent's own come as a RunError
            pass
        except RunError as error:
            failure = error
        finally:
            link.is_over = True
            self._endpoint.close(base_url)
        if link.failure:  # whatever the agent has made of it
            raise link.failure
        if link.is_aborted:
            sample.status = Sample.Status.ABORTED
            return []
        own.prompt = sample.prompt  # which agents tend to append to
        own.reward = own.reward if reward is None else reward
        samples = episode.samples(own)
        has_reward_function = args.custom_rm_path or args.rm_type or own.custom_rm_path or own.metadata.get("rm_type")
        if failure and not (samples and episode.has_overflowed and has_reward_function):
            raise failure
        if not samples:
            raise RunError(f"{hook.name} got no reply from its base_url, so there is nothing to train: {describe(own)}")
        if own.reward is not None:
            check_reward_of(samples[-1], args, hook.name)
        elif not (has_reward_function or args.rollout_sample_hook_path):
            raise RunError(
                f"{hook.name} returned None, and the run has no reward function. Return the reward, "
                f"or add --rm-type or --custom-rm-path. It was {describe(samples[-1])}"
            )
        return samples


class _EngineLink:
    """Sends an episode's requests to its engine. An abort or an engine's failure interrupts the agent."""

    def __init__(self, state: "GenerateState", engine: Engine, args: Namespace, index: int | None) -> None:
        self._state, self._engine, self._args, self._index = state, engine, args, index
        self._loop, self._routing_key = asyncio.get_running_loop(), routing_key.get()
        self.interruption = asyncio.timeout(None)
        self.failure: RunError | None = None
        self.is_aborted = self.is_over = False

    async def generate(self, sample: Sample, params: dict[str, Any]) -> None:
        """Run on the endpoint's thread."""
        routing_key.set(self._routing_key)
        try:
            if not self._state.aborted:
                sample.index = self._index  # for messages
                if (cause := await self._state.send(self._args, self._engine, sample, params)) is None:
                    return
                if not self._state.aborted:
                    raise RunError(f"{self._engine.name} aborted an agent's request: {cause}. See its log.")
            self.is_aborted = True
        except RunError as error:
            self.failure = error
        self._loop.call_soon_threadsafe(self._interrupt)
        raise ApiError(str(self.failure or "The round is full, and needs this episode no more."), 503)

    def _interrupt(self) -> None:
        if not self.is_over and not self.interruption.expired():
            self.interruption.reschedule(0)


def _bypass_proxies(host: str) -> None:
    """Add a host to `no_proxy`. The agents' clients would send even a request for loopback to the `http_proxy`."""
    listed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    if not {host, "*"} & set(listed.split(",")):
        os.environ.update(dict.fromkeys(["no_proxy", "NO_PROXY"], f"{listed},{host}".lstrip(",")))


async def _call(hook: Hook, args: Namespace, sample: Sample, base_url: str, evaluation: bool) -> Any:
    if inspect.iscoroutinefunction(hook.function):
        return await hook(args, sample, base_url, evaluation=evaluation)
    with hook.blamed(sample):
        keywords = hook.keywords(evaluation=evaluation)
        result = await _on_a_new_thread(lambda: hook.function(args, sample, base_url, **keywords))
        return await result if inspect.isawaitable(result) else result


async def _on_a_new_thread(call: Callable[[], Any]) -> Any:
    """Run a plain function. A pool would limit the episodes in flight, and wait at exit for one that hangs."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(call())
        except StopIteration as error:  # which a future cannot hold
            result.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="agent", daemon=True).start()
    return await asyncio.wrap_future(result)
