"""Tells whether a step failed because of an engine and, with --use-fault-tolerance, replaces that engine."""

from collections import deque
from collections.abc import Callable
from typing import TypeVar

from slime.config.sections import FaultConfig
from slime.core import preemption
from slime.core.errors import RunError
from slime.ray.job import Job
from slime.ray.supervisor import GuardStop, Supervisor
from slime.ray.watchdog import ActorDied

T = TypeVar("T")
_MOST_RESTARTS, _WITHIN_ROUNDS = 3, 10  # of one engine


class _GivenUp(RunError):
    pass


class Restarts:
    """Limits how often an engine is restarted: one that keeps failing has a cause that a restart does not fix."""

    def __init__(self) -> None:
        self._rounds: dict[str, deque[int]] = {}

    def allow(self, engine: str, rollout_id: int) -> bool:
        """Record a failure of the engine, and return whether it may be restarted."""
        latest = self._rounds.setdefault(engine, deque(maxlen=_MOST_RESTARTS))
        is_spent = len(latest) == _MOST_RESTARTS and rollout_id - latest[0] < _WITHIN_ROUNDS
        latest.append(rollout_id)
        return not is_spent


class Recovery:
    def __init__(self, job: Job, supervisor: Supervisor, faults: FaultConfig) -> None:
        self._job, self._supervisor, self._is_on = job, supervisor, faults.use_fault_tolerance
        self._restarts = Restarts()

    def retry(self, step: Callable[..., T], *arguments: object, restore: Callable[[], object] | None = None) -> T:
        """Return `step(*arguments)`. If it fails because of an engine, replace that engine and call it again.

        A replacement leaves the engines released and the trainers awake. A step that needs another state passes
        `restore`, which is called first.
        """
        failed: list[str] = []
        while True:
            try:
                if failed:
                    with self._supervisor.phase("recover"):
                        self._job.replace_engines(failed)
                    if restore:
                        restore()
                return step(*arguments)
            except (ActorDied, GuardStop, _GivenUp):
                raise
            except RunError:
                preemption.check()  # the signal may be what has ended an engine
                if not self._is_on or not (failed := self._to_replace()):
                    raise

    def cause_of(self, error: RunError) -> RunError:
        """Return the error to report: the death of a process if there was one, which says more, else `error`."""
        if isinstance(error, ActorDied | _GivenUp):
            return error
        try:
            self._job.check_actors()
            self._job.engines.check_alive()
            hung = self._job.engines.failures()
        except ActorDied as death:
            return death
        except RunError as death:
            return death if self._is_on else RunError(f"{death}\nWith --use-fault-tolerance it would be replaced.")
        return RunError("\n".join([str(error), *hung.values()]))

    def _to_replace(self) -> list[str]:
        """Return the names of the failed engines. Raise if one has used up its restarts."""
        failures = self._job.engines.failures()
        for name, failure in failures.items():
            if not self._restarts.allow(name, self._supervisor.round):
                raise _GivenUp(
                    f"{name} has failed again after {_MOST_RESTARTS} restarts within {_WITHIN_ROUNDS} rounds, "
                    f"so a restart does not fix it. {failure}"
                )
            self._supervisor.note_replacement(name, failure)
        return list(failures)
