"""One run with real SGLang that loses its engine and is then preempted. It runs on a GPU and on a CPU alike."""

import os
import signal

from slime.checkpoint.folder import iteration_folder, latest_iteration, read_manifest
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.e2e.watched_run import WatchedRun
from tests.runs import DUMPS, TASK, Run, still_alive, train


def assert_survives_a_dead_engine_and_sigterm(folder, extra_flags):
    make_random_checkpoint("tiny", folder / "model", num_hidden_layers=2, head_dim=64, initializer_range=0.02)
    saved = folder / "first/saved"
    flags = f"""--hf-checkpoint {folder}/model {TASK} {DUMPS} --rollout-engine sglang --colocate --lr 1e-3
        --actor-num-gpus-per-node 1 --rollout-batch-size 4 --n-samples-per-prompt 4 --rollout-max-response-len 16
        --use-dynamic-batch-size --max-tokens-per-gpu 1024 --num-rollout 5 --load {saved} --save {saved}
        --save-interval 20 --use-fault-tolerance --rollout-health-check-timeout 120 {extra_flags}"""
    faults = "--custom-generate-function-path tests.e2e.faults.kill_the_engine_in_round_1_and_go_on_in_round_3"
    with WatchedRun(folder / "first", f"{flags} {faults}".replace("RUN_DIR", f"{folder}/first")) as run:
        run.wait_for_round(0)
        run.wait_for_round(1)
        run.wait_until((run.folder / "waiting").exists)
        os.killpg(run.driver.pid, signal.SIGTERM)
        assert run.driver.wait(120) == 130
        strays = still_alive(run.processes)
    assert "Replacing engine-0" in run.output and "Round 2 is saved" in run.output
    first, second = Run(run.folder, 130, run.output), train(folder / "second", flags, RAY_ADDRESS="local")
    assert first.series("faults/engine_restarts") == [0, 1, 1]
    assert [second.samples(number)[0]["index"] for number in (3, 4)] == [48, 64]
    assert latest_iteration(saved) == 4 and read_manifest(iteration_folder(saved, 4)).optimizer_steps == 5
    for part in first, second:  # the engines have the trainer's weights
        assert max(part.series("train/train_rollout_logprob_abs_diff")) < 0.05
        assert not part.violations()
    assert second.samples(3)[0]["weight_versions"] == ["4"]
    assert not strays
    run.assert_leaves_nothing()
