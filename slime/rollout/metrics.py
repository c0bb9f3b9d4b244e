"""Computes a round's metrics from its samples, under THUDM/slime's key names."""

import math
import zlib
from argparse import Namespace
from collections import Counter
from itertools import compress
from statistics import fmean, median
from typing import Any

from slime.algorithms.rewards import trajectories_by_group, trajectory_scores
from slime.core.sample import SOURCE_NAME, Sample
from slime.rollout.groups import flatten, one_per_episode
from slime.rollout.hooks import EVAL_FLAG, describe
from slime.rollout.validation import finite, finite_list

_REPETITION_WINDOW = 10_000
_FLAT_ROUNDS = 3
_LEAST_DRAFTED_STEPS = 100  # fewer say little about a draft


def batch_metrics(samples: list[Sample], raw_rewards: list[float], rewards: list[float]) -> dict[str, float]:
    """Return the means that are logged even if a plugin replaces the log."""
    own = [finite((sample.metadata or {}).get("raw_reward")) for sample in samples]
    shown = [raw if value is None else value for raw, value in zip(raw_rewards, own, strict=True)]
    is_counted = [not sample.is_earlier_fork for sample in samples]
    return {
        "rollout/raw_reward": fmean(compress(shown, is_counted)),
        "rollout/rewards": fmean(compress(rewards, is_counted)),
        "rollout/response_lengths": fmean(sample.response_length for sample in samples),
        "rollout/total_lengths": fmean(len(sample.tokens) for sample in samples),
        "rollout/truncated": _truncated_ratio(samples),
    }


def source_metrics(
    names: list[str], samples: list[Sample], raw_rewards: list[float], rewards: list[float]
) -> dict[str, float]:
    """Return each source's share of the groups, and the means of `batch_metrics` for each that has samples."""
    metrics, groups = {}, {sample.group_index for sample in samples}
    for name in names:
        is_own = [(sample.metadata or {}).get(SOURCE_NAME) == name for sample in samples]
        own, prefix = list(compress(samples, is_own)), f"rollout/source/{name}/"
        metrics[f"{prefix}share"] = len({sample.group_index for sample in own}) / len(groups)
        if own:
            means = batch_metrics(own, list(compress(raw_rewards, is_own)), list(compress(rewards, is_own)))
            metrics |= {prefix + key.removeprefix("rollout/"): value for key, value in means.items()}
    return metrics


def round_metrics(
    args: Namespace, rollout_id: int, samples: list[Sample], raw_rewards: list[float], seconds: float
) -> dict[str, float]:
    metrics = _under("rollout/", sample_metrics(samples, raw_rewards)) | _staleness(samples, rollout_id + 1)
    if args.log_passrate:
        metrics |= _under("passrate/", pass_rates(group_scores(samples, raw_rewards)))
    if key := args.log_reward_category:
        metrics |= _under("rollout/error_cat/", _reward_categories(samples, key))
    if args.log_multi_turn:
        metrics |= _under("multi_turn/", _multi_turn(samples))
    if gpus := args.rollout_num_gpus:
        lengths, effective = (
            [item.response_length for item in samples],
            [item.effective_response_length for item in samples],
        )
        metrics["perf/tokens_per_gpu_per_sec"] = sum(lengths) / seconds / gpus
        metrics["perf/effective_tokens_per_gpu_per_sec"] = sum(effective) / seconds / gpus
        metrics["perf/longest_sample_tokens_per_sec"] = max(lengths) / seconds
    return metrics


def drafting_metrics(samples: list[Sample], share: float) -> dict[str, float]:
    """Estimate the accept length of the steps that had guesses, from the `share` of the time with a small batch.

    SGLang counts every step as a verification, and does not say in which its draft was paused.
    """
    steps = share * sum(sample.spec_info.spec_verify_ct for sample in samples)
    accepted = sum(sample.spec_info.spec_accept_token_num for sample in samples)
    length = {"rollout/spec_drafting_accept_length": 1 + accepted / steps} if steps >= _LEAST_DRAFTED_STEPS else {}
    return {"rollout/spec_drafting_ratio": share} | length


def eval_metrics(args: Namespace, name: str, entry: dict[str, Any]) -> dict[str, float]:
    samples, key = flatten(entry.get("samples") or []), f"eval/{name}"
    rewards = finite_list(entry["rewards"], f"{EVAL_FLAG}, in the rewards of {name},", len(samples) or None)
    if samples and all(sample.group_index is not None for sample in samples):
        groups = group_scores(samples, rewards)
    else:  # there are no ids to go by
        size = args.n_samples_per_eval_prompt
        groups = [rewards[start : start + size] for start in range(0, len(rewards), size)]
    metrics = {key: fmean(score for group in groups for score in group)}
    if samples:
        metrics |= _under(f"{key}/", sample_metrics(samples, rewards))
    if len(truncated := entry.get("truncated", ())):
        metrics[f"{key}-truncated_ratio"] = fmean(map(float, truncated))
    if args.log_passrate or min(map(len, groups)) > 1:
        metrics |= _under(f"{key}-", pass_rates(groups))
    return metrics


def group_scores(samples: list[Sample], raw_rewards: list[float]) -> list[list[float]]:
    """Return the reward of each trajectory, for each group."""
    groups = trajectories_by_group([item.group_index for item in samples], [item.rollout_id for item in samples])
    return [trajectory_scores(raw_rewards, trajectories) for trajectories in groups]


def pass_rates(groups: list[list[float]]) -> dict[str, float]:
    """Return pass@k: the chance that k of a group's responses, drawn without replacement, hold one with reward 1."""
    counts = [(len(group), len(group) - group.count(1)) for group in groups]
    return {
        f"pass@{k}": fmean(1 - math.comb(wrong, k) / math.comb(size, k) for size, wrong in counts)
        for k in (2**power for power in range(min(map(len, groups)).bit_length()))
    }


def sample_metrics(samples: list[Sample], raw_rewards: list[float]) -> dict[str, float]:
    lengths = [sample.effective_response_length for sample in samples]
    cached = sum(sample.prefix_cache_info.cached_tokens for sample in samples)
    prompt_tokens = sum(sample.prefix_cache_info.total_prompt_tokens for sample in samples)
    return {
        "truncated_ratio": _truncated_ratio(samples),
        "response_len/mean": fmean(lengths),
        "response_len/median": median(lengths),
        "response_len/max": max(lengths),
        "response_len/min": min(lengths),
        "repetition_frac": fmean(_repeats(sample.response) for sample in samples),
        "prefix_cache_hit_rate": cached / max(prompt_tokens, 1),
        "avg_cached_tokens_per_sample": cached / len(samples),
        **_zero_std_counts(samples, raw_rewards),
        **_speculation(samples),
        **_agent_metrics(samples),
    }


def _staleness(samples: list[Sample], trained_version: int) -> dict[str, float]:
    """Measure by how many rounds the oldest weights that generated a sample lag those that train on it."""
    versions = ([int(name) for name in map(str, sample.weight_versions) if name.isdecimal()] for sample in samples)
    lags = [trained_version - min(own) for own in versions if own]
    metrics = {"rollout/staleness/mean": fmean(lags), "rollout/staleness/max": max(lags)} if lags else {}
    spans = [span for sample in samples for span in sample.weight_version_spans or () if str(span[0]).isdecimal()]
    if spans:
        token_lags = [trained_version - int(version) for version, _, _ in spans]
        metrics["rollout/staleness/token_mean"] = fmean(token_lags, [end - start for _, start, end in spans])
    return metrics


class FlatRewardWatch:
    """Warns once when all rewards have been equal for several rounds, and again only after a change."""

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


def _under(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    return {prefix + key: value for key, value in metrics.items()}


def _truncated_ratio(samples: list[Sample]) -> float:
    return fmean(sample.status is Sample.Status.TRUNCATED for sample in one_per_episode(samples))


def _agent_metrics(samples: list[Sample]) -> dict[str, float]:
    """Return the means over the episodes of --agent-function-path."""
    episodes = [sample.agent_episode for sample in one_per_episode(samples) if sample.agent_episode]
    names = ("turns", "forks", "tool_calls", "malformed_calls") if episodes else ()
    return {f"agent/{name}": fmean(episode[name] for episode in episodes) for name in names}


def _reward_categories(samples: list[Sample], key: str) -> dict[str, float]:
    """Return the share of each value. A reward without the entry, as another source's may be, counts as `missing`."""
    rewards = (sample.reward if isinstance(sample.reward, dict) else {} for sample in one_per_episode(samples))
    counts = Counter(str(reward.get(key, "missing")) for reward in rewards)
    return {value: count / counts.total() for value, count in counts.items()}


def _multi_turn(samples: list[Sample]) -> dict[str, float]:
    turns = (finite((sample.metadata or {}).get("round_number")) for sample in one_per_episode(samples))
    series: dict[str, list[Any]] = {
        "raw_response_length/response_length": [sample.response_length for sample in samples],
        "wo_obs_response_length/response_length": [sample.effective_response_length for sample in samples],
        "multi_turn_metric/round_number": [count for count in turns if count is not None],
    }
    return {
        f"{key}_{name}": value
        for key, values in series.items()
        if values
        for name, value in (("mean", fmean(values)), ("max", max(values)), ("min", min(values)))
    }


def _repeats(response: str) -> bool:
    tail = response[-_REPETITION_WINDOW:].encode(errors="replace")
    return len(response) > _REPETITION_WINDOW and len(tail) > 10 * len(zlib.compress(tail))


def _zero_std_counts(samples: list[Sample], raw_rewards: list[float]) -> Counter[str]:
    scores = group_scores(samples, raw_rewards)
    return Counter(f"zero_std/count_{_bucket(group[0])}" for group in scores if min(group) == max(group))


def _bucket(reward: float) -> str:
    """Map a reward to one of 40 names, so that a continuous reward cannot add metric keys for ever."""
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
