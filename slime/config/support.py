"""Flags of THUDM/slime and Megatron that no section declares, and what becomes of each."""

from typing import Any

# Accepted at the one value that describes what the trainer does; any other value is refused.
FIXED: dict[str, Any] = {
    "--sglang-pp-size": 1,
    "--sglang-dp-size": 1,
    "--sglang-ep-size": 1,
    "--attention-dropout": 0.0,
    "--hidden-dropout": 0.0,
    "--rotary-percent": 1.0,
    "--kl-coef": 0.0,
    "--moe-layer-freq": 1,
    "--moe-aux-loss-coeff": 0,
    "--moe-router-score-function": "softmax",
    "--moe-router-dtype": "fp32",
    "--normalization": "RMSNorm",
    "--position-embedding-type": "rope",
    "--optimizer": "adam",
    "--loss-type": "policy_loss",
    "--train-backend": "megatron",
    "--ckpt-format": "torch_dist",
}

# Switches for what is always so.
ALWAYS_ON = """
    --swiglu --disable-bias-linear --use-rotary-position-embeddings --use-distributed-optimizer
    --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --overlap-cpu-optimizer-d2h-h2d --moe-grouped-gemm
""".split()

# Hints about speed or placement. They cannot change a result, so they get one notice.
HINTS = """
    --attention-backend --overlap-grad-reduce --overlap-param-gather --data-pad-size-multiplier
    --log-probs-max-tokens-per-gpu --recompute-loss-function --no-rope-fusion
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm --use-flash-attn
    --moe-token-dispatcher-type --moe-token-drop-policy --moe-permute-fusion --moe-enable-deepep
""".split()

# Known, but not built. Running without them would give another result than the one asked for.
NOT_BUILT: dict[str, list[str]] = {
    feature: flags.split()
    for feature, flags in {
        "this option for experts": "--use-routing-replay --moe-expert-capacity-factor",
        "multi-token prediction": "--mtp-num-layers --enable-mtp-training --mtp-loss-scaling-factor",
        "an interleaved pipeline": "--num-layers-per-virtual-pipeline-stage --num-virtual-stages-per-pipeline-rank",
        "float16 training": "--fp16",
        "this checkpoint option": "--start-rollout-id",
        "evaluation": """
            --eval-interval --eval-prompt-data --n-samples-per-eval-prompt --eval-max-response-len --eval-top-p
            --eval-top-k --eval-temperature --eval-input-key --eval-label-key --eval-tool-key --eval-reward-key
            --skip-eval-before-train --eval-config --eval-function-path""",
        "this rollout option": """
            --over-sampling-batch-size --partial-rollout --mask-offpolicy-in-partial-rollout --rm-url --group-rm
            --loss-mask-type --multimodal-keys --debug-train-only --debug-rollout-only --dump-details""",
        "this algorithm option": """
            --eps-clip-c --disable-compute-advantages-and-returns --normalize-advantages --gamma --lambd --value-clip
            --num-critic-only-steps --megatron-config-path --use-tis --tis-clip --tis-clip-low --use-rollout-logprobs
            --use-unbiased-kl --ref-update-interval --use-opd --opd-type --opd-kl-coef --opd-teacher-load --use-opsm
            --opsm-delta --keep-old-actor""",
        "this plugin hook": """
            --custom-config-path --rollout-function-path --data-source-path --dynamic-sampling-filter-path
            --buffer-filter-path --rollout-sample-hook-path --rollout-sample-filter-path
            --rollout-all-samples-process-path --custom-reward-post-process-path
            --custom-convert-samples-to-train-data-path --custom-rollout-log-function-path
            --custom-eval-rollout-log-function-path --custom-loss-function-path --custom-advantage-function-path
            --rollout-data-postprocess-path --custom-tis-function-path --custom-pg-loss-reducer-function-path
            --custom-model-provider-path --custom-megatron-before-log-prob-hook-path
            --custom-update-weight-post-write-path""",
        "this logging option": """
            --use-wandb --wandb-project --wandb-group --wandb-key --wandb-team --wandb-host --wandb-mode --wandb-dir
            --disable-wandb-random-suffix --use-tensorboard --tb-project-name --tb-experiment-name --log-passrate
            --log-multi-turn --ci-test""",
        "a mix of different engines": "--sglang-config --sglang-enable-dp-attention",
        "a quantized engine": "--sglang-quantization",
    }.items()
}

# Options of SGLang's server that the library sets, and what to use instead.
OWNED_SGLANG_OPTIONS = {
    "model_path": "use --hf-checkpoint",
    "dtype": "use --fp32 or --bf16",
    "random_seed": "use --seed",
    "tp_size": "use --rollout-num-gpus-per-engine",
    "enable_return_routed_experts": "use --use-rollout-routing-replay",
    "enable_memory_saver": "use --offload-rollout",
    "enable_weights_cpu_backup": "each sync sends the weights anew, so a backup would only fill the host",
    **dict.fromkeys(
        ["host", "port", "base_gpu_id", "device", "nnodes", "node_rank", "custom_weight_loader"], "leave it out"
    ),
}
