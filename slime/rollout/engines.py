"""Sends requests to the engines, and keeps them evenly busy."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from slime.backends.router_process import allow_open_files
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.http import new_session, routing_headers


class Engine:
    """Or the router, which answers as one."""

    def __init__(self, name: str, url: str, concurrency: int, session: aiohttp.ClientSession) -> None:
        self.name = f"{name} ({url})"
        self.load = 0  # samples that were given to it and are still to be generated
        self.slots = asyncio.Semaphore(concurrency)
        self.url, self._session = url, session

    async def generate(self, sample: Sample, sampling_params: dict[str, Any], wants_routing: bool) -> None:
        """Continues `sample.tokens` with the ids that were sampled. The text is only for rewards and people."""
        body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
        reply = await self._post(body | ({"return_routed_experts": True} if wants_routing else {}))
        try:
            meta_info = reply["meta_info"]
            reason = meta_info["finish_reason"]
            if reason["type"] == "abort":
                raise RunError(f"{self.name} aborted sample {sample.index}: {reason.get('message')}. See its log.")
            rows = meta_info["output_token_logprobs"]
            if not all(row[0] is not None and math.isfinite(row[0]) for row in rows):
                raise RunError(f"{self.name} gave log-probs that are not finite. If training diverged, lower --lr.")
            sample.append_response_tokens(
                tokens=[row[1] for row in rows],
                log_probs=[row[0] for row in rows],
                meta_info=meta_info,
                text=reply["text"],
            )
        except (LookupError, TypeError, ValueError) as error:
            raise RunError(f"{self.name} gave a reply unlike SGLang's ({error!r}): {str(reply)[:300]}") from None

    async def _post(self, body: dict[str, Any]) -> Any:
        url = f"{self.url}/generate"
        try:
            async with self._session.post(url, json=body, headers=routing_headers(url)) as response:
                text = await response.text(errors="replace")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RunError(
                f"{self.name} did not answer /generate ({type(error).__name__}: {error}). See its log."
            ) from None
        if response.ok:
            with contextlib.suppress(ValueError):
                return json.loads(text)
        raise RunError(f"{self.name} answered /generate with {response.status}: {text[:500]}")


class EnginePool:
    """Make it on the event loop. A request has no deadline of its own, as it may queue for long: the round has one."""

    def __init__(self, urls: list[str], router: str | None, concurrency: int) -> None:
        allow_open_files(len(urls) * concurrency + 1024)
        self.urls, self.router = urls, router
        named = {"the router": router} if router else {f"engine-{rank}": url for rank, url in enumerate(urls)}
        self._session, self._concurrency = new_session(read_seconds=None), concurrency * len(urls) // len(named)
        self.engines = [Engine(name, url, self._concurrency, self._session) for name, url in named.items()]
        self._room = asyncio.Event()

    async def assign(self, sample_count: int) -> Engine:
        """The least busy engine, once it has room. It gets a whole group, so that the prompt is computed once."""
        while (engine := min(self.engines, key=lambda engine: engine.load)).load >= self._concurrency:
            self._room.clear()
            await self._room.wait()
        engine.load += sample_count
        return engine

    @contextlib.asynccontextmanager
    async def turn(self, engine: Engine) -> AsyncIterator[None]:
        """For one of the samples that `engine` was assigned."""
        try:
            async with engine.slots:
                yield
        finally:
            engine.load -= 1
            self._room.set()

    async def check_engines(self) -> None:
        for url in self.urls:
            try:
                async with self._session.get(f"{url}/model_info"):
                    pass
            except aiohttp.ClientError as error:
                raise RunError(f"The engine at {url} does not answer ({error}). See its log.") from None

    async def close(self) -> None:
        await self._session.close()
