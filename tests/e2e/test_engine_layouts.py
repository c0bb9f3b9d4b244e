"""Whole runs with engines that span nodes, differ from each other, or belong to the user."""

import contextlib
import os
import subprocess
import sys

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.engines.client import EngineClient
from slime.engines.external import external_address
from slime.engines.server_process import reserve_port
from tests import runs
from tests.e2e.engine_plugins import QUESTION
from tests.engines.harness import ONE_THREAD, load_model, log_prob_gap, needs_sglang, perturbed, wait_for

pytestmark = pytest.mark.slow
GAP = "train/train_rollout_logprob_abs_diff"
DISK = "--update-weight-transport disk --update-weight-disk-dir RUN_DIR/weights"
GROUPS = """
sglang:
  - name: actor
    server_groups:
      - {num_gpus: 1, overrides: {max_total_tokens: 900}}
  - name: judge
    model_path: %s
    server_groups:
      - {num_gpus: 1}
"""


def check_learns_on_policy(run, rounds):
    assert len(set(run.series("sync/checksum"))) == rounds
    assert max(run.series(GAP)) < 1e-3
    assert not run.violations()


def test_an_engine_on_two_nodes_is_guarded_and_replaced_as_one(job, tmp_path):
    flags = f"""{job} --actor-num-nodes 2 --rollout-num-gpus-per-engine 2 --tensor-model-parallel-size 2 --num-rollout 3
        --rollout-batch-size 12 --sglang-server-concurrency 4 --check-weight-update-equal --use-fault-tolerance
        --custom-rm-path tests.e2e.faults.kill_a_follower_in_round_1"""
    run = runs.train(tmp_path, flags, script="tests/e2e/two_nodes.py", OMP_NUM_THREADS="1")
    processes = run.records("memory.jsonl")[-1]["processes"]
    assert (processes["engine-0"]["node"], processes["engine-0-node-1"]["node"]) == ("node-0", "node-1")
    assert "engine-0-node-1 ended with exit code -9" in run.output
    assert run.series("faults/engine_restarts") == [0, 1, 1]
    check_learns_on_policy(run, 3)


def test_a_frozen_model_beside_a_policy_that_syncs_through_files(job, train, tiny_model, tmp_path):
    judge = perturbed(tiny_model, 1)
    make_random_checkpoint("tiny", tmp_path / "judge")
    for path in (tmp_path / "judge").glob("model*"):
        path.unlink()
    judge.save_pretrained(tmp_path / "judge")
    (tmp_path / "engines.yaml").write_text(GROUPS % (tmp_path / "judge"))
    flags = f"""{job} {DISK} {runs.DUMPS} --actor-num-gpus-per-node 2 --tensor-model-parallel-size 2 --num-rollout 2
        --sglang-config {tmp_path}/engines.yaml --custom-rm-path tests.e2e.engine_plugins.ask_the_judge
        --update-weight-disk-keep-files
        --custom-update-weight-post-write-path tests.e2e.engine_plugins.note_the_files"""
    run = train(tmp_path / "run", flags)
    check_learns_on_policy(run, 2)
    assert "KV caches: 900 tokens (actor)" in run.output
    replies = run.records("judged.jsonl")
    assert len(replies) == 16
    assert max(log_prob_gap(judge, reply, QUESTION) for reply in replies) < 1e-4
    notes = sorted(
        (note["folder"], note["rank"], note["files"], *note["engines"]) for note in run.records("written.jsonl")
    )
    assert notes == [(f"weight_v{version:06d}", rank, 2, "engine-0") for version in (1, 2, 3) for rank in (0, 1)]
    written, sample = load_model(run.folder / "weights/weight_v000002"), run.samples(1)[0]
    prompt, output = sample["tokens"][: -sample["response_length"]], sample["tokens"][-sample["response_length"] :]
    rows = [(log_prob, token, None) for log_prob, token in zip(sample["rollout_log_probs"], output, strict=True)]
    assert log_prob_gap(written, {"output_ids": output, "meta_info": {"output_token_logprobs": rows}}, prompt) < 1e-4


@contextlib.contextmanager
def started_by_hand(module, options, folder, **variables):
    port, holder = reserve_port("127.0.0.1")
    command = [sys.executable, "-m", f"slime.engines.{module}", *f"--host 127.0.0.1 --port {port} {options}".split()]
    variables = runs.environment(SLIME_ADMIN_KEY="secret", **ONE_THREAD, **variables)
    with holder, (folder / "external.log").open("w") as log:
        process = subprocess.Popen(command, env=variables, stdout=log, stderr=log, start_new_session=True)
        try:
            client = EngineClient(external_address("external", f"127.0.0.1:{port}"))
            wait_for(client.is_up, 300)
            yield f"--rollout-external-engine-addrs 127.0.0.1:{port}", client
        finally:
            os.killpg(process.pid, 9)
            process.wait()


def test_an_external_engine_is_synced_and_outlives_the_run(job, train, tiny_model, tmp_path):
    with started_by_hand("embedded", f"--model-path {tiny_model}", tmp_path) as (flags, client):
        flags = f"{job.replace('--colocate', flags)} --num-rollout 2 --check-weight-update-equal"
        check_learns_on_policy(train(tmp_path / "run", flags, SLIME_ADMIN_KEY="secret"), 2)
        assert client.get("model_info")["weight_version"] == "3"


@needs_sglang
def test_an_external_sglang_without_slimes_loader_reads_the_files(job, train, tiny_model, tmp_path):
    options = f"""--model-path {tiny_model} --dtype float32 --device cpu --attention-backend torch_native
        --sleep-on-idle --grammar-backend none --disable-overlap-schedule --max-total-tokens 8192
        --skip-server-warmup"""
    on_cpu = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    on_cpu["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tmp_path}/store"
    with started_by_hand("sglang.server", options, tmp_path, **on_cpu) as (flags, client):
        run = train(
            tmp_path / "run", f"{job.replace('--colocate', flags)} {DISK} --num-rollout 2", SLIME_ADMIN_KEY="secret"
        )
        check_learns_on_policy(run, 2)
        assert client.get("model_info")["weight_version"] == "3"
    assert not list((run.folder / "weights").iterdir())


@needs_sglang
def test_sglang_with_dp_attention_and_expert_parallelism_takes_an_exchange(job, train, presets, tmp_path):
    flags = f"""{job.replace("--colocate", "--rollout-num-gpus 2")} --hf-checkpoint {presets["tiny-moe"]}
        --actor-num-gpus-per-node 2 --expert-model-parallel-size 2 --num-rollout 2 --check-weight-update-equal
        --rollout-engine sglang --rollout-num-gpus-per-engine 2 --sglang-enable-dp-attention --sglang-dp-size 2
        --sglang-ep-size 2 --sglang-enable-dp-lm-head"""
    check_learns_on_policy(train(tmp_path, flags), 2)
