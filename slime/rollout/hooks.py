"""Loads and calls the rollout's plugins, so that their mistakes are reported as theirs."""

import asyncio
import functools
import inspect
import traceback
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from slime.core.errors import RunError, UsageError
from slime.core.plugins import load_function
from slime.core.sample import Sample

GENERATE_FLAG, REWARD_FLAG = "--custom-generate-function-path", "--custom-rm-path"
_PARAMETERS = {GENERATE_FLAG: ("args", "sample", "sampling_params"), REWARD_FLAG: ("args", "sample")}

# One thread: a plain function stays off the event loop, and need not be thread-safe.
_SYNC_CALLS = ThreadPoolExecutor(1, thread_name_prefix="plugin")


class Hook:
    def __init__(self, flag: str, path: str) -> None:
        self.name = f"{flag} {path}"
        try:
            self._function = load_function(path)
        except UsageError as error:
            raise UsageError(f"{flag}: {error}") from None
        except (Exception, SystemExit):
            raise UsageError(f"{self.name} failed while it was imported.\n{traceback.format_exc()}") from None
        try:
            signature = inspect.signature(self._function)
            self._keywords = {"evaluation": False} if "evaluation" in signature.parameters else {}
            signature.bind(*_PARAMETERS[flag], **self._keywords)
        except TypeError as error:
            raise UsageError(f"{self.name} must be a function of ({', '.join(_PARAMETERS[flag])}): {error}.") from None

    async def __call__(self, args: Namespace, subject: Sample | list[Sample], *rest: Any) -> Any:
        call = functools.partial(self._function, args, subject, *rest, **self._keywords)
        try:
            if inspect.iscoroutinefunction(self._function):
                return await call()
            result = await asyncio.get_running_loop().run_in_executor(_SYNC_CALLS, call)
            return await result if inspect.isawaitable(result) else result
        # An exit would end the loop's thread, and a stray cancellation would drop the sample in silence.
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            sample = subject[0] if isinstance(subject, list) else subject
            trace = "".join(traceback.format_exception(error))
            raise RunError(f"{self.name} failed on {describe(sample)}\n{trace}") from None


def describe(sample: Sample) -> str:
    parts = (f"\n  {name}: {_shortened(getattr(sample, name))}" for name in ("prompt", "response", "label"))
    return f"sample {sample.index}:{''.join(parts)}"


def _shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 300 else f"{text[:140]} ... {text[-140:]}"
