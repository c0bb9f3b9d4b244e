import json

import pytest


@pytest.mark.slow
def test_a_run_trains_with_the_layout_that_it_chose(train, job, tmp_path):
    """A step of one response cannot feed two data-parallel ranks, so the model has to be split."""
    run = train(tmp_path, f"{job} --actor-num-gpus-per-node 2 --global-batch-size 1 --num-rollout 2 --auto-layout")
    stored = json.loads((run.folder / "config.json").read_text())
    [split] = [kind for kind in ("tensor", "pipeline") if stored[f"{kind}_model_parallel_size"] == 2]
    [notice] = [line for line in run.output.splitlines() if "--auto-layout chose" in line]
    assert f"--{split}-model-parallel-size 2" in notice
    assert len(run.series("train/grad_norm")) == 16
    assert len(set(run.series("sync/checksum"))) == 2
