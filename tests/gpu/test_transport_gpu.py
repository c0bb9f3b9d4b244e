"""Batches end on the GPU, through pinned memory that is reused."""

import contextlib

import numpy as np
import pytest
import torch

from slime.transport import BatchReceiver, BatchSender, contract
from slime.transport.contract.batches import assert_identical, odd_batch
from slime.transport.contract.rig import Recipe, Rig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# The readers share the GPU without reserving it.
SEES_THE_GPU = {"runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}


@pytest.fixture(scope="module")
def rigs(ray_address):
    """Started together, for most of the time goes into imports."""
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(contextlib.closing(Rig(name, "cuda", placement=({}, SEES_THE_GPU))))
            for name in ("object-store", "nixl")
        }


@pytest.mark.parametrize("name", ["object-store", "nixl"])
def test_odd_batches_reach_the_gpu_of_another_process(rigs, name):
    for seed in range(0, 10, 2):
        rigs[name].round(Recipe(seed), Recipe(seed + 1))
    contract.empty_columns_and_shards_arrive(rigs[name])
    contract.later_rounds_leave_a_prefetched_one_alone(rigs[name])
    contract.batches_may_grow_and_shrink(rigs[name])


def constant_shard(value):
    return {"tokens": [np.full(4000, value, np.int32)] * 256, "rollout_log_probs": [np.zeros(4000, np.float32)] * 256}


def test_the_copy_does_not_block_and_its_buffer_is_not_reused_before_it_ends(ray_address):
    sender, receiver = BatchSender("object-store"), BatchReceiver("object-store", "cuda")
    first, second = sender.send(0, [constant_shard(1), constant_shard(2)])
    for _ in range(2):  # allocating, and loading kernels, would wait for the GPU
        kept = torch.cat(receiver.receive(second)["tokens"])
    torch.cuda.synchronize()

    torch.cuda._sleep(2_000_000_000)  # about a second, for which the copy must queue
    awake = torch.cuda.Event()
    awake.record()
    batch = receiver.receive(first)
    assert not awake.query(), "receive waited for the GPU"
    torch.cat(batch["tokens"], out=kept)
    later = receiver.receive(second)

    assert kept.unique().tolist() == [1]
    assert torch.cat(later["tokens"]).unique().tolist() == [2]


def test_rounds_share_one_allocation_on_the_gpu(ray_address):
    sender, receiver = BatchSender("object-store"), BatchReceiver("object-store", "cuda")
    batch = receiver.receive(sender.send(0, [constant_shard(1)])[0])
    [storage] = {tensor.untyped_storage().data_ptr() for column in batch.values() for tensor in column}
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    for seed in range(1, 21):
        sent, expected = odd_batch(seed, 8, 200)
        batch = receiver.receive(sender.send(seed, [sent])[0])
        assert batch["rollout_mask_sums"].untyped_storage().data_ptr() == storage
        assert_identical(batch, expected, "cuda")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert receiver.held_device_bytes == batch["rollout_mask_sums"].untyped_storage().nbytes()
