"""Each example as it is, on a tiny random model. That can learn only a reward that random text can earn."""

import json
import sys
from statistics import fmean

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.runs import DUMPS, run_script

GAP = "train/train_rollout_logprob_abs_diff"
LEARNS = "--lr 3e-3 --num-rollout 14 --rollout-batch-size 2 --n-samples-per-prompt 24 --rollout-max-response-len 6"
EVEN = "--custom-rm-path tests.plugins.even_tokens"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for seed, name in enumerate(["student", "teacher"]):
        make_random_checkpoint("tiny", folder / name, seed=seed, num_hidden_layers=1, vocab_size=300)
    return {"MODEL": str(folder / "student"), "TEACHER": str(folder / "teacher")}


@pytest.fixture
def example(train, models, tmp_path):
    def run(name, flags, **variables):
        finished = train(
            tmp_path, flags, script=f"examples/{name}/run.sh", PYTHON=sys.executable, **models, **variables
        )
        assert not finished.violations()
        return finished

    return run


def change(values):
    return fmean(values[-3:]) - fmean(values[:3])


@pytest.fixture
def gsm8k(example, tmp_path):
    for split in "train", "test":
        rows = ({"question": f"Add {n} and 999.", "answer": f"It is {n + 999}.\n#### {n + 999:,}"} for n in range(3))
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert run_script("examples/gsm8k/prepare.py", f"{tmp_path} {tmp_path}").returncode == 0
    flags = f"{DUMPS} --num-rollout 3 --eval-interval 2 --rollout-max-response-len 4 --n-samples-per-eval-prompt 2"
    return lambda more="": example("gsm8k", f"{flags} {more}", DATA=str(tmp_path))


@pytest.mark.slow
def test_gsm8k_is_prepared_and_evaluated(gsm8k, tmp_path):
    run = gsm8k("--use-tensorboard --wandb-key hunter2")
    assert {sample["label"] for sample in run.samples("eval_1")} == {"999", "1000", "1001"}
    assert run.series("eval/step") == [0, 1, 2]
    assert run.series("eval/gsm8k") == run.series("eval/gsm8k-pass@2") == [0, 0, 0]
    assert run.series("rollout/grader_errors") == [0, 0, 0]
    assert "eval after 2 rounds | gsm8k 0.000" in run.output
    assert b"eval/gsm8k" in next(tmp_path.glob("tensorboard/events*")).read_bytes()
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.slow
def test_gsm8k_is_evaluated_without_trainers_too(gsm8k):
    gsm8k()
    alone = gsm8k("--debug-rollout-only --num-rollout 1")
    assert alone.series("eval/step") == [0, 1, 2, 0, 0]  # the folder is appended to
    assert len(alone.series("rollout/raw_reward")) == 4
    assert len(alone.series("train/loss")) == 3


@pytest.mark.slow
def test_the_agents_tool_output_is_masked_and_reinforce_learns(example):
    run = example("tool_agent", f"{LEARNS} {EVEN} {DUMPS} --rollout-max-response-len 64 --num-rollout 10")
    for sample in run.samples(0):
        masked = [
            token for token, mask in zip(sample["tokens"][::-1], sample["loss_mask"][::-1], strict=False) if not mask
        ]
        assert bytes(token for token in masked[::-1] if token < 256).startswith(b"\ntool\n")
    assert run.series("multi_turn/multi_turn_metric/round_number_mean")[0] == 2
    assert max(run.series(GAP)) < 1e-3
    assert change(run.series("rollout/raw_reward")) > 0.05


@pytest.mark.slow
def test_the_openai_agent_runs(example):
    run = example("openai_agent", "--num-rollout 1")
    assert run.series("rollout/agent/turns") == [1]  # a random model calls no tool
    assert max(run.series(GAP)) < 1e-3


@pytest.mark.slow
def test_gspo_learns_through_the_filter(example):
    reward = "--custom-rm-path tests.e2e.plugins.the_examples_reward_and_even_tokens"
    run = example("custom_reward", f"{LEARNS} {reward} --over-sampling-batch-size 3")
    assert run.series("rollout/surplus_groups")[0] == 1
    assert max(run.series("train/pg_clipfrac")) > 0
    assert change(run.series("rollout/raw_reward")) > 0.05


@pytest.mark.slow
def test_sft_lowers_its_loss(example):
    losses = example("sft", "--lr 1e-2").series("train/loss")
    assert len(losses) == 3 * 4
    assert losses[-1] < losses[0] / 2


@pytest.mark.slow
def test_ppo_learns(example):
    run = example("ppo", f"{LEARNS} {EVEN}")
    assert len(run.series("train/critic-value_loss")) == len(run.series("train/pg_loss")) + 1
    assert change(run.series("rollout/values")) > 0.02
    assert change(run.series("rollout/raw_reward")) > 0.1


@pytest.mark.slow
def test_distillation_lowers_the_kl_to_the_teacher(example):
    run = example("distillation", "--lr 3e-3 --num-rollout 14 --rollout-batch-size 32 --rollout-max-response-len 6")
    divergences = run.series("rollout/opd_reverse_kl")
    assert change(divergences) < -0.2 * divergences[0] < 0
