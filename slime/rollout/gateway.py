"""An HTTP proxy in front of the engines, in which requests outlive a weight update.

Under continuous rollout all requests pass through it, also those that a plugin sends to the router's address by itself.
A pause aborts them in the engines and holds them here. After it, each is sent again with its tokens so far, and its
caller gets one reply.
"""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncIterator, Collection, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
from aiohttp import web
from pydantic_core import from_json, to_json

from slime.core.errors import RunError
from slime.core.network import http_url
from slime.engines.access import LARGEST_BODY
from slime.engines.router_bypass import lossless_url
from slime.engines.spec import EngineAddress
from slime.rollout.continuation import Continuation, can_continue
from slime.rollout.engines import abort_requests, check_engines
from slime.rollout.event_loop import EventLoopThread, cancel_tasks
from slime.rollout.http import ROUTING_HEADER, new_session, server_events

T = TypeVar("T")
_POLL_SECONDS, _POLLS_PER_ABORT = 0.01, 25
_CLOSING_SECONDS = 5
_FORWARDED_HEADERS = ("Content-Type", "Accept", "Authorization", ROUTING_HEADER)


@dataclass(frozen=True)
class Usage:
    """Totals since the gateway began."""

    seconds: float = 0
    busy_seconds: float = 0  # in which the engines had any request, as a mean over the upstreams
    request_seconds: float = 0
    continued_tokens: int = 0  # of responses, which had to be prefilled again
    most_held_tokens: int = 0  # of responses, in any one pause


class _Reply:
    """The reply to a caller. A stream's headers go out with its first chunk, so that an error can take their place."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self.stream: web.StreamResponse | None = None

    async def write(self, chunk: bytes, content_type: str = "text/event-stream") -> None:
        if self.stream is None:
            self.stream = web.StreamResponse(headers={"Content-Type": content_type})
            await self.stream.prepare(self._request)
        await self.stream.write(chunk)

    async def whole(self, status: int, body: bytes, content_type: str = "application/json") -> web.StreamResponse:
        if self.stream is None:
            return web.Response(status=status, body=body, content_type=content_type)
        await self.write(b"data: %s\n\n" % to_json({"error": {"message": body.decode(errors="replace")}}))
        return self.stream


class Gateway:
    """Has one address for each upstream, which is the router or else an engine.

    It runs on a thread of its own, so a plugin may call it in a way that blocks the rollout's event loop.
    """

    def __init__(self, tokenizer: Any, end_ids: Collection[int], timeout: float, outlives_engines: bool) -> None:
        self._continuation = functools.partial(Continuation, tokenizer=tokenizer, end_ids=end_ids)
        self._timeout, self._outlives_engines = timeout, outlives_engines
        self._thread = EventLoopThread()
        self._servers: list[web.ServerRunner] = []
        self._urls: list[str] = []
        self._upstreams: list[str] = []
        self._engines: list[EngineAddress] = []
        self._is_paused = self._is_aborting = False
        self._arrivals = itertools.count()
        self._held: dict[int, asyncio.Event] = {}  # by order of arrival
        self._in_flight: list[int] = []  # by upstream
        self._uninterruptible = self._held_tokens = 0
        self._usage, self._counted_until = Usage(), time.perf_counter()

    def connect(self, engines: list[EngineAddress], upstreams: list[str], host: str) -> list[str]:
        """Send requests to these upstreams from now on. Return the gateway's URL for each, which never changes."""
        return self._call(self._connect(engines, upstreams, host))

    def pause(self) -> None:
        """Hold all requests, and return once the engines have none."""
        self._call(self._pause())

    def resume(self) -> None:
        self._call(self._resume())

    def usage(self) -> Usage:
        async def count() -> Usage:
            self._count()
            return self._usage

        return self._call(count())

    def close(self) -> None:
        async def close() -> None:
            await asyncio.gather(*(server.cleanup() for server in self._servers))
            await cancel_tasks()

        with contextlib.suppress(TimeoutError):
            self._thread.submit(close()).result(_CLOSING_SECONDS)
        self._thread.stop()

    def _call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self._thread.submit(coroutine).result()

    async def _connect(self, engines: list[EngineAddress], upstreams: list[str], host: str) -> list[str]:
        self._engines, self._upstreams = engines, upstreams
        for index in range(len(self._servers), len(upstreams)):
            server = web.Server(functools.partial(self._serve, index), handler_cancellation=True, access_log=None)
            self._servers.append(runner := web.ServerRunner(server, shutdown_timeout=0.1))
            await runner.setup()
            await web.TCPSite(runner, host, 0, backlog=4096).start()
            self._urls.append(http_url(host, runner.addresses[0][1]))
            self._in_flight.append(0)
        return self._urls

    async def _pause(self) -> None:
        self._is_paused, deadline, polls = True, time.monotonic() + self._timeout, 0
        while any(self._in_flight) or not polls:  # an engine may still run a request whose caller has gone
            if not self._uninterruptible:  # an abort ends all of an engine's requests, so those must be done first
                self._is_aborting = True
                if polls % _POLLS_PER_ABORT == 0:  # again and again, since a request may have been on its way
                    with contextlib.suppress(RunError):  # the requests of a dead engine end by themselves
                        await abort_requests(self._engines)
                polls += 1
            if time.monotonic() > deadline:
                raise RunError(
                    f"{sum(self._in_flight)} requests have not left the engines within {self._timeout:g} s of a pause. "
                    "If they are only slow, raise --distributed-timeout-minutes."
                )
            await asyncio.sleep(_POLL_SECONDS)

    async def _resume(self) -> None:
        self._is_paused = self._is_aborting = False
        for _, resumed in sorted(self._held.items()):  # the oldest are nearest to their deadline
            resumed.set()

    async def _serve(self, index: int, request: web.BaseRequest) -> web.StreamResponse:
        reply, arrival = _Reply(request), next(self._arrivals)
        try:
            data = await request.clone(client_max_size=LARGEST_BODY).read()
        except web.HTTPRequestEntityTooLarge as error:
            return await reply.whole(error.status, to_json({"error": {"message": error.text}}))
        body: Any = _parsed(data) if request.path == "/generate" else None
        continuation = self._continuation(body) if can_continue(body) else None
        has_lost_engine = False
        while True:
            while self._is_paused or has_lost_engine:
                await self._hold(arrival, len(continuation.ids) if continuation else 0)
                has_lost_engine = False
            with self._sending(index, is_interruptible=continuation is not None):
                try:
                    if continuation is None:
                        response = await self._forward(index, request, data, body, reply)
                    elif (segment := await self._send_segment(index, request, continuation, reply)) is None:
                        continue
                    else:
                        response = segment
                except (aiohttp.ClientError, TimeoutError) as error:
                    message = f"{self._upstreams[index]} did not answer ({type(error).__name__}: {error})."
                    may_repeat = continuation is not None or reply.stream is None
                    if has_lost_engine := may_repeat and await self._has_lost_engine():
                        continue
                    return await reply.whole(502, to_json({"error": {"message": message}}))
                if not (has_lost_engine := response.status >= 500 and await self._has_lost_engine()):
                    return response

    async def _send_segment(
        self, index: int, request: web.BaseRequest, continuation: Continuation, reply: _Reply
    ) -> web.StreamResponse | None:
        """Generate the rest of a response. Return None if a pause has interrupted it."""
        body = continuation.request()
        self._count(continued_tokens=len(continuation.ids))
        async with self._upstream(index, request, to_json(body), body) as got:
            if not got.ok:
                return await reply.whole(got.status, await got.read(), got.content_type)
            if not body.get("stream"):
                whole = self._add(continuation, data := await got.read())
                return None if whole is None else await reply.whole(got.status, to_json(whole) if whole else data)
            async for data in server_events(got):
                if (whole := self._add(continuation, data)) is None:
                    return None
                await reply.write(b"data: %s\n\n" % (to_json(whole) if whole else data))
                if whole and whole["meta_info"].get("finish_reason"):
                    break
        await reply.write(b"data: [DONE]\n\n")
        return reply.stream

    def _add(self, continuation: Continuation, data: bytes) -> dict[str, Any] | None:
        """Return what `Continuation.add` does, or nothing for an error, which is the caller's to read."""
        part = _parsed(data)
        if not isinstance(part, dict) or "meta_info" not in part:
            return {}
        reason = part["meta_info"].get("finish_reason") or {}
        is_interrupted = self._is_aborting and reason.get("type") == "abort" and not reason.get("status_code")
        return continuation.add(part, is_interrupted)

    async def _forward(
        self, index: int, request: web.BaseRequest, data: bytes, body: Any, reply: _Reply
    ) -> web.StreamResponse:
        async with self._upstream(index, request, data, body) as got:
            if got.ok and got.content_type == "text/event-stream":
                async for chunk in got.content.iter_any():
                    await reply.write(chunk)
            if reply.stream is not None:
                return reply.stream
            return await reply.whole(got.status, await got.read(), got.content_type)

    @contextlib.asynccontextmanager
    async def _upstream(
        self, index: int, request: web.BaseRequest, data: bytes, body: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = lossless_url(f"{self._upstreams[index]}{request.rel_url}", body, request.headers.get(ROUTING_HEADER))
        headers = {name: request.headers[name] for name in _FORWARDED_HEADERS if name in request.headers}
        async with (
            new_session(None) as session,
            session.request(request.method, url, data=data or None, headers=headers, allow_redirects=False) as got,
        ):
            yield got

    async def _has_lost_engine(self) -> bool:
        """Return whether a failed request should wait for an engine's replacement, which ends in a resume."""
        if self._outlives_engines:
            try:
                await check_engines(self._engines)
            except RunError:
                return True
        return False

    async def _hold(self, arrival: int, tokens: int) -> None:
        self._held[arrival] = resumed = asyncio.Event()
        self._held_tokens += tokens
        self._count()
        try:
            await resumed.wait()
        finally:
            del self._held[arrival]
            self._held_tokens -= tokens

    @contextlib.contextmanager
    def _sending(self, index: int, is_interruptible: bool) -> Iterator[None]:
        self._count()
        self._in_flight[index] += 1
        self._uninterruptible += not is_interruptible
        try:
            yield
        finally:
            self._count()
            self._in_flight[index] -= 1
            self._uninterruptible -= not is_interruptible

    def _count(self, continued_tokens: int = 0) -> None:
        now, usage = time.perf_counter(), self._usage
        seconds, self._counted_until = now - self._counted_until, now
        self._usage = Usage(
            usage.seconds + seconds,
            usage.busy_seconds + seconds * sum(map(bool, self._in_flight)) / max(len(self._in_flight), 1),
            usage.request_seconds + seconds * sum(self._in_flight),
            usage.continued_tokens + continued_tokens,
            max(usage.most_held_tokens, self._held_tokens),
        )


def _parsed(data: bytes) -> Any:
    try:
        return from_json(data, cache_strings=False)
    except ValueError:
        return None
