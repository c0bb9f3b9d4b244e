"""The HTTP client of the rollout and its plugins."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

import aiohttp

from slime.core.errors import RunError
from slime.core.units import GIB, MIB
from slime.engines.router_bypass import lossless_url

T = TypeVar("T")
ROUTING_HEADER = "X-SMG-Routing-Key"
_RESEND_SECONDS = (0.1, 0.5, 2)
_CONNECT_SECONDS = 120
_READ_SECONDS = 3600
_RETRY_SECONDS = 1
_TRY_LATER = (408, 429)

# In the task of a sample: the router's address, and the key by which it sends a whole group to one engine.
routing_key: ContextVar[tuple[str, str] | None] = ContextVar("routing_key", default=None)


def routing_headers(url: str) -> dict[str, str]:
    router, key = routing_key.get() or (None, "")
    return {ROUTING_HEADER: key} if router and url.startswith(f"{router}/") else {}


def new_session(read_seconds: float | None) -> aiohttp.ClientSession:
    """Return a session without proxy, connection limit or keep-alive.

    A server may close a connection as it is reused.
    """
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS, sock_read=read_seconds),
        trust_env=False,
    )


async def post(url: str, payload: Any, max_retries: int = 60, headers: dict[str, str] | None = None) -> Any:
    """POST JSON, and return the reply as JSON or text.

    Try up to `max_retries` times, unless the request is at fault.
    """
    headers = routing_headers(url) | (headers or {})
    url = lossless_url(url, payload, headers.get(ROUTING_HEADER))
    return await request("POST", url, max_retries, json=payload, headers=headers)


async def get(url: str) -> Any:
    return await request("GET", url, 1)


async def request(method: str, url: str, attempts: int, largest_reply: int = GIB, **options: Any) -> Any:
    async with new_session(_READ_SECONDS) as session:
        for attempt in range(max(attempts, 1)):
            await asyncio.sleep(_RETRY_SECONDS if attempt else 0)
            try:
                async with session.request(method, url, **options) as response:
                    text = await _text(response, largest_reply, url)
            except (aiohttp.ClientError, TimeoutError) as error:
                failure = f"{type(error).__name__}: {error}"
                continue
            if response.ok:
                return _parsed(text)
            failure = f"{response.status}: {text[:500]}"
            if response.status < 500 and response.status not in _TRY_LATER:
                break
    raise RunError(f"{method} {url} failed on attempt {attempt + 1} with {failure}")


async def resending(send: Callable[[], Awaitable[T]], receiver: str) -> T:
    """Await `send()`, and call it again if its connection breaks. It must be safe to repeat.

    A server that refuses the connection has died, and one that stays silent hangs. Recovery must hear of both at once.
    """
    for seconds in _RESEND_SECONDS:
        try:
            return await send()
        except aiohttp.ClientError as error:
            is_refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            if is_refused or isinstance(error, aiohttp.SocketTimeoutError):
                raise
            logging.getLogger(__name__).warning(
                "Sending to %s again, after %s: %s", receiver, type(error).__name__, error
            )
        await asyncio.sleep(seconds)
    return await send()


async def server_events(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event, up to SGLang's closing [DONE]."""
    rest = b""
    async for chunk in response.content.iter_any():  # aiohttp limits the length of a line
        *lines, rest = (rest + chunk).split(b"\n")
        for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
            if data == b"[DONE]":
                return
            yield data
    raise aiohttp.ClientPayloadError("the stream ended before its [DONE]")


async def _text(response: aiohttp.ClientResponse, limit: int, url: str) -> str:
    """Read a reply up to a size limit, counting as it arrives: it may state no length, or be compressed."""
    body = bytearray()
    async for chunk in response.content.iter_chunked(MIB):
        body += chunk
        if max(len(body), response.content_length or 0) > limit:
            raise RunError(f"The reply of {url} has more than {limit // MIB} MiB, which is the limit")
    return body.decode(errors="replace")


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
