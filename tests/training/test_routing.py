"""Routing replay, the load-balancing loss and the selection bias, against formulas around transformers' routers."""

import contextlib
import copy

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import UsageError
from slime.engines.spec import EngineSpec
from slime.weight_sync.source import WeightSource
from tests.engines.harness import started
from tests.models.test_conversion import tensors_in
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, train_both, weights_of
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers
from tests.training.syncing import colocated

BIAS = "model.layers.2.mlp.gate.e_score_correction_bias"
SEQUENCE_LOSS = "--moe-aux-loss-coeff 0.5 --moe-router-load-balancing-type seq_aux_loss"
BALANCING = f"{SEQUENCE_LOSS} --moe-router-bias-update-rate 0.02 --num-steps-per-rollout 2"
REPLAY = "--use-routing-replay --num-steps-per-rollout 3 --lr 1e-2"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    for name, layers in ("deepseek_v3", 3), ("qwen3_moe", 2):
        make_random_checkpoint(f"tiny-{name}", folder / name, num_hidden_layers=layers)
    return {path.name: path for path in folder.iterdir()}


@contextlib.contextmanager
def router_calls(model):
    """Yield a list that gets the MoE block, the logits and the chosen experts of each layer that runs."""
    calls = []

    def note(block, output):
        logits = output[0] if isinstance(output, tuple) else output
        calls.append(
            (block, logits, output[2] if isinstance(output, tuple) else block.route_tokens_to_experts(logits)[0])
        )

    with contextlib.ExitStack() as hooks:
        for block in [layer.mlp for layer in model.model.layers if hasattr(layer.mlp, "gate")]:
            hooks.enter_context(block.gate.register_forward_hook(lambda _, __, out, block=block: note(block, out)))
        yield calls


def imbalance(block, logits, top_k):
    """Return experts x the sum of each expert's share of the choices times its mean probability."""
    is_sigmoid, count = hasattr(block, "route_tokens_to_experts"), logits.shape[1]
    probabilities = logits.sigmoid() / logits.sigmoid().sum(1, keepdim=True) if is_sigmoid else logits.softmax(1)
    shares = probabilities.topk(top_k).indices.flatten().bincount(minlength=count) / (top_k * len(logits))
    return count * (shares * probabilities.mean(0)).sum()


class BalancingTrainer(PlainTrainer):
    def __init__(self, folder, config):
        super().__init__(folder, config)
        self._choices, self.losses = [], []
        self.adam.register_step_post_hook(self._update_biases)

    def _token_losses(self, sample, old):
        with router_calls(self.model) as calls:
            losses = super()._token_losses(sample, old)
        layers = [imbalance(block, logits, chosen.shape[1]) for block, logits, chosen in calls]
        if any(sample.loss_mask):
            self._choices += [(block, chosen) for block, _, chosen in calls]
            self.losses.append(sum(layers).item() / len(layers))
        return losses + self.config.training.moe_aux_loss_coeff * sum(layers)

    def _update_biases(self, *_):
        for block in {block for block, _ in self._choices if self.config.bias_update_rate}:
            bias = block.gate.e_score_correction_bias
            chosen = torch.cat([chosen for own, chosen in self._choices if own is block])
            load = chosen.flatten().bincount(minlength=len(bias)).double()
            bias += self.config.bias_update_rate * (load.mean() - load).sign()
        self._choices = []


def after_a_round(model, *layouts):
    results = []
    for flags in layouts:
        trainer, config = make_trainer(model, flags)
        *steps, _ = trainer.train(0, shard_of(make_samples(0), config))
        results.append((weights_of(trainer), [step.get("train/load_balancing_loss", 0) for step in steps]))
    return results


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("deepseek_v3", BALANCING),
        ("deepseek_v3", "--moe-router-enable-expert-bias --recompute-granularity full"),
        ("qwen3_moe", f"{SEQUENCE_LOSS} --calculate-per-token-loss"),
    ],
)
def test_the_loss_and_the_bias_follow_their_formulas(family, flags, models):
    plain = BalancingTrainer(models[family], make_trainer(models[family], flags)[1])
    plain.train(make_samples(0))
    [(weights, losses)] = after_a_round(models[family], flags)
    torch.testing.assert_close(weights, plain.weights(), atol=1e-5, rtol=0)
    if flags == BALANCING:  # the first step has six samples, and the second five that are trained
        assert losses == pytest.approx([sum(plain.losses[:6]) / 6, sum(plain.losses[6:]) / 5], abs=1e-5)
    if family == "deepseek_v3":
        assert (weights[BIAS] - tensors_in(models[family])[BIAS]).abs().max() > 9e-4


def test_the_loss_over_a_micro_batch_pools_its_samples(models):
    model, flags = models["qwen3_moe"], "--moe-aux-loss-coeff 0.5 --max-tokens-per-gpu 1000"
    plain = PlainTrainer(model, make_trainer(model)[1])
    with router_calls(plain.model) as calls:
        for sample in [sample for sample in make_samples(0) if any(sample.loss_mask)]:
            plain.log_probs(sample)
    layers = [imbalance(calls[n][0], torch.cat([logits for _, logits, _ in calls[n::2]]), 3).item() for n in range(2)]
    assert after_a_round(model, flags)[0][1] == pytest.approx([sum(layers) / 2], abs=1e-5)


def test_later_steps_keep_the_experts_of_the_old_policy(models):
    model, samples = models["deepseek_v3"], make_samples(0)
    plain = PlainTrainer(model, make_trainer(model, REPLAY)[1])
    for sample in samples:
        with router_calls(plain.model) as calls:
            plain.log_probs(sample)
        sample.rollout_routed_experts = torch.stack([calls[0][2], *(chosen for *_, chosen in calls)], 1)
    plain.train(samples)
    (replayed, _), (free, _) = after_a_round(model, REPLAY, REPLAY.removeprefix("--use-routing-replay"))
    torch.testing.assert_close(replayed, plain.weights(), atol=1e-4, rtol=0)
    assert max((free[name] - replayed[name]).abs().max() for name in free) > 1e-3


def test_the_engines_experts_are_replayed_behind_a_dense_layer(models):
    trainer, config = make_trainer(models["deepseek_v3"], "--use-rollout-routing-replay")
    plain, samples = PlainTrainer(models["deepseek_v3"], config), make_samples(0)
    by_group = torch.rand(3, 40, 3, 12, generator=torch.Generator().manual_seed(0)).topk(3).indices
    for sample in samples:
        sample.rollout_routed_experts = by_group[sample.group_index][: len(sample.tokens) - 1]
    trainer.train(0, shard_of(samples, config))
    plain.train(samples)
    torch.testing.assert_close(weights_of(trainer), plain.weights(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_each_layout_balances_and_replays_as_one_rank_does(models):
    model, flags = models["deepseek_v3"], f"{BALANCING} --use-routing-replay"
    stages = f"{PP2} --decoder-first-pipeline-num-layers 1 --recompute-granularity full"
    layouts = [f"{flags} {layout}" for layout in (TP2, CP2, EP2, stages)]
    [alone] = after_a_round(model, flags)
    torch.testing.assert_close(on_trainers(2, after_a_round, model, *layouts), [alone] * 4, atol=1e-5, rtol=0)


def test_the_reference_keeps_its_own_bias(models):
    flags = "--moe-router-bias-update-rate 0.1 --use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3"
    trainer, config = make_trainer(models["deepseek_v3"], flags)
    train_both(trainer, BalancingTrainer(models["deepseek_v3"], config), range(2))


def test_in_bfloat16_the_bias_stays_float32_through_a_save_a_resume_and_a_sync(models, tmp_path):
    model, flags = models["deepseek_v3"], f"--bf16 --moe-router-bias-update-rate 1e-5 --save {tmp_path}/saved"
    trainer, config = make_trainer(model, f"{flags} --save-hf {tmp_path}/hf")
    trainer.train(0, shard_of(make_samples(0), config))
    trainer.save(0)
    trained = copy.deepcopy(weights_of(trainer))
    assert (trained[BIAS] - tensors_in(model)[BIAS]).abs().max() == pytest.approx(1e-5, rel=0.01)
    torch.testing.assert_close(tensors_in(tmp_path / "hf")[BIAS], trained[BIAS], atol=0, rtol=0)
    resumed, _ = make_trainer(model, f"{flags} --load {tmp_path}/saved")
    torch.testing.assert_close(weights_of(resumed), trained, atol=0, rtol=0)
    with started(EngineSpec("embedded", model, dtype="bfloat16"), tmp_path) as server:
        before = server.checksums()
        colocated(WeightSource(resumed.weight_shards(), 20_000), [server.process.address])(1)
        assert server.checksums()[BIAS] != before[BIAS]


@pytest.mark.parametrize(
    ("preset", "flags", "cause"),
    [
        ("tiny", "--use-routing-replay", "for a mixture of experts"),
        ("tiny", "--moe-aux-loss-coeff 0.1", "for a mixture of experts"),
        ("tiny-moe", "--moe-router-bias-update-rate 0.1", "this model has none"),
        ("tiny-moe", "--moe-aux-loss-coeff 0.1 --moe-router-load-balancing-type none", "weighs no loss"),
        ("tiny-moe", "--moe-router-score-function sigmoid", "the flags say sigmoid"),
        ("tiny-moe", "--moe-layer-freq [0]+[1]*6", r"the flags say \[0, 1, 1, 1, 1, 1, 1\]"),
    ],
)
def test_an_option_that_does_not_fit_the_model_is_refused(preset, flags, cause, presets):
    with pytest.raises(UsageError, match=cause):
        make_trainer(presets[preset], flags)
