"""Whole rounds of each algorithm and plugin, against transformers under the plain formulas."""

import copy

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import RunError, UsageError
from slime.memory.sizes import Placement
from tests.algorithms import plain
from tests.training import plugins
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, untimed, weights_of
from tests.training.ranks import LAYOUTS, on_trainers

PLUGINS = "tests.training.plugins"
PPO = "--advantage-estimator ppo --gamma 0.9 --lambd 0.8 --kl-coef 0.1 --normalize-advantages --num-steps-per-rollout 2"
CUSTOM = f"--loss-type custom_loss --custom-loss-function-path {PLUGINS}.sft_with_entropy"
GSPO = "--advantage-estimator gspo --eps-clip 0.01 --num-steps-per-rollout 2 --use-tis --normalize-advantages"


def sampled(rollout_id):
    samples = make_samples(rollout_id)
    for sample in samples:
        sample.rollout_log_probs = [-6.5] * sample.response_length
    return samples


def rounds_of(model, flags, rounds=range(2), placement=None):
    trainer, config = make_trainer(model, flags, placement)
    records = [untimed(trainer.train(index, shard_of(sampled(index), config))) for index in rounds]
    if config.checkpoint.save:
        trainer.save(rounds[-1])
    return records, weights_of(trainer)


class PlainRounds(PlainTrainer):
    def __init__(self, folder, flags, teacher=None):
        super().__init__(folder, make_trainer(folder, flags)[1])
        self.args, self.teacher = self.config.flat(), teacher and PlainTrainer(teacher, self.config).model
        self.critic = PlainTrainer(folder, self.config)
        self.head = torch.zeros(1, self.model.config.hidden_size, requires_grad=True)
        self.critic.adam.param_groups[0]["params"].append(self.head)

    def values(self, sample):
        hidden = self.critic.model.model(torch.tensor([sample.tokens[:-1]])).last_hidden_state
        return hidden[0, -sample.response_length :] @ self.head[0]

    def run(self, rounds=range(2), edit=None, losses=plain.token_losses):
        args, size = self.args, self.args.global_batch_size
        for rollout_id in rounds:
            items = [self._item(sample) for sample in sampled(rollout_id)]
            plain.add_advantages(items, args)
            if edit:
                for item in items:
                    edit(item)
            steps = [items[start : start + size] for start in range(0, len(items), size)]
            for step in steps * args.use_critic:
                errors = [plain.value_losses(self.values(item["sample"]), item, item["returns"], args) for item in step]
                self._descend(self.critic.adam, plain.step_loss(step, errors, args))
            for step in steps * (rollout_id >= args.num_critic_only_steps):
                for item in step:
                    item["lp"], item["entropy"] = self.log_probs(item["sample"])
                self._descend(self.adam, plain.step_loss(step, [losses(item, args) for item in step], args))
            if args.ref_update_interval:
                self.reference = copy.deepcopy(self.model)
        return self.weights()

    @torch.no_grad()
    def _item(self, sample):
        models = {"old": self.model, "ref": self.reference, "teacher": self.teacher}
        return {name: self.log_probs(sample, model)[0] for name, model in models.items() if model} | {
            "sample": sample,
            "mask": sample.loss_mask,
            "reward": sample.reward,
            "roll": torch.tensor(sample.rollout_log_probs),
            "values": self.values(sample),
        }

    def _descend(self, adam, loss):
        adam.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_([item for group in adam.param_groups for item in group["params"]], 1.0)
        adam.step()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    for seed in 0, 1:
        make_random_checkpoint("tiny", folder / str(seed), seed=seed, num_hidden_layers=2)
    return folder / "0"


def assert_matches(model, flags, teacher=None, placement=None, **options):
    records, weights = rounds_of(model, flags, placement=placement)
    torch.testing.assert_close(weights, PlainRounds(model, flags, teacher).run(**options), atol=1e-5, rtol=0)
    return records


@pytest.mark.parametrize(
    "flags",
    [
        GSPO,
        "--advantage-estimator cispo --use-rollout-logprobs",
        "--use-opsm --use-rollout-logprobs --num-steps-per-rollout 2 --get-mismatch-metrics --tis-clip 1.1"
        " --custom-tis-function-path slime.algorithms.policy_loss.icepop_function",
        "--advantage-estimator reinforce_plus_plus --normalize-advantages --kl-coef 0.3 --gamma 0.9",
        "--loss-type sft_loss --disable-compute-advantages-and-returns --calculate-per-token-loss",
    ],
)
def test_an_algorithm(flags, small):
    assert_matches(small, flags)


def test_ppo_trains_the_critic_first(small):
    first, second = assert_matches(small, f"{PPO} --num-critic-only-steps 1", placement=Placement(True, True, True))
    assert "train/pg_loss" not in first[0]
    assert {"train/pg_loss", "train/critic-value_loss", "train/critic-grad_norm"} <= second[0].keys()
    assert first[-1]["rollout/values"] == 0 != second[-1]["rollout/values"]


def test_a_teacher_and_a_reference_that_follows(small):
    teacher = small.with_name("1")
    flags = f"""--use-opd --opd-type megatron --opd-teacher-load {teacher} --use-kl-loss --kl-loss-coef 0.5
        --kl-loss-type k2 --ref-update-interval 1 --custom-megatron-before-log-prob-hook-path {PLUGINS}.note_pass"""
    plugins.calls.clear()
    _, second = assert_matches(small, flags, teacher, Placement(reference_on_host=True))
    assert second[0]["train/kl_loss"] == 0
    assert plugins.calls == [("ref_", 1), ("teacher_", 1), ("", 1)] * 2


@pytest.mark.parametrize("flags", ["", "--use-rollout-logprobs"])
def test_a_served_teacher_that_equals_the_student_teaches_nothing_at_any_temperature(flags, small):
    trainer, config = make_trainer(small, f"--use-opd --opd-type sglang {flags}")
    teacher, engine = PlainTrainer(small, config.updated(rollout_temperature=1)), PlainTrainer(small, config)
    samples = sampled(0)
    for sample in samples:
        sample.teacher_log_probs = teacher.log_probs(sample)[0].tolist()
        sample.rollout_log_probs = engine.log_probs(sample)[0].tolist()
    step, whole = trainer.train(0, shard_of(samples, config))
    assert whole["rollout/opd_reverse_kl"] == pytest.approx(0, abs=1e-5)
    assert step["train/train_rollout_logprob_abs_diff"] < 1e-5  # the loss is still at the rollout's temperature
    assert any("--rollout-temperature 0.7" in notice for notice in config.notices)


@pytest.mark.parametrize("reduction", ["", "--calculate-per-token-loss"])
@pytest.mark.parametrize("flags", ["--entropy-coef 0.1", "--advantage-estimator ppo", "--loss-type sft_loss", CUSTOM])
def test_wholly_masked_samples_change_no_step(flags, reduction, small):
    def step_on(samples, trajectories):
        sizes = f"--rollout-batch-size {trajectories} --n-samples-per-prompt 1"
        trainer, config = make_trainer(small, f"{flags} {reduction} {sizes}")
        step = trainer.train(0, shard_of(samples, config))[0]
        return step | {"train/global_batch_size": 0}, weights_of(trainer)

    samples, removed = sampled(0)[:4], sampled(1)[4:7]
    samples[0].rollout_id = removed[0].rollout_id = 99  # a trajectory with a masked part still counts
    for sample in removed:
        sample.remove_sample = True
    torch.testing.assert_close(step_on([*removed, *samples], 6), step_on(samples, 4), atol=1e-5, rtol=1e-5)


def test_a_custom_loss(small):
    records = assert_matches(small, CUSTOM, losses=lambda item, _: -item["lp"] - 0.5 * item["entropy"])
    assert records[0][0]["train/entropy"] > 1


def test_custom_advantages_and_an_edit_of_the_shard(small):
    def edit(item):
        item["advantages"] = (item["reward"] + 0.1 * item["old"].cumsum(0)).tolist()
        item["divisor"], item["mask"] = sum(item["mask"]), [0, *item["mask"][1:]]

    flags = f"""--custom-advantage-function-path {PLUGINS}.advantage_by_position
        --rollout-data-postprocess-path {PLUGINS}.mask_first_tokens"""
    assert_matches(small, flags, edit=edit)
    assert_matches(small, f"{flags} --calculate-per-token-loss", edit=lambda item: (edit(item), item.pop("divisor")))


def test_a_correction_changes_numerators_and_a_reducer_the_policy_term(small):
    def without_last(item):
        item["mask_of_the_step"] = item["mask"]
        item["divisor"], item["mask"] = sum(item["mask"]), [*item["mask"][:-1], 0]

    def doubled(item, args):
        args.use_tis = False
        return [2 * loss for loss in plain.token_losses(item, args)]

    flags = f"--use-tis --custom-tis-function-path {PLUGINS}.reject_last_tokens"
    records = assert_matches(small, flags, edit=without_last, losses=doubled)
    assert records[0][0]["train/twos"] == pytest.approx(2)  # the wholly masked sample does not count
    flags += f" --custom-pg-loss-reducer-function-path {PLUGINS}.constant_divisor"
    assert_matches(small, flags, edit=lambda item: (without_last(item), item.update(divisor=10)), losses=doubled)


def test_a_provided_model_lends_its_layers(tiny_model):
    plugins.calls.clear()
    found = rounds_of(tiny_model, f"--custom-model-provider-path {PLUGINS}.tiny_qwen3", range(1))
    assert "layer" in plugins.calls
    torch.testing.assert_close(found, rounds_of(tiny_model, "", range(1)))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"--custom-model-provider-path {PLUGINS}.with_dropout", "hidden_dropout=0.1"),
        (f"--custom-model-provider-path {PLUGINS}.too_wide", "mlp.linear_fc1.weight"),
        (f"--custom-advantage-function-path {PLUGINS}.no_advantages", "must set rollout_data"),
        ("--use-opd --opd-type sglang", "needs Sample.teacher_log_probs"),
        ("--ci-test", "train_rollout_logprob_abs_diff is"),
    ],
)
def test_a_mistake_is_named(flags, cause, tiny_model):
    with pytest.raises((RunError, UsageError), match=cause):
        rounds_of(tiny_model, flags, range(1))


def checked_round(model, flags="", fault=None):
    """Train one round under --ci-test, on samples with the log-probs that a right engine gives."""
    trainer, config = make_trainer(model, f"--ci-test {flags}")
    samples, engine = make_samples(0), PlainTrainer(model, config)
    for sample in samples:
        sample.rollout_log_probs = engine.log_probs(sample)[0].tolist()
    if fault:
        fault(trainer, samples)
    return trainer.train(0, shard_of(samples, config))


def drifting_pass(trainer, _):
    """The pass with gradients computes something else than the one without."""
    norm = trainer.actor.model.decoder.final_layernorm
    norm.register_forward_hook(lambda _, __, output: output * 1.01 if torch.is_grad_enabled() else output)


def engine_log_probs(value):
    def fault(_, samples):
        for sample in samples:
            sample.rollout_log_probs = value and [value] * sample.response_length

    return fault


@pytest.mark.parametrize("flags", ["", "--use-kl-loss --advantage-estimator ppo --num-steps-per-rollout 2"])
def test_ci_test_passes_a_sound_round(flags, small):
    assert checked_round(small, flags)[0]["train/ppo_kl"] == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (drifting_pass, "train/ppo_kl is"),
        (engine_log_probs(None), "has no train/train_rollout_logprob_abs_diff"),
        (engine_log_probs(float("nan")), "abs_diff is nan"),
    ],
)
def test_ci_test_fails_on_a_planted_fault(fault, cause, small):
    with pytest.raises(RunError, match=cause):
        checked_round(small, fault=fault)


def in_turn(model, layout, settings):
    """PPO needs a second round, since its values are zero in the first."""
    return [rounds_of(model, f"{layout} {flags}", range(1 + (flags == PPO))) for flags in settings]


@pytest.fixture(scope="module")
def alone(tiny_model):
    return in_turn(tiny_model, "", [PPO, GSPO, CUSTOM])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["TP2", "TP2xPP2", "DP2xCP2"])
def test_a_layout_changes_nothing(layout, tiny_model, alone):
    _, count, flags = LAYOUTS[layout]
    torch.testing.assert_close(
        on_trainers(count, in_turn, tiny_model, flags, [PPO, GSPO, CUSTOM]), alone, atol=2e-5, rtol=1e-4
    )


def test_the_critic_has_its_own_settings_and_resumes_with_the_actor(small, tmp_path):
    (roles := tmp_path / "roles.yaml").write_text(
        "megatron:\n- {name: a, role: actor, overrides: {lr: 1e-4}}\n- {name: c, role: critic, overrides: {lr: 2e-3}}"
    )
    flags, saved = f"{PPO} --megatron-config-path {roles}", f"--load {tmp_path}/saved --save {tmp_path}/saved"
    (_, whole), weights = rounds_of(small, flags)
    assert (whole[0]["train/lr-pg_0"], whole[0]["train/critic-lr-pg_0"]) == (1e-4, 2e-3)
    rounds_of(small, f"{flags} {saved} --dump-details {tmp_path}", range(1))
    torch.testing.assert_close(rounds_of(small, f"{flags} {saved}", [1]), ([whole], weights), atol=0, rtol=0)
    [shard] = torch.load(tmp_path / "train_data/0.pt", weights_only=True)["rollout_data"]
    assert list(map(len, shard["advantages"])) == shard["response_lengths"]

    (tmp_path / "saved/critic").rename(tmp_path / "critic")
    with pytest.raises(UsageError, match="holds no critic"):
        make_trainer(small, f"{flags} {saved}")
    roles.write_text(f"megatron:\n- {{role: critic, overrides: {{load: {tmp_path}/critic}}}}")
    assert rounds_of(small, flags, range(1))[0][0][-1]["rollout/values"] != 0


def test_a_critic_with_folders_of_its_own(small, tmp_path):
    roles, flags = tmp_path / "roles.yaml", f"{PPO} --megatron-config-path {tmp_path}/roles.yaml"
    saved = f"--load {tmp_path}/actor --save {tmp_path}/actor"
    roles.write_text(f"megatron: [{{role: critic, overrides: {{load: {small}, save: {tmp_path}/own}}}}]")
    rounds_of(small, f"{flags} {saved}", range(1))
    assert rounds_of(small, f"{flags} {saved} --start-rollout-id 7", [7])[0][0][-1]["rollout/values"] != 0
    make_trainer(small, f"{flags} {saved} --start-rollout-id 50")
    assert (tmp_path / "actor/latest_checkpointed_iteration.txt").read_text() == "7"
    for actor in "other", "own":
        with pytest.raises(UsageError, match="holds a checkpoint"):
            make_trainer(small, f"{flags} --save {tmp_path}/{actor}")


def test_a_teacher_keeps_its_own_routing_and_must_have_the_policys_shape(presets, small, tmp_path):
    model, samples = presets["tiny-moe"], sampled(0)
    flags = f"--use-opd --opd-type megatron --opd-teacher-load {model}"
    free = rounds_of(model, flags, range(1))[0][0][-1]
    for sample in samples:
        sample.rollout_routed_experts = torch.tensor([0, 1]).expand(len(sample.tokens) - 1, 7, 2)
    trainer, config = make_trainer(model, f"{flags} --use-rollout-routing-replay")
    replayed = trainer.train(0, shard_of(samples, config))[-1]
    assert replayed["rollout/teacher_log_probs"] == free["rollout/teacher_log_probs"] != replayed["rollout/log_probs"]
    with pytest.raises(UsageError, match="has num_layers 7"):
        make_trainer(small, f"--use-opd --opd-type megatron --opd-teacher-load {presets['tiny']}")
