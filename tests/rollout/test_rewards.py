import itertools

import numpy as np
import pytest

from slime.algorithms.rewards import normalize_rewards
from slime.config.sections import AlgorithmConfig
from slime.core.sample import Sample, SpecInfo
from slime.rollout.metrics import FlatRewardWatch, batch_metrics, pass_rates, sample_metrics

GRPO = AlgorithmConfig()


def test_the_worked_example():
    assert normalize_rewards([1, 0, 0, 0], [7] * 4, GRPO) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("divide", [True, False])
def test_groups_are_found_by_id(divide):
    generator = np.random.default_rng(0)
    raw, ids = generator.normal(size=60), generator.integers(5, size=60)
    expected = [
        (reward - raw[ids == group].mean()) / (raw[ids == group].std(ddof=1) + 1e-6 if divide else 1)
        for reward, group in zip(raw, ids, strict=True)
    ]
    algorithm = AlgorithmConfig(grpo_std_normalization=divide)
    assert normalize_rewards(raw.tolist(), ids.tolist(), algorithm) == pytest.approx(expected, abs=1e-12)


def test_equal_rewards_and_groups_of_one_give_exact_zeros():
    assert normalize_rewards([0.1, 0.1, 0.1, 5], [0, 0, 0, 1], GRPO) == [0, 0, 0, 0]
    assert normalize_rewards([0.1] * 4, [0] * 4, GRPO, [9, 9, 9, None]) == [0, 0, 0, 0]


def test_a_trajectory_counts_once_with_its_mean():
    centred = normalize_rewards(
        [0, 6, 3, 0, 0], [0] * 5, AlgorithmConfig(grpo_std_normalization=False), [3, 3, 3, None, 4]
    )
    assert centred == [2, 2, 2, -1, -1]


@pytest.mark.parametrize(
    "estimator, expected",
    [
        ("cispo", [-1, 0, 1]),
        ("reinforce_plus_plus_baseline", [-2, 0, 2]),
        ("ppo", [-1, 1, 3]),
        ("reinforce_plus_plus", [-1, 1, 3]),
    ],
)
def test_the_estimator_decides_and_the_clip_comes_first(estimator, expected):
    algorithm = AlgorithmConfig(advantage_estimator=estimator, reward_clip=3)
    assert normalize_rewards([-1, 1, 50], [0] * 3, algorithm) == pytest.approx(expected, abs=1e-5)


def test_normalisation_can_be_off():
    assert normalize_rewards([1, 3], [0, 0], AlgorithmConfig(rewards_normalization=False)) == [1, 3]


def test_metrics_of_a_small_round():
    samples = [
        Sample(
            group_index=0, tokens=[1] * 6, response_length=4, loss_mask=[1, 0, 0, 1], spec_info=SpecInfo(2, 8, 2, 4)
        ),
        Sample(group_index=0, tokens=[1] * 9, response_length=7, spec_info=SpecInfo(3, 4, 1, 7), response="ab" * 6000),
        Sample(group_index=1, tokens=[1] * 3, response_length=1, status=Sample.Status.TRUNCATED),
    ]
    samples[0].prefix_cache_info.add({"cached_tokens": 3, "prompt_tokens": 4})
    samples[1].prefix_cache_info.add({"cached_tokens": 0, "prompt_tokens": 8})
    expected = {
        **{"raw_reward": 2 / 3, "rewards": 0, "response_lengths": 4, "total_lengths": 6, "repetition_frac": 1 / 3},
        **{"response_len/mean": 10 / 3, "response_len/median": 2, "response_len/max": 7, "response_len/min": 1},
        **{"truncated": 1 / 3, "truncated_ratio": 1 / 3, "zero_std/count_1.0": 1},
        **{"prefix_cache_hit_rate": 0.25, "avg_cached_tokens_per_sample": 1},
        **{"spec_accept_rate": 0.5, "spec_accept_length": 4.5},
    }
    metrics = sample_metrics(samples, [0.0, 1.0, 1.0]) | batch_metrics(samples, [0.0, 1.0, 1.0], [-1, 1, 0])
    assert {key.removeprefix("rollout/"): value for key, value in metrics.items()} == pytest.approx(expected)


def test_pass_at_k_is_the_share_of_subsets_with_a_pass():
    groups = [[1, 0, 0, 0, 0.5], [0, 0, 0, 0, 0], [1, 1, 0, -1, 1]]
    expected = {
        f"pass@{k}": np.mean([1 in subset for group in groups for subset in itertools.combinations(group, k)])
        for k in (1, 2, 4)
    }
    assert pass_rates(groups) == pytest.approx(expected)


def test_continuous_rewards_give_few_keys():
    raw = np.linspace(-30, 30, 3000).tolist()
    metrics = sample_metrics([Sample(group_index=group) for group in range(3000)], raw)
    counts = [value for key, value in metrics.items() if "zero_std" in key]
    assert (len(counts), sum(counts)) == (40, 3000)


def test_equal_rewards_are_reported_once_for_each_spell():
    watch, samples = FlatRewardWatch("A hint."), [Sample(response="an example")]
    rounds = [[0, 1]] * 3 + [[0, 0]] * 2 + [[1, 1]] * 5 + [[0, 0]] * 3
    warnings = [watch.warnings(samples, rewards) for rewards in rounds]
    assert [index for index, said in enumerate(warnings) if said] == [7, 12]
    assert all(part in warnings[7][0] for part in ("been 1 for 3 rounds", "A hint.", "an example"))
