"""Builds a whole `Config` from parsed flags, with its derived values and notices."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from slime.config.config_file import expanded
from slime.config.flags import ASYNC_FLAG, parse_flags
from slime.config.hardware import gpu_sizes
from slime.config.mix import source_values
from slime.config.notices import notices_of
from slime.config.overlays import CRITIC_OPTIONS, apply_overlays
from slime.config.rules import check_rules
from slime.config.section import Section, flag_name
from slime.config.sections import SECTION_OF, SECTIONS, Config
from slime.config.sections.model import VISION_SPEC
from slime.config.sections.rollout import FULLY_ASYNC, FULLY_ASYNC_STALENESS, SFT
from slime.config.server_groups import with_server_groups
from slime.core.errors import UsageError
from slime.core.units import round_up

_USUAL_NODE_GPUS = 8
# A flag on the left would be ignored without the one on the right.
_NEEDS = {
    "save_interval": "save",
    "save_hf": "save",
    "async_save": "save",
    "keep_checkpoints": "save",
    "no_save_optim": "save",
    "ckpt_step": "load",
    "ref_ckpt_step": "ref_load",
    "sglang_router_ip": "sglang_router_port",
    "no_load_optim": "load",
    "kl_loss_coef": "use_kl_loss",
    "use_unbiased_kl": "use_kl_loss",
    "use_opd": "opd_type",
    "opd_type": "use_opd",
    "opd_teacher_load": "use_opd",
    "custom_tis_function_path": "use_tis",
    "get_mismatch_metrics": "custom_tis_function_path",
    "mask_offpolicy_in_partial_rollout": "partial_rollout",
    "group_rm": "custom_rm_path",
    "use_dynamic_batch_size": "max_tokens_per_gpu",
    "max_tokens_per_gpu": "use_dynamic_batch_size",
    "recompute_method": "recompute_granularity",
    "recompute_num_layers": "recompute_granularity",
    "exp_avg_dtype": "use_precision_aware_optimizer",
    "exp_avg_sq_dtype": "use_precision_aware_optimizer",
    "sglang_speculative_draft_model_path": "sglang_speculative_algorithm",
    "sglang_speculative_num_steps": "sglang_speculative_algorithm",
    "sglang_speculative_eagle_topk": "sglang_speculative_algorithm",
    "sglang_speculative_num_draft_tokens": "sglang_speculative_algorithm",
    "sglang_enable_dp_lm_head": "sglang_enable_dp_attention",
    "speculative_max_batch_size": "sglang_speculative_algorithm",
    "mtp_loss_scaling_factor": "enable_mtp_training",
    "draft_lr": "train_draft",
    "draft_train_interval": "train_draft",
    "draft_steps": "train_draft",
    "draft_batch_tokens": "train_draft",
    "draft_vocab_size": "train_draft",
}
_EXCLUSIVE = [
    ("fp32", "bf16"),
    ("freeze_params_name_list", "only_train_params_name_list"),
    *(("rollout_external_engine_addrs", name) for name in ("sglang_config", "colocate", "offload", "offload_rollout")),
    ("agent_function_path", "custom_generate_function_path"),
    ("lr_warmup_iters", "lr_warmup_fraction"),
    ("kl_coef", "kl_loss_coef"),
    ("use_tis", "use_rollout_logprobs"),
    ("debug_train_only", "debug_rollout_only"),
    ("auto_layout", "debug_rollout_only"),
    ("load_debug_rollout_data", "debug_rollout_only"),
]


def parse_config(argv: Sequence[str], gpu_count: int | None = None, is_async: bool = False) -> Config:
    """Parse and check a command line, opening no model or data. `gpu_count` defaults to this machine's."""
    gpu_count = len(gpu_sizes()) if gpu_count is None else gpu_count
    parsed = parse_flags(expanded(argv))
    critic = apply_overlays(parsed)
    config = Config(
        **validate_sections(parsed.values),
        device="cuda" if gpu_count else "cpu",
        is_async=is_async or parsed.is_async,
        sglang_options=parsed.sglang_options,
        router_options=parsed.router_options,
        inert=parsed.inert,
        critic_values=_critic_values(critic) if critic is not None else {},
        notices=(),
        given=frozenset(parsed.values),
        command_line=parsed.uses | ({ASYNC_FLAG: []} if is_async else {}),
    )
    config = _with_continuous_values(config.updated(**source_values(config)))
    if config.draft.train_draft and not config.engine.sglang_speculative_algorithm:
        config = config.updated(sglang_speculative_algorithm="EAGLE3")
    if config.cluster.sglang_config and not (config.rollout.debug_train_only or config.rollout.load_debug_rollout_data):
        config = with_server_groups(config, parsed)
    if config.agent.agent_function_path:  # the agent gets a row's own prompt, and the endpoint applies the template
        config = config.updated(apply_chat_template=False)
    if config.model.spec == VISION_SPEC and not config.reads_images:
        config = config.updated(multimodal_keys={})
    _check_pairs(config, given=set(parsed.values))
    config = config.updated(**_cluster_values(config, gpu_count), **_batch_values(config), **_other_values(config))
    check_rules(config)
    notices = notices_of(config, parsed)
    return (config if config.run.dry_run else _as_it_runs(config)).model_copy(update={"notices": tuple(notices)})


def _with_continuous_values(config: Config) -> Config:
    """Fill in the defaults of the fully async function. A continuous rollout takes the place of async's prefetch."""
    rollout = config.rollout
    if rollout.debug_train_only or rollout.load_debug_rollout_data:
        return config.updated(max_staleness=None)
    if config.rollout_plugins.rollout_function_path == FULLY_ASYNC:
        bound = max(FULLY_ASYNC_STALENESS, config.cluster.update_weights_interval)
        config = config.updated(
            max_staleness=bound if rollout.max_staleness is None else rollout.max_staleness,
            over_sampling_batch_size=rollout.over_sampling_batch_size or 2 * (rollout.rollout_batch_size or 0),
        )
    if config.is_continuous and config.is_async:
        config = config.updated(skip_eval_before_train=True).model_copy(update={"is_async": False})
    return config


def _as_it_runs(config: Config) -> Config:
    """Return the config without the parts that this kind of run does not have."""
    is_one_process = config.engine.rollout_engine == "embedded" and config.cluster.nodes_per_engine == 1
    if is_one_process and not config.cluster.has_groups:
        config = config.updated(rollout_num_gpus=config.cluster.engine_count, rollout_num_gpus_per_engine=1)
    if config.rollout.num_rollout == 0:
        config = config.updated(save=None, save_hf=None, no_load_optim=True)
    if config.rollout.debug_rollout_only and config.cluster.is_external:
        config = config.updated(load=None, save=None, save_hf=None, actor_num_nodes=1)
    elif config.rollout.debug_rollout_only:  # the engines take the training GPUs
        cluster = config.cluster
        room, on_node = cluster.engine_gpus_per_node, cluster.rollout_num_gpus_per_engine // cluster.nodes_per_engine
        width = min(room if cluster.has_groups else room - room % on_node, cluster.rollout_num_gpus)
        config = config.updated(load=None, save=None, save_hf=None, colocate=True, actor_num_gpus_per_node=width)
        config = config.updated(actor_num_nodes=-(-cluster.rollout_num_gpus // width))
    return config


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


def _critic_values(values: dict[str, Any]) -> dict[str, Any]:
    sections = validate_sections(values)
    found = {name: getattr(sections[SECTION_OF[name]], name) for name in CRITIC_OPTIONS}
    return {name: value for name, value in found.items() if value or name not in ("load", "save")}


def _check_pairs(config: Config, given: set[str]) -> None:
    args = vars(config.flat())
    if config.is_continuous:  # a notice says that it has no effect; the fully async function used to allow it
        given = given - {"mask_offpolicy_in_partial_rollout"}
    if config.memory.auto_layout:  # which sizes the micro-batches
        given = given - {"use_dynamic_batch_size"}
    if config.algorithm.get_mismatch_metrics:
        given = given - {"custom_tis_function_path"}
    for name, needed in _NEEDS.items():
        if name in given and args[name] and not args[needed]:
            raise UsageError(f"{flag_name(name)} needs {flag_name(needed)}. Add that, or leave it out.")
    for name in sorted(given & {"image_max_pixels", "image_pixel_limit", "fetch_image_urls"}):
        if not config.reads_images:
            raise UsageError(f"{flag_name(name)} needs --multimodal-keys. Add that, or leave it out.")
    if config.reads_images and config.cluster.is_external:
        raise UsageError(
            "--multimodal-keys needs slime's own engines, since stock SGLang keeps the vision tower's outputs across a "
            "weight update. Leave out --rollout-external-engine-addrs."
        )
    if others := sorted((config.data.multimodal_keys or {}).keys() - {"image"}):
        raise UsageError(
            f"--multimodal-keys names {others[0]}, and slime trains only on text and images. "
            """Give it as '{"image": "COLUMN"}'."""
        )
    uses_template = args["apply_chat_template"] or args["agent_function_path"] or args["rollout_function_path"] == SFT
    if args["apply_chat_template_kwargs"] and not uses_template:
        raise UsageError("--apply-chat-template-kwargs needs --apply-chat-template. Add that, or leave it out.")
    for first, second in _EXCLUSIVE:
        if args[first] and args[second]:
            raise UsageError(f"{flag_name(first)} and {flag_name(second)} exclude each other. Keep one.")


def _cluster_values(config: Config, gpu_count: int) -> dict[str, Any]:
    cluster = config.cluster
    per_node = cluster.actor_num_gpus_per_node or min(gpu_count, _USUAL_NODE_GPUS) or 1
    engines = cluster.rollout_num_gpus
    if config.rollout.load_debug_rollout_data or config.rollout.debug_train_only:
        engines = 0
    elif cluster.rollout_external_engine_addrs:  # until they have told their sizes
        engines = len(cluster.rollout_external_engine_addrs) * cluster.rollout_num_gpus_per_engine
    elif engines is None and cluster.colocate:
        engines = cluster.actor_num_nodes * per_node
    elif engines is None and not gpu_count:
        engines = cluster.rollout_num_gpus_per_engine
    elif not engines:
        raise UsageError(
            "The engines have no GPUs. Give --rollout-num-gpus 1 or more, or --colocate alone to share the trainer's."
        )
    offload = (cluster.colocate or cluster.offload) and engines > 0
    width = cluster.rollout_num_gpus_per_engine
    spread = per_node + round_up(-(-engines // cluster.actor_num_nodes), width)  # without GPUs, a node has no limit
    # A count of 1 is also what `slime plan` assumes without a GPU, so it leaves the size of a node open.
    node_size = max(gpu_count, per_node, min(width, _USUAL_NODE_GPUS) if gpu_count == 1 else 0)
    return {
        "actor_num_gpus_per_node": per_node,
        "num_gpus_per_node": cluster.num_gpus_per_node or (node_size if gpu_count else spread),
        "rollout_num_gpus": engines,
        "offload_train": offload if cluster.offload_train is None else cluster.offload_train,
        "offload_rollout": not config.rollout.debug_rollout_only
        and (offload if cluster.offload_rollout is None else cluster.offload_rollout),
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
    algorithm, data, engine, parallel = config.algorithm, config.data, config.engine, config.parallel
    rollout, plugins = config.rollout, config.rollout_plugins
    # Most CPUs emulate bfloat16, many times slower than they compute in float32.
    fp32 = bool(config.training.fp32 or (config.device == "cpu" and not config.training.bf16))
    context = data.rollout_max_context_len
    return {
        "expert_tensor_parallel_size": parallel.expert_tensor_parallel_size or parallel.tensor_model_parallel_size,
        "over_sampling_batch_size": rollout.over_sampling_batch_size or rollout.rollout_batch_size,
        "eval_function_path": plugins.eval_function_path or plugins.rollout_function_path,
        "eval_reward_key": config.eval.eval_reward_key or config.reward.reward_key,
        "debug_train_only": rollout.debug_train_only or bool(rollout.load_debug_rollout_data),
        "save_debug_rollout_data": rollout.save_debug_rollout_data
        or (rollout.dump_details and f"{rollout.dump_details}/rollout_data/{{rollout_id}}.pt"),
        "fp32": fp32,
        "bf16": not fp32,
        "fused_kernels": config.training.fused_kernels and config.device == "cuda",
        "ref_load": config.checkpoint.ref_load or config.checkpoint.hf_checkpoint,
        "rollout_max_prompt_len": data.rollout_max_prompt_len or (context - 1 if context else None),
        "eps_clip_high": algorithm.eps_clip if algorithm.eps_clip_high is None else algorithm.eps_clip_high,
        "grpo_std_normalization": algorithm.grpo_std_normalization and config.rollout.n_samples_per_prompt > 1,
        "rollout_engine": engine.rollout_engine or ("sglang" if config.device == "cuda" else "embedded"),
        "sglang_speculative_num_draft_tokens": (
            engine.sglang_speculative_num_draft_tokens or engine.sglang_speculative_num_steps + 1
        ),
    }
