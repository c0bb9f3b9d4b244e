"""Options for an Eagle3 draft that learns along with the policy."""

from slime.config.section import Section, option


class DraftConfig(Section):
    """Training the draft"""

    train_draft: bool = option(False, "Train the Eagle3 draft on each round's samples. Makes one if none is named.")
    draft_lr: float | None = option(
        None, "The draft's learning rate. Default: 1 over the hidden size, or a fifth of that for a named draft.", gt=0
    )
    draft_train_interval: int = option(1, "Rounds between updates of the draft.", ge=1)
    draft_steps: int = option(8, "The draft's optimizer steps per update.", ge=1)
    draft_batch_tokens: int = option(1024, "Most tokens of a draft step, per data-parallel rank.", ge=1)
    draft_vocab_size: int | None = option(
        None, "A new draft gets a head for this many tokens. Default: it uses the policy's head.", ge=2
    )

    @property
    def round_tokens(self) -> int:
        """The most response tokens that the draft trains on in a round, on each data-parallel rank."""
        return self.draft_steps * self.draft_batch_tokens

    def learns_in(self, rollout_id: int) -> bool:
        return self.train_draft and rollout_id % self.draft_train_interval == 0
