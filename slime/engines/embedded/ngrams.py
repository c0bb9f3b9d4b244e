"""Speculation without a draft: guesses that text goes on as it has before, in any running request."""

from collections.abc import Sequence

LONGEST_MATCH = 3


class NgramTable:
    def __init__(self, steps: int, capacity: int) -> None:
        self.steps, self._most_entries = steps, LONGEST_MATCH * capacity
        self._next: dict[tuple[int, ...], int] = {}

    def learn(self, tokens: Sequence[int], count: int) -> None:
        """Note what came before each of the last `count` tokens."""
        if len(self._next) > self._most_entries:
            self.clear()
        for position in range(max(len(tokens) - count, 1), len(tokens)):
            for start in range(max(position - LONGEST_MATCH, 0), position):
                self._next[tuple(tokens[start:position])] = tokens[position]

    def propose(self, tokens: Sequence[int]) -> list[int]:
        """Guess the tokens to follow, each by the longest match. Without a match, any guess is as good as another."""
        chain = list(tokens[-LONGEST_MATCH:])
        for _ in range(self.steps):
            endings = (tuple(chain[-length:]) for length in range(LONGEST_MATCH, 0, -1))
            chain.append(next((self._next[ending] for ending in endings if ending in self._next), chain[-1]))
        return chain[-self.steps :]

    def clear(self) -> None:
        self._next.clear()
