"""Whole runs in which the draft learns."""

from statistics import fmean

import pytest

from tests.runs import DUMPS, ROOT, run_script

# So cold that a random model is predictable.
COLD = "--rollout-temperature 0.05 --rollout-max-response-len 32 --rollout-batch-size 4 --lr 1e-6 --train-draft"


@pytest.mark.slow
def test_a_new_draft_learns_and_the_tool_warms_one_up_on_the_dumps(train, job, tiny_model, tmp_path):
    run = train(tmp_path / "run", f"{job} {COLD} {DUMPS} --num-rollout 8")
    lengths = run.series("rollout/spec_accept_length")
    assert lengths[0] < 1.2
    assert fmean(lengths[-2:]) > 1.5
    assert not [record for record in run.records("memory.jsonl") if "verdict" in record]

    dumps = " ".join(map(str, run.folder.glob("*.pt")))
    flags = f"--hf-checkpoint {tiny_model} --save {tmp_path}/draft --rollouts {dumps} --draft-vocab-size 200"
    done = run_script("tools/train_eagle3_draft.py", f"{flags} --steps 40 --batch-tokens 128", OMP_NUM_THREADS="1")
    assert done.returncode == 0, done.stderr
    losses = [float(line.split()[4]) for line in done.stdout.splitlines() if line.startswith("step")]
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.slow
def test_a_replaced_engine_gets_the_draft_as_it_has_become(train, job, tmp_path):
    fault = "--custom-megatron-before-train-step-hook-path tests.e2e.faults.kill_the_sleeping_engine_in_round_2"
    run = train(tmp_path, f"{job} {COLD} --num-rollout 4 --use-fault-tolerance {fault}")
    assert run.series("faults/engine_restarts") == [0, 0, 1, 1]
    assert run.series("rollout/spec_accept_length")[3] > 1.3
    assert not run.violations()


@pytest.mark.slow
def test_a_warmed_draft_reaches_separate_engines_and_resumes(train, job, tiny_model, tmp_path):
    flags = f"--hf-checkpoint {tiny_model} --save {tmp_path}/draft --text {ROOT}/README.md --steps 5 --max-length 200"
    assert run_script("tools/train_eagle3_draft.py", flags).returncode == 0
    flags = f"""{job.replace("--colocate", "")} {COLD} --rollout-num-gpus 2 --actor-num-gpus-per-node 2 --draft-lr 0.01
        --sglang-speculative-draft-model-path {tmp_path}/draft --load {tmp_path}/saved --save {tmp_path}/saved"""
    first = train(tmp_path / "first", f"{flags} --num-rollout 9", script="train_async.py")
    second = train(tmp_path / "second", f"{flags} --num-rollout 11", script="train_async.py")
    assert first.series("rollout/spec_accept_length")[0] + 0.3 < min(second.series("rollout/spec_accept_length"))
    assert not first.violations() + second.violations()
