"""Waits for actor calls, and reports the first failure under the name of the process that had it."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from slime.core.errors import RunError, UsageError
from slime.ray.watchdog import ActorDied, Calls, Watchdog

_CHECK_SECONDS = 0.5
_GRACE_SECONDS = 3  # a peer sees a dead process's sockets close before Ray reports it


def wait_for_any(calls: Calls, check: Callable[[Calls], None]) -> str:
    """Return the name of the first call to end. `check` runs twice a second, and raises to give up."""
    while not (done := ray.wait(list(calls.values()), timeout=_CHECK_SECONDS)[0]):
        check(calls)
    return next(name for name, call in calls.items() if call == done[0])


def gather(calls: Calls, watchdog: Watchdog) -> dict[str, Any]:
    """Return the calls' results by name, in the order of `calls`.

    The first failure is raised at once, because the other actors may be waiting for the one that failed.
    """
    names, results = {reference: name for name, reference in calls.items()}, {}
    waiting, logs, check_deadline = dict(calls), watchdog.logs, watchdog.deadline()
    began = time.monotonic()
    while waiting:
        name = wait_for_any(waiting, check_deadline)
        try:
            results[name] = ray.get(waiting.pop(name))
        except RayError as error:
            failure = _explained(error, name, logs)
            if isinstance(error, RayTaskError) and (death := _death_among(list(waiting.values()), names, logs)):
                raise death from None
            # A collective's timeout is the fault of the rank that has not come. Gloo raises then, and NCCL aborts.
            if hang := watchdog.blame_for_timeout(name, waiting, time.monotonic() - began):
                raise ActorDied(f"{hang}\n{failure}") from None
            raise failure from None
    return {name: results[name] for name in calls}


def _death_among(waiting: list[ray.ObjectRef], names: Mapping[ray.ObjectRef, str], logs: Path) -> Exception | None:
    """Return the error of an actor that turns out to have died, which would be the root cause."""
    if not waiting:
        return None
    for done in ray.wait(waiting, num_returns=len(waiting), timeout=_GRACE_SECONDS)[0]:
        try:
            ray.get(done)
        except RayTaskError:
            continue
        except RayError as error:
            return _explained(error, names[done], logs)
    return None


def _explained(error: RayError, name: str, logs: Path) -> Exception:
    log = logs / f"{name}.log"
    if isinstance(error, OutOfMemoryError):
        return ActorDied(f"Ray killed {name} because its node ran out of memory. See memory.jsonl in {logs.parent}.")
    if not isinstance(error, RayTaskError):
        return ActorDied(f"{name} died. See {log}.\n{error}")
    if isinstance(error.cause, UsageError):
        return error.cause
    if isinstance(error.cause, RunError):
        return RunError(f"{name}: {error.cause}")
    trace = str(error)[max(0, str(error).find('  File "')) :]  # before that is Ray's name for the actor
    return RunError(f"{name} failed; its log is {log}.\n{trace}")
