"""Where values fall on an axis, and which of them get a tick."""

import math
from dataclasses import dataclass

from slime.report.wording import exponential


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def value_axis(low: float, high: float) -> Axis:
    """It begins and ends on a tick."""
    if high - low <= max(1e-4 * abs(high), 1e-30):  # a constant, but for rounding
        low, high = (0, 1) if abs(high) < 1e-29 else (min(0, low), max(0, high))
    step = _round_step((high - low) / 5)
    values = [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    return Axis(values[0], values[-1], {value: _tick_text(value, step) for value in values})


def round_axis(first: int, last: int) -> Axis:
    """Each round has a slot, so that one alone stands in the middle."""
    step = round(_round_step(max(1, (last - first) / 6)))
    ticks = range(math.ceil(max(first, 0) / step) * step, last + 1, step)
    return Axis(first - 0.5, last + 0.5, {tick: _tick_text(tick, step) for tick in ticks})


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _tick_text(value: float, step: float) -> str:
    if value == 0:
        return "0"
    if not 1e-4 <= step < 1e6:
        return exponential(value, 6)
    return f"{value / 1000:g}k" if step >= 1000 else f"{value:g}"
