"""Layouts in bfloat16 over NCCL and flash attention, with two ranks on one GPU."""

import torch

from slime.memory.sizes import Placement
from tests.training.harness import make_samples, make_trainer, shard_of
from tests.training.ranks import LAYOUTS, on_trainers

DEVICE = "cuda:0"


def first_step(model, flags):
    flags = f"{flags} --entropy-coef 0.05 --use-kl-loss"
    trainer, config = make_trainer(model, flags, Placement(True, True, True), DEVICE)
    trainer.sleep()
    trainer.wake()
    step, _ = trainer.train(0, shard_of(make_samples(0), config, DEVICE))
    return step["train/entropy_loss"], step["train/grad_norm"]


def in_each_layout(model, names):
    return [first_step(model, LAYOUTS[name][2]) for name in names]


def test_two_ranks_find_the_gradient_of_one(tiny_model):
    [expected] = on_trainers(1, in_each_layout, tiny_model, ["DP2"], device=DEVICE)
    for found in on_trainers(2, in_each_layout, tiny_model, ["DP2", "TP2", "PP2", "CP2"], device=DEVICE):
        torch.testing.assert_close(found, expected, atol=0, rtol=0.03)
