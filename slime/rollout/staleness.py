"""The admission rule of continuous rollout: when a group may start, and which groups a round trains on. No I/O.

Round r trains the weights of version r + 1. A group that starts under version v has no older token, so it is at most
`bound` versions stale if it is trained by round v - 1 + bound, its deadline. The rule keeps one invariant: rounds of
`batch_size` groups, filled earliest deadline first, can meet every deadline. So no group ever has to be dropped.
"""

import heapq
from collections import Counter


class StalenessLedger:
    """Tracks each group, by a key of the caller's, from its admission until a round takes it."""

    def __init__(self, batch_size: int, bound: int, rounds: range) -> None:
        self._batch_size, self._bound, self._last_round = batch_size, bound, rounds.stop - 1
        self.next_round = rounds.start
        self._deadlines: dict[int, int] = {}
        self._due: Counter[int] = Counter()  # the number of groups by deadline
        self._finished: set[int] = set()

    def __len__(self) -> int:
        return len(self._deadlines)

    @property
    def finished_count(self) -> int:
        return len(self._finished)

    def can_admit(self, version: int) -> bool:
        """Return whether a group that starts under this weight version is sure of a place in a round."""
        return self._is_feasible(self._due + Counter([self._deadline(version)]), self.next_round)

    def admit(self, key: int, version: int) -> None:
        assert key not in self._deadlines
        assert self.can_admit(version)
        self._deadlines[key] = self._deadline(version)
        self._due[self._deadlines[key]] += 1

    def finish(self, key: int) -> None:
        assert key in self._deadlines
        self._finished.add(key)

    def remove(self, key: int) -> None:
        """Give up a group's place, as when a filter rejects it."""
        self._due -= Counter([self._deadlines.pop(key)])
        self._finished.discard(key)

    def take_round(self) -> list[int] | None:
        """Remove and return the groups of the next round.

        Return None if it must wait: for more groups, or for a straggler that no later round has a place for.
        """
        if len(self._finished) < self._batch_size:
            return None
        keys = heapq.nsmallest(self._batch_size, self._finished, key=lambda key: (self._deadlines[key], key))
        if not self._is_feasible(self._due - Counter(self._deadlines[key] for key in keys), self.next_round + 1):
            return None
        for key in keys:
            self.remove(key)
        self.next_round += 1
        return keys

    def _deadline(self, version: int) -> int:
        return min(version - 1 + self._bound, self._last_round)

    def _is_feasible(self, due: Counter[int], first_round: int) -> bool:
        """Return whether the rounds from `first_round` on have a place for each group by its deadline."""
        total = 0
        for deadline, count in sorted(due.items()):
            total += count
            if total > self._batch_size * (deadline - first_round + 1):
                return False
        return True
