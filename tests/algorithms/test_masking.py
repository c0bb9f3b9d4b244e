"""Masked tokens and wholly masked samples change no advantage, loss or gradient, whatever values they hold."""

import math
import random

import pytest
import torch

from slime.algorithms.advantages import add_advantages
from slime.algorithms.objectives import Objectives
from tests.algorithms.test_formulas import COLUMNS, SETTINGS, batch_of, configured, random_samples

OUTPUTS = ("lp", "entropy", "new_values")
JUNK = (0.0, -3.0, 200.0, -200.0, 1e30, -1e30, math.inf, -math.inf, math.nan)


def with_junk(sample, chance):
    """Return the sample with runs of masked tokens at its start, at its end and in between."""
    mask, own = [], []
    for trained in sample["mask"]:
        mask += [0] * chance.choice([0, 0, 1, 60])
        own.append(len(mask))
        mask.append(trained)
    mask += [0] * chance.choice([0, 5])
    longer = {"mask": mask, "reward": sample["reward"]}
    for name in *COLUMNS, *OUTPUTS, "values":
        longer[name] = torch.tensor(chance.choices(JUNK, k=len(mask)))
        longer[name][own] = sample[name].detach()
    return longer


def results(samples, config, args):
    batch, objectives = batch_of(samples), Objectives(config, args)
    add_advantages(batch, config, args, torch.Tensor.tolist)
    outputs = [torch.cat([sample[name] for sample in samples]).requires_grad_() for name in OUTPUTS]
    terms = (objectives.sft if args.loss_type == "sft_loss" else objectives.policy)(batch, *outputs[:2])
    if args.use_critic:
        critic = objectives.critic(batch, outputs[2])
        terms |= critic | {"loss": terms["loss"] + critic["loss"]}
    gradients = torch.stack(torch.autograd.grad(terms["loss"], outputs, materialize_grads=True))
    is_trained = torch.cat(batch["loss_masks"]) != 0
    assert not gradients[:, ~is_trained].any()
    return terms, gradients[:, is_trained], [torch.cat(batch[name])[is_trained] for name in ("advantages", "returns")]


@pytest.mark.parametrize("reduction", ["", "--calculate-per-token-loss"])
@pytest.mark.parametrize("flags", SETTINGS)
def test_masked_tokens_and_samples_change_nothing(flags, reduction):
    config, args = configured(f"{flags} {reduction}")
    for seed in range(3):
        samples, chance = random_samples(seed), random.Random(seed)
        longer = [with_junk(sample, chance) for sample in samples]
        for sample in chance.sample(samples, 3):
            masked = sample | {"mask": [0] * len(sample["mask"]), "reward": chance.choice(JUNK)}
            longer.insert(chance.randrange(len(longer) + 1), with_junk(masked, chance))
        torch.testing.assert_close(results(longer, config, args), results(samples, config, args), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("estimator", ["ppo --lambd 0.5", "reinforce_plus_plus --normalize-advantages"])
def test_worked_returns_step_over_a_tools_output(estimator):
    config, args = configured(f"--advantage-estimator {estimator} --gamma 0.5")
    batch = {"loss_masks": [torch.tensor([1, 0, 0, 1, 0])], "rewards": [8.0], "values": [torch.zeros(5)]}
    add_advantages(batch, config, args, torch.Tensor.tolist)
    assert batch["returns"][0][[0, 3]].tolist() == [2 if args.use_critic else 4, 8]
