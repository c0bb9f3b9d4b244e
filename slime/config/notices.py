"""Notices about flags that are accepted but have no effect, or not the expected one."""

from collections.abc import Iterator

from slime.config.flags import FLAGS, ParsedFlags
from slime.config.section import flag_name
from slime.config.sections import Config, EvalConfig, FaultConfig, LoggingConfig, RouterConfig

_OF_EVALUATION = (*EvalConfig.model_fields, "eval_function_path", "custom_eval_rollout_log_function_path")


def notices_of(config: Config, parsed: ParsedFlags) -> list[str]:
    algorithm, rollout, notices = config.algorithm, config.rollout, []
    given = {*parsed.values, *(f"sglang_{name}" for name in config.sglang_options)}
    given |= {f"router_{name}" for name in config.router_options}
    if idle := [*parsed.hints, *(_spelling(name) for name in dict.fromkeys(_unread(config)) if name in given)]:
        notices.append(f"These flags have no effect in this run: {', '.join(idle)}.")
    notices += _evaluation_notices(config, given)
    if left_over := rollout.samples_per_round % config.training.global_batch_size:
        notices.append(f"The last {left_over} responses of each round fill no step, and are not trained on.")
    is_taught = algorithm.use_opd or algorithm.loss_type == "sft_loss"
    if rollout.n_samples_per_prompt == 1 and algorithm.subtracts_group_mean and not is_taught:
        notices.append("With --n-samples-per-prompt 1 every advantage is zero. Sample more responses per prompt.")
    if rollout.rollout_top_p < 1 or rollout.rollout_top_k > 0:
        notices.append("Log-probs are those of the whole vocabulary, though top-p or top-k narrows the sampling.")
    return [*notices, *_loss_notices(config)]


def _loss_notices(config: Config) -> Iterator[str]:
    algorithm, temperature = config.algorithm, config.rollout.rollout_temperature
    is_policy_loss = algorithm.loss_type == "policy_loss"
    if is_policy_loss and algorithm.kl_loss_coef and algorithm.kl_loss_type == "k1" and not algorithm.use_unbiased_kl:
        yield (
            "The gradient of --kl-loss-type k1, the default, does not depend on the reference, so this KL loss does "
            "not pull towards it. Use --kl-loss-type low_var_kl or k2, or add --use-unbiased-kl."
        )
    if config.has_untempered_teacher:
        yield (
            f"A served teacher scores at temperature 1, whatever --rollout-temperature {temperature:g} says. The KL "
            "from it takes the student at 1 too, which costs one more forward pass."
        )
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
    algorithm, cluster = config.algorithm, config.cluster
    is_embedded = config.engine.rollout_engine == "embedded"
    for is_idle, names in [
        (is_embedded, [f"sglang_{name}" for name in config.sglang_options if name != "context_length"]),
        (config.device == "cpu", ["sglang_mem_fraction_static", "max_gpu_memory_gib"]),
        (config.training.use_dynamic_batch_size, ["micro_batch_size"]),
        (True, ["loss_mask_type"]),
        (config.rollout.num_rollout is not None, ["num_epoch"]),
        (not config.faults.use_fault_tolerance, [name for name in FaultConfig.model_fields if "health" in name]),
        (not (config.faults.use_fault_tolerance and config.checkpoint.save), ["max_restarts"]),
        (not config.checkpoint.save, ["preemption_grace_seconds"]),
        (config.faults.on_sample_error == "stop", ["max_sample_retries"]),
        (config.faults.on_sample_error != "drop", ["max_dropped_ratio"]),
        (not config.is_async and cluster.update_weights_interval > 1, ["update_weights_interval"]),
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
        (not algorithm.use_tis, ["tis_clip", "tis_clip_low"]),
        (not algorithm.use_opd, ["opd_kl_coef"]),
        (not algorithm.has_reference, ["ref_update_interval"]),
        (algorithm.loss_type == "sft_loss", ["entropy_coef", "use_kl_loss", "eps_clip", "eps_clip_high"]),
    ]:
        if is_idle:
            yield from names
