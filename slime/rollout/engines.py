"""Sends requests to the engines, and keeps them evenly busy."""

import asyncio
import contextlib
import math
from argparse import Namespace
from collections.abc import AsyncIterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.engines.server_process import allow_open_files
from slime.engines.spec import EngineAddress
from slime.rollout.http import new_session, routing_headers, routing_key

_CONTROL_SECONDS = 120


class Engine:
    """The rollout's client of one engine, or of the router, which answers as one."""

    def __init__(self, name: str, url: str, concurrency: int) -> None:
        self.name, self.url = f"{name} ({url})", url
        self.load = 0  # samples that were given to it and are still to be generated
        self.slots = asyncio.Semaphore(concurrency)

    async def generate(self, sample: Sample, sampling_params: dict[str, Any], wants_routing: bool) -> str | None:
        """Append the engine's sampled ids to `sample.tokens`. Return the engine's message if it aborted."""
        body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
        reply = await self._post(body | ({"return_routed_experts": True} if wants_routing else {}))
        try:
            meta_info = reply["meta_info"]
            reason = meta_info["finish_reason"]
            if is_aborted := reason["type"] == "abort":  # maybe before it began; a later reply has all the experts
                meta_info = {"output_token_logprobs": []} | meta_info | {"routed_experts": None}
            rows = meta_info["output_token_logprobs"]
            log_probs = [row[0] for row in rows]
            if None in log_probs or not all(map(math.isfinite, log_probs)):
                raise RunError(f"{self.name} gave log-probs that are not finite. If training diverged, lower --lr.")
            sample.append_response_tokens(
                tokens=[row[1] for row in rows],
                log_probs=log_probs,
                meta_info=meta_info,
                text=reply["text"],
                update_terminal_info=bool(rows) or not is_aborted,
            )
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"{self.name} gave a reply unlike SGLang's ({error!r}): {str(reply)[:300]}") from None
        return str(reason.get("message")) if is_aborted else None

    async def _post(self, body: dict[str, Any]) -> Any:
        """Send a request without a deadline, since it may queue for long. The round has a deadline."""
        url = f"{self.url}/generate"
        try:
            async with new_session(None) as session, session.post(url, json=body, headers=routing_headers(url)) as got:
                text = await got.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RunError(
                f"{self.name} did not answer /generate ({type(error).__name__}: {error}). See its log."
            ) from None
        if got.ok:
            with contextlib.suppress(ValueError):
                return from_json(text, cache_strings=False)  # several times faster than json on so many floats
        raise RunError(f"{self.name} answered /generate with {got.status}: {text[:500]}")


@dataclass
class _Booking:
    engine: Engine
    unused: int  # turns


_booking: ContextVar[_Booking | None] = ContextVar("booking", default=None)


class EnginePool:
    def __init__(self, addresses: list[EngineAddress], router: str | None, concurrency: int) -> None:
        allow_open_files(len(addresses) * concurrency + 1024)
        self._addresses, self._router = addresses, router
        named = {"the router": router} if router else {address.name: address.url for address in addresses}
        self._concurrency = concurrency * len(addresses) // len(named)
        self.engines = [Engine(name, url, self._concurrency) for name, url in named.items()]
        self._room, self._queue = asyncio.Event(), asyncio.Lock()

    def engine_for(self, sample: Sample) -> Engine:
        booking = _booking.get()
        return booking.engine if booking else self.engines[(sample.group_index or 0) % len(self.engines)]

    @contextlib.asynccontextmanager
    async def book(self, group_index: int | None, turns: int) -> AsyncIterator[None]:
        """Reserve the least busy engine once it has room.

        It gets a whole group, so that the prompt is prefilled once.
        """
        async with self._queue:
            while (engine := min(self.engines, key=lambda engine: engine.load)).load >= self._concurrency:
                self._room.clear()
                await self._room.wait()
        engine.load += turns
        booking = _Booking(engine, turns)
        own, key = _booking.set(booking), routing_key.set((self._router, str(group_index)) if self._router else None)
        try:
            yield
        finally:
            self._use(booking, booking.unused)
            _booking.reset(own)
            routing_key.reset(key)

    @contextlib.asynccontextmanager
    async def turn(self, sample: Sample) -> AsyncIterator[Engine]:
        async with contextlib.nullcontext() if _booking.get() else self.book(sample.group_index, 1):
            booking = _booking.get()
            assert booking
            try:
                async with booking.engine.slots:
                    yield booking.engine
            finally:
                self._use(booking, min(booking.unused, 1))

    async def abort_requests(self) -> None:
        await asyncio.gather(
            *(_control(item, "POST", "abort_request", {"abort_all": True}) for item in self._addresses)
        )

    async def check_engines(self) -> None:
        await asyncio.gather(*(_control(address, "GET", "model_info") for address in self._addresses))

    def _use(self, booking: _Booking, turns: int) -> None:
        booking.unused -= turns
        booking.engine.load -= turns
        self._room.set()


def point_at(args: Namespace, url: str) -> Namespace:
    args.sglang_router_ip, args.sglang_router_port = urlsplit(url).hostname, urlsplit(url).port
    return args


async def _control(address: EngineAddress, method: str, route: str, body: dict[str, Any] | None = None) -> None:
    url, headers = f"{address.url}/{route}", {"Authorization": f"Bearer {address.admin_key}"}
    try:
        async with (
            new_session(_CONTROL_SECONDS) as session,
            session.request(method, url, json=body, headers=headers) as got,
        ):
            status = got.status
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RunError(f"{address.name} does not answer /{route} ({error}). See {address.log_path}.") from None
    if status != 200:
        raise RunError(f"{address.name} answered /{route} with {status}. See {address.log_path}.")
