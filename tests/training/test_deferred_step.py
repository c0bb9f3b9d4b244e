"""A deferred optimizer step must leave what a streamed one leaves, bit for bit."""

import threading
from dataclasses import replace
from unittest import mock

import pytest
import torch

from slime.core.errors import RunError, UsageError
from slime.trainer import checkpoint, optimizer
from slime.trainer.adamw import SelectionKernels, UpdateBound
from tests.runs import run_script
from tests.training.deferred import (
    DEFERRED,
    FLAGS,
    STREAMED,
    assert_early_sending,
    assert_same_training,
    state_of,
    train,
)
from tests.training.harness import make_samples, make_trainer, shard_of
from tests.training.ranks import TP2, on_trainers
from tests.training.selection import assert_bound_holds

EXACT = {"atol": 0, "rtol": 0}
BF16_MOMENTS = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"


@pytest.fixture
def pair(tiny_model, tmp_path):
    """A streamed and a deferred trainer after one round. The second saves."""
    plain, config = make_trainer(tiny_model, FLAGS, STREAMED)
    trainer, _ = make_trainer(tiny_model, f"{FLAGS} --save {tmp_path} --async-save", DEFERRED)
    for own in plain, trainer:
        train(own, config, 0)
    return plain, trainer, config


def resumed(model, folder):
    return make_trainer(model, f"{FLAGS} --load {folder}", DEFERRED)[0]


@pytest.mark.parametrize(
    ("flags", "changes", "shares"),
    [
        ("--lr-warmup-iters 2", {"selection_gpu_bytes": 50_000}, (0.99, 1)),
        (BF16_MOMENTS, {"deferred_share": 0.5}, (0.45, 0.5)),
        pytest.param("--advantage-estimator ppo", {}, (0.99, 1), marks=pytest.mark.slow),
        ("--lr 1e-3 --lr-warmup-iters 30 --adam-eps 1e-8", {}, (0, 0.1)),  # selections outgrow their room
    ],
    ids=["whole", "half", "with a critic", "too many"],
)
def test_weights_and_state_equal_a_streamed_step_s(flags, changes, shares, tiny_model, monkeypatch):
    monkeypatch.setattr(optimizer, "_CPU_PIECE", 16_000)
    found = assert_same_training(tiny_model, flags, replace(DEFERRED, **changes))
    assert found[0] > 0.45
    assert shares[0] <= found[-1] <= shares[1]


@pytest.mark.parametrize(
    ("preset", "flags", "miscount"),
    [
        ("tiny", "--recompute-granularity full", 0),
        pytest.param("tiny", "", -1, marks=pytest.mark.slow),
        pytest.param("tiny", "--fp8-format e4m3", 0, marks=pytest.mark.slow),
        pytest.param("tiny", "--lora-rank 16", 0, marks=pytest.mark.slow),
        pytest.param("tiny-moe", "--moe-aux-loss-coeff 0.1", 0, marks=pytest.mark.slow),
    ],
)
def test_gradients_leave_during_the_last_backward_pass(preset, flags, miscount, presets):
    """If more passes come than were announced, the gradients are sent again."""
    share = assert_early_sending(presets[preset], flags, miscount)
    assert share == 0 if miscount else share > 0.25


@pytest.mark.slow
def test_ranks_defer_their_own_shards(tiny_model):
    assert min(on_trainers(4, assert_same_training, tiny_model, TP2, DEFERRED)) > 0.9


def test_no_gradient_changes_a_weight_that_was_not_selected():
    assert_bound_holds(SelectionKernels(), "cpu")


def test_a_bound_that_is_too_small_fails_that_test_and_stops_a_run(tiny_model, monkeypatch):
    bound_of, factor = UpdateBound.of, 0.98
    monkeypatch.setattr(UpdateBound, "of", lambda *given: (own := bound_of(*given))._replace(scale=factor * own.scale))
    with pytest.raises(AssertionError, match="unselected"):
        assert_bound_holds(SelectionKernels(), "cpu")
    trainer, config = make_trainer(tiny_model, f"{FLAGS} --adam-eps 1e-8", DEFERRED)
    factor = 0.3  # a fresh state has no weight near a boundary
    with pytest.raises(RunError, match="differ from what the last optimizer step should have left"):
        train(trainer, config, 0)


def test_interpreted_kernels_equal_the_plain_ones():
    """In a process of its own, since Triton reads the variable when it is imported."""
    pytest.importorskip("triton")
    done = run_script("tests/training/selection.py", "", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr


def test_a_sleeping_trainer_saves_the_whole_state_in_the_background(pair, tiny_model, tmp_path, monkeypatch):
    plain, trainer, config = pair
    expected, about_to_step = state_of(plain), threading.Event()
    write_files, finish = checkpoint.write_files, trainer.actor.checkpoints.finish
    monkeypatch.setattr(checkpoint, "write_files", lambda *args: about_to_step.wait(60) and write_files(*args))
    trainer.save(0, wait=False)
    monkeypatch.setattr(trainer.actor.checkpoints, "finish", lambda: (about_to_step.set(), finish()))
    train(trainer, config, 1)
    again = resumed(tiny_model, tmp_path)
    torch.testing.assert_close(state_of(again), expected, **EXACT)
    for own in plain, again:
        train(own, config, 1)
    for own in trainer, again:
        torch.testing.assert_close(state_of(own), state_of(plain), **EXACT)


@pytest.mark.parametrize("fault", ["gradient", "worker"])
def test_a_round_that_fails_before_its_step_leaves_the_last_round_to_save(fault, pair, tiny_model, tmp_path):
    plain, trainer, config = pair
    samples, begun, split = make_samples(1), trainer.steps_begun, SelectionKernels.split
    calls = iter(range(1000))

    def failing(*given):
        result = split(*given)
        if fault == "worker" and next(calls) == 5:
            raise RunError("no step was taken")
        return result

    if fault == "gradient":
        samples[0].reward = float("inf")
    trainer.wake()
    with mock.patch.object(SelectionKernels, "split", failing), pytest.raises(RunError, match="no step was taken"):
        trainer.train(1, shard_of(samples, config))
    assert trainer.steps_begun == begun
    trainer.save(0)
    torch.testing.assert_close(state_of(resumed(tiny_model, tmp_path)), state_of(plain), **EXACT)


def test_a_step_that_was_not_selected_for_is_streamed(pair):
    for trainer in pair[:2]:
        trainer.wake()
        trainer.actor.gradients.allocate()
        trainer.actor.policy.flats[0].grad_data.fill_(1e-3)
        own = trainer.actor.optimizer
        own.step()
        with own.adam.preparing(1):
            own.param_groups[0]["lr"] *= 100
            own.step()
    torch.testing.assert_close(*map(state_of, pair[:2]), **EXACT)


def test_weights_that_change_between_steps_stop_the_run(pair):
    _, trainer, config = pair
    trainer.wake()
    trainer.actor.policy.flats[0].param_data.mul_(1.01)
    with pytest.raises(RunError, match="If a plugin changes weights, add --defer-optimizer-step off"):
        train(trainer, config, 1)


@pytest.mark.parametrize(
    "flags", ["--fp32", "--bf16 --adam-eps 1e-20", "--bf16 --custom-megatron-before-train-step-hook-path os.getcwd"]
)
def test_what_would_make_it_inexact_is_refused(flags, tiny_model):
    with pytest.raises(UsageError, match="--defer-optimizer-step on does not go with"):
        make_trainer(tiny_model, f"--defer-optimizer-step on {flags}")
