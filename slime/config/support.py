"""Flags of THUDM/slime and Megatron that no section declares, and what becomes of each."""

from typing import Any

# Accepted at the one value that describes what the trainer does; any other value is refused.
FIXED: dict[str, Any] = {
    "--sglang-pp-size": 1,
    "--sglang-dp-size": 1,
    "--sglang-tokenizer-worker-num": 1,  # further workers would serve without the admin key
    "--attention-dropout": 0.0,
    "--hidden-dropout": 0.0,
    "--moe-layer-freq": 1,
    "--moe-aux-loss-coeff": 0,
    "--moe-router-score-function": "softmax",
    "--moe-router-dtype": "fp32",
    "--normalization": "RMSNorm",
    "--position-embedding-type": "rope",
    "--optimizer": "adam",
    "--train-backend": "megatron",
    "--ckpt-format": "torch_dist",
}

# What plugins read of `args` that no flag sets.
ATTRIBUTES: dict[str, Any] = {"rollout_global_dataset": True, "multimodal_keys": None, "qkv_format": "thd"}

# Each use adds to a list.
REPEATABLE = ["--rollout-sample-hook-path"]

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
    --custom-update-weight-post-write-path --balance-by-flops
    --use-gated-attention --qwen-gdn-backend
""".split()

# Known, but not built. Running without them would give another result than the one asked for.
NOT_BUILT: dict[str, list[str]] = {
    feature: flags.split()
    for feature, flags in {
        "this option for experts": "--use-routing-replay --moe-expert-capacity-factor",
        "multi-token prediction": "--mtp-num-layers --enable-mtp-training --mtp-loss-scaling-factor",
        "an interleaved pipeline": "--num-layers-per-virtual-pipeline-stage --num-virtual-stages-per-pipeline-rank",
        "float16 training": "--fp16",
        "this evaluation option": "--eval-max-prompt-len --eval-min-new-tokens --eval-max-context-len",
        "multimodal training": "--multimodal-keys",
        "this model option": "--model-name --freeze-indexer --allgather-cp --release-train",
        "this algorithm option": """
            --use-opsm --opsm-delta --keep-old-actor --get-mismatch-metrics --use-rollout-entropy --use-stateless-adam
            --reset-optimizer-states --only-train-params-name-list --freeze-params-name-list --opd-teacher-ckpt-step""",
        "a sync through files": "--update-weight-mode --update-weight-transport --update-weight-disk-dir",
        "this rollout option": """
            --prefill-num-servers --rollout-external-engine-addrs --rollout-buffer-url --disable-rollout-global-dataset
            --use-distributed-post --http-proxy --load-forge-rollout-data""",
        "this logging option": """
            --log-reward-category --log-correct-samples --wandb-always-use-train-step --wandb-run-id
            --save-debug-train-data --load-debug-rollout-data-subsample --profile-target --record-memory-history""",
        "a mix of different engines": "--sglang-config",
        "data parallelism within an engine": "--sglang-enable-dp-attention --sglang-enable-dp-lm-head",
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
    "trust_remote_code": "use --trust-remote-code",
    **dict.fromkeys(["api_key", "admin_api_key"], "each engine gets a random key"),
    "enable_memory_saver": "use --offload-rollout",
    "enable_weights_cpu_backup": "each sync sends the weights anew, so a backup would only fill the host",
    **dict.fromkeys(
        ["host", "port", "base_gpu_id", "device", "nnodes", "node_rank", "custom_weight_loader"], "leave it out"
    ),
}
