"""Trains with a deferred optimizer step beside a streamed one, on any device."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from slime.memory.sizes import Placement
from slime.trainer.deferred_step import DeferredSteps
from tests.training.harness import make_samples, make_trainer, shard_of, untimed, weights_of

FLAGS = "--bf16 --lr 1e-5 --adam-beta2 0.98 --lr-decay-style cosine --clip-grad 0.5 --num-steps-per-rollout 2"
STREAMED, DEFERRED = Placement(True, True, True), Placement(True, True, True, deferred_share=1.0)


def train(trainer, config, rollout_id, device="cpu"):
    trainer.wake(for_training=True)
    steps = untimed(trainer.train(rollout_id, shard_of(make_samples(rollout_id), config, device)))[:-1]
    trainer.sleep()
    return steps


def state_of(trainer):
    trainer.wake()
    states = []
    for learner in filter(None, (trainer.actor, trainer.critic)):
        adam = learner.optimizer.adam
        if adam.deferred:
            adam.deferred.complete()
        states.append({kind: flat.clone() for kind, flat in adam.adam_state.flat.items()})
    return weights_of(trainer), states


def assert_same_training(model, flags, placement, device="cpu", rounds=3):
    """Compare metrics and weights in each round, and the state in the end. Return each step's deferred share."""
    plain, config = make_trainer(model, f"{FLAGS} {flags}", STREAMED, device, rounds)
    trainer, _ = make_trainer(model, f"{FLAGS} {flags}", placement, device, rounds)
    first, shares = weights_of(plain), []
    for rollout_id in range(rounds):
        expected, found = (train(own, config, rollout_id, device) for own in (plain, trainer))
        shares += [step["train/deferred_share"] for step in found]
        assert [{name: step[name] for name in expected[0]} for step in found] == expected
        for own in plain, trainer:
            own.wake()
        torch.testing.assert_close(weights_of(trainer), weights_of(plain), atol=0, rtol=0)
    torch.testing.assert_close(state_of(trainer), state_of(plain), atol=0, rtol=0)
    assert any(not torch.equal(first[name], tensor) for name, tensor in weights_of(plain).items())
    return shares


def assert_early_sending(model, flags, miscount=0, device="cpu"):
    """Compare with each selection ready before its passes. Return the share of pieces sent before the last step."""
    selecting, step, shares = DeferredSteps.selecting, DeferredSteps.step, []

    @contextlib.contextmanager
    def selecting_at_once(deferred, bounds, passes):
        with selecting(deferred, bounds, passes + miscount):
            deferred.complete()
            yield

    def counting_step(deferred, *given):
        shares.append(sum(record.is_sent for record in deferred._records.values()) / len(deferred._records))
        return step(deferred, *given)

    with mock.patch.multiple(DeferredSteps, selecting=selecting_at_once, step=counting_step):
        assert_same_training(model, flags, replace(DEFERRED, selection_gpu_bytes=1 << 26), device, rounds=2)
    return shares[-1]
