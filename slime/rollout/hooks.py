"""Loads and calls the rollout's plugins, so that their mistakes are reported as theirs."""

import asyncio
import contextlib
import functools
import inspect
import traceback
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from slime.config.section import flag_name
from slime.core.errors import RunError, UsageError
from slime.core.plugins import load_function
from slime.core.sample import Sample
from slime.rollout.deadlines import PluginThread

GENERATE_FLAG, REWARD_FLAG = "--custom-generate-function-path", "--custom-rm-path"
SAMPLE_FLAG, SOURCE_FLAG = "--rollout-sample-hook-path", "--data-source-path"
AGENT_FLAG = "--agent-function-path"
ROLLOUT_FLAG, EVAL_FLAG = "--rollout-function-path", "--eval-function-path"
# Those with `=` are passed by keyword. Those with `?` too, but only to a function that takes them.
CALLS = {
    GENERATE_FLAG: "args, sample, sampling_params, evaluation?",
    AGENT_FLAG: "args, sample, base_url, evaluation?",
    REWARD_FLAG: "args, sample",
    SAMPLE_FLAG: "args, sample, rollout_id?, evaluation?",
    SOURCE_FLAG: "args",
    ROLLOUT_FLAG: "args, rollout_id, data_source, evaluation=",
    EVAL_FLAG: "args, rollout_id, data_source, evaluation=",
    "--dynamic-sampling-filter-path": "args, samples",
    "--buffer-filter-path": "args, rollout_id, buffer, num_samples",
    "--rollout-sample-filter-path": "args, groups",
    "--rollout-all-samples-process-path": "args, groups, get_samples",
    "--custom-reward-post-process-path": "args, samples",
    "--custom-convert-samples-to-train-data-path": "args, samples",
    "--custom-rollout-log-function-path": "rollout_id, args, samples, rollout_extra_metrics, rollout_time",
    "--custom-eval-rollout-log-function-path": "rollout_id, args, data, extra_metrics",
}
_MAY_BE_ASYNC = (GENERATE_FLAG, AGENT_FLAG, REWARD_FLAG, SAMPLE_FLAG)

_PLUGIN_THREAD = PluginThread()


class Hook:
    def __init__(self, flag: str, path: str) -> None:
        self.name, self._is_ours = f"{flag} {path}", is_built_in(path)
        try:
            self.function = load_function(path)
        except UsageError as error:
            raise UsageError(f"{flag}: {error}") from None
        except (Exception, SystemExit):
            raise UsageError(f"{self.name} failed while it was imported.\n{traceback.format_exc()}") from None
        self._keywords: dict[str, Any] = {}  # for each call
        self._accepted = self._check_signature(flag)

    @staticmethod
    def of(args: Namespace, option: str) -> "Hook | None":
        path = getattr(args, option)
        return Hook(flag_name(option), path) if path else None

    def call(self, *arguments: Any, about: Sample | None = None, **keywords: Any) -> Any:
        with self.blamed(about):
            return self.function(*arguments, **keywords)

    async def __call__(self, args: Namespace, subject: Sample | list[Sample], *rest: Any, **offered: Any) -> Any:
        call = functools.partial(self.function, args, subject, *rest, **self.keywords(**offered))
        with self.blamed(subject[0] if isinstance(subject, list) else subject):
            if inspect.iscoroutinefunction(self.function):
                return await call()
            result = await _PLUGIN_THREAD.run(call)
            return await result if inspect.isawaitable(result) else result

    def keywords(self, **offered: Any) -> dict[str, Any]:
        """Return the keywords for a call, with those of `offered` that the plugin takes."""
        return self._keywords | {name: value for name, value in offered.items() if name in self._accepted}

    @contextlib.contextmanager
    def blamed(self, sample: Sample | None = None) -> Iterator[None]:
        try:
            yield
        # An exit would end the loop's thread, and a stray cancellation would drop the sample in silence.
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if _is_cancelling(error) or (self._is_ours and isinstance(error, RunError | UsageError)):
                raise
            trace = "".join(traceback.format_exception(error))
            raise RunError(f"{self.name} failed{f' on {describe(sample)}' if sample else '.'}\n{trace}") from None

    def _check_signature(self, flag: str) -> set[str]:
        """Check that a plugin takes its hook's arguments, and return the keywords to pass it."""
        names = CALLS[flag].split(", ")
        try:
            signature = inspect.signature(self.function)
            kinds = {parameter.kind for parameter in signature.parameters.values()}
            takes_all = flag == SAMPLE_FLAG and inspect.Parameter.VAR_KEYWORD in kinds
            accepted = {
                name[:-1]
                for name in names
                if name[-1] == "=" or (name[-1] == "?" and (takes_all or name[:-1] in signature.parameters))
            }
            signature.bind(*filter(str.isidentifier, names), **dict.fromkeys(accepted))
        except (TypeError, ValueError) as error:
            needed = ", ".join(name.rstrip("=") for name in names if name[-1] != "?")
            raise UsageError(f"{self.name} must be a function of ({needed}): {error}.") from None
        if flag not in _MAY_BE_ASYNC and inspect.iscoroutinefunction(self.function):
            raise UsageError(f"{self.name} is async, and would never be awaited. Make it a plain function.")
        return accepted


def is_built_in(path: str) -> bool:
    return path.startswith("slime.")


def describe(sample: Sample) -> str:
    parts = (f"\n  {name}: {_shortened(getattr(sample, name))}" for name in ("prompt", "response", "label"))
    return f"sample {sample.index}:{''.join(parts)}"


def _is_cancelling(error: BaseException) -> bool:
    with contextlib.suppress(RuntimeError):  # no loop runs on this thread
        task = asyncio.current_task()
        return isinstance(error, asyncio.CancelledError) and bool(task and task.cancelling())
    return False


def _shortened(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 300 else f"{text[:140]} ... {text[-140:]}"
