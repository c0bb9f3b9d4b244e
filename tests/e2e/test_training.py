import itertools
import json
from importlib.util import find_spec
from statistics import fmean

import pytest

from tests.engines.derived_norm import sglang_with_derived_norm
from tests.observability.folders import Report
from tests.runs import run_script

GAP = "train/train_rollout_logprob_abs_diff"


@pytest.fixture(scope="module")
def first(train, job, speculation, tiny_model, tmp_path_factory):
    """Twenty rounds from a converted model, with dumps, and with checkpoints after rounds 9 and 19."""
    folder = tmp_path_factory.mktemp("first")
    done = run_script("tools/convert_hf_to_torch_dist.py", f"--hf-checkpoint {tiny_model} --save {folder}/reference")
    assert done.returncode == 0, done.stderr
    flags = f"""{job} --ref-load {folder}/reference --use-kl-loss --kl-loss-coef 0.001 --kl-loss-type low_var_kl
        --rollout-temperature 0.7 --n-samples-per-prompt 16 --lr 3e-3 --num-rollout 20"""
    outputs = f"--save {folder}/saved --save-interval 10 --save-debug-rollout-data {folder}/{{rollout_id}}.pt"
    return folder, flags, train(folder / "run", f"{flags} {outputs} {speculation} --show-samples 1")


def test_it_learns_and_the_engine_follows(first):
    _, _, run = first
    rewards = run.series("rollout/raw_reward")
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.1
    assert max(run.series(GAP)) < 1e-3
    assert all(earlier != later for earlier, later in itertools.pairwise(run.series("sync/checksum")))
    assert run.series("train/kl_loss")[0] == 0 < run.series("train/kl_loss")[-1]
    assert len(run.series("rollout/spec_accept_length")) == len(run.series("rollout/spec_accept_rate")) == 20
    assert min(run.series("perf/transport_bytes")) > 0
    assert not run.violations()


def test_the_terminal_gets_one_line_a_round_and_the_logs_get_the_rest(first):
    _, _, run = first
    lines = run.output.splitlines()
    assert sum(line.startswith("round") for line in lines) == 20
    assert len(lines) < 35
    assert "Apex" not in run.output
    assert "Apex" in (run.folder / "logs/trainer-0.log").read_text()
    assert json.loads((run.folder / "config.json").read_text())["rollout_temperature"] == 0.7


def test_the_run_leaves_its_report(first):
    _, _, run = first
    report = Report(run.folder)
    shown = [float(value) for [value] in report.charts["Reward"].values()]
    assert shown == pytest.approx(run.series("rollout/raw_reward"), abs=1e-3)
    assert {"Log-prob gap", "Accept length", "Seconds", "host memory"} <= set(report.charts)
    for words in "Finished", "20 of 20 rounds", "Round 19, the latest", "Round 0, the first", "resume weights":
        assert words in report.text
    assert "damaged" not in report.text


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["object-store", "nixl"])
def test_a_replay_gives_the_same_losses_over_each_transport(transport, first, train, tmp_path):
    folder, flags, run = first
    replay = f"--load-debug-rollout-data {folder}/{{rollout_id}}.pt --num-rollout 3"
    again = train(tmp_path, f"{flags} {replay} --rollout-data-transport {transport}")
    for key in "train/loss", "train/grad_norm", GAP:
        assert again.series(key) == run.series(key)[:3]


@pytest.mark.slow
def test_two_ranks_resume_from_one_and_go_on_as_it_did(first, train, tmp_path):
    folder, flags, run = first
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/iter_0000009").symlink_to(folder / "saved/iter_0000009")
    (tmp_path / "saved/latest_checkpointed_iteration.txt").write_text("9")
    replay = f"--load-debug-rollout-data {folder}/{{rollout_id}}.pt --num-rollout 13"
    resumed = train(tmp_path / "run", f"{flags} {replay} --load {tmp_path}/saved --actor-num-gpus-per-node 2")
    assert resumed.series("train/step") == [10, 11, 12]
    for key in "train/kl_loss", "train/grad_norm":
        assert resumed.series(key) == pytest.approx(run.series(key)[10:13], rel=1e-3)


@pytest.mark.slow
def test_real_sglang_on_gpus_of_its_own_behind_the_users_router_stays_in_step(train, job, users_router, tmp_path):
    if not find_spec("sglang"):
        pytest.skip("needs SGLang")
    separate = job.replace("--colocate", f"--rollout-num-gpus 1 {users_router.flags}")
    run = train(tmp_path, f"{separate} --rollout-engine sglang --num-rollout 3 --rollout-temperature 0.7 --lr 1e-2")
    assert max(run.series(GAP)) < 1e-3
    assert len(set(run.series("sync/checksum"))) == 3
    assert users_router.generate_requests() == 3 * 8
    assert users_router.workers() == []


@pytest.mark.slow
def test_a_run_says_once_that_sglang_needs_its_own_loader_and_stays_in_step(train, job, tmp_path):
    if not find_spec("sglang"):
        pytest.skip("needs SGLang")
    separate = job.replace("--colocate", "--rollout-num-gpus 1 --rollout-engine sglang --check-weight-update-equal")
    run = train(tmp_path / "run", f"{separate} --num-rollout 3 --lr 1e-2", **sglang_with_derived_norm(tmp_path))
    assert max(run.series(GAP)) < 1e-3
    assert len(set(run.series("sync/checksum"))) == 3
    assert run.output.count("model.norm.derived") == 1
    assert run.violations() == []


@pytest.mark.slow
def test_gsm8k_as_it_is_with_two_ranks_and_two_engines(train, tiny_model, shared, tmp_path):
    run = train(
        tmp_path,
        f"""--hf-checkpoint {tiny_model} --prompt-data {shared}/data/gsm8k/train.jsonl --input-key question
        --label-key answer --rm-type math --apply-chat-template --colocate --actor-num-gpus-per-node 2 --num-rollout 3
        --rollout-batch-size 2 --n-samples-per-prompt 2 --rollout-max-response-len 8 --rollout-data-transport nixl""",
    )
    assert run.series("rollout/grader_errors") == [0, 0, 0]
    assert max(run.series(GAP)) < 1e-3
    assert "Every reward has been 0" in run.output
