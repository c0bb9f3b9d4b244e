"""Which rounds a run has, and after which of them it saves and evaluates."""

from dataclasses import dataclass

from slime.config.sections import Config


@dataclass(frozen=True)
class Cadence:
    config: Config
    first_round: int
    prompt_count: int

    @property
    def rounds(self) -> range:
        rollout = self.config.rollout
        count = self._epoch_rounds * (rollout.num_epoch or 1) if rollout.num_rollout is None else rollout.num_rollout
        return range(self.first_round, count)

    @property
    def evaluates_first(self) -> bool:
        config = self.config
        is_fresh = self.first_round == 0 and not (config.eval.skip_eval_before_train or config.is_async)
        return self.config.evaluates and (is_fresh or config.rollout.num_rollout == 0)

    def saves_after(self, rollout_id: int) -> bool:
        flags = self.config.checkpoint
        is_due = rollout_id == self.rounds[-1] or self._is_due(rollout_id, flags.save_interval)
        return bool(flags.save) and is_due and not self.config.rollout.debug_rollout_only

    def evaluates_after(self, rollout_id: int) -> bool:
        return self.config.evaluates and self._is_due(rollout_id, self.config.eval.eval_interval)

    @property
    def _epoch_rounds(self) -> int:
        return max(1, self.prompt_count // self.config.rollout.rollout_batch_size)

    def _is_due(self, rollout_id: int, interval: int | None) -> bool:
        ends_epoch = self.config.rollout.num_rollout is None and (rollout_id + 1) % self._epoch_rounds == 0
        return interval is not None and (ends_epoch or (rollout_id + 1) % interval == 0)
