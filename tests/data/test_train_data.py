import numpy as np
import pytest
import torch

from slime.config import parse_config
from slime.core.batch import COLUMNS
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.data.schedule import split_round
from slime.data.train_data import build_train_data, tensorize
from slime.transport import BatchReceiver, BatchSender
from slime.transport.contract.batches import assert_identical


def sample(**fields):
    return Sample(**{"index": 7, "group_index": 3, "tokens": [5, 6, 7, 8], "response_length": 3} | fields)


def build(*samples):
    return build_train_data(samples, [tensorize(one) for one in samples], [1] * len(samples), [0.5] * len(samples))


def as_lists(arrays):
    return [array.tolist() for array in arrays]


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "log_probs",
    [
        [-0.5, -1, -2.0],
        (-0.5, -1, -2.0),
        read_only(np.array([-0.5, -1, -2], np.float32)),
        np.array([-2, 9, -1, 9, -0.5])[::-2],
        torch.tensor([-0.5, -1, -2], requires_grad=True),
        torch.tensor([-0.5, -1, -2], dtype=torch.bfloat16),
    ],
    ids=["list", "tuple", "read-only", "strided", "gradients", "bfloat16"],
)
def test_any_form_of_numbers_is_converted(log_probs):
    array = tensorize(sample(rollout_log_probs=log_probs))["rollout_log_probs"]
    assert (array.dtype, array.tolist()) == (np.float32, [-0.5, -1, -2])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"tokens": [5, 6, 7, "8"]}, "unusable tokens: it holds something other than numbers"),
        ({"tokens": [5, 6, 7, 1 << 40]}, "unusable tokens: it holds 1099511627776"),
        ({"tokens": [[5, 6, 7, 8]]}, "unusable tokens: it has 2 dimensions"),
        ({"loss_mask": [1, 0.5, 1]}, "unusable loss_mask: it holds 0.5"),
        ({"loss_mask": [1, -1, 1]}, "unusable loss_mask: it holds -1"),
        ({"response_length": 4}, "has 4 tokens and a response_length of 4"),
        ({"response_length": -1}, "response_length of -1"),
        ({"response_length": None}, "response_length of None"),
        ({"loss_mask": [1, 1]}, "2 entries in loss_mask and needs 3"),
        ({"rollout_log_probs": [0.0] * 4}, "4 entries in rollout_log_probs and needs 3"),
        ({"teacher_log_probs": []}, "0 entries in teacher_log_probs and needs 3"),
        ({"rollout_routed_experts": np.zeros((4, 2, 2), int)}, "4 entries in rollout_routed_experts and needs 3"),
        ({"rollout_top_p_token_ids": [1, 2, 3]}, "needs rollout_top_p_token_offsets"),
        ({"rollout_top_p_token_ids": [1, 2], "rollout_top_p_token_offsets": [0, 2, 1, 2]}, "that rise from 0"),
    ],
)
def test_a_bad_sample_is_named_with_its_fault(fields, message):
    with pytest.raises(RunError, match=rf"Sample 7 \(group 3\) .*{message}"):
        tensorize(sample(**fields))


def test_mask_sums_cover_a_trajectory_and_leave_out_removed_samples():
    removed = sample(rollout_id=1, loss_mask=np.ones(3, np.uint8), remove_sample=True)
    data = build(sample(rollout_id=1, loss_mask=[1, 0, 1]), sample(), sample(rollout_id=1), removed, sample())
    assert data["rollout_ids"] == [1, 0, 1, 1, 2]
    assert as_lists(data["loss_masks"]) == [[1, 0, 1], [1, 1, 1], [1, 1, 1], [0, 0, 0], [1, 1, 1]]
    assert data["rollout_mask_sums"].tolist() == [5, 3, 5, 5, 3]
    assert removed.loss_mask.tolist() == [1, 1, 1]


def test_optional_columns_are_there_if_any_sample_has_them():
    plain = build(sample(), sample())
    full = build(sample(), sample(metadata={"source_name": "a", "round_number": 0, "raw_reward": 9}, train_metadata={}))
    assert {name: full[name] for name in full.keys() - plain.keys()} == {
        "source_names": ["unknown", "a"],
        "round_number": [None, 0],
        "train_metadata": [None, {}],
    }
    assert full["raw_reward"] == [1, 9]


def test_log_probs_are_needed_of_all_samples_with_a_response_or_of_none():
    scored = sample(rollout_log_probs=[-1.0] * 3)
    assert as_lists(build(sample(response_length=0), scored)["rollout_log_probs"]) == [[], [-1, -1, -1]]
    with pytest.raises(RunError, match=r"Sample 8 .* has no rollout_log_probs"):
        build(sample(index=8), scored)


def test_a_missing_reward_is_noticed():
    with pytest.raises(RunError, match="1 samples but 0 rewards"):
        build_train_data([sample()], [tensorize(sample())], [1], [])


def test_every_column_reaches_the_trainer_with_its_type(ray_address):
    def full(index, **fields):
        return sample(
            index=index,
            rollout_id=4,
            rollout_log_probs=[-0.5] * 3,
            teacher_log_probs=np.full(3, -0.25),
            rollout_top_p_token_ids=[6, 7, 9, 8],
            rollout_top_p_token_offsets=[0, 1, 3, 4],
            rollout_routed_experts=np.full((3, 2, 1), 100, np.int64),
            metadata={"source_name": "sums", "round_number": 2},
            **fields,
        )

    image = {"pixels": np.ones((2, 2), np.float16), "video": {"grid": torch.tensor([1, 2]), "fps": 2.5}}
    data = build(
        full(0, loss_mask=[0, 0, 1], tokens=[1, 2, 3, 4]),
        full(1, status=Sample.Status.TRUNCATED, multimodal_train_inputs=image, train_metadata={"loss": "sft"}),
    )
    data["mine"] = [np.zeros(1), np.ones(2)]
    config = parse_config(["--rollout-batch-size", "1"], 0).updated(actor_num_gpus_per_node=2)
    shards = split_round(data, config, flops=lambda length: length)
    batch = BatchReceiver("object-store", "cpu").receive(BatchSender("object-store").send(0, shards)[1])
    expected = {
        "tokens": [torch.tensor([5, 6, 7, 8])],
        "loss_masks": [torch.ones(3, dtype=torch.int32)],
        "rollout_log_probs": [torch.full((3,), -0.5)],
        "teacher_log_probs": [torch.full((3,), -0.25)],
        "rollout_top_p_token_ids": [torch.tensor([6, 7, 9, 8], dtype=torch.int32)],
        "rollout_top_p_token_offsets": [torch.tensor([0, 1, 3, 4], dtype=torch.int32)],
        "rollout_routed_experts": [torch.full((3, 2, 1), 100)],
        "rollout_mask_sums": torch.tensor([4.0]),  # one of the four tokens is on the other rank
        "response_lengths": [3],
        "truncated": [1],
        "sample_indices": [1],
        "group_indices": [3],
        "rollout_ids": [4],
        "rewards": [0.5],
        "source_names": ["sums"],
        "round_number": [2],
        "multimodal_train_inputs": [image | {"pixels": torch.ones(2, 2, dtype=torch.float16)}],
        "train_metadata": [{"loss": "sft"}],
        "raw_reward": [1, 1],
        "total_lengths": [4, 4],
        "partition": [1],
        "micro_batch_indices": [[0]],
        "num_microbatches": [1],
        "global_batch_sizes": [1],
        "step_token_counts": [4],
        "mine": [torch.ones(2, dtype=torch.float64)],
    }
    assert batch.keys() == expected.keys() == {*COLUMNS, "mine"}
    assert_identical({name: batch[name] for name in expected}, expected, "cpu")
