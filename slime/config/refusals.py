"""Flags of THUDM/slime and Megatron that would change a run but are not built, and what to do instead."""

from typing import NamedTuple


class Refusal(NamedTuple):
    flags: str
    feature: str
    instead: str
    # As a key of --custom-config-path it reaches plugins, with a notice: a plugin may own such a name.
    is_left_to_plugins: bool = False


REFUSALS = [
    Refusal("--fp16", "float16 training", "Use --bf16, which needs no loss scale."),
    Refusal(
        """--megatron-deepgemm-forward-layers --megatron-deepgemm-forward-modules --megatron-deepgemm-moe-forward-layers
        --megatron-deepgemm-moe-forward-modules""",
        "training with DeepGEMM",
        "--use-tis corrects for the gap between the engine's kernels and the trainer's.",
        True,
    ),
    Refusal(
        "--moe-expert-capacity-factor",
        "dropping the tokens of a full expert",
        "--moe-aux-loss-coeff evens out the experts' load.",
    ),
    Refusal(
        "--num-layers-per-virtual-pipeline-stage --num-virtual-stages-per-pipeline-rank",
        "an interleaved pipeline",
        "A lower --max-tokens-per-gpu makes more micro-batches, and so a smaller bubble.",
    ),
    Refusal("--freeze-indexer", "sparse attention with an indexer", "--freeze-params-name-list freezes other weights."),
    Refusal("--release-train", "ending the trainers between rounds", "--offload-train frees their GPU memory."),
    Refusal(
        "--lora-train-only",
        "sampling from the base model while adapters train",
        "Leave it out, and the engines get the merged weights.",
    ),
    Refusal(
        "--keep-old-actor",
        "a copy of the weights that sampled",
        "--use-rollout-logprobs takes their log-probs from the engines, and needs no memory.",
    ),
    Refusal("--use-rollout-entropy", "the entropy of the old policy", "Each step logs train/entropy_loss."),
    Refusal(
        "--use-stateless-adam --reset-optimizer-states",
        "forgetting Adam's moments during a run",
        "--adam-beta1 0 --adam-beta2 0 gives steps without history, and --no-load-optim resumes without it.",
    ),
    Refusal(
        "--opd-teacher-ckpt-step",
        "choosing a teacher's round",
        "Export that round with `slime convert-torch-dist-to-hf`, and give it as --opd-teacher-load.",
    ),
    Refusal(
        "--deterministic-mode",
        "a mode that forces deterministic kernels",
        "A run on the CPU repeats exactly. On GPUs, --load-debug-rollout-data repeats a run's samples.",
        True,
    ),
    Refusal(
        "--no-check-for-nan-in-loss-and-grad",
        "training on after a NaN gradient",
        "The run stops before that step. Resume it with --load, and a lower --lr or --advantage-clip.",
        True,
    ),
    Refusal(
        "--prefill-num-servers --sglang-disaggregation-mode",
        "prefill and decode disaggregation",
        "--sglang-chunked-prefill-size bounds how long a prefill holds up decoding.",
    ),
    Refusal(
        "--update-weight-delta-checksum --update-weight-delta-encoding --update-weight-local-checkpoint-dir",
        "the delta mode of the weight sync",
        "--update-weight-transport disk syncs whole weights through files.",
        True,
    ),
    Refusal("--rollout-buffer-url", "a rollout buffer server", "Fetch its samples in --rollout-function-path."),
    Refusal(
        "--fetch-trajectory-retry-times --min-batch-collection-ratio --rollout-task-type",
        "a rollout buffer server",
        "Give your own rollout function this setting with --custom-config-path.",
        True,
    ),
    Refusal(
        "--disable-rollout-global-dataset",
        "a switch for running without prompts",
        "Leave --prompt-data out, and make the prompts in --data-source-path or --rollout-function-path.",
    ),
    Refusal("--http-proxy", "calling the engines through a proxy", "Give the proxy to your plugin's own HTTP client."),
    Refusal(
        "--eval-min-new-tokens",
        "a least length of a response",
        "Set SGLang's min_new_tokens in the sampling_params of --custom-generate-function-path.",
    ),
    Refusal(
        "--load-forge-rollout-data --load-debug-rollout-data-subsample",
        "replaying a part of a dump, or a dump beside running engines",
        "--load-debug-rollout-data replays whole dumps, without engines.",
    ),
    Refusal("--save-debug-train-data", "a dump of the batches alone", "--dump-details writes them too."),
    Refusal(
        "--log-correct-samples",
        "a log of the correct samples alone",
        "Compute it in --custom-rollout-log-function-path.",
    ),
    Refusal("--wandb-always-use-train-step", "one axis for all metrics", "Choose train/step as a chart's axis in W&B."),
    Refusal(
        "--profile-target",
        "a switch for the profiler",
        "perf/* times each phase. Start torch.profiler in --custom-megatron-before-train-step-hook-path.",
    ),
    Refusal(
        "--record-memory-history",
        "recording the allocator's history",
        "memory.jsonl has each phase's memory. Start torch's recorder in --custom-megatron-init-path.",
    ),
    Refusal(
        "--memory-recorder --memory-snapshot-dir --memory-snapshot-num-steps",
        "recording the allocator's history",
        "memory.jsonl has each phase's memory. Start torch's recorder in --custom-megatron-init-path.",
        True,
    ),
    Refusal(
        """--ci-disable-kl-checker --ci-load-grad-norm --ci-save-grad-norm
        --ci-train-rollout-logprob-abs-diff-threshold""",
        "changing the checks of --ci-test",
        "Leave that out too, and check train/ppo_kl, train/grad_norm or the gap in metrics.jsonl.",
        True,
    ),
]
REFUSAL_OF = {flag: refusal for refusal in REFUSALS for flag in refusal.flags.split()}
