from collections import Counter

import pytest

from slime.config import parse_config
from slime.ray.placement_group import gpus_of_slots, slots_by_node
from slime.ray.recovery import Restarts
from tests import runs


@pytest.mark.slow
def test_one_of_two_engines_behind_the_router_dies_on_a_node_without_trainers(job, tmp_path):
    pytest.importorskip("sglang_router")
    flags = f"""{job.replace("--colocate", "--rollout-num-gpus 2 --num-gpus-per-node 2")} {runs.DUMPS} --num-rollout 3
        --rollout-batch-size 12 --sglang-server-concurrency 4 --use-fault-tolerance
        --custom-rm-path tests.e2e.faults.kill_engine_1_in_round_1"""
    run = runs.train(tmp_path, flags, script="tests/e2e/two_nodes.py", OMP_NUM_THREADS="1")
    processes = run.records("memory.jsonl")[-1]["processes"]
    assert [name for name, item in processes.items() if item["node"] == "node-1" and name != "driver"] == [
        "engine-1",
        "node-1",
    ]
    assert "Replacing engine-1" in run.output
    assert run.series("faults/engine_restarts") == [0, 1, 1]
    for number in range(3):
        samples = run.samples(number)
        assert [sample["index"] for sample in samples] == list(range(48 * number, 48 * (number + 1)))
        assert all(sample["weight_versions"] == [str(number + 1)] for sample in samples)
    assert max(run.series("train/train_rollout_logprob_abs_diff")) < 1e-3  # so the replacement had the weights
    scored = Counter(map(int, (tmp_path / "scored").read_text().split()))
    assert any(all(scored[index] == 1 for index in range(first, first + 4)) for first in (48, 52))  # not redone
    assert not run.violations()


@pytest.mark.slow
def test_a_job_from_ray_job_submit_finds_its_plugins_and_variables(job, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os\nasync def reward(args, sample): return float(os.environ['FROM_THE_JOB'])\n"
    )
    flags = f"{job} --num-rollout 2 --custom-rm-path mine.reward"
    run = runs.train(tmp_path, flags, script="tests/e2e/submitted_job.py", PYTHONPATH=str(tmp_path))
    assert run.series("rollout/raw_reward") == [0.25, 0.25]


@pytest.mark.parametrize(
    ("flags", "slots"),
    [
        ("--colocate --actor-num-nodes 2 --rollout-num-gpus-per-engine 4", [8, 8]),
        ("--actor-num-gpus-per-node 4 --rollout-num-gpus 2", [6]),
        ("--actor-num-gpus-per-node 6 --rollout-num-gpus 12 --rollout-num-gpus-per-engine 4", [6, 8, 4]),
    ],
)
def test_a_job_reserves_only_the_gpus_that_it_uses(flags, slots):
    assert slots_by_node(parse_config(f"--rollout-batch-size 48 {flags}".split(), gpu_count=8).cluster) == slots


def test_slots_get_their_gpus_in_order_even_if_they_share_one():
    assert gpus_of_slots({"10", "2", "9"}, 3) == ["2", "9", "10"]
    assert gpus_of_slots({"0"}, 2) == ["0", "0"]


def test_failures_that_are_far_apart_never_end_a_run():
    restarts = Restarts()
    assert all(restarts.allow("engine-0", rollout_id) for rollout_id in range(0, 100, 4))
    assert [restarts.allow("engine-1", 100 + step) for step in range(4)] == [True, True, True, False]
