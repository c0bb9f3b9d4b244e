"""Saves checkpoints for the loop, and on the way out of a run that ends early."""

from pathlib import Path

from slime.checkpoint.folder import latest_iteration
from slime.checkpoint.retention import remove_old_checkpoints
from slime.config import Config
from slime.core.errors import RunError
from slime.ray.job import Job


class Saves:
    """The loop sets `unsaved_round` as soon as the trainers have finished a round."""

    def __init__(self, job: Job, config: Config, rounds: range) -> None:
        self._job, self._config, self._checkpoint, self._rounds = job, config, config.checkpoint, rounds
        self.unsaved_round: int | None = None
        self._in_background: int | None = None

    def save(self, rollout_id: int) -> list[str]:
        """Save after that round, in the background with --async-save unless it is the last. Return warnings."""
        wait = not self._checkpoint.async_save or rollout_id == self._rounds[-1]
        warnings = self._job.save(rollout_id, wait)
        self.unsaved_round, self._in_background = None, None if wait else rollout_id
        return warnings

    def remove_old(self) -> list[str]:
        """Apply --keep-checkpoints, and return warnings. A save that is still being written does not count yet."""
        return remove_old_checkpoints(self._config, self._job.sources)

    def save_on_exit(self) -> list[str]:
        """Save the last finished round if the trainers still hold it, and return lines about what went wrong.

        Trainers save as they are, awake or offloaded, so this takes no GPU memory, and it needs no engine.
        """
        lines = self._finish_in_background()
        if (rollout_id := self.unsaved_round) is not None and self._checkpoint.save and self._latest() != rollout_id:
            try:
                lines += self._job.save_after_failure(rollout_id)
            except RunError as error:
                what = "exported" if self._latest() == rollout_id else "saved"
                lines.append(f"Round {rollout_id} could not be {what}: {_first_line(error)}")
        return lines + self.remove_old()

    def how_to_resume(self) -> list[str]:
        if (latest := self._latest()) is None:
            return []
        return [f"Round {latest} is saved; --load {self._checkpoint.save} resumes after it."]

    def _latest(self) -> int | None:
        latest = latest_iteration(Path(self._checkpoint.save).expanduser()) if self._checkpoint.save else None
        return latest if isinstance(latest, int) else None

    def _finish_in_background(self) -> list[str]:
        if (rollout_id := self._in_background) is None:
            return []
        cause = ""
        try:
            self._job.finish_saving()
        except RunError as error:
            cause = _first_line(error)
        if self._latest() == rollout_id:
            return [cause] if cause else []
        self.unsaved_round = rollout_id if self.unsaved_round is None else self.unsaved_round
        return [f"The save of round {rollout_id} did not finish; earlier checkpoints are whole. {cause}".strip()]


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
