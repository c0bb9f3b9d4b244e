"""What a round's samples say about a run, under THUDM/slime's key names."""

import zlib
from collections import Counter
from statistics import fmean, median

from slime.algorithms.rewards import trajectories_by_group, trajectory_scores
from slime.core.sample import Sample
from slime.rollout.hooks import describe

_REPETITION_WINDOW = 10_000
_FLAT_ROUNDS = 3


def sample_metrics(samples: list[Sample], raw_rewards: list[float], rewards: list[float]) -> dict[str, float]:
    lengths = [sample.effective_response_length for sample in samples]
    truncated = fmean(sample.status is Sample.Status.TRUNCATED for sample in samples)
    cached = sum(sample.prefix_cache_info.cached_tokens for sample in samples)
    prompt_tokens = sum(sample.prefix_cache_info.total_prompt_tokens for sample in samples)
    metrics = {
        "raw_reward": fmean(raw_rewards),
        "rewards": fmean(rewards),
        "response_lengths": fmean(sample.response_length for sample in samples),
        "total_lengths": fmean(len(sample.tokens) for sample in samples),
        "truncated": truncated,
        "truncated_ratio": truncated,
        "response_len/mean": fmean(lengths),
        "response_len/median": median(lengths),
        "response_len/max": max(lengths),
        "response_len/min": min(lengths),
        "repetition_frac": fmean(_repeats(sample.response) for sample in samples),
        "prefix_cache_hit_rate": cached / max(prompt_tokens, 1),
        "avg_cached_tokens_per_sample": cached / len(samples),
        **_zero_std_counts(samples, raw_rewards),
        **_speculation(samples),
    }
    return {f"rollout/{key}": value for key, value in metrics.items()}


def staleness_metrics(samples: list[Sample], trained_version: int) -> dict[str, float]:
    """By how many rounds the oldest weights that made a sample are behind those that train on it."""
    versions = ([int(name) for name in map(str, sample.weight_versions) if name.isdecimal()] for sample in samples)
    lags = [trained_version - min(own) for own in versions if own]
    return {"rollout/staleness/mean": fmean(lags), "rollout/staleness/max": max(lags)} if lags else {}


class FlatRewardWatch:
    """Speaks once when every reward has been the same for several rounds, and again only after a change."""

    def __init__(self, hint: str) -> None:
        self._hint = hint
        self._rewards: set[float] = set()
        self._rounds = 0

    def warnings(self, samples: list[Sample], raw_rewards: list[float]) -> list[str]:
        rewards = set(raw_rewards)
        self._rounds = self._rounds + 1 if rewards == self._rewards else 1
        self._rewards = rewards
        if len(rewards) > 1 or self._rounds != _FLAT_ROUNDS:
            return []
        return [
            f"Every reward has been {raw_rewards[0]:g} for {_FLAT_ROUNDS} rounds, so no response is preferred to "
            f"another. {self._hint} Here is {describe(samples[0])}"
        ]


def _repeats(response: str) -> bool:
    tail = response[-_REPETITION_WINDOW:].encode(errors="replace")
    return len(response) > _REPETITION_WINDOW and len(tail) > 10 * len(zlib.compress(tail))


def _zero_std_counts(samples: list[Sample], raw_rewards: list[float]) -> Counter[str]:
    groups = trajectories_by_group([item.group_index for item in samples], [item.rollout_id for item in samples])
    scores = (trajectory_scores(raw_rewards, trajectories) for trajectories in groups)
    return Counter(f"zero_std/count_{_bucket(group[0])}" for group in scores if min(group) == max(group))


def _bucket(reward: float) -> str:
    """One of 40 names, so that a continuous reward cannot add keys for ever."""
    rounded = round(reward, 1) + 0.0  # not -0.0
    return str(rounded) if abs(rounded) <= 1 or (abs(rounded) <= 10 and rounded.is_integer()) else "other"


def _speculation(samples: list[Sample]) -> dict[str, float]:
    # A response of one token is never verified, and says nothing about the draft.
    counts = [sample.spec_info for sample in samples if sample.spec_info.spec_verify_ct]
    if not counts:
        return {}
    return {
        "spec_accept_rate": fmean(item.spec_accept_token_num / max(item.spec_draft_token_num, 1) for item in counts),
        "spec_accept_length": fmean(item.completion_token_num / item.spec_verify_ct for item in counts),
    }
