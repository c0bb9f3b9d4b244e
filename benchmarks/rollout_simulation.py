"""A long-tailed workload, and a simulation of colocated rounds on it under the real admission rule.

Every running request gets one token in a decode step, so the order of events does not depend on the hardware. The
simulation therefore counts each round's work, and `Costs` turns that into seconds.
"""

import heapq
import itertools
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import NormalDist

import numpy as np

from slime.rollout.engines import room_for_a_group
from slime.rollout.staleness import StalenessLedger


@dataclass(frozen=True)
class Shape:
    groups: int = 32  # of a round
    group_size: int = 8
    prompt_tokens: int = 250
    median: int = 800  # of a response's tokens
    shortest: int = 16
    longest: int = 8192


@dataclass
class Group:
    lengths: list[int]
    done: list[int]  # the tokens that each response has so far


@dataclass
class Work:
    """What one round takes."""

    steps: int = 0
    cache_reads: int = 0  # the context's length, summed over all generated tokens
    prefilled: int = 0
    trained: int = 0  # tokens of responses
    staleness: list[int] = field(default_factory=list)  # of each group's oldest token


@dataclass(frozen=True)
class Costs:
    """Seconds. The defaults are fitted to a run of Qwen3-4B on an H100, with split-KV attention and an FP8 KV cache.

    Prefill is an estimate: 8 GFLOP a token at 500 TFLOP/s.
    """

    step: float = 3.65e-3
    cache_read: float = 5.5e-8
    prefilled: float = 1.6e-5
    trained: float = 6.038e-5
    switch: float = 0.87

    def generation(self, work: Work) -> float:
        return self.step * work.steps + self.cache_read * work.cache_reads + self.prefilled * work.prefilled

    def round(self, work: Work) -> float:
        return self.generation(work) + self.trained * work.trained + self.switch

    def scaled(self, works: Sequence[Work], generation_seconds: Sequence[float]) -> "Costs":
        """Return these costs with those of generation scaled alike, so that they add up to the measured rounds."""
        ratio = sum(generation_seconds) / sum(map(self.generation, works))
        return replace(self, **{name: getattr(self, name) * ratio for name in ("step", "cache_read", "prefilled")})

    def fitted(self, works: Sequence[Work], generation_seconds: Sequence[float]) -> "Costs":
        """Return these costs with the two of decoding fitted to measured rounds, of which one must be synchronous."""
        counts = np.array([[work.steps * self.step, work.cache_reads * self.cache_read] for work in works])
        decoding = np.array(generation_seconds) - [self.prefilled * work.prefilled for work in works]
        steps, reads = np.linalg.lstsq(counts, decoding, rcond=None)[0].tolist()
        return replace(self, step=self.step * steps, cache_read=self.cache_read * reads)


def draw_groups(shape: Shape, seed: int) -> Iterator[Group]:
    """Yield groups whose responses have median x exp(0.8 g + 0.5 s) tokens, with g and s standard normal.

    A group shares g. Each round's worth of groups has the same values of g, the normal quantiles, in a random order, so
    that a few rounds are typical of many.
    """
    rng = random.Random(seed)
    quantiles = [NormalDist().inv_cdf((index + 0.5) / shape.groups) for index in range(shape.groups)]
    while True:
        for shared in rng.sample(quantiles, shape.groups):
            drawn = (shape.median * math.exp(0.8 * shared + 0.5 * rng.gauss()) for _ in range(shape.group_size))
            lengths = [min(max(round(length), shape.shortest), shape.longest) for length in drawn]
            yield Group(lengths, [0] * shape.group_size)


class Simulation:
    """Keeps a round's worth of requests running, as the producer does. A bound of 0 gives synchronous rounds."""

    def __init__(self, shape: Shape, bound: int, groups: Iterator[Group]) -> None:
        self._shape, self._groups, self._keys = shape, groups, itertools.count()
        self._ledger = StalenessLedger(shape.groups, bound, range(10**9))
        self._versions: dict[int, int] = {}
        self.admitted: dict[int, Group] = {}

    def run_round(self) -> Work:
        shape, ledger, work, version = self._shape, self._ledger, Work(), self._ledger.next_round + 1
        running: list[tuple[int, int, int]] = []  # a heap of each request's last step, group and place in the group
        for key in self.admitted:  # the switch has emptied the cache
            self._start(key, running, work)
        places = shape.groups * shape.group_size
        while True:
            while len(running) + room_for_a_group(places, shape.group_size) <= places and ledger.can_admit(version):
                ledger.admit(key := next(self._keys), version)
                self.admitted[key], self._versions[key] = next(self._groups), version
                self._start(key, running, work)
            if keys := ledger.take_round():
                break
            work.steps, key, index = heapq.heappop(running)
            group = self.admitted[key]
            self._advance(group, index, group.lengths[index], work)
            if group.done == group.lengths:
                ledger.finish(key)
        for last_step, key, index in running:
            group = self.admitted[key]
            self._advance(group, index, group.lengths[index] - (last_step - work.steps), work)
        work.trained = sum(sum(self.admitted.pop(key).lengths) for key in keys)
        work.staleness = [version - self._versions.pop(key) for key in keys]
        return work

    def _start(self, key: int, running: list[tuple[int, int, int]], work: Work) -> None:
        """Prefill the unfinished responses of a group, and let them run."""
        group = self.admitted[key]
        if group.done == group.lengths:
            self._ledger.finish(key)
            return
        work.prefilled += self._shape.prompt_tokens
        for index, (length, done) in enumerate(zip(group.lengths, group.done, strict=True)):
            if done < length:
                work.prefilled += done
                heapq.heappush(running, (work.steps + length - done, key, index))

    def _advance(self, group: Group, index: int, done: int, work: Work) -> None:
        before, group.done[index] = group.done[index], done
        work.cache_reads += (done - before) * (2 * self._shape.prompt_tokens + before + done) // 2


def steady_rounds(shape: Shape, bound: int, seed: int, count: int = 100, skipped: int = 20) -> list[Work]:
    simulation = Simulation(shape, bound, draw_groups(shape, seed))
    return [simulation.run_round() for _ in range(skipped + count)][skipped:]
