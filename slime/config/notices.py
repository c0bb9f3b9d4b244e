"""Notices about flags that are accepted but have no effect, or not the expected one."""

from collections.abc import Iterator

from slime.config import support
from slime.config.flags import FLAGS, ParsedFlags
from slime.config.section import flag_name
from slime.config.sections import (
    AlgorithmConfig,
    Config,
    EngineConfig,
    EvalConfig,
    FaultConfig,
    LoggingConfig,
    OptimizerConfig,
    ParallelConfig,
    RouterConfig,
    TrainerPluginConfig,
    TuningConfig,
)
from slime.config.sections.rollout import SFT

_OF_EVALUATION = (*EvalConfig.model_fields, "eval_function_path", "custom_eval_rollout_log_function_path")
_OF_CLIPPING = ["eps_clip", "eps_clip_high", "eps_clip_c", "use_opsm"]
_OF_POLICY_LOSS = [*_OF_CLIPPING, "entropy_coef", "kl_loss_coef", "use_unbiased_kl"]
_OF_CORRECTIONS = ["use_tis", "custom_tis_function_path", "custom_pg_loss_reducer_function_path"]
_OF_NORMALIZATION = ["rewards_normalization", "grpo_std_normalization"]
_OF_SAMPLING = """rollout_max_response_len rollout_top_p rollout_top_k rollout_stop rollout_stop_token_ids
    rollout_skip_special_tokens""".split()
_OF_ENGINES = """rollout_num_gpus rollout_num_gpus_per_engine num_gpus_per_node offload offload_rollout
    sglang_config rollout_external_engine_addrs
    update_weight_transport update_weight_buffer_size update_weights_interval check_weight_update_equal""".split()
_OF_DP_ATTENTION = ["sglang_enable_dp_attention", "sglang_enable_dp_lm_head"]
_OF_ENGINE_SHARDING = ["sglang_dp_size", "sglang_ep_size", "sglang_moe_dense_tp_size"]
_OF_FILES = ["update_weight_disk_dir", "update_weight_disk_keep_files", "custom_update_weight_post_write_path"]
_OF_OWN_ENGINES = (
    """rollout_num_gpus rollout_num_gpus_per_engine sglang_mem_fraction_static sglang_max_total_tokens
    sglang_max_running_requests""".split()
    + _OF_DP_ATTENTION
    + _OF_ENGINE_SHARDING
)
_OF_STEPS = """use_dynamic_batch_size max_tokens_per_gpu micro_batch_size balance_data recompute_granularity
    log_probs_chunk_size ci_test""".split()
_OF_LOSSES = [
    name
    for name in AlgorithmConfig.model_fields
    if name not in (*_OF_NORMALIZATION, "advantage_estimator", "reward_clip", "mask_truncated", "loss_type")
]


def notices_of(config: Config, parsed: ParsedFlags) -> list[str]:
    algorithm, rollout, notices = config.algorithm, config.rollout, list(parsed.notices)
    given = {*parsed.values, *(f"sglang_{name}" for name in config.sglang_options)}
    given |= {f"router_{name}" for name in config.router_options}
    if idle := [*parsed.hints, *(_spelling(name) for name in dict.fromkeys(_unread(config)) if name in given)]:
        notices.append(f"These flags have no effect in this run: {', '.join(idle)}.")
    notices += _evaluation_notices(config, given)
    if config.memory.auto_layout and config.run.dry_run:
        notices.append("--dry-run opens no model, so the layout is not chosen yet. `slime plan --search` shows it.")
    if left_over := rollout.samples_per_round % config.training.global_batch_size:
        notices.append(f"The last {left_over} responses of each round fill no step, and are not trained on.")
    is_taught = algorithm.use_opd or algorithm.loss_type == "sft_loss"
    if rollout.n_samples_per_prompt == 1 and algorithm.subtracts_group_mean and not is_taught:
        notices.append("With --n-samples-per-prompt 1 every advantage is zero. Sample more responses per prompt.")
    is_corrected = algorithm.use_tis or algorithm.use_rollout_logprobs or algorithm.loss_type != "policy_loss"
    if rollout.max_staleness and not (is_corrected or rollout.debug_rollout_only):
        notices.append(
            f"--max-staleness {rollout.max_staleness} trains on tokens that older weights sampled, and nothing "
            "corrects for that. Add --use-tis."
        )
    if config.precision.fp8_format == "hybrid":
        notices.append("--fp8-format hybrid selects e4m3: with a scale for each block, gradients need no wider range.")
    if config.precision.fp8_format and config.precision.fp8_recipe != "blockwise":
        notices.append(f"--fp8-recipe {config.precision.fp8_recipe} selects blockwise, which is how the engines round.")
    cache_dtype = "".join(config.sglang_options.get("kv_cache_dtype", []))
    if "fp4" in cache_dtype or cache_dtype == "mxfp8":
        notices.append(f"The plan counts a KV cache in {cache_dtype} at the model's dtype. Add --memory-guard warn.")
    if rollout.rollout_top_p < 1 or rollout.rollout_top_k > 0:
        notices.append("Log-probs are those of the whole vocabulary, though top-p or top-k narrows the sampling.")
    asked, steps = parsed.values.get("num_steps_per_rollout"), config.training.num_steps_per_rollout
    if asked and int(asked) != steps:
        notices.append(
            f"--num-steps-per-rollout {asked} does not divide a round's {rollout.samples_per_round} responses. Steps "
            f"have equal sizes, so a round has {steps} steps of {config.training.global_batch_size}."
        )
    return [*notices, *_loss_notices(config, given), *_engine_notices(config, given)]


def _engine_notices(config: Config, given: set[str]) -> Iterator[str]:
    cluster, saves = config.cluster, config.checkpoint.save_interval
    keeps_weights = not cluster.colocate or config.device == "cpu"
    if cluster.offload_train and keeps_weights and given & {"offload", "offload_train"}:
        yield "--offload-train frees only the gradients here. Weights are offloaded only with --colocate on a GPU."
    if config.is_async and saves and saves % (syncs := cluster.update_weights_interval):
        yield f"Each save also syncs, and --save-interval {saves} is no multiple of --update-weights-interval {syncs}."
    if config.engine.rollout_engine != "sglang" or not cluster.rollout_num_gpus:
        return
    for names, remark in [
        (support.SGLANG_OPTIONS_THAT_CHANGE_SAMPLES, "can make the samples differ from the trainer's policy"),
        (support.SGLANG_OPTIONS_OUTSIDE_THE_PLAN, "not counted in the memory plan"),
    ]:
        if flags := [flag_name(f"sglang_{name}") for name in names if name in config.sglang_options]:
            yield f"{', '.join(flags)}: passed to SGLang, but {remark}."


def _loss_notices(config: Config, given: set[str]) -> Iterator[str]:
    algorithm, temperature = config.algorithm, config.rollout.rollout_temperature
    is_policy_loss = algorithm.loss_type == "policy_loss"
    if is_policy_loss and algorithm.kl_loss_coef and algorithm.kl_loss_type == "k1" and not algorithm.use_unbiased_kl:
        yield (
            "The gradient of --kl-loss-type k1, the default, does not depend on the reference, so this KL loss does "
            "not pull towards it. Use --kl-loss-type low_var_kl or k2, or add --use-unbiased-kl."
        )
    if is_policy_loss and algorithm.use_kl_loss and not algorithm.kl_loss_coef:
        yield "With --kl-loss-coef 0, --use-kl-loss keeps a reference model only to log train/kl_loss."
    if algorithm.loss_type == "custom_loss" and (names := [n for n in _OF_POLICY_LOSS + _OF_CORRECTIONS if n in given]):
        yield f"{', '.join(map(flag_name, names))}: no effect with --loss-type custom_loss, unless that reads them."
    if config.run.ci_test and not is_policy_loss:
        yield f"With --loss-type {algorithm.loss_type}, --ci-test checks only that the loss is finite."
    if config.has_untempered_teacher:
        yield (
            f"A served teacher scores at temperature 1, whatever --rollout-temperature {temperature:g} says. The KL "
            "from it takes the student at 1 too, which costs one more forward pass."
        )
    if config.tuning.uses_lora and "lr" not in given and config.rollout.num_rollout != 0:
        yield f"The default --lr {config.optimizer.lr:g} is for full training. LoRA needs about ten times that."
    if config.loss_temperature != temperature:
        yield f"--rollout-temperature {temperature:g} applies only to sampling. The SFT loss is taken at temperature 1."


def _spelling(name: str) -> str:
    """Return the flag that sets a field. A switch that turns a field off is not named after it."""
    return next((spelling for spelling, flag in FLAGS.items() if flag.field_name == name), flag_name(name))


def _evaluation_notices(config: Config, given: set[str]) -> list[str]:
    flags = config.eval
    if not flags.eval_interval:
        idle = ", ".join(flag_name(name) for name in _OF_EVALUATION if name in given)
        return [f"{idle}: no effect without --eval-interval."] if idle else []
    if config.rollout.debug_train_only:
        return ["Nothing is evaluated, since this run starts no engines."]
    return ["--eval-config replaces --eval-prompt-data."] if flags.eval_config and flags.eval_prompt_data else []


def _unread(config: Config) -> Iterator[str]:
    """Yield the options that have no effect in this run."""
    algorithm, cluster, optimizer, reward = config.algorithm, config.cluster, config.optimizer, config.reward
    rollout, plugins = config.rollout, config.rollout_plugins
    of_engines = [name for name in config.sglang_options if name != "context_length"]
    is_constant = optimizer.lr_decay_style == config.for_critic().optimizer.lr_decay_style == "constant"
    is_on_policy = config.training.num_steps_per_rollout == 1 and not algorithm.use_rollout_logprobs  # so ratios are 1
    trains_nothing = rollout.debug_rollout_only or rollout.num_rollout == 0
    is_embedded = config.engine.rollout_engine == "embedded"
    overlaps = config.is_async or config.generates_while_training
    has_layout = not config.memory.auto_layout
    for is_idle, names in [
        (is_embedded, [*(f"sglang_{name}" for name in of_engines), *_OF_DP_ATTENTION, *_OF_ENGINE_SHARDING]),
        (not cluster.syncs_through_files or rollout.debug_rollout_only or rollout.debug_train_only, _OF_FILES),
        (cluster.is_external, [*_OF_OWN_ENGINES, *(f"sglang_{name}" for name in of_engines)]),
        (config.engine.sglang_dp_size == 1, _OF_DP_ATTENTION),
        (config.device == "cpu", ["sglang_mem_fraction_static", "max_gpu_memory_gib"]),
        (config.training.use_dynamic_batch_size, ["micro_batch_size"]),
        (True, ["loss_mask_type"]),
        (config.rollout.num_rollout is not None, ["num_epoch"]),
        (not config.faults.use_fault_tolerance, [name for name in FaultConfig.model_fields if "health" in name]),
        (not (config.faults.use_fault_tolerance and config.checkpoint.save), ["max_restarts"]),
        (not config.checkpoint.save, ["preemption_grace_seconds"]),
        (config.faults.on_sample_error == "stop", ["max_sample_retries"]),
        (config.faults.on_sample_error != "drop", ["max_dropped_ratio"]),
        (not overlaps and cluster.update_weights_interval > 1, ["update_weights_interval"]),
        (config.is_continuous, ["partial_rollout", "mask_offpolicy_in_partial_rollout"]),
        (not config.is_continuous, ["max_staleness"]),
        (
            cluster.engine_count < 2 and not config.router.sglang_router_ip,
            [*RouterConfig.model_fields, *(f"router_{name}" for name in config.router_options)],
        ),
        (not config.logging.use_wandb, [name for name in LoggingConfig.model_fields if name.startswith("wandb")]),
        (not config.logging.use_tensorboard, ["tb_project_name", "tb_experiment_name"]),
        (config.rollout.debug_rollout_only, ["save", "load", "ref_load", "offload_rollout"]),
        (config.rollout.num_rollout == 0, ["save"]),
        (not algorithm.has_critic, ["lambd", "value_clip", "num_critic_only_steps"]),
        (algorithm.advantage_estimator not in ("ppo", "reinforce_plus_plus"), ["gamma"]),
        (algorithm.advantage_estimator == "cispo", ["eps_clip_c"]),
        (not (algorithm.use_tis or algorithm.get_mismatch_metrics), ["tis_clip", "tis_clip_low"]),
        (not algorithm.use_opsm, ["opsm_delta"]),
        (not algorithm.use_opd, ["opd_kl_coef"]),
        (not algorithm.has_reference, ["ref_update_interval"]),
        (algorithm.loss_type == "sft_loss", [*_OF_POLICY_LOSS, "use_kl_loss", "reward_clip", *_OF_NORMALIZATION]),
        (algorithm.loss_type == "policy_loss" and is_on_policy, _OF_CLIPPING),
        (config.training.num_steps_per_rollout == 1, ["value_clip", "use_routing_replay"]),
        (not algorithm.has_reference, ["kl_loss_type"]),
        (algorithm.advantage_estimator in ("ppo", "reinforce_plus_plus"), _OF_NORMALIZATION),
        (plugins.custom_reward_post_process_path, _OF_NORMALIZATION),
        (algorithm.advantage_estimator == "reinforce_plus_plus_baseline", ["grpo_std_normalization"]),
        (not algorithm.rewards_normalization, ["grpo_std_normalization"]),
        (is_constant, ["min_lr"]),
        (is_constant and not optimizer.lr_warmup_fraction, ["lr_decay_iters"]),
        (optimizer.exp_avg_dtype == optimizer.exp_avg_sq_dtype == "fp32", ["use_precision_aware_optimizer"]),
        (config.training.fp32, ["dither_master_weights"]),
        (has_layout and config.parallel.tensor_model_parallel_size == 1, ["sequence_parallel"]),
        (has_layout and config.data_parallel_size == 1, ["balance_data"]),
        (config.device == "cpu", ["fused_kernels"]),
        (cluster.colocate, ["num_gpus_per_node"]),
        (not config.checkpoint.load, ["ckpt_step"]),
        (not config.data.rollout_shuffle, ["rollout_seed"]),
        (not config.data.prompt_options, ["prompt_weights"]),
        (config.is_async and config.eval.eval_interval, ["skip_eval_before_train"]),
        (config.eval.eval_interval and config.eval.eval_temperature == 0, ["eval_top_p", "eval_top_k"]),
        (reward.rm_type and "remote_rm" not in reward.rm_type and not reward.custom_rm_path, ["rm_url"]),
        (plugins.rollout_function_path == SFT and not config.evaluates, [*_OF_SAMPLING, "mask_truncated"]),
        (rollout.load_debug_rollout_data, [*_OF_SAMPLING, "prompt_data", "rollout_shuffle", "rm_type"]),
        (rollout.debug_train_only, [*_OF_ENGINES, *(f"sglang_{name}" for name in of_engines)]),
        (rollout.debug_train_only and not config.draft.train_draft, EngineConfig.model_fields),
        (trains_nothing, [*OptimizerConfig.model_fields, *_OF_LOSSES, *_OF_STEPS]),
        (rollout.debug_rollout_only, [*ParallelConfig.model_fields, *TrainerPluginConfig.model_fields]),
        (rollout.debug_rollout_only, TuningConfig.model_fields),
        (rollout.debug_train_only and not config.checkpoint.save_hf, ["rollout_fp8"]),
        (trains_nothing, ["fp8_format", "fp8_forward", "fp8_recipe"]),
        (not config.precision.fp8_format, ["fp8_forward", "fp8_recipe"]),
        (rollout.debug_rollout_only, ["train_env_vars", "offload_train", "check_weight_update_equal"]),
    ]:
        if is_idle:
            yield from names
