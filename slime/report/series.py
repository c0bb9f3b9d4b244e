"""A metric's values by round."""

import bisect
import math
from array import array
from collections import defaultdict
from statistics import fmean

_LARGEST = 1e100  # beyond it, a figure is as good as infinite, and would overflow an axis


class Series:
    """One value for each round, NaN if it is not finite.

    It takes 16 bytes a round, because it lives in the driver, whose growth the memory guard watches.
    """

    def __init__(self) -> None:
        self.rounds, self.values = array("q"), array("d")
        self._count = 0  # of the values behind the last one

    def __len__(self) -> int:
        return len(self.rounds)

    def add(self, round_id: int, value: float) -> None:
        """Record a round's value. Several values of one round, as of its optimizer steps, are averaged."""
        number = float(value) if abs(value) < _LARGEST else math.nan
        if self._ends_at(round_id):
            self._count += 1
            self.values[-1] += (number - self.values[-1]) / self._count
        else:
            self.forget_from(round_id)
            self.rounds.append(round_id)
            self.values.append(number)
            self._count = 1

    def raise_to(self, round_id: int, value: float) -> None:
        if self._ends_at(round_id):
            self.values[-1] = max(self.values[-1], value)
        else:
            self.add(round_id, value)

    def forget_from(self, round_id: int) -> None:
        kept = bisect.bisect_left(self.rounds, round_id)
        del self.rounds[kept:], self.values[kept:]

    def mean(self, part: slice = slice(None)) -> float:
        finite = [value for value in self.values[part] if not math.isnan(value)]
        return fmean(finite) if finite else math.nan

    def over(self, other: "Series") -> "Series":
        """Return this series at the rounds of `other`, with 0 where it has no value."""
        own, filled = dict(zip(self.rounds, self.values, strict=True)), Series()
        filled.rounds, filled.values = other.rounds[:], array("d", (own.get(index, 0) for index in other.rounds))
        return filled

    def _ends_at(self, round_id: int) -> bool:
        return bool(self.rounds) and self.rounds[-1] == round_id


class SeriesTable(defaultdict[str, Series]):
    def __init__(self) -> None:
        super().__init__(Series)

    def forget_from(self, round_id: int) -> None:
        for name, series in list(self.items()):
            series.forget_from(round_id)
            if not series:
                del self[name]
