"""Runs a rollout function on its own thread, so that its deadline and an interruption hold whatever it does."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from slime.core import heartbeat
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.base_types import call_rollout_fn
from slime.rollout.deadlines import stacks
from slime.rollout.event_loop import Waits, run, shared_loop, waits
from slime.rollout.groups import Round
from slime.rollout.hooks import AGENT_FLAG, GENERATE_FLAG, Hook
from slime.rollout.state import GenerateState

_CANCEL_SECONDS, _RETURN_SECONDS = 5, 30
# Progress, with the samples that are final by now; or the end of the call.
Events = queue.SimpleQueue[list[Sample] | Future[Any]]


class RolloutWatchdog:
    def __init__(self, state: GenerateState, source: Any) -> None:
        self._state, self._source = state, source
        # The samples' own deadline comes first, or --on-sample-error would never act on it.
        self._timeout = max(60 * state.args.distributed_timeout_minutes, 2 * (state.args.sample_timeout or 0))
        self._events: Events | None = None
        self._thread: threading.Thread | None = None

    def call(
        self, hook: Hook, begin: Callable[[], Round], evaluation: bool, on_sample: Callable[[Sample], None]
    ) -> Any:
        """Run the rollout function and return its output. `on_sample` is called on this thread."""
        state, own = self._state, Waits()
        self._await_the_last()
        events = self._events = Events()
        state.activate()
        state.round, state.report, state.aborted = begin(), events.put, False
        self._thread = threading.Thread(target=self._work, args=(hook, evaluation, own, events), daemon=True)
        self._thread.start()
        try:
            with heartbeat.beating():  # the driver keeps the deadline of a plugin that holds the GIL
                while not isinstance(event := self._next(events, hook), Future):
                    for sample in event:
                        on_sample(sample)
            return event.result()
        except BaseException:
            own.cancel()
            with contextlib.suppress(TimeoutError):  # a plugin blocks the loop
                shared_loop().submit(state.cancel()).result(min(_CANCEL_SECONDS, self._timeout))
            raise
        finally:
            between = state.round.rollout_id if state.producer else 0  # what the hooks of its groups are told
            self._events, state.report, state.round = None, lambda samples: None, Round(between)

    def interrupt(self) -> None:
        """Make `call` raise, from another thread."""
        if events := self._events:
            end: Future[Any] = Future()
            end.set_exception(RunError("The rollout was interrupted."))
            events.put(end)

    def _work(self, hook: Hook, evaluation: bool, own: Waits, events: Events) -> None:
        state = self._state
        end: Future[Any] = Future()
        waits.set(own)
        try:
            output = call_rollout_fn(hook.call, state.args, state.round.rollout_id, self._source, evaluation=evaluation)
            run(state.abort())  # whatever it has left running, since the engines must be idle now
            end.set_result(output)
        except BaseException as error:
            end.set_exception(error)
        events.put(end)

    def _await_the_last(self) -> None:
        if self._thread:
            self._thread.join(_RETURN_SECONDS)
            if self._thread.is_alive():
                raise RunError(
                    f"The rollout function has not returned within {_RETURN_SECONDS} s of its interruption. "
                    "Let it wait in slime.utils.async_utils.run, which can be interrupted."
                )

    def _next(self, events: Events, hook: Hook) -> list[Sample] | Future[Any]:
        try:
            return events.get(timeout=self._timeout)
        except queue.Empty:
            pool, args = self._state.engines, self._state.args
            flag, path = GENERATE_FLAG, args.custom_generate_function_path
            if args.agent_function_path:
                flag, path = AGENT_FLAG, args.agent_function_path
            busy = [engine.name for engine in pool.engines if engine.load] if pool else []
            awaited = f"{flag} {path}" if busy and path else ", ".join(busy) or f"rewards or {hook.name}"
            raise RunError(
                f"No sample was finished for {self._timeout:g} s, while waiting for {awaited}. "
                f"If that is only slow, raise --distributed-timeout-minutes.\n{stacks(self._state.busy_tasks)}"
            ) from None
