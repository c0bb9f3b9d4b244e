"""The controls of a continuous rollout, for threads other than the event loop's: pause, resume, save and measure."""

import contextlib
from collections.abc import Coroutine, Iterator
from typing import Any, TypeVar

from slime.core.errors import RunError
from slime.data.tokenizer import end_token_ids
from slime.engines.spec import EngineAddress
from slime.memory.sizes import HOST_BYTES_PER_TOKEN, PAUSED_BYTES_PER_TOKEN
from slime.rollout.deadlines import stop_clocks
from slime.rollout.event_loop import shared_loop
from slime.rollout.gateway import Gateway
from slime.rollout.producer import Producer
from slime.rollout.queue_file import QueueEntry
from slime.rollout.state import GenerateState

T = TypeVar("T")


class ContinuousRollout:
    """Owns the producer, which starts groups, and the gateway, through which their requests reach the engines."""

    def __init__(self, state: GenerateState, source: Any, round_count: int) -> None:
        self._state, args = state, state.args
        self._timeout = 60 * args.distributed_timeout_minutes
        self.producer = state.producer = Producer(state, source, round_count)
        end_ids = end_token_ids(state.tokenizer)
        self._gateway = Gateway(state.tokenizer, end_ids, self._timeout, args.use_fault_tolerance)
        self._usage = self._gateway.usage()
        experts = args.num_layers * args.moe_router_topk if args.use_rollout_routing_replay else 0
        self._routing_bytes = 8 * experts  # for a token, twice as int32

    @property
    def most_bytes(self) -> int:
        """The most that the queue and the paused requests have taken so far. A heap keeps some of that."""
        queued = self.producer.most_tokens * (HOST_BYTES_PER_TOKEN + self._routing_bytes)
        return queued + self._gateway.usage().most_held_tokens * (PAUSED_BYTES_PER_TOKEN + self._routing_bytes)

    def connect(self, engines: list[EngineAddress], router: str | None, host: str) -> None:
        upstreams = [router] if router else [engine.url for engine in engines]
        self._state.connect(engines, router, self._gateway.connect(engines, upstreams, host))
        self._on_loop(self.producer.forget_failure())

    def pause(self) -> None:
        self._on_loop(self.producer.pause())
        self._gateway.pause()

    def resume(self, weight_version: int) -> None:
        self._gateway.resume()
        self._on_loop(self.producer.resume(weight_version))

    @contextlib.contextmanager
    def saving(self, rollout_id: int) -> Iterator[list[QueueEntry]]:
        """Yield the queue as it is after that round. Meanwhile the cursor stands still."""
        try:
            yield self._on_loop(self.producer.begin_save(rollout_id))
        finally:
            self._on_loop(self.producer.end_save())

    def begin_round(self) -> None:
        if not self.producer.has_begun:  # the engines' start is no part of a round
            self._usage = self._gateway.usage()

    def take_metrics(self) -> dict[str, float]:
        """Return how the engines were used since the last call."""
        before, now = self._usage, self._gateway.usage()
        self._usage, busy = now, now.busy_seconds - before.busy_seconds
        return {
            "perf/engine_busy_time": busy,
            "perf/engine_idle_ratio": 1 - busy / (now.seconds - before.seconds),
            "perf/running_requests": (now.request_seconds - before.request_seconds) / busy if busy else 0,
            "perf/continued_tokens": now.continued_tokens - before.continued_tokens,
        }

    def close(self) -> None:
        """Close the gateway, once the event loop's tasks are cancelled."""
        self._gateway.close()
        stop_clocks(False)

    def _on_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            return shared_loop().submit(coroutine).result(self._timeout)
        except TimeoutError:
            raise RunError(
                f"The rollout's event loop has been blocked for {self._timeout:g} s. An async plugin must await its "
                "requests, since with --max-staleness they wait while the trainers work."
            ) from None
