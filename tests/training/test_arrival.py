"""Weights come from the host while the model runs. Here a copy arrives only when it, or a later one, is waited for."""

from types import SimpleNamespace

import pytest
import torch

from slime.memory.sizes import Placement
from slime.trainer.offload import H2DStream
from tests.training.harness import PlainTrainer, make_trainer, train_both, weights_of

KL = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3"


@pytest.fixture
def under_way(monkeypatch):
    waiting = []

    def send(_h2d_stream, copies):
        waiting.append(copies := list(copies))
        for destination, _ in copies:
            destination.fill_(torch.nan)

        def wait():
            while any(item is copies for item in waiting):
                for destination, source in waiting.pop(0):
                    destination.copy_(source)

        return SimpleNamespace(wait=wait, synchronize=wait)

    monkeypatch.setattr(H2DStream, "send", send)
    return waiting


def sleeping_trainer(model, flags=""):
    trainer, config = make_trainer(model, f"{KL} {flags}", Placement(True, True, True))
    trainer.frozen["ref_"].is_offloaded = True
    trainer.sleep()
    return trainer, config


def reads_all_weights(args, model, prefix):
    assert all(weight.isfinite().all() for weight in model[0].parameters())


@pytest.mark.parametrize(
    ("flags", "still_to_come"),  # after the second layer: the policy, and without a hook the five later layers
    [("", 1 + 5), ("--custom-megatron-before-log-prob-hook-path tests.training.test_arrival.reads_all_weights", 1)],
)
def test_no_weight_is_used_before_it_has_arrived(flags, still_to_come, tiny_model, under_way):
    (trainer, config), counts = sleeping_trainer(tiny_model, flags), []
    trainer.actor.model.decoder.layers[1].mlp.register_forward_hook(lambda *_: counts.append(len(under_way)))
    train_both(trainer, PlainTrainer(tiny_model, config), range(2))
    assert max(counts) == still_to_come


def test_no_buffer_is_released_while_a_copy_into_it_is_under_way(tiny_model, under_way):
    trainer, _ = sleeping_trainer(tiny_model)
    with trainer.frozen["ref_"].in_place_of(trainer.actor.model, trainer.h2d_stream, at_once=False):
        assert under_way
    assert not under_way
    trainer.actor.prefetch_weights()
    assert under_way
    trainer.sleep()
    assert not under_way


def test_weights_that_never_arrived_are_not_taken_for_the_real_ones(tiny_model):
    trainer, _ = make_trainer(tiny_model, KL, Placement(True, True, True))
    before = weights_of(trainer)
    trainer.sleep()
    trainer.wake(for_training=True)
    trainer.actor.policy.flats[0].param_data.zero_()
    trainer.sleep()
    trainer.wake()
    torch.testing.assert_close(weights_of(trainer), before, atol=0, rtol=0)
