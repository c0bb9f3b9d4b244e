"""Clips rewards, and normalizes them within each prompt's group."""

import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence

from slime.config.sections import AlgorithmConfig

_STD_FLOOR = 1e-6


def clip_rewards(raw: Sequence[float], algorithm: AlgorithmConfig) -> list[float]:
    bound = algorithm.reward_clip
    return [max(-bound, min(reward, bound)) for reward in raw] if bound else list(raw)


def normalize_rewards(
    raw: Sequence[float],
    group_ids: Sequence[Hashable],
    algorithm: AlgorithmConfig,
    trajectory_ids: Sequence[Hashable | None] | None = None,
) -> list[float]:
    """Clip rewards and normalize them by group. A trajectory's samples count once, with their mean reward."""
    raw = clip_rewards(raw, algorithm)
    if not algorithm.subtracts_group_mean:
        return raw
    divides = algorithm.grpo_std_normalization and algorithm.advantage_estimator != "reinforce_plus_plus_baseline"
    normalized = [0.0] * len(raw)
    for trajectories in trajectories_by_group(group_ids, trajectory_ids or [None] * len(raw)):
        scores = trajectory_scores(raw, trajectories)
        if min(scores) == max(scores):
            continue  # a rounded mean over a tiny deviation would be noise, not zero
        mean = statistics.fmean(scores)
        scale = statistics.stdev(scores) + _STD_FLOOR if divides else 1.0
        for positions, score in zip(trajectories, scores, strict=True):
            for position in positions:
                normalized[position] = (score - mean) / scale
    return normalized


def trajectories_by_group(
    group_ids: Sequence[Hashable], trajectory_ids: Sequence[Hashable | None]
) -> list[list[list[int]]]:
    """Return each group's trajectories, as positions of samples. A sample without an id is its own trajectory."""
    groups: dict[Hashable, dict[Hashable, list[int]]] = defaultdict(lambda: defaultdict(list))
    for position, (group, trajectory) in enumerate(zip(group_ids, trajectory_ids, strict=True)):
        groups[group][("alone", position) if trajectory is None else trajectory].append(position)
    return [list(trajectories.values()) for trajectories in groups.values()]


def trajectory_scores(raw: Sequence[float], trajectories: list[list[int]]) -> list[float]:
    # `mean` is exact where `fmean` rounds, so equal rewards stay equal.
    return [float(statistics.mean(raw[position] for position in positions)) for positions in trajectories]
