"""Flags of THUDM/slime and Megatron that no section declares, and what becomes of each. See also refusals.py."""

from typing import Any

# Accepted at the one value that describes what the trainer does; any other value is refused.
FIXED: dict[str, Any] = {
    "--sglang-pp-size": 1,
    "--sglang-tokenizer-worker-num": 1,  # further workers would serve without the admin key
    "--update-weight-mode": "full",
    "--attention-dropout": 0.0,
    "--hidden-dropout": 0.0,
    "--lora-dropout": 0.0,
    "--lora-type": "canonical_lora",  # queries, keys and values each have their own adapter, as in PEFT
    "--moe-router-dtype": "fp32",
    "--normalization": "RMSNorm",
    "--position-embedding-type": "rope",
    "--optimizer": "adam",
    "--train-backend": "megatron",
    "--ckpt-format": "torch_dist",
}

# What plugins read of `args` that no flag sets.
ATTRIBUTES: dict[str, Any] = {"rollout_global_dataset": True, "qkv_format": "thd"}

# Each use adds to a list.
REPEATABLE = ["--rollout-sample-hook-path", "--config"]

# It takes a value, but a release accepted it without one, as a hint.
VALUE_IS_OPTIONAL = ["--custom-update-weight-post-write-path"]

# Switches for what is always so.
ALWAYS_ON = """
    --swiglu --disable-bias-linear --use-rotary-position-embeddings --use-distributed-optimizer
    --accumulate-allreduce-grads-in-fp32 --attention-softmax-in-fp32 --overlap-cpu-optimizer-d2h-h2d --moe-grouped-gemm
    --no-position-embedding
""".split()

# Hints about speed or placement. They cannot change a result, so they get one notice.
HINTS = """
    --distributed-backend --enable-experimental --transformer-impl --seq-length --make-vocab-size-divisible-by
    --padded-vocab-size --ref-micro-batch-size
    --attention-backend --overlap-grad-reduce --overlap-param-gather --data-pad-size-multiplier
    --log-probs-max-tokens-per-gpu --recompute-loss-function --no-rope-fusion
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm --use-flash-attn
    --moe-token-dispatcher-type --moe-token-drop-policy --moe-permute-fusion --moe-enable-deepep
    --model-name --balance-by-flops
    --use-gated-attention --qwen-gdn-backend --lora-sync-from-tensor --lora-base-cpu-backup
    --allgather-cp --use-distributed-post --eval-max-context-len
""".split()

# SGLang's second names for options that have rules here.
SGLANG_ALIASES = {
    "--sglang-data-parallel-size": "--sglang-dp-size",
    "--sglang-expert-parallel-size": "--sglang-ep-size",
    "--sglang-ep": "--sglang-ep-size",
    "--sglang-pipeline-parallel-size": "--sglang-pp-size",
    "--sglang-speculative-draft-model": "--sglang-speculative-draft-model-path",
}
# Its second names for options that the library sets. Each is accepted if it agrees with the option on the right.
SGLANG_RESTATEMENTS = {"tensor_parallel_size": "rollout_num_gpus_per_engine", "model": "hf_checkpoint"}
# Its token counts that the plan reads. They may be written as 128k or 128Ki.
SGLANG_TOKEN_COUNTS = """--sglang-context-length --sglang-chunked-prefill-size --sglang-max-prefill-tokens
    --sglang-max-total-tokens""".split()
# With these, the engines sample from something other than the trainer's model, or read another prompt.
SGLANG_OPTIONS_THAT_CHANGE_SAMPLES = """
    json_model_override_args tokenizer_path kv_cache_dtype torchao_config modelopt_quant quantize_and_serve lora_paths
    speculative_accept_threshold_single speculative_accept_threshold_acc preferred_sampling_params allow_auto_truncate
""".split()
# These move or enlarge the engines' memory in ways that the plan does not count.
SGLANG_OPTIONS_OUTSIDE_THE_PLAN = """
    cpu_offload_gb offload_group_size enable_hierarchical_cache enable_lora ep_num_redundant_experts
    gpu_id_step attn_cp_size attention_context_parallel_size moe_dp_size moe_data_parallel_size dcp_size
    decode_context_parallel_size moe_a2a_backend
""".split()

# Options of SGLang's server that the library sets, and what to use instead.
OWNED_SGLANG_OPTIONS = {
    "model_path": "use --hf-checkpoint",
    "dtype": "use --fp32 or --bf16",
    "quantization": "use --rollout-fp8",
    "random_seed": "use --seed",
    "tp_size": "use --rollout-num-gpus-per-engine",
    "enable_return_routed_experts": "use --use-rollout-routing-replay",
    "trust_remote_code": "use --trust-remote-code",
    **dict.fromkeys(["api_key", "admin_api_key"], "each engine gets a random key"),
    "enable_memory_saver": "use --offload-rollout",
    "enable_weights_cpu_backup": "each sync sends the weights anew, so a backup would only fill the host",
    **dict.fromkeys(["nnodes", "node_rank", "dist_init_addr", "nccl_init_addr"], "use --rollout-num-gpus-per-engine"),
    **dict.fromkeys(["host", "port", "base_gpu_id", "device", "custom_weight_loader"], "leave it out"),
}
