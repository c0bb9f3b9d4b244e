"""The training loop: generate, train, save, update the engines' weights, evaluate.

Each phase ends on all actors before the next begins, so one side releases a GPU before the other takes it. Only the
rollout that train_async.py prefetches spans phases, and a continuous one, which pauses while the engines are released.
The memory guard checks each phase as it ends.
"""

import contextlib

from slime.config.cadence import Cadence
from slime.core import preemption
from slime.core.errors import RunError, UsageError
from slime.ray.job import Job
from slime.ray.recovery import Recovery
from slime.ray.rollout import Evaluation, Rollout
from slime.ray.saves import Saves
from slime.ray.supervisor import GuardStop, Supervisor


class Loop:
    """Runs the rounds of a started job. A step that goes through `recovery.retry` survives the failure of an engine."""

    def __init__(self, job: Job, supervisor: Supervisor, cadence: Cadence) -> None:
        self.job, self.supervisor, self.cadence = job, supervisor, cadence
        self.config, self.rounds = cadence.config, cadence.rounds
        self.saves = Saves(job, self.config, self.rounds)
        self.recovery = Recovery(job, supervisor, self.config.faults)
        self.has_started = False
        self.weight_version = self.rounds.start + 1  # the trainers': 1 more than the rounds that they have learnt from

    def run(self) -> None:
        """Run all rounds. Whatever ends the run early, the last finished round is saved if the trainers hold it."""
        try:
            self.start()
        except RunError as error:
            raise self.explained(error, []) from None
        self.has_started, self.job.watchdog.seconds = True, self.config.hang_seconds
        grace = preemption.grace_period(self.config.faults.preemption_grace_seconds)
        try:
            with grace if self.config.checkpoint.save else contextlib.nullcontext():
                try:
                    for rollout_id in self.rounds:
                        self.run_round(rollout_id)
                except (Exception, preemption.Preempted) as error:
                    raise self.explained(error, [*self.saves.save_on_exit(), *self.saves.how_to_resume()]) from None
        except preemption.Preempted:
            raise
        except KeyboardInterrupt as interruption:  # with no time to save
            raise KeyboardInterrupt("\n".join([str(interruption), *self.saves.how_to_resume()]).strip()) from None

    def explained(self, error: BaseException, about_saves: list[str]) -> BaseException:
        """Return the error to end the run with: its root cause, and what became of the checkpoints."""
        if preemption.is_requested():  # an error may be no more than the signal's effect on an engine
            return preemption.Preempted("\n".join([str(error), *about_saves]).strip())
        if isinstance(error, GuardStop):
            about_saves = [*about_saves, "To go on despite a violation, use --memory-guard warn."]
        elif isinstance(error, RunError):
            error = self.recovery.cause_of(error)
        if isinstance(error, RunError | UsageError):
            return type(error)("\n".join([str(error), *about_saves]))
        for line in about_saves:
            error.add_note(line)
        return error

    def start(self) -> None:
        """Load the model into the trainers, and give the engines its weights."""
        with self.supervisor.phase("start"):
            pass  # the guard takes its first snapshot
        if not self.config.rollout.debug_rollout_only:
            self.release_engines()
            with self.supervisor.phase("load"):
                self.job.build_trainers(self.rounds.stop)
                self.job.connect_trainers()
            self.switch_to_engines()
        if self.cadence.evaluates_first:
            self.evaluate(self.rounds.start - 1)

    def run_round(self, rollout_id: int) -> None:
        """Generate one rollout, train on it, and evaluate if that is due."""
        self.supervisor.begin_round(rollout_id)
        rollout = self.recovery.retry(self.generate, rollout_id, restore=self.switch_to_engines)
        checksum = None
        if not self.config.rollout.debug_rollout_only:
            checksum = self.train(rollout_id, rollout)
        if self.cadence.evaluates_after(rollout_id):
            self.evaluate(rollout_id)
        self.supervisor.warn(self.saves.remove_old())
        self.supervisor.end_round(checksum)

    def generate(self, rollout_id: int) -> Rollout:
        """Return the round's rollout, which is generated now unless it was prefetched."""
        with self.supervisor.phase("generate"):
            rollout = self.job.collect_rollout(rollout_id)
            self.supervisor.log_rollout(rollout)
        return rollout

    def train(self, rollout_id: int, rollout: Rollout) -> str | None:
        """Train on a rollout, then save and update the engines if due. Return the checksum of any weights sent."""
        job, phase = self.job, self.supervisor.phase
        prefetches = self.config.is_async and rollout_id + 1 in self.rounds
        overlaps = prefetches or (self.config.generates_while_training and rollout_id + 1 in self.rounds)
        saves = self.cadence.saves_after(rollout_id)
        syncs = (
            not overlaps
            or saves  # a checkpoint holds one set of weights, so the engines of a run that goes on must have those too
            or self.cadence.evaluates_after(rollout_id)
            or (rollout_id + 1) % self.config.cluster.update_weights_interval == 0
        )

        if prefetches:
            job.begin_rollout(rollout_id + 1)
        if not overlaps:
            self.recovery.retry(self.release_engines)
        with phase("wake"):
            job.wake_trainers(for_training=True)

        with phase("train"):
            records, receive_seconds = job.train(rollout_id, rollout)
            self.saves.unsaved_round = rollout_id
            self.supervisor.log_training(records, receive_seconds)
            self.weight_version = rollout_id + 2

        if overlaps and syncs:  # weights change only in idle engines
            if prefetches:
                self.recovery.retry(self.wait_for_prefetch, rollout_id + 1, restore=self.switch_to_engines)
            self.recovery.retry(self.release_engines)
            with phase("wake"):
                job.wake_trainers(for_training=False)

        if saves:
            with phase("save"):
                self.supervisor.warn(self.saves.save(rollout_id))

        if syncs:
            return self.switch_to_engines()
        with phase("sleep"):
            job.sleep_trainers()
        return None

    def release_engines(self) -> None:
        """Have the engines flush their caches and, if colocated, release their GPU memory."""
        with self.supervisor.phase("release"):
            self.job.release_engines()

    def wait_for_prefetch(self, rollout_id: int) -> None:
        """Wait for the prefetched rollout, which the job keeps until its round."""
        with self.supervisor.phase("prefetch"):
            self.job.collect_rollout(rollout_id)

    def switch_to_engines(self) -> str | None:
        """Run `update_weights`, and again whenever an engine has to be replaced."""
        return self.recovery.retry(self.update_weights)

    def update_weights(self) -> str | None:
        """Send the weights to the released engines, offload the trainers, and resume serving. Return the checksum."""
        job, phase = self.job, self.supervisor.phase
        with phase("resume_weights"):
            job.resume_engine_weights()
        if self.config.syncs_draft:  # also if it has not learnt: an engine may be new
            with phase("sync_draft"):
                job.sync(self.weight_version, "draft")
        with phase("sync"):
            checksum = job.sync(self.weight_version)
        self.supervisor.warn(job.take_sync_warnings())
        with phase("sleep"):
            job.sleep_trainers()
        with phase("resume_cache"):
            job.resume_engine_caches()
        job.resume_generation(self.weight_version)
        return checksum

    def evaluate(self, rollout_id: int) -> None:
        """Evaluate after round `rollout_id`, which is -1 before the first round, and log the scores."""
        evaluation = self.recovery.retry(self.run_evaluation, max(rollout_id, 0), restore=self.switch_to_engines)
        self.supervisor.log_evaluation(evaluation, rollout_id)

    def run_evaluation(self, rollout_id: int) -> Evaluation:
        with self.supervisor.phase("evaluate"):
            return self.job.evaluate(rollout_id)
