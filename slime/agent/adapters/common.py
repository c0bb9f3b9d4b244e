"""The adapters: an aiohttp application over `Episode`, in which a request's API key names its session."""

import asyncio
import functools
import logging
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from slime.agent.chat import ApiError, ChatRequest, Completion, ContextFull, Reply
from slime.agent.endpoint import CHAT, COUNT_TOKENS, MESSAGES, MODEL_LIST, answer, json_response
from slime.agent.episode import Episode
from slime.agent.renderer import Renderer
from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.rollout.engines import Engine
from slime.rollout.http import routing_key

_MAX_NEW_TOKENS = 4096
_POLL_SECONDS = 0.01


@dataclass
class _Session:
    """The sending of one session's requests."""

    sid: str
    engine: Engine
    episode: Episode = field(init=False)
    is_aborted: bool = False

    async def generate(self, sample: Sample, params: dict[str, Any]) -> None:
        routing_key.set((self.engine.url, self.sid))
        try:
            cause = await self.engine.generate(sample, params, wants_routing=False)
        except RunError as error:
            raise ApiError(str(error), 502) from None
        if cause is not None:
            self.is_aborted = True
            raise ApiError(f"The engine aborted the request: {cause}.", 503)


class BaseAdapter:
    """Serves sessions at `app`, and sends their tokens to `sglang_url`. This class answers in both protocols."""

    _ROUTES: tuple[str, ...] = (CHAT, MESSAGES, COUNT_TOKENS)

    def __init__(
        self,
        *,
        tokenizer: Any,
        sglang_url: str,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        max_turns_per_sid: int | None = None,
        fork_threshold_tokens: int | None = None,
        debug_callback: Any = None,
    ) -> None:
        if debug_callback is not None:
            raise UsageError("debug_callback is not supported. Read agent_messages of finish_session's samples.")
        if fork_threshold_tokens:
            logging.getLogger(__name__).warning(
                "fork_threshold_tokens has no effect: a rewritten reply always forks, so that it is trained on."
            )
        self._renderer = Renderer(tokenizer, None, tool_parser, reasoning_parser)
        self._engine, self._max_turns = Engine("sglang_url", sglang_url.rstrip("/"), 1), max_turns_per_sid
        self._sessions: dict[str, _Session] = {}
        self._closed: set[str] = set()
        self.app = web.Application()
        self.app.router.add_get("/healthz", functools.partial(_constant, {"ok": True}))
        self.app.router.add_get("/v1/models", functools.partial(_constant, MODEL_LIST))
        for route in self._ROUTES:
            self.app.router.add_post(f"/v1/{route}", functools.partial(self._serve, route))

    def open_session(
        self, sid: str, *, sampling_defaults: dict[str, Any] | None = None, max_context_tokens: int = 0
    ) -> None:
        if sid in self._sessions:
            raise ValueError(f"The session {sid!r} is open already.")
        session, params = _Session(sid, self._engine), {"max_new_tokens": _MAX_NEW_TOKENS} | (sampling_defaults or {})
        context_length = max_context_tokens or sys.maxsize
        session.episode = Episode(self._renderer, session.generate, params, context_length, fixed_sampling=False)
        self._sessions[sid] = session
        self._closed.discard(sid)

    async def finish_session(
        self,
        sid: str,
        *,
        base_sample: Sample,
        reward: Any = 0.0,
        extra_metadata: dict[str, Any] | None = None,
        wait_timeout: float = 5.0,
    ) -> list[Sample]:
        """Close a session and return its samples, each with the whole reward. A second call returns none."""
        if not (session := await self._close(sid, wait_timeout)):
            return []
        samples = session.episode.samples(base_sample)
        for sample in samples:
            assert sample.agent_episode
            sample.reward = reward
            sample.metadata |= (extra_metadata or {}) | {
                "truncated": sample.status is Sample.Status.TRUNCATED,
                "use_tool": sample.agent_episode["tool_calls"] > 0,
                "ill_formed": sample.agent_episode["malformed_calls"] > 0,
            }
            if session.is_aborted:
                sample.status = Sample.Status.ABORTED
        return samples

    async def drop_session(self, sid: str, *, wait_timeout: float = 5.0) -> None:
        await self._close(sid, wait_timeout)

    async def _close(self, sid: str, wait_timeout: float) -> _Session | None:
        self._closed.add(sid)
        if session := self._sessions.pop(sid, None):
            deadline = time.monotonic() + wait_timeout
            try:
                while session.episode.is_busy and time.monotonic() < deadline:  # `app` may run on another loop
                    await asyncio.sleep(_POLL_SECONDS)
            finally:
                session.episode.close()
        return session

    async def _serve(self, route: str, request: web.Request) -> web.Response:
        return await answer(request, route, functools.partial(self._episode_of, request), self._complete)

    def _episode_of(self, request: web.Request, body: dict[str, Any]) -> Episode:
        metadata = body.get("metadata")
        names = (
            request.headers.get("Authorization", "").partition(" ")[2],
            request.headers.get("X-Api-Key"),
            metadata.get("session_id") if isinstance(metadata, dict) else None,
            body.get("user"),
        )
        sid = str(next(filter(None, names), "default"))
        if session := self._sessions.get(sid):
            return session.episode
        if sid in self._closed:
            raise ApiError("This session is closed.", 503)
        raise ApiError("The API key names no session. Pass the id that open_session was given.", 401)

    async def _complete(self, episode: Episode, request: ChatRequest) -> Completion:
        if self._max_turns is not None and episode.request_count >= self._max_turns:
            raise ApiError(f"The session has had its {self._max_turns} turns (max_turns_per_sid).", 429)
        try:
            return await episode.complete(request)
        except ContextFull as error:
            return Completion(Reply(), "length", error.tokens, 0)


class OpenAIAdapter(BaseAdapter):
    _ROUTES = (CHAT,)


class AnthropicAdapter(BaseAdapter):
    _ROUTES = (MESSAGES, COUNT_TOKENS)


def flatten_content(blocks: Any) -> str:
    """Return the text of a message's content, that of tool results included. Other blocks are named in brackets."""
    if isinstance(blocks, list):
        return "\n".join(filter(None, map(flatten_content, blocks)))
    if isinstance(blocks, dict):
        text = blocks.get("text", blocks.get("content"))
        return f"[{blocks.get('type')}]" if text is None else flatten_content(text)
    return "" if blocks is None else str(blocks)


async def _constant(content: Any, request: web.Request) -> web.Response:
    return json_response(content)
