from dataclasses import replace

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.trainer import deferred_step
from tests.fp8.reference import GPU_SIZED
from tests.training.deferred import (
    DEFERRED,
    FLAGS,
    STREAMED,
    assert_early_sending,
    assert_same_training,
    state_of,
    train,
)
from tests.training.harness import make_trainer
from tests.training.selection import assert_bound_holds, assert_kernels_agree

pytestmark = pytest.mark.usefixtures("process_group")
DEVICE = "cuda:0"


def test_the_fused_kernels_select_all_that_can_change():
    from slime.trainer.adamw_fused import FusedSelectionKernels

    assert_kernels_agree(FusedSelectionKernels(), DEVICE, 3008)
    assert_bound_holds(FusedSelectionKernels(), DEVICE, 1 << 20)


def test_the_background_work_copies_nothing_to_or_from_pageable_memory(tiny_model):
    """Such a copy holds up the launches of the passes."""
    trainer, config = make_trainer(tiny_model, FLAGS, DEFERRED, DEVICE)
    train(trainer, config, 0, DEVICE)
    trainer.wake(for_training=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.actor.optimizer.adam.deferred.complete()
    copies = {event.name for event in profile.events() if event.name.startswith("Memcpy")}
    assert "Memcpy DtoH (Device -> Pinned)" in copies
    assert not [name for name in copies if "Pageable" in name]


@pytest.mark.parametrize("kernels", ["", "--no-fused-kernels"])
def test_a_deferred_step_equals_a_streamed_one(kernels, tiny_model, monkeypatch):
    copy_state = deferred_step.copy_state

    def copy_slowly(destination, source):
        torch.cuda._sleep(1_000_000)  # a step that did not wait would overtake it
        copy_state(destination, source)

    monkeypatch.setattr(deferred_step, "copy_state", copy_slowly)
    assert min(assert_same_training(tiny_model, kernels, replace(DEFERRED, selection_gpu_bytes=50_000), DEVICE)) > 0.99


@pytest.mark.parametrize(("preset", "flags"), [("tiny", ""), ("tiny", "--fp8-format e4m3"), ("tiny-moe", "")])
def test_gradients_that_leave_during_the_backward_pass_are_final(preset, flags, tmp_path):
    make_random_checkpoint(preset, tmp_path, **GPU_SIZED[preset])
    assert assert_early_sending(tmp_path, flags, device=DEVICE) > 0.25


def test_a_sleeping_trainer_saves_the_whole_state_and_keeps_no_gpu_memory(tiny_model, tmp_path):
    plain, config = make_trainer(tiny_model, FLAGS, STREAMED, DEVICE)
    placement = replace(DEFERRED, selection_gpu_bytes=1 << 26)
    trainer, _ = make_trainer(tiny_model, f"{FLAGS} --save {tmp_path}", placement, DEVICE)
    train(plain, config, 0, DEVICE)
    before = torch.cuda.memory_reserved()
    train(trainer, config, 0, DEVICE)
    trainer.save(0)
    assert torch.cuda.memory_reserved() - before < placement.selection_gpu_bytes / 2
    resumed, _ = make_trainer(tiny_model, f"{FLAGS} --load {tmp_path}", STREAMED, DEVICE)
    torch.testing.assert_close(state_of(resumed), state_of(plain), atol=0, rtol=0)
