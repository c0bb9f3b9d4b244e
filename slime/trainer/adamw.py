"""AdamW's arithmetic on bfloat16 weights with remainders, and the weights that a step can change."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from slime.layers.weights import Weight
from slime.trainer.adam_state import State

# Torch's CPU kernel rounds differently in a tail that fills no vector, so a selection has none.
VECTOR = 16


@dataclass(frozen=True, eq=False)
class Piece:
    """A slice of one parameter that this rank steps at once."""

    weight: Weight
    start: int
    values: torch.Tensor
    grad: torch.Tensor
    group: int
    span: slice  # in the flat state


class AdamWStep:
    """One step of a parameter group. It copies the group's settings, so it can be applied later."""

    def __init__(self, group: dict[str, Any], count: int, grad_divisor: float, device: torch.device) -> None:
        self._options = {name: group[name] for name in ("lr", "weight_decay", "eps")}
        self._options["beta1"], self._options["beta2"] = group["betas"]
        self._count = torch.tensor(float(count), device=device)
        self._divisor = torch.tensor(grad_divisor, device=device) if grad_divisor > 1 else None

    def apply(self, values: torch.Tensor, grad: torch.Tensor, state: State) -> None:
        """Step weights and their state in place."""
        if "remainder" not in state:
            return self.apply_to_masters(values, grad, state)
        masters = masters_of(values, state["remainder"])
        self.apply_to_masters(masters, grad, state)
        values.copy_(split_masters(masters, state["remainder"]))

    def apply_to_masters(self, masters: torch.Tensor, grad: torch.Tensor, state: State) -> None:
        mean, square = state["exp_avg"].float(), state["exp_avg_sq"].float()
        options: dict[str, Any] = self._options | {"amsgrad": False, "maximize": False, "grad_scale": self._divisor}
        torch._fused_adamw_([masters], [grad], [mean], [square], [], [self._count], **options)
        for stored, stepped in (state["exp_avg"], mean), (state["exp_avg_sq"], square):
            if stored is not stepped:
                stored.copy_(stepped)


class UpdateBound(NamedTuple):
    """How far a step can move a master weight w with the moments m and v, whatever its gradient.

    That is `scale * sqrt(fresh + (beta1 m)^2 / (beta2 v + floor)) + relative * |w|`, by Cauchy-Schwarz.
    """

    scale: float
    fresh: float
    beta1: float
    beta2: float
    floor: float
    relative: float

    @classmethod
    def of(cls, group: dict[str, Any], count: int) -> "UpdateBound":
        beta1, beta2 = group["betas"]
        first, second = 1 - beta1**count, 1 - beta2**count
        lr = abs(group["lr"]) * (1.001 + 2**-21 / (1 - max(beta1, beta2)))  # the kernel has float32 betas
        decay = lr * abs(group["weight_decay"]) + 2**-21  # the rest is for the master's own rounding
        fresh, floor = (1 - beta1) ** 2 / (1 - beta2), second * group["eps"] ** 2
        return cls(lr * math.sqrt(second) / first, fresh, beta1, beta2, floor, decay)

    def distances(self, masters: torch.Tensor, state: State) -> torch.Tensor:
        momentum = (
            self.beta1 * state["exp_avg"].float() * (self.beta2 * state["exp_avg_sq"].float() + self.floor).rsqrt()
        )
        return self.scale * (self.fresh + momentum.square()).sqrt() + self.relative * masters.abs()


def masters_of(values: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    masters = values.float()
    masters.view(torch.int32).add_(remainder)
    return masters


def split_masters(masters: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """Write the masters' remainders, and round the masters to bfloat16 values in place."""
    remainder.copy_(masters.view(torch.int32))  # the low half, with a sign: the high half is then the nearest
    masters.view(torch.int32).sub_(remainder)
    return masters


class SelectionKernels:
    """The passes over a whole piece before and after a deferred step, in plain torch.

    A selection holds some elements' `index`, their `values` and, if needed, their state.
    """

    def join(self, values: torch.Tensor, remainder: torch.Tensor, old: State | None) -> torch.Tensor:
        """Return the masters, with the values of the selection `old` in place of the present ones."""
        if old:
            values = values.index_put((old["index"],), old["values"])
        return masters_of(values, remainder)

    def split(
        self, masters: torch.Tensor, values: torch.Tensor, state: State, bound: UpdateBound, capacity: int
    ) -> tuple[State | None, int]:
        """Write the masters' remainders, and select the elements whose value can change within `bound`.

        Return the selection, or None if it exceeds `capacity`, and how many masters do not round to `values`.
        """
        distances = bound.distances(masters, state)
        low, high = ((end.view(torch.int32) + 0x8000) >> 16 for end in (masters - distances, masters + distances))
        index = (low != high).nonzero()[:, 0].int()
        index = torch.cat([index, index[:1].repeat(-len(index) % VECTOR)])
        rounded = split_masters(masters, state["remainder"]).bfloat16()
        wrong = int((rounded.view(torch.int16) != values.view(torch.int16)).sum())
        if len(index) > capacity:
            return None, wrong
        return {"index": index} | {kind: whole[index] for kind, whole in (state | {"values": values}).items()}, wrong
