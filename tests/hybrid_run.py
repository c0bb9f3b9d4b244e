"""A colocated run of a hybrid model, with what must hold for it on a CPU and on a GPU alike."""

import math

from tests.runs import TASK

FLAGS = f"""{TASK} --colocate --actor-num-gpus-per-node 1 --n-samples-per-prompt 8 --use-dynamic-batch-size
    --use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.001"""


def check_run(run, rounds):
    """An engine with a stale tensor would fall behind by about as much as the policy has left its reference."""
    gaps, drift = run.series("train/train_rollout_logprob_abs_diff"), math.sqrt(2 * run.series("train/kl_loss")[-1])
    print(f"log-prob gaps {gaps}, distance from the reference {drift}")
    assert len(gaps) == rounds
    assert max(gaps) < 1.5 * gaps[0] + 1e-5
    assert drift > 3 * gaps[0] + 1e-3
    assert not run.violations()
