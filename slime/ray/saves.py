"""Saves checkpoints for the loop, and tells the user what became of them when a run ends early."""

from pathlib import Path

from slime.checkpoint.folder import latest_iteration
from slime.config.sections import CheckpointConfig
from slime.core.errors import RunError
from slime.ray.job import Job


class Saves:
    def __init__(self, job: Job, checkpoint: CheckpointConfig, rounds: range) -> None:
        self._job, self._checkpoint, self._rounds = job, checkpoint, rounds
        self.unsaved_round: int | None = None
        self._in_background: int | None = None

    def save(self, rollout_id: int) -> list[str]:
        """Save after that round, in the background with --async-save unless it is the last. Return warnings."""
        wait = not self._checkpoint.async_save or rollout_id == self._rounds[-1]
        warnings = self._job.save(rollout_id, wait)
        self.unsaved_round, self._in_background = None, None if wait else rollout_id
        return warnings

    def finish(self) -> str:
        """Wait for a background save, if there is one, and return a message that says how it ended."""
        if (rollout_id := self._in_background) is None:
            return ""
        cause = "It took longer than --distributed-timeout-minutes."
        try:
            self._job.finish_saving()
        except RunError as error:
            cause = str(error).splitlines()[0]
        if latest_iteration(Path(str(self._checkpoint.save)).expanduser()) == rollout_id:
            return self._saved(rollout_id)
        return f"The save of round {rollout_id} did not finish; earlier checkpoints are whole. {cause}\n"

    def save_on_stop(self) -> str:
        """Save the last trained round of a job whose actors are all alive, and return a message about it.

        Trainers save as they are, awake or offloaded, so this takes no GPU memory.
        """
        finished = self.finish()
        if self.unsaved_round is None or not self._checkpoint.save:
            return finished
        try:
            self._job.stop_generating()
            warnings = self._job.save(self.unsaved_round)
        except RunError as error:
            return f"{finished}Saving round {self.unsaved_round} failed too: {error}\n"
        return "\n".join([*warnings, self._saved(self.unsaved_round)])

    def _saved(self, rollout_id: int) -> str:
        return f"Round {rollout_id} is saved; --load {self._checkpoint.save} resumes after it. "
