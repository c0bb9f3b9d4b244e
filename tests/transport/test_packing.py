"""Sender and receiver in one process, where many batches are cheap."""

import pickle
import random
import threading

import numpy as np
import pytest
import torch

from slime.core.errors import RunError
from slime.transport import BatchReceiver, BatchSender, Transport
from slime.transport.contract.batches import assert_identical, odd_batch


class InPlace(Transport):
    """Readers copy from the producer's buffer, as with NIXL."""

    reads_in_place = True

    def put(self, payload):
        return payload

    def get(self, handle, into, timeout):
        into[:] = handle


class CutsShort(InPlace):
    def get(self, handle, into, timeout):
        into[:-1] = handle[:-1]
        into[-1] = ~handle[-1]


IN_PLACE = f"{__name__}.InPlace"


def carry(shard):
    [ticket] = BatchSender(IN_PLACE).send(0, [shard])
    return BatchReceiver(IN_PLACE, "cpu").receive(ticket)


@pytest.mark.parametrize("name", ["object-store", "nixl", IN_PLACE])
def test_seeded_odd_batches_arrive_bit_for_bit(name, ray_address):
    sender, receiver = BatchSender(name), BatchReceiver(name, "cpu")
    for seed in range(1000, 1200):
        sizes = random.Random(seed)
        sent, expected = odd_batch(seed, sizes.randint(0, 9), sizes.choice((0, 1, 7, 300, 5000)))
        [ticket] = sender.send(seed, [sent])
        assert_identical(receiver.receive(ticket), expected, "cpu", f"the batch of seed {seed}")
        sender.release(seed)


@pytest.mark.parametrize(
    "wrong", [torch.tensor([-0.0]), torch.tensor([0.0]).double(), torch.tensor([[0.0]]), np.zeros(1, np.float32)]
)
def test_the_comparison_sees_bits_types_and_shapes(wrong):
    with pytest.raises(AssertionError, match=r"batch\['a'\]\[0\]"):
        assert_identical({"a": [wrong]}, {"a": [torch.tensor([0.0])]}, "cpu")


def test_a_batch_is_views_of_two_reused_buffers():
    sender, receiver = BatchSender(IN_PLACE), BatchReceiver(IN_PLACE, "cpu")
    shard = {"tokens": [[1, 2]] * 50, "rollout_log_probs": [[0.5]] * 50, "mine": [np.ones((2, 2))] * 50}
    batches = [receiver.receive(sender.send(number, [shard])[0]) for number in range(2)]
    tensors = [tensor for batch in batches for column in batch.values() for tensor in column]
    assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 2


def test_tokens_masks_and_expert_ids_are_sent_in_narrow_dtypes():
    shard = {
        "tokens": [np.ones(10_000, np.int64)],
        "loss_masks": [np.ones(10_000, np.int32)],
        "rollout_routed_experts": [np.full((10_000, 2, 2), 255, np.int32)],
    }
    [ticket] = BatchSender(IN_PLACE).send(0, [shard])
    assert ticket.array_bytes == pytest.approx(10_000 * (4 + 1 + 4), abs=200)
    assert [column[0].dtype for column in carry(shard).values()] == [torch.int64, torch.int32, torch.int32]


def test_a_shard_may_change_once_it_is_sent():
    tokens = np.arange(5, dtype=np.int32)
    [ticket] = BatchSender(IN_PLACE).send(0, [{"tokens": [tokens]}])
    tokens[:] = 0
    assert BatchReceiver(IN_PLACE, "cpu").receive(ticket)["tokens"][0].tolist() == [0, 1, 2, 3, 4]


def test_a_shard_without_columns_arrives():
    assert carry({}) == {}


def test_a_handle_is_small_whatever_the_batch(ray_address):
    [ticket] = BatchSender("object-store").send(0, [{"tokens": [[1] * 50] * 5000, "rewards": [0.5] * 5000}])
    assert len(pickle.dumps(ticket)) < 1000


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ({"tokens": [[1 << 31]]}, "column tokens: it holds 2147483648"),
        ({"loss_masks": [[0.5]]}, "column loss_masks: it holds 0.5"),
        ({"rollout_log_probs": [[None]]}, "column rollout_log_probs: it holds something other than numbers"),
        ({"mine": [threading.Lock()]}, "column mine: cannot pickle"),
    ],
)
def test_what_cannot_be_sent_is_named(shard, message):
    with pytest.raises(RunError, match=message):
        carry(shard)


def test_a_round_is_sent_once_until_it_is_released():
    sender = BatchSender(IN_PLACE)
    sender.send(3, [{}])
    held = sender.held_bytes
    with pytest.raises(RunError, match="Round 3 was sent already"):
        sender.send(3, [{}])
    sender.release(3)
    sender.send(3, [{}])
    assert sender.held_bytes == held > 0


@pytest.mark.parametrize("reused", [False, True])
def test_a_late_reader_gets_an_error_and_not_other_data(reused):
    sender = BatchSender(IN_PLACE)
    [ticket] = sender.send(0, [{"tokens": [[1]]}])
    sender.release(0)
    if reused:
        sender.send(1, [{"tokens": [[2]]}])
    with pytest.raises(RunError, match="released too early"):
        BatchReceiver(IN_PLACE, "cpu").receive(ticket)


def test_a_transport_that_spoils_the_end_is_caught():
    name = f"{__name__}.CutsShort"
    [ticket] = BatchSender(name).send(0, [{"tokens": [[1]]}])
    with pytest.raises(RunError, match="the transport is at fault"):
        BatchReceiver(name, "cpu").receive(ticket)
