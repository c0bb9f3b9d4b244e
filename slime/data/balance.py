"""Partitions items into parts of equal size and nearly equal cost (Karmarkar-Karp)."""

import heapq
import itertools
from collections.abc import Sequence

_Part = tuple[int, list[int]]  # total cost, and items


def balanced_parts(costs: Sequence[int], count: int) -> list[list[int]]:
    """Partition the items' indices into `count` parts by largest differencing. `count` must divide their number."""
    order = sorted(range(len(costs)), key=costs.__getitem__)
    heap: list[tuple[int, int, list[_Part]]] = []
    age = itertools.count()

    def push(parts: list[_Part]) -> None:
        parts.sort(key=lambda part: part[0])
        heapq.heappush(heap, (parts[0][0] - parts[-1][0], next(age), parts))

    for start in range(0, len(order), count):
        push([(costs[item], [item]) for item in order[start : start + count]])
    while len(heap) > 1:
        # The two most uneven partitions cancel each other: the lightest part of one joins the heaviest of the other.
        first, second = heapq.heappop(heap)[2], heapq.heappop(heap)[2]
        push([_join(light, heavy) for light, heavy in zip(first, reversed(second), strict=True)])
    return [sorted(items) for _, items in heap[0][2]]


def _join(first: _Part, second: _Part) -> _Part:
    shorter, longer = sorted((first[1], second[1]), key=len)
    longer.extend(shorter)  # copying the longer one would take quadratic time
    return first[0] + second[0], longer
