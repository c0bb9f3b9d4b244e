"""Whole runs over NCCL, with real SGLang. One GPU stands in for two, which is good for correctness alone."""

import os

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.runs import TASK, Run, run_script

GAP = "train/train_rollout_logprob_abs_diff"
ROUNDS = 4
JOB = f"""{TASK} --num-rollout {ROUNDS} --rollout-batch-size 2 --n-samples-per-prompt 8 --rollout-max-response-len 16
    --use-dynamic-batch-size --max-tokens-per-gpu 1024 --use-kl-loss --rollout-num-gpus 1 --check-weight-update-equal"""
TWO_COLOCATED = "--colocate --actor-num-gpus-per-node 2"


def run_on_one_gpu(script, folder, flags, **settings):
    make_random_checkpoint("qwen3-0.6B", folder / "hf", num_hidden_layers=4, **settings)
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    flags = f"{JOB} --hf-checkpoint {folder}/hf --run-dir {folder} {flags} {os.environ.get('SLIME_TEST_FLAGS', '')}"
    done = run_script(script, flags, CUDA_VISIBLE_DEVICES=f"{gpu},{gpu}", NCCL_IB_DISABLE="1")
    run = Run(folder, done.returncode, done.stdout + done.stderr)
    print(run.output)
    assert run.code == 0
    assert len(set(run.series("sync/checksum"))) >= ROUNDS - 1
    assert not run.violations()
    assert max(run.series(GAP)) < 0.05


def test_tensor_parallel_ranks_colocated(tmp_path):
    layout = "--tensor-model-parallel-size 2 --sequence-parallel --recompute-granularity full"
    run_on_one_gpu("train.py", tmp_path, f"{TWO_COLOCATED} {layout} --lr 1e-4 --save {tmp_path}/saved --async-save")


def test_a_broadcast_to_a_separate_engine_under_async(tmp_path):
    # Each batch is one step behind the trainer, and that step is in the gap.
    run_on_one_gpu("train_async.py", tmp_path, "--actor-num-gpus-per-node 1 --lr 1e-6")


def test_experts_with_routing_replay(tmp_path):
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "norm_topk_prob": True}
    flags = f"{TWO_COLOCATED} --expert-model-parallel-size 2 --use-rollout-routing-replay --lr 1e-4"
    run_on_one_gpu("train.py", tmp_path, flags, model_type="qwen3_moe", tie_word_embeddings=False, **experts)
