"""The formulas against plain loops, on seeded ragged batches, in value and gradient."""

import random

import pytest
import torch

from slime.algorithms.advantages import add_advantages
from slime.algorithms.objectives import Objectives
from slime.algorithms.policy_loss import clipped_loss
from slime.config import parse_config
from slime.utils.ppo_utils import compute_approx_kl, compute_policy_loss
from tests.algorithms import plain

COLUMNS = {"old": "log_probs", "roll": "rollout_log_probs", "ref": "ref_log_probs", "teacher": "teacher_log_probs"}
WHITEN = "--normalize-advantages"
ICEPOP = "slime.algorithms.policy_loss.icepop_function"
SETTINGS = [
    "",
    "--eps-clip-high 0.28 --eps-clip-c 1.5 --entropy-coef 0.1",
    "--advantage-estimator gspo --eps-clip 0.05 --use-kl-loss --kl-loss-coef 0.2 --use-unbiased-kl",
    "--advantage-estimator cispo --eps-clip 0.3 --eps-clip-high 0.1",
    "--advantage-estimator ppo --gamma 0.9 --lambd 0.8 --kl-coef 0.3 --kl-loss-type k2",
    f"--advantage-estimator ppo {WHITEN} --advantage-clip 1",
    f"--advantage-estimator reinforce_plus_plus {WHITEN} --gamma 0.95 --kl-coef 0.2",
    f"--advantage-estimator reinforce_plus_plus_baseline {WHITEN} --kl-coef 0.2 --kl-loss-type k3",
    "--kl-coef 0.2 --use-rollout-logprobs",
    f"--use-opd --opd-type sglang --opd-kl-coef 0.5 {WHITEN}",
    "--use-tis --tis-clip 1.3 --tis-clip-low 0.8",
    "--use-tis --tis-clip 1.3 --custom-tis-function-path slime.algorithms.policy_loss.icepop_function",
    *(f"--use-kl-loss --kl-loss-coef 0.2 --kl-loss-type {kind}" for kind in ("k1", "k2", "k3", "low_var_kl")),
    "--use-kl-loss --kl-loss-coef 0.2 --kl-loss-type low_var_kl --use-unbiased-kl",
    "--loss-type sft_loss",
    "--use-opsm",
    "--use-opsm --opsm-delta 0.1 --advantage-estimator gspo --use-rollout-logprobs",
    f"--get-mismatch-metrics --use-rollout-logprobs --custom-tis-function-path {ICEPOP}",
]


def configured(flags):
    config = parse_config(f"--rollout-batch-size 2 --n-samples-per-prompt 4 {flags}".split(), gpu_count=0)
    return config, config.flat()


def random_samples(seed):
    """One has no response, one is wholly masked, and the others have holes."""
    torch.manual_seed(seed)
    lengths = [0, 3, 1, *random.Random(seed).sample(range(2, 40), 5)]
    samples = [
        {name: -2 + 0.4 * torch.randn(length) for name in (*COLUMNS, "lp", "entropy", "values", "new_values")}
        | {"mask": (torch.rand(length) < 0.7).int().tolist(), "reward": float(torch.randn(()))}
        for length in lengths
    ]
    samples[1]["mask"], samples[2]["mask"] = [0] * 3, [1]
    samples[2]["ref"] += 4  # past the bound of low_var_kl
    return samples


def batch_of(samples):
    masks = [torch.tensor(sample["mask"], dtype=torch.int32) for sample in samples]
    return {
        column: [sample[name] for sample in samples] for name, column in (COLUMNS | {"values": "values"}).items()
    } | {
        "loss_masks": masks,
        "rewards": [sample["reward"] for sample in samples],
        "rollout_mask_sums": torch.tensor([float(mask.sum()) for mask in masks]),
        "response_lengths": list(map(len, masks)),
        "total_lengths": [len(mask) + 1 for mask in masks],
    }


def leaves(samples, *names):
    return [[sample[name].requires_grad_() for sample in samples] for name in names]


def assert_same(found, expected, inputs, samples, args):
    found = found / sum((sum if args.calculate_per_token_loss else any)(item["mask"]) for item in samples)
    inputs = [tensor for column in inputs for tensor in column]
    gradients = (torch.autograd.grad(loss, inputs, materialize_grads=True) for loss in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("seed", "reduction"), [(0, ""), (1, "--calculate-per-token-loss")])
@pytest.mark.parametrize("flags", SETTINGS)
def test_advantages_and_loss(flags, seed, reduction):
    (config, args), samples = configured(f"{flags} {reduction}"), random_samples(seed)
    batch = batch_of(samples)
    add_advantages(batch, config, args, torch.Tensor.tolist)
    plain.add_advantages(samples, args)
    for name in "advantages", "returns":
        torch.testing.assert_close(batch[name], [torch.tensor(item[name]) for item in samples], atol=1e-5, rtol=1e-5)

    inputs, objectives = leaves(samples, "lp", "entropy"), Objectives(config, args)
    terms = (objectives.sft if args.loss_type == "sft_loss" else objectives.policy)(batch, *map(torch.cat, inputs))
    expected = plain.step_loss(samples, [plain.token_losses(sample, args) for sample in samples], args)
    assert_same(terms["loss"], expected, inputs, samples, args)


def test_opsm_drops_only_a_drifted_sample_with_a_negative_advantage():
    config, args = configured("--use-opsm --opsm-delta 0.1")
    samples = [item | {"mask": [1] * len(item["mask"])} for item in random_samples(0)[4:]]
    drifts, signs = (0.15, 0.05, 0.15, -0.15), (-1, -1, 1, -1)
    log_probs = [(item["old"] - drift).requires_grad_() for item, drift in zip(samples, drifts, strict=True)]
    advantages = [sign * torch.ones_like(item["old"]) for item, sign in zip(samples, signs, strict=True)]
    flat = torch.cat(log_probs)
    terms = Objectives(config, args).policy(batch_of(samples) | {"advantages": advantages}, flat, flat.detach())
    assert [bool(grad.any()) for grad in torch.autograd.grad(terms["loss"], log_probs)] == [False, True, True, True]
    assert float(terms["opsm_clipfrac"]) == pytest.approx(1)


def test_the_functions_of_ppo_utils():
    ratios, advantages = torch.tensor([1.5, 5.0]), torch.tensor([1.0, -1.0])
    for bound, expected in (None, [-1.28, 5]), (3, [-1.28, 3]):
        loss, is_clipped = compute_policy_loss(-ratios.log(), advantages, 0.2, 0.28, bound)
        assert (loss.tolist(), is_clipped.tolist()) == (pytest.approx(expected), [1, 0])
    assert compute_approx_kl(ratios, advantages, "k2", importance_ratio=ratios).tolist() == [0.1875, 90]
    with pytest.raises(ValueError, match="low_var_kl"):
        compute_approx_kl(ratios, advantages, "k4")


def test_the_critics_loss():
    (config, args), samples = configured("--advantage-estimator ppo --value-clip 0.3"), random_samples(2)
    batch, inputs = batch_of(samples) | {"returns": [item["old"] for item in samples]}, leaves(samples, "new_values")
    terms = Objectives(config, args).critic(batch, torch.cat(inputs[0]))
    losses = [plain.value_losses(item["new_values"], item, item["old"], args) for item in samples]
    assert_same(terms["loss"], plain.step_loss(samples, losses, args), inputs, samples, args)
    assert 0 < terms["value_clipfrac"] < 6


@pytest.mark.parametrize(
    ("ratio", "advantage", "flags", "loss"), [(1.5, 1, "", -1.28), (5, -1, "", 5), (5, -1, "--eps-clip-c 3", 3)]
)
def test_worked_clips(ratio, advantage, flags, loss):
    algorithm = configured(f"--eps-clip 0.2 --eps-clip-high 0.28 {flags}")[0].algorithm
    assert clipped_loss(algorithm, *torch.tensor([ratio, advantage, 0.0]))[0] == pytest.approx(loss)


@pytest.mark.parametrize(("flags", "divisor", "mean"), [("", 2, 3), ("--calculate-per-token-loss", 4, 2)])
def test_worked_reductions(flags, divisor, mean):
    batch = {"loss_masks": [torch.ones(3), torch.ones(1)], "rollout_mask_sums": torch.tensor([3.0, 1.0])}
    assert Objectives(*configured(flags)).sum_of_sample_mean(batch)(torch.tensor([1, 1, 1, 5.0])) / divisor == mean
