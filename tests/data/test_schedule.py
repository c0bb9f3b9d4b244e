import itertools
import random

import numpy as np
import pytest
import torch

from slime.config import parse_config
from slime.core.errors import RunError
from slime.data.balance import balanced_parts
from slime.data.schedule import split_round


def round_of(lengths, prompt=1, **columns):
    return {
        "tokens": [np.int32([0] * (prompt - 1) + [index] * (size - prompt + 1)) for index, size in enumerate(lengths)],
        "loss_masks": [np.ones(length - prompt, np.uint8) for length in lengths],
        "response_lengths": [length - prompt for length in lengths],
        "rollout_ids": list(range(len(lengths))),
    } | columns


def split(data, dp_size=1, budget=None, **options):
    options = {"global_batch_size": len(set(data["rollout_ids"]))} | options
    options |= {"use_dynamic_batch_size": bool(budget), "max_tokens_per_gpu": budget}
    config = parse_config(["--rollout-batch-size", "1"], 0).updated(actor_num_gpus_per_node=dp_size, **options)
    return split_round(data, config, flops=lambda length: length * length)


def micro_batches(shard):
    """As positions in the round."""
    return [[shard["partition"][local] for local in batch] for batch in shard["micro_batch_indices"]]


def steps(shard):
    batches = iter(micro_batches(shard))
    return [list(itertools.islice(batches, count)) for count in shard["num_microbatches"]]


def test_samples_go_first_fit_and_an_oversized_one_alone():
    [shard] = split(round_of([6, 5, 30, 4, 3, 2, 9]), budget=10)
    assert micro_batches(shard) == [[0, 3], [1, 4, 5], [2], [6]]


def test_packing_agrees_with_plain_first_fit():
    for seed in range(100):
        numbers = random.Random(seed)
        lengths, bins = [numbers.randint(2, 60) for _ in range(numbers.randint(1, 70))], []
        for sample, length in enumerate(lengths):
            roomy = (batch for batch in bins if sum(lengths[other] for other in batch) + length <= 50)
            if (batch := next(roomy, None)) is None:
                bins.append(batch := [])
            batch.append(sample)
        assert micro_batches(split(round_of(lengths), budget=50)[0]) == bins


def test_fixed_micro_batches_are_dealt_to_the_ranks_in_turn():
    shards = split(round_of([5] * 8), dp_size=2, micro_batch_size=2)
    assert [micro_batches(shard) for shard in shards] == [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]


def test_the_heaviest_micro_batch_is_halved_to_feed_every_rank():
    shards = split(round_of([2, 3, 4, 5, 6, 7]), dp_size=3, micro_batch_size=3)
    assert [micro_batches(shard) for shard in shards] == [[[0, 1, 2]], [[5]], [[3, 4]]]


def test_an_empty_micro_batch_fills_in_when_nothing_can_be_halved():
    assert [micro_batches(shard) for shard in split(round_of([5] * 3), dp_size=2)] == [[[0], [2]], [[1], []]]


def test_a_group_stays_together_when_that_costs_no_micro_batch():
    data = round_of([5] * 4, prompt=3, group_indices=[0, 1, 0, 1])
    assert micro_batches(split(data, budget=10)[0]) == [[0, 2], [1, 3]]


def test_a_shared_prompt_counts_once_against_the_budget():
    def sizes(data, **options):
        return [len(batch) for batch in micro_batches(split(data, budget=42_000, **options)[0])]

    data = round_of([9596] * 8, prompt=5500, group_indices=[0] * 8)
    assert sizes(data) == [8]
    assert sizes(data, custom_loss_function_path="a.loss") == [4, 4]
    routes = [np.full((9595, 1, 1), sample) for sample in range(8)]
    assert sizes(data | {"rollout_routed_experts": routes}) == [4, 4]
    data["tokens"][3][17] = 1  # as a plugin may
    assert len(sizes(data)) == 2


def test_a_step_takes_whole_trajectories_and_the_rest_is_left_out():
    data = round_of([3, 3, 3, 1, 3, 3, 3], rollout_ids=[9, 4, 7, 9, 1, 4, 5])
    [shard] = split(data, global_batch_size=2, budget=100)
    assert steps(shard) == [[[0, 1, 3, 5]], [[2, 4]]]
    assert shard["global_batch_sizes"] == [2, 2]
    assert shard["step_token_counts"] == [6, 4]  # a sample without a trained token adds nothing


def test_balancing_evens_out_the_work():
    def work(**options):
        shards = split(round_of([10, 2, 10, 2]), dp_size=2, **options)
        return [sum(len(tokens) ** 2 for tokens in shard["tokens"]) for shard in shards]

    assert work() == [200, 8]
    assert work(balance_data=True) == [104, 104]


def test_balanced_parts_have_equal_counts_and_close_costs():
    for seed in range(50):
        numbers = random.Random(seed)
        count = numbers.randint(1, 6)
        costs = [numbers.randint(0, 1000) for _ in range(count * 30)]
        parts = balanced_parts(costs, count)
        assert sorted(itertools.chain(*parts)) == list(range(len(costs)))
        assert [len(part) for part in parts] == [30] * count
        totals = [sum(costs[item] for item in part) for part in parts]
        assert max(totals) - min(totals) < 50


def test_any_round_is_shared_out_whole_and_within_the_budget():
    for seed in range(300):
        numbers = random.Random(seed)
        dp_size, step_count, size = numbers.randint(1, 4), numbers.randint(1, 3), numbers.randint(4, 20)
        prompt = numbers.choice((2, 30))
        lengths = [prompt + numbers.randint(1, 58) for _ in range(step_count * size)]
        budget, group = numbers.choice((None, 40, 150)), numbers.randint(1, 8)
        data = round_of(lengths, prompt, group_indices=[sample // group for sample in range(len(lengths))])
        shards = split(data, dp_size, budget, global_batch_size=size, micro_batch_size=3, balance_data=bool(seed % 2))
        for number, ranks in enumerate(zip(*map(steps, shards), strict=True)):
            assert len(set(map(len, ranks))) == 1
            batches = list(itertools.chain(*ranks))
            assert sorted(itertools.chain(*batches)) == list(range(number * size, (number + 1) * size))
            for batch in batches:
                row = sum(lengths[i] - prompt + 1 for i in batch) + (prompt - 1) * len({i // group for i in batch})
                assert len(batch) <= 1 or (row <= budget if budget else len(batch) <= 3)
        for shard in shards:
            assert len(shard["num_microbatches"]) == step_count
            assert [tokens[-1] for tokens in shard["tokens"]] == shard["partition"]


def test_a_plugins_column_is_split_if_it_has_an_entry_per_sample():
    mine = {"names": list("abcd"), "weights": torch.arange(4), "table": [1, 2], "note": "abcd"}
    shard = split(round_of([2, 3, 4, 5], raw_reward=np.arange(4), rewards=torch.ones(4), **mine), dp_size=2)[1]
    assert (shard["names"], shard["weights"].tolist(), shard["rewards"]) == (["b", "d"], [1, 3], [1.0, 1.0])
    assert (shard["table"], shard["note"]) == ([1, 2], "abcd")
    assert (shard["raw_reward"], shard["total_lengths"]) == ([0, 1, 2, 3], [2, 3, 4, 5])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (round_of([2, 2]), {"global_batch_size": 3}, "2 trajectories, and a step takes 3"),
        (round_of([]), {"global_batch_size": 1}, "0 trajectories"),
        (round_of([2, 2]), {"dp_size": 3}, "2 samples cannot feed 3 ranks"),
        (round_of([2, 2], rewards=[1.0]), {}, "rewards must have one entry for each"),
        (round_of([2, 2], partition=[0, 1]), {}, "partition, which the schedule would overwrite"),
        ({"rollout_ids": [0], "tokens": [[1]]}, {}, "lacks loss_masks, response_lengths"),
    ],
)
def test_a_round_that_cannot_be_scheduled_says_why(data, options, message):
    with pytest.raises(RunError, match=message):
        split(data, **options)
