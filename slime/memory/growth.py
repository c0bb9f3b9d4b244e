"""Leak detection: tells steady growth from round to round from warm-up, and finds the phase that causes it."""

import itertools
from collections import deque
from dataclasses import dataclass
from statistics import median

from slime.core.units import MIB

SMALLEST_RISE = 32 * MIB
_RISES = 3
_SPANS = (1, 4, 16, 64)  # in rounds; a slow leak shows only between longer spans
_LEAST_SUSTAINED = 0.7  # a rise that is smaller than this share of the one before is dying away
RELEASE_AND_RESUME = "release and resume"


@dataclass(frozen=True)
class Growth:
    per_round: int
    phase: str
    is_slow: bool


class GrowthWatch:
    """Tracks the host or GPU memory of one process after each phase."""

    def __init__(self) -> None:
        self._last: int | None = None
        self._changes: dict[str, int] = {}
        self._rounds: deque[tuple[int, dict[str, int]]] = deque(maxlen=(_RISES + 1) * _SPANS[-1])

    def add(self, phase: str, value: int) -> int:
        """Record the bytes after a phase, and return the change over that phase."""
        self._changes[phase] = 0 if self._last is None else value - self._last
        self._last = value
        return self._changes[phase]

    def end_round(self) -> Growth | None:
        """Close the round, and return the growth if the recent rounds show a leak."""
        assert self._last is not None
        self._rounds.append((self._last, self._changes))
        self._changes = {}
        for span in _SPANS:
            recent = list(self._rounds)[-(_RISES + 1) * span :]
            if len(recent) < (_RISES + 1) * span:
                break
            floors = [min(value for value, _ in recent[start : start + span]) for start in range(0, len(recent), span)]
            rises = [later - earlier for earlier, later in itertools.pairwise(floors)]
            # A figure that only swings, as with what an engine keeps of its last batch, sets no record.
            record = max((value for value, _ in list(self._rounds)[: -len(recent)]), default=floors[0])
            is_record = floors[-1] >= record + 2 * SMALLEST_RISE
            if min(rises) >= SMALLEST_RISE and rises[-1] >= _LEAST_SUSTAINED * min(rises[:-1]) and is_record:
                per_round = int(median(rises)) // span
                return Growth(per_round, _blame([changes for _, changes in recent[span:]], per_round), span > 1)
        return None


def _blame(rounds: list[dict[str, int]], per_round: int) -> str:
    """Return the phase whose typical change matches the leak.

    An engine's release and resume change its memory by far more than it leaks, so they can only be blamed together.
    """
    phases = dict.fromkeys(phase for changes in rounds for phase in changes)
    typical = {phase: median(changes.get(phase, 0) for changes in rounds) for phase in phases}
    closest = min(typical, key=lambda phase: abs(typical[phase] - per_round))
    return closest if per_round / 2 <= typical[closest] <= 2 * per_round else RELEASE_AND_RESUME
