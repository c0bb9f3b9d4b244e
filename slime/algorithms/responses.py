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

    def masked_means(self, flat: Tensor) -> Tensor:
        return self.sums(flat * self.mask) / self.sums(self.mask).clamp(min=1)

    def last_of(self, chosen: Tensor) -> Tensor:
        """Return a mask with 1 at each sample's last `chosen` token."""
        running = _running_sums(chosen != 0)
        return ((running[1:] == running[self._ends][self._owners]) & (chosen != 0)).float()

    def shifted(self, flat: Tensor, distance: int = 1) -> Tensor:
        """Shift values left by `distance` tokens within each sample, filling with 0."""
        inside = torch.arange(len(flat), device=flat.device) + distance < self._ends[self._owners]
        return flat.roll(-distance).where(inside, 0)

    def discounted_sums(self, flat: Tensor, discount: float) -> Tensor:
        """Return the discounted sum from each token to its sample's end, by a parallel scan."""
        total, reach = flat.double(), 1
        while reach < max(self.lengths):
            total, reach = total + discount**reach * self.shifted(total, reach), 2 * reach
        return total.float()


def _running_sums(flat: Tensor) -> Tensor:
    """Return prefix sums with a leading 0. Unlike a scatter-add, they are deterministic on a GPU."""
    return torch.nn.functional.pad(flat.double().cumsum(0), (1, 0))
