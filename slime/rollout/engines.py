"""Sends requests to the engines, and keeps them evenly busy."""

import asyncio
import contextlib
import json
import math
import resource
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.http import new_session


class Engine:
    def __init__(self, name: str, url: str, concurrency: int, session: aiohttp.ClientSession) -> None:
        self.name = f"{name} ({url})"
        self.load = 0  # samples that were given to it and are still to be generated
        self.slots = asyncio.Semaphore(concurrency)
        self._url, self._session = url, session

    async def generate(self, sample: Sample, sampling_params: dict[str, Any]) -> None:
        """Continues `sample.tokens` with the ids that were sampled. The text is only for rewards and people."""
        reply = await self._post(
            {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
        )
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
        except (LookupError, TypeError) as error:
            raise RunError(f"{self.name} gave a reply unlike SGLang's ({error!r}): {str(reply)[:300]}") from None

    async def _post(self, body: dict[str, Any]) -> Any:
        try:
            async with self._session.post(f"{self._url}/generate", json=body) as response:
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

    def __init__(self, urls: list[str], concurrency: int) -> None:
        _allow_open_files(len(urls) * concurrency + 1024)
        self._session, self._concurrency = new_session(read_seconds=None), concurrency
        self.engines = [Engine(f"engine-{rank}", url, concurrency, self._session) for rank, url in enumerate(urls)]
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

    async def close(self) -> None:
        await self._session.close()


def _allow_open_files(count: int) -> None:
    """Each request in flight is a socket, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
