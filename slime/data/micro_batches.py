"""Packs the samples of one optimizer step into micro-batches."""

import heapq
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from slime.core.units import round_up

MicroBatch = list[int]  # positions of samples in the round
# Each sample that shares a prompt gets a copy of its keys and values, which are at most this part of its activations.
_KEYS_SHARE = 1 / 12


@dataclass(frozen=True)
class SampleSizes:
    """The token counts and FLOPs of a round's samples. Equal `prompts` are computed once in a micro-batch."""

    tokens: Sequence[int]
    prompts: Sequence[Hashable]
    prompt_tokens: Sequence[int]
    flops: Sequence[int]
    prompt_flops: Sequence[int]

    def token_count(self, samples: Iterable[int]) -> int:
        """Return the tokens that these samples take of a micro-batch's budget."""
        return sum(self.shared(group[0]) + sum(map(self.own, group)) for group in self.by_prompt(samples))

    def shared(self, sample: int) -> int:
        """Return how many tokens of a sample's prompt count only once. Its last token stays with each response."""
        return max(0, int((self.prompt_tokens[sample] - 1) * (1 - _KEYS_SHARE)))

    def own(self, sample: int) -> int:
        return self.tokens[sample] - self.shared(sample)

    def by_prompt(self, samples: Iterable[int]) -> list[list[int]]:
        groups: dict[Hashable, list[int]] = {}
        for sample in samples:
            groups.setdefault(self.prompts[sample], []).append(sample)
        return list(groups.values())

    def work(self, samples: MicroBatch) -> int:
        saved = sum(self.prompt_flops[group[0]] * (len(group) - 1) for group in self.by_prompt(samples))
        return sum(self.flops[sample] for sample in samples) - saved


def pack_by_tokens(samples: Sequence[int], sizes: SampleSizes, budget: int, dp_size: int) -> list[MicroBatch]:
    """Pack samples by first fit, or by whole groups if that saves work without more micro-batches on a rank."""
    plain = _Bins(len(samples), budget)
    for sample in samples:
        plain.add([sample], sizes.tokens[sample])
    grouped = _pack_groups(samples, sizes, budget, round_up(len(plain.filled), dp_size))
    if grouped and sum(map(sizes.work, grouped)) < sum(map(sizes.work, plain.filled)):
        return grouped
    return plain.filled


def split_to_multiple(batches: list[MicroBatch], sizes: SampleSizes, dp_size: int) -> list[MicroBatch]:
    """Halve the costliest micro-batches until each rank has as many. Add empty ones if none can be halved."""
    batches = list(batches)
    heaviest = [(-sizes.token_count(batch), index) for index, batch in enumerate(batches) if len(batch) > 1]
    heapq.heapify(heaviest)
    while len(batches) % dp_size and heaviest:
        _, index = heapq.heappop(heaviest)
        batches[index], second = _halve(batches[index], sizes)
        batches.append(second)
        for half in index, len(batches) - 1:
            if len(batches[half]) > 1:
                heapq.heappush(heaviest, (-sizes.token_count(batches[half]), half))
    return batches + [[] for _ in range(-len(batches) % dp_size)]


def _pack_groups(samples: Sequence[int], sizes: SampleSizes, budget: int, count: int) -> list[MicroBatch] | None:
    """Pack groups largest first, and break up those that do not fit to fill the gaps."""
    pieces: list[MicroBatch] = []
    for group in sizes.by_prompt(samples):
        cut = _Bins(len(group), max(1, budget - sizes.shared(group[0])))
        for sample in sorted(group, key=sizes.own, reverse=True):
            cut.add([sample], sizes.own(sample))
        pieces += cut.filled
    bins, loose = _Bins(count, budget), []
    for piece in sorted(pieces, key=sizes.token_count, reverse=True):
        if not bins.add(piece, sizes.token_count(piece)):
            loose += piece
    loose.sort(key=sizes.tokens.__getitem__, reverse=True)
    return bins.filled if all(bins.add([sample], sizes.tokens[sample]) for sample in loose) else None


def _halve(batch: MicroBatch, sizes: SampleSizes) -> tuple[MicroBatch, MicroBatch]:
    """Split a micro-batch in two by samples, or by whole groups if that makes the slower half faster."""
    ways = [_deal([[sample] for sample in batch], sizes.token_count)]
    if len(groups := sizes.by_prompt(batch)) > 1:
        ways.append(_deal(groups, sizes.token_count))
    return min(ways, key=lambda halves: max(map(sizes.work, halves)))


def _deal(pieces: list[MicroBatch], weigh: Callable[[MicroBatch], int]) -> tuple[MicroBatch, MicroBatch]:
    halves: tuple[MicroBatch, MicroBatch] = [], []
    weights = [0, 0]
    for piece in sorted(pieces, key=weigh, reverse=True):
        lighter = int(weights[1] < weights[0])
        halves[lighter].extend(piece)
        weights[lighter] += weigh(piece)
    return halves


class _Bins:
    """First-fit bin packing in logarithmic time: each node of a binary tree holds the most room of any bin below it."""

    def __init__(self, count: int, budget: int) -> None:
        self.filled: list[MicroBatch] = []
        self._count, self._budget = count, budget
        self._leaves = 1 << (count - 1).bit_length()
        self._room = [budget] * (2 * self._leaves)

    def add(self, samples: list[int], tokens: int) -> bool:
        """Put samples in the first bin with room, and return whether there was one.

        An oversized sample gets its own.
        """
        room, node, tokens = self._room, 1, min(tokens, self._budget)
        if room[node] < tokens:
            return False
        while node < self._leaves:
            node = 2 * node + (room[2 * node] < tokens)
        index = node - self._leaves
        if index >= self._count:
            return False
        if index == len(self.filled):
            self.filled.append([])
        self.filled[index] += samples
        room[node] -= tokens
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
        return True
