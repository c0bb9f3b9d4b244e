"""From parsed flags to a whole `Config`: derived values, and the rules that span several flags."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from slime.config.flags import ParsedFlags, parse_flags
from slime.config.hardware import gpu_sizes
from slime.config.section import Section, flag_name
from slime.config.sections import SECTION_OF, SECTIONS, Config
from slime.core.errors import UsageError

# A flag on the left would be ignored without the one on the right.
_NEEDS = {
    "save_interval": "save",
    "no_save_optim": "save",
    "no_load_optim": "load",
    "kl_loss_coef": "use_kl_loss",
    "use_dynamic_batch_size": "max_tokens_per_gpu",
    "max_tokens_per_gpu": "use_dynamic_batch_size",
    "apply_chat_template_kwargs": "apply_chat_template",
    "recompute_method": "recompute_granularity",
    "recompute_num_layers": "recompute_granularity",
    "exp_avg_dtype": "use_precision_aware_optimizer",
    "exp_avg_sq_dtype": "use_precision_aware_optimizer",
    "sglang_speculative_algorithm": "sglang_speculative_draft_model_path",
    "sglang_speculative_draft_model_path": "sglang_speculative_algorithm",
    "sglang_speculative_num_steps": "sglang_speculative_algorithm",
    "sglang_speculative_eagle_topk": "sglang_speculative_algorithm",
    "sglang_speculative_num_draft_tokens": "sglang_speculative_algorithm",
}
_EXCLUSIVE = [("fp32", "bf16"), ("lr_warmup_iters", "lr_warmup_fraction")]


def parse_config(argv: Sequence[str], gpu_count: int | None = None) -> Config:
    """`gpu_count` is that of the machine the job is for; by default, this one. Opens no path."""
    gpu_count = len(gpu_sizes()) if gpu_count is None else gpu_count
    parsed = parse_flags(argv)
    config = Config(
        **validate_sections(parsed.values),
        device="cuda" if gpu_count else "cpu",
        sglang_options=parsed.sglang_options,
        inert=parsed.inert,
        notices=(),
    )
    _check_pairs(config, given=set(parsed.values))
    config = config.updated(**_cluster_values(config, gpu_count), **_batch_values(config), **_other_values(config))
    _check_derived(config)
    return config.model_copy(update={"notices": tuple(_notices(config, parsed))})


def validate_sections(values: dict[str, Any]) -> dict[str, Any]:
    sections: dict[str, Section] = {}
    problems = []
    for name, section in SECTIONS.items():
        try:
            sections[name] = section(**{key: value for key, value in values.items() if SECTION_OF[key] == name})
        except ValidationError as error:
            problems += [
                f"{flag_name(str(item['loc'][0]))} {item['input']} is not supported: {item['msg'].lower()}."
                for item in error.errors()
            ]
    if problems:
        raise UsageError("\n".join(problems))
    return sections


def check_trainable(config: Config) -> None:
    """What a run needs beyond what a plan needs."""
    if not config.checkpoint.hf_checkpoint:
        raise UsageError("--hf-checkpoint is missing. Name the model's folder, or its name on the hub.")
    if not (config.rollout.num_rollout or config.rollout.num_epoch):
        raise UsageError("Say how long to train, with --num-rollout or --num-epoch.")
    if config.rollout.load_debug_rollout_data:
        if not config.rollout.num_rollout:
            raise UsageError("--load-debug-rollout-data needs --num-rollout, the number of dumps to train on.")
    elif not config.data.prompt_data:
        raise UsageError("--prompt-data is missing. Name a file of prompts.")


def _check_pairs(config: Config, given: set[str]) -> None:
    args = vars(config.flat())
    for name, needed in _NEEDS.items():
        if name in given and args[name] and not args[needed]:
            raise UsageError(f"{flag_name(name)} needs {flag_name(needed)}. Add that, or leave it out.")
    for first, second in _EXCLUSIVE:
        if args[first] and args[second]:
            raise UsageError(f"{flag_name(first)} and {flag_name(second)} exclude each other. Keep one.")


def _cluster_values(config: Config, gpu_count: int) -> dict[str, Any]:
    cluster = config.cluster
    per_node = cluster.actor_num_gpus_per_node or min(gpu_count, 8) or 1
    engines = cluster.rollout_num_gpus
    if config.rollout.load_debug_rollout_data:
        engines = 0
    elif engines is None and cluster.colocate:
        engines = cluster.actor_num_nodes * per_node
    elif engines is None and not gpu_count:
        engines = 1
    elif not engines:
        raise UsageError("The engines have no GPUs. Add --colocate to share the trainers', or --rollout-num-gpus N.")
    offload = (cluster.colocate or cluster.offload) and engines > 0
    return {
        "actor_num_gpus_per_node": per_node,
        "rollout_num_gpus": engines,
        "offload_train": offload if cluster.offload_train is None else cluster.offload_train,
        "offload_rollout": offload if cluster.offload_rollout is None else cluster.offload_rollout,
    }


def _batch_values(config: Config) -> dict[str, Any]:
    if config.rollout.rollout_batch_size is None:
        raise UsageError("--rollout-batch-size is missing. Say how many prompts a round takes.")
    samples = config.rollout.samples_per_round
    size, steps = config.training.global_batch_size, config.training.num_steps_per_rollout
    round_text = f"a round has {samples} responses (--rollout-batch-size x --n-samples-per-prompt)"
    if steps and size and size != samples // steps:
        raise UsageError(
            f"--global-batch-size {size} disagrees with --num-steps-per-rollout {steps}: {round_text}. Give only one."
        )
    size = size or samples // (steps or 1)
    if not 1 <= size <= samples:
        culprit = "--num-steps-per-rollout" if steps else "--global-batch-size"
        raise UsageError(f"{culprit} is too large: {round_text}. Make it at most {samples}.")
    return {"global_batch_size": size, "num_steps_per_rollout": samples // size}


def _other_values(config: Config) -> dict[str, Any]:
    algorithm, data, engine = config.algorithm, config.data, config.engine
    # Most CPUs emulate bfloat16, many times slower than they compute in float32.
    fp32 = bool(config.training.fp32 or (config.device == "cpu" and not config.training.bf16))
    context = data.rollout_max_context_len
    return {
        "fp32": fp32,
        "bf16": not fp32,
        "ref_load": config.checkpoint.ref_load or config.checkpoint.hf_checkpoint,
        "rollout_max_prompt_len": data.rollout_max_prompt_len or (context - 1 if context else None),
        "eps_clip_high": algorithm.eps_clip if algorithm.eps_clip_high is None else algorithm.eps_clip_high,
        "grpo_std_normalization": algorithm.grpo_std_normalization and config.rollout.n_samples_per_prompt > 1,
        "rollout_engine": engine.rollout_engine or ("sglang" if config.device == "cuda" else "embedded"),
        "sglang_speculative_num_draft_tokens": (
            engine.sglang_speculative_num_draft_tokens or engine.sglang_speculative_num_steps + 1
        ),
    }


def _check_derived(config: Config) -> None:
    cluster, training, engine, rollout = config.cluster, config.training, config.engine, config.rollout
    trainers, size = cluster.trainer_count, training.global_batch_size
    if size < trainers:
        raise UsageError(f"A step of {size} responses cannot feed {trainers} trainers. Raise --global-batch-size.")
    if not training.use_dynamic_batch_size and -(-size // training.micro_batch_size) % trainers:
        raise UsageError(
            f"A step of {size} responses in micro-batches of {training.micro_batch_size} does not divide among "
            f"{trainers} trainers. Change --global-batch-size, or add --use-dynamic-batch-size."
        )
    if cluster.colocate and cluster.rollout_num_gpus > trainers:
        raise UsageError(f"With --colocate, --rollout-num-gpus can be at most the number of trainers, {trainers}.")
    if not cluster.colocate and cluster.rollout_num_gpus and cluster.actor_num_nodes > 1:
        raise UsageError("Engines with GPUs of their own must share one node with the trainers. Add --colocate.")
    if rollout.rollout_top_k == 0:
        raise UsageError("--rollout-top-k 0 would leave no token. Use -1 to keep all.")
    if config.optimizer.min_lr > config.optimizer.lr:
        raise UsageError("--min-lr is above --lr. Lower it.")
    if rollout.save_debug_rollout_data and "{rollout_id}" not in rollout.save_debug_rollout_data:
        raise UsageError("--save-debug-rollout-data needs {rollout_id} in its path, or each dump replaces the last.")
    if engine.sglang_speculative_algorithm:
        _check_speculation(config)
    if engine.rollout_engine == "embedded" and config.device == "cuda":
        raise UsageError("The embedded engine runs on the CPU only. Hide the GPUs with CUDA_VISIBLE_DEVICES=''.")


def _check_speculation(config: Config) -> None:
    engine = config.engine
    chain = engine.sglang_speculative_eagle_topk == 1
    if engine.rollout_engine == "sglang" and config.device == "cpu":
        raise UsageError("SGLang cannot speculate without a GPU. Use --rollout-engine embedded.")
    if engine.rollout_engine == "embedded" and not chain:
        raise UsageError("The embedded engine drafts a chain, not a tree. Use --sglang-speculative-eagle-topk 1.")
    if chain and engine.sglang_speculative_num_draft_tokens != engine.sglang_speculative_num_steps + 1:
        raise UsageError(
            "With --sglang-speculative-eagle-topk 1, --sglang-speculative-num-draft-tokens must be "
            f"--sglang-speculative-num-steps + 1 = {engine.sglang_speculative_num_steps + 1}."
        )


def _notices(config: Config, parsed: ParsedFlags) -> list[str]:
    notices = []
    idle = list(parsed.hints)
    if config.engine.rollout_engine == "embedded":
        idle += [flag_name(f"sglang_{name}") for name in config.sglang_options]
    if config.device == "cpu":
        gpu_only = ("sglang_mem_fraction_static", "max_gpu_memory_gib")
        idle += [flag_name(name) for name in gpu_only if name in parsed.values]
    if config.training.use_dynamic_batch_size and "micro_batch_size" in parsed.values:
        idle.append("--micro-batch-size")
    if config.rollout.num_rollout and config.rollout.num_epoch:
        idle.append("--num-epoch")
    if idle:
        notices.append(f"These flags have no effect in this run: {', '.join(idle)}.")
    if left_over := config.rollout.samples_per_round % config.training.global_batch_size:
        notices.append(f"The last {left_over} responses of each round fill no step, and are not trained on.")
    if config.rollout.n_samples_per_prompt == 1 and config.algorithm.rewards_normalization:
        notices.append("With --n-samples-per-prompt 1 every advantage is zero. Sample more responses per prompt.")
    if config.rollout.rollout_top_p < 1 or config.rollout.rollout_top_k > 0:
        notices.append("Log-probs are those of the whole vocabulary, though top-p or top-k narrows the sampling.")
    return notices
