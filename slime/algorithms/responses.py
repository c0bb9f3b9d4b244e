"""Arithmetic on the responses of several samples, whose tokens lie one after another in a flat tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Responses:
    def __init__(self, loss_masks: Sequence[Tensor]) -> None:
        self.mask = torch.cat(list(loss_masks)).float()
        self.lengths = [len(mask) for mask in loss_masks]
        lengths = torch.tensor(self.lengths).to(self.mask.device, non_blocking=True)
        self._ends = lengths.cumsum(0)
        self._starts = self._ends - lengths
        self._owners = torch.repeat_interleave(lengths, output_size=len(self.mask))

    def split(self, flat: Tensor) -> list[Tensor]:
        return list(flat.split(self.lengths))

    def broadcast(self, per_sample: Tensor | Sequence[float]) -> Tensor:
        """Broadcast each sample's value to its tokens."""
        return torch.as_tensor(per_sample, dtype=torch.float32, device=self.mask.device)[self._owners]

    def sums(self, flat: Tensor) -> Tensor:
        running = _running_sums(flat)
        return (running[self._ends] - running[self._starts]).float()

    def masked(self, flat: Tensor) -> Tensor:
        """Return the values with 0 at masked tokens, where they may be infinite or NaN."""
        return flat.where(self.mask != 0, 0)

    def detach_masked(self, flat: Tensor) -> Tensor:
        """Return the same values, through which no gradient reaches a masked token. Not even a NaN does."""
        return flat.where(self.mask != 0, flat.detach())

    def masked_means(self, flat: Tensor) -> Tensor:
        return self.sums(self.masked(flat) * self.mask) / self.sums(self.mask).clamp(min=1)

    def at_last_trained(self, per_sample: Tensor | Sequence[float]) -> Tensor:
        """Put each sample's value at its last trained token, and 0 at all others."""
        running = _running_sums(self.mask != 0)
        return self.masked(self.broadcast(per_sample).where(running[1:] == running[self._ends][self._owners], 0))

    def at_next_trained(self, flat: Tensor) -> Tensor:
        """Give each token the value of its sample's next trained token, or 0 if there is none."""
        return self.shifted(self.discounted_sums(flat, 0))

    def shifted(self, flat: Tensor, distance: int = 1) -> Tensor:
        """Shift values left by `distance` tokens within each sample, filling with 0."""
        inside = torch.arange(len(flat), device=flat.device) + distance < self._ends[self._owners]
        return flat.roll(-distance).where(inside, 0)

    def discounted_sums(self, flat: Tensor, discount: float) -> Tensor:
        """Return the discounted sum from each token to its sample's end, by a parallel scan.

        Only trained tokens are steps: a masked one adds nothing, and discounts nothing.
        """
        total, reach = self.masked(flat).double(), 1
        factors = torch.ones_like(total).masked_fill(self.mask != 0, discount)
        while reach < max(self.lengths):
            total = total + factors * self.shifted(total, reach)
            factors, reach = factors * self.shifted(factors, reach), 2 * reach
        return total.float()


def _running_sums(flat: Tensor) -> Tensor:
    """Return prefix sums with a leading 0. Unlike a scatter-add, they are deterministic on a GPU."""
    return torch.nn.functional.pad(flat.double().cumsum(0), (1, 0))
