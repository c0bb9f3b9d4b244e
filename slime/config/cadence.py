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
        count = self._rounds_of(rollout.num_epoch or 1) if rollout.num_rollout is None else rollout.num_rollout
        return range(self.first_round, count)

    @property
    def evaluates_first(self) -> bool:
        config = self.config
        is_fresh = self.first_round == 0 and not (config.eval.skip_eval_before_train or config.is_async)
        return self.config.evaluates and (is_fresh or config.rollout.num_rollout == 0)

    @property
    def notices(self) -> list[str]:
        """What to say if the run does not make exactly --num-epoch passes over the prompts."""
        rollout, filters = self.config.rollout, self.config.rollout_plugins.dynamic_sampling_filter_path
        if rollout.num_rollout is not None:
            return []
        flag, size, rounds = f"--num-epoch {rollout.num_epoch}", rollout.rollout_batch_size, self.rounds.stop
        if not self.prompt_count:
            return [f"The data source does not count its prompts, so {flag} makes one round for each epoch."]
        if filters or (
            rollout.over_sampling_batch_size > size and not (rollout.partial_rollout or self.config.is_continuous)
        ):
            return [f"{flag} makes {rounds} rounds. Each may draw over {size} prompts, which makes more passes."]
        if extra := rounds * size - (rollout.num_epoch or 1) * self.prompt_count:
            return [f"{flag} makes {rounds} rounds. The last is filled up with {extra} prompts of the next epoch."]
        return []

    def saves_after(self, rollout_id: int) -> bool:
        flags = self.config.checkpoint
        is_due = self._is_due(rollout_id, flags.save_interval)
        return bool(flags.save) and is_due and not self.config.rollout.debug_rollout_only

    def evaluates_after(self, rollout_id: int) -> bool:
        return self.config.evaluates and self._is_due(rollout_id, self.config.eval.eval_interval)

    def _rounds_of(self, epochs: int) -> int:
        """Return the rounds that take each prompt `epochs` times. A round may span two epochs."""
        size = self.config.rollout.rollout_batch_size
        return -(-epochs * (self.prompt_count or size) // size)

    def _is_due(self, rollout_id: int, interval: int | None) -> bool:
        rollout, done = self.config.rollout, rollout_id + 1
        epochs = range(1, (rollout.num_epoch or 1) + 1)
        ends_epoch = rollout.num_rollout is None and done in map(self._rounds_of, epochs)
        return done == self.rounds.stop or (interval is not None and (ends_epoch or done % interval == 0))
