"""The training loop. Each phase ends on all actors before the next begins, so a release precedes each acquire."""

from slime.config.sections import CheckpointConfig
from slime.core.errors import RunError
from slime.ray.job import Job
from slime.ray.supervisor import GuardStop, Supervisor


class Loop:
    def __init__(self, job: Job, supervisor: Supervisor, rounds: range, checkpoint: CheckpointConfig) -> None:
        self.job, self.supervisor, self._rounds, self._checkpoint = job, supervisor, rounds, checkpoint
        self._phase = supervisor.phase
        self._unsaved_round: int | None = None

    def run(self) -> None:
        try:
            self.start()
            for rollout_id in self._rounds:
                self.run_round(rollout_id)
        except GuardStop as stop:
            raise RunError(f"{stop}\n{self._rescue()}To go on despite a verdict, use --memory-guard warn.") from None
        except RunError:
            self.job.check_engines()  # if one has died, its log says more than its caller can
            raise

    def start(self) -> None:
        with self._phase("start"):
            pass
        with self._phase("release"):
            self.job.release_engines()
        with self._phase("load"):
            self.job.build_trainers(self._rounds.stop)
        self.hand_over_to_engines(version=self._rounds.start + 1)

    def run_round(self, rollout_id: int) -> None:
        job, supervisor = self.job, self.supervisor
        supervisor.begin_round(rollout_id)
        with self._phase("generate"):
            rollout = job.generate(rollout_id)
            supervisor.log_rollout(rollout)
        with self._phase("release"):
            job.release_engines()
        with self._phase("wake"):
            job.wake_trainers()
        with self._phase("train"):
            supervisor.log_training(*job.train(rollout_id, rollout))
            self._unsaved_round = rollout_id
        if self._save_is_due(rollout_id):
            with self._phase("save"):
                job.save(rollout_id, wait=not self._checkpoint.async_save or rollout_id == self._rounds[-1])
                self._unsaved_round = None
        supervisor.end_round(self.hand_over_to_engines(version=rollout_id + 2))

    def hand_over_to_engines(self, version: int) -> str | None:
        with self._phase("resume_weights"):
            self.job.resume_engine_weights()
        with self._phase("sync"):
            checksum = self.job.sync(version)
        with self._phase("sleep"):
            self.job.sleep_trainers()
        with self._phase("resume_cache"):
            self.job.resume_engine_caches()
        return checksum

    def _save_is_due(self, rollout_id: int) -> bool:
        interval = self._checkpoint.save_interval or self._rounds.stop
        return bool(self._checkpoint.save) and (rollout_id == self._rounds[-1] or (rollout_id + 1) % interval == 0)

    def _rescue(self) -> str:
        """The engines go first, so that the trainers have room to wake."""
        if self._unsaved_round is None or not self._checkpoint.save:
            return ""
        try:
            self.job.stop_engines()
            self.job.wake_trainers()
            self.job.save(self._unsaved_round)
        except RunError as error:
            return f"Saving round {self._unsaved_round} failed too: {error}\n"
        return f"Round {self._unsaved_round} is saved; --load {self._checkpoint.save} resumes after it. "
