"""The training loop. Each phase ends on all actors before the next begins, so a release precedes each acquire.

Only the rollout that train_async.py prefetches spans phases.
"""

from collections.abc import Callable
from typing import TypeVar

from slime.config.cadence import Cadence
from slime.core.errors import RunError, UsageError
from slime.ray.job import Job
from slime.ray.recovery import Recovery
from slime.ray.rollout import Rollout
from slime.ray.saves import Saves
from slime.ray.supervisor import GuardStop, Supervisor

T = TypeVar("T")


class Loop:
    def __init__(self, job: Job, supervisor: Supervisor, cadence: Cadence) -> None:
        config, rounds = cadence.config, cadence.rounds
        self.job, self.supervisor, self._cadence, self._rounds, self._config = job, supervisor, cadence, rounds, config
        self._trains = not config.rollout.debug_rollout_only
        self._phase = supervisor.phase
        self._saves = Saves(job, config.checkpoint, rounds)
        self._recovery = Recovery(job, supervisor, config.faults)
        self._version = rounds.start + 1  # of the trainers' weights: 1 more than the rounds that they have learnt from

    def run(self) -> None:
        try:
            self.start()
            for rollout_id in self._rounds:
                (self.run_round if self._trains else self.run_rollout)(rollout_id)
        except GuardStop as stop:
            rescued = self._saves.rescue()
            raise RunError(f"{stop}\n{rescued}To go on despite a verdict, use --memory-guard warn.") from None
        except RunError as error:
            raise RunError(f"{self._recovery.cause_of(error)}\n{self._saves.finish()}".strip()) from None
        except UsageError as error:
            raise UsageError(f"{error}\n{self._saves.finish()}".strip()) from None

    def start(self) -> None:
        with self._phase("start"):
            pass
        if self._trains:
            self._step("release", self.job.release_engines)
            with self._phase("load"):
                self.job.build_trainers(self._rounds.stop)
                self.job.connect_trainers()
            self.hand_over_to_engines(self._version)
        if self._cadence.evaluates_first:
            self._evaluate(self._rounds.start - 1)

    def run_round(self, rollout_id: int) -> None:
        job, supervisor = self.job, self.supervisor
        prefetches = self._config.is_async and rollout_id + 1 in self._rounds
        saves, evaluates = self._cadence.saves_after(rollout_id), self._cadence.evaluates_after(rollout_id)
        # A checkpoint holds one set of weights, so the engines of a run that goes on must have those too.
        syncs = not prefetches or saves or evaluates
        syncs |= (rollout_id + 1) % self._config.cluster.update_weights_interval == 0
        supervisor.begin_round(rollout_id)
        rollout = self._collect(rollout_id, "generate")
        if prefetches:
            job.begin_rollout(rollout_id + 1)
        self._hand_over_to_trainers(release=not prefetches, for_training=True)
        with self._phase("train"):
            supervisor.log_training(*job.train(rollout_id, rollout))
            self._saves.unsaved_round, self._version = rollout_id, rollout_id + 2
        if prefetches and syncs:  # weights change only in idle engines
            self._collect(rollout_id + 1, "prefetch")
            self._hand_over_to_trainers(release=True, for_training=False)
        if saves:
            with self._phase("save"):
                supervisor.warn(self._saves.save(rollout_id))
        checksum = self.hand_over_to_engines(self._version) if syncs else self._step("sleep", job.sleep_trainers)
        self._end_round(rollout_id, checksum)

    def run_rollout(self, rollout_id: int) -> None:
        self.supervisor.begin_round(rollout_id)
        self._collect(rollout_id, "generate")
        self._end_round(rollout_id, None)

    def hand_over_to_engines(self, version: int) -> str | None:
        def hand_over() -> str | None:
            self._step("resume_weights", self.job.resume_engine_weights)
            if self._config.draft.train_draft:  # also if it has not learnt: an engine may be new
                self._step("sync_draft", lambda: self.job.sync(version, "draft"))
            checksum = self._step("sync", lambda: self.job.sync(version))
            self._step("sleep", self.job.sleep_trainers)
            self._step("resume_cache", self.job.resume_engine_caches)
            return checksum

        return self._recovery.attempt(hand_over)

    def _hand_over_to_trainers(self, release: bool, for_training: bool) -> None:
        if release:
            self._recovery.attempt(lambda: self._step("release", self.job.release_engines))
        self._step("wake", lambda: self.job.wake_trainers(for_training))

    def _collect(self, rollout_id: int, phase: str) -> Rollout:
        def collect() -> Rollout:
            with self._phase(phase):
                rollout = self.job.collect_rollout(rollout_id)
                if phase == "generate":
                    self.supervisor.log_rollout(rollout)
            return rollout

        return self._with_serving_engines(collect)

    def _end_round(self, rollout_id: int, checksum: str | None) -> None:
        if self._cadence.evaluates_after(rollout_id):
            self._evaluate(rollout_id)
        self.supervisor.end_round(checksum)

    def _evaluate(self, rollout_id: int) -> None:
        """After that round, which is -1 before the first."""
        result = self._with_serving_engines(
            lambda: self._step("evaluate", lambda: self.job.evaluate(max(rollout_id, 0)))
        )
        self.supervisor.log_evaluation(result, rollout_id)

    def _with_serving_engines(self, work: Callable[[], T]) -> T:
        return self._recovery.attempt(work, before_again=lambda: self.hand_over_to_engines(self._version))

    def _step(self, phase: str, work: Callable[[], T]) -> T:
        with self._phase(phase):
            return work()
