"""Sends requests to the engines, and keeps them evenly busy."""

import asyncio
import contextlib
import math
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp
from pydantic_core import from_json, to_json

from slime.core.errors import RunError
from slime.core.network import url_host
from slime.core.sample import Sample
from slime.engines.router_bypass import lossless_url
from slime.engines.server_process import allow_open_files
from slime.engines.spec import EngineAddress
from slime.rollout.groups import snapshot
from slime.rollout.http import ROUTING_HEADER, new_session, resending, routing_headers, routing_key, server_events

_CONTROL_SECONDS = 120
_GROUPS_OF_A_LARGE_BATCH = 8
_BROKEN_UPSTREAM = (502, 503)  # how the router and the gateway report their own broken connection


class Engine:
    """The rollout's client of one engine, or of the router, which answers as one."""

    def __init__(self, name: str, url: str, concurrency: int) -> None:
        self.name, self.url = f"{name} ({url})", url
        self.load = 0  # samples that were given to it and are still to be generated
        self.slots = asyncio.Semaphore(concurrency)

    async def generate(
        self,
        sample: Sample,
        sampling_params: dict[str, Any],
        wants_routing: bool,
        streams: bool = False,
        inputs: dict[str, Any] | None = None,
    ) -> str | None:
        """Append the engine's sampled ids to `sample.tokens`. Return the engine's message if it aborted.

        `inputs` stand in the request for the sample's tokens, if it has images.
        """
        body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
        body |= inputs or {}
        body |= {"return_routed_experts": True} if wants_routing else {}
        try:
            if not streams:
                return self._append(sample, await resending(lambda: self._post(body), self.name))
            before = snapshot(sample)
            return await resending(lambda: self._stream(body, sample, before), self.name)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RunError(
                f"{self.name} did not answer /generate ({type(error).__name__}: {error}). See its log."
            ) from None

    async def _stream(self, body: dict[str, Any], sample: Sample, before: Sample) -> str | None:
        cause = None
        async with self._posted(body | {"stream": True}) as got:
            async for data in server_events(got):  # each chunk has the whole response so far
                updated = snapshot(before)
                cause = self._append(updated, self._parsed(data.decode(errors="replace")))
                vars(sample).update(vars(updated))
        return cause

    def _append(self, sample: Sample, reply: Any) -> str | None:
        try:
            meta_info = reply["meta_info"]
            reason = meta_info["finish_reason"] or {"type": None}  # a stream has one only at its end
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
        async with self._posted(body) as got:
            return self._parsed(await got.text(errors="replace"))

    @contextlib.asynccontextmanager
    async def _posted(self, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a request without a deadline, since it may queue for long. The round has a deadline."""
        headers = routing_headers(f"{self.url}/generate")
        url = lossless_url(f"{self.url}/generate", body, headers.get(ROUTING_HEADER))
        # Each turn of an agent sends all of its ids, which json is slow to write.
        data = aiohttp.BytesPayload(to_json(body), content_type="application/json")
        async with new_session(None) as session, session.post(url, data=data, headers=headers) as got:
            if not got.ok:
                text = (await got.text(errors="replace"))[:500]
                if got.status in _BROKEN_UPSTREAM:
                    raise aiohttp.ClientConnectionError(f"{got.status}: {text}")
                raise RunError(f"{self.name} answered /generate with {got.status}: {text}")
            yield got

    def _parsed(self, text: str) -> Any:
        try:
            return from_json(text, cache_strings=False)  # several times faster than json on so many floats
        except ValueError:
            raise RunError(f"{self.name} answered /generate with 200: {text[:500]}") from None


@dataclass
class _Booking:
    engine: Engine
    unused: int  # turns


_booking: ContextVar[_Booking | None] = ContextVar("booking", default=None)


def room_for_a_group(batch_size: int, group_size: int) -> int:
    """Return how many places of an engine's batch must be free for a group to start.

    Samples that wait in the engine are prefilled one by one as places free up, and each such pass holds up the batch
    for longer than a decode step. A batch of few groups would lose more by leaving places empty.
    """
    return group_size if batch_size >= _GROUPS_OF_A_LARGE_BATCH * group_size else 1


class EnginePool:
    """Spreads groups over the engines, or sends all to their router. `proxies` stand in front of those, one each."""

    def __init__(
        self, addresses: list[EngineAddress], router: str | None, concurrency: int, proxies: Sequence[str] = ()
    ) -> None:
        sockets = 3 if proxies else 1  # for a request
        allow_open_files(sockets * len(addresses) * concurrency + 1024)
        named = {"the router": router} if router else {address.name: address.url for address in addresses}
        named |= zip(list(named), proxies, strict=False)
        self.addresses, self._router = addresses, named["the router"] if router else None
        self._concurrency = concurrency * len(addresses) // len(named)
        self.engines = [Engine(name, url, self._concurrency) for name, url in named.items()]
        self._room, self._queue = asyncio.Event(), asyncio.Lock()
        self._sample_seconds: defaultdict[int, float] = defaultdict(float)  # by the load of an engine
        self._counted_until = time.perf_counter()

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
        self._count_time()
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

    async def wait_for_room(self, most_samples: int, group_size: int) -> None:
        """Wait until fewer samples than that, and than the engines may have in flight, are still to be generated.

        An engine with a large batch must also have room for a whole group.
        """
        limit = min(most_samples, self._concurrency * len(self.engines))
        share, needed = -(-limit // len(self.engines)), room_for_a_group(limit // len(self.addresses), group_size)
        while sum(loads := [engine.load for engine in self.engines]) >= limit or min(loads) + needed > share:
            self._room.clear()
            await self._room.wait()

    async def abort_requests(self) -> None:
        await abort_requests(self.addresses)

    async def check_engines(self) -> None:
        await check_engines(self.addresses)

    def take_share_in_batches(self, largest: int) -> float:
        """Return the share of the samples' time since the last call in which their engine had at most that many."""
        seconds, self._sample_seconds = self._sample_seconds, defaultdict(float)
        by_load = list(seconds.items())  # the event loop may still be adding to it
        return sum(own for load, own in by_load if load <= largest) / (sum(own for _, own in by_load) or 1)

    def _count_time(self) -> None:
        before, self._counted_until = self._counted_until, time.perf_counter()
        behind_each = len(self.addresses) // len(self.engines)
        for engine in self.engines:
            self._sample_seconds[-(-engine.load // behind_each)] += engine.load * (self._counted_until - before)

    def _use(self, booking: _Booking, turns: int) -> None:
        self._count_time()
        booking.unused -= turns
        booking.engine.load -= turns
        self._room.set()


async def abort_requests(addresses: list[EngineAddress]) -> None:
    await asyncio.gather(*(_control(address, "POST", "abort_request", {"abort_all": True}) for address in addresses))


async def check_engines(addresses: list[EngineAddress]) -> None:
    await asyncio.gather(*(_control(address, "GET", "model_info") for address in addresses))


def point_at(args: Namespace, url: str) -> Namespace:
    # Plugins put the two into a URL as they are.
    args.sglang_router_ip, args.sglang_router_port = url_host(str(urlsplit(url).hostname)), urlsplit(url).port
    return args


async def _control(address: EngineAddress, method: str, route: str, body: dict[str, Any] | None = None) -> None:
    url, headers = f"{address.url}/{route}", {"Authorization": f"Bearer {address.admin_key}"}

    async def send() -> int:
        async with (
            new_session(_CONTROL_SECONDS) as session,
            session.request(method, url, json=body, headers=headers) as got,
        ):
            return got.status

    try:
        status = await resending(send, address.name)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise RunError(f"{address.name} does not answer /{route} ({error}). See {address.log_path}.") from None
    if status != 200:
        raise RunError(f"{address.name} answered /{route} with {status}. See {address.log_path}.")
