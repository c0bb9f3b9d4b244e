"""The rules that span several flags, once the derived values are filled in."""

import re

from slime.config import support
from slime.config.layout import engine_places
from slime.config.section import flag_name
from slime.config.sections import Config
from slime.core.errors import UsageError

_OF_POLICY_GRADIENTS = """advantage_estimator kl_coef use_opd use_tis use_rollout_logprobs normalize_advantages
    advantage_clip custom_advantage_function_path custom_pg_loss_reducer_function_path get_mismatch_metrics""".split()


def check_rules(config: Config) -> None:
    if not config.memory.auto_layout:  # the search checks each layout that it tries
        _check_parallelism(config)
    for own in config.for_groups():
        _check_engines(own)
    _check_groups(config)
    _check_restatements(config)
    _check_algorithm(config)
    _check_tuning(config)
    _check_fp8(config)
    if config.optimizer.defer_optimizer_step == "on" and (obstacle := deferral_obstacle(config)):
        raise UsageError(f"--defer-optimizer-step on does not go with {obstacle}. Leave one out.")
    engine, rollout = config.engine, config.rollout
    if 0 in (rollout.rollout_top_k, config.eval.eval_top_k):
        raise UsageError("A top-k of 0 would leave no token. Use -1 to keep all.")
    if rollout.over_sampling_batch_size < rollout.rollout_batch_size:
        raise UsageError("--over-sampling-batch-size is below --rollout-batch-size. Raise it, or leave it out.")
    if config.eval.eval_interval and not (config.eval.eval_prompt_data or config.eval.eval_config):
        raise UsageError("--eval-interval needs something to evaluate. Add --eval-prompt-data NAME FILE.")
    for whose, optimizer in ("", config.optimizer), ("the critic's ", config.for_critic().optimizer):
        if optimizer.min_lr > optimizer.lr:
            raise UsageError(f"--min-lr is above {whose}--lr. Lower it.")
    if rollout.save_debug_rollout_data and "{rollout_id}" not in rollout.save_debug_rollout_data:
        raise UsageError("--save-debug-rollout-data needs {rollout_id} in its path, or each dump replaces the last.")
    if config.training.moe_aux_loss_coeff and config.training.moe_router_load_balancing_type == "none":
        raise UsageError("--moe-aux-loss-coeff weighs no loss with --moe-router-load-balancing-type none. Drop one.")
    if engine.sglang_speculative_algorithm:
        _check_speculation(config)
    if config.training.enable_mtp_training and config.rollout.debug_rollout_only:
        raise UsageError("--enable-mtp-training needs trainers, and --debug-rollout-only has none. Keep one.")
    if config.draft.train_draft:
        _check_draft_training(config)
    if engine.rollout_engine == "embedded" and config.device == "cuda":
        raise UsageError("The embedded engine runs on the CPU only. Hide the GPUs with CUDA_VISIBLE_DEVICES=''.")


def deferral_obstacle(config: Config) -> str | None:
    """Name what keeps a deferred optimizer step from being exact, if anything does."""
    if not config.training.bf16:
        return "float32 training, in which every step changes every weight"
    if min(config.optimizer.adam_eps, config.for_critic().optimizer.adam_eps) < 1e-15:
        return "an --adam-eps below 1e-15, whose square underflows"
    for name in "custom_megatron_before_train_step_hook_path", "custom_megatron_before_log_prob_hook_path":
        if getattr(config.trainer_plugins, name):
            return f"{flag_name(name)}, which may change weights or read the optimizer's state between steps"
    return None


def check_trainable(config: Config) -> None:
    """Check the flags that a run needs and a plan does not."""
    if not config.checkpoint.hf_checkpoint:
        raise UsageError("--hf-checkpoint is missing. Name the model's folder, or its name on the hub.")
    if config.rollout.num_rollout == 0 and (config.rollout.debug_train_only or not config.eval.eval_interval):
        raise UsageError("--num-rollout 0 only evaluates, which needs engines and --eval-interval.")
    if config.rollout.num_rollout is None and not config.rollout.num_epoch:
        raise UsageError("Say how long to train, with --num-rollout or --num-epoch.")
    has_own_source = not config.rollout_plugins.data_source_path.startswith("slime.")
    if config.rollout.load_debug_rollout_data:
        if not config.rollout.num_rollout:
            raise UsageError("--load-debug-rollout-data needs --num-rollout, the number of dumps to train on.")
    elif not config.data.prompt_data and config.rollout.num_rollout != 0 and not has_own_source:
        raise UsageError("--prompt-data is missing. Name a file of prompts.")


def _check_parallelism(config: Config) -> None:
    parallel, training, world_size = config.parallel, config.training, config.cluster.trainer_count
    stages = parallel.pipeline_model_parallel_size
    products = {
        "tensor x context x pipeline": parallel.trainers_per_shard,
        "expert tensor x expert x pipeline": (
            parallel.expert_tensor_parallel_size * parallel.expert_model_parallel_size * stages
        ),
    }
    for sizes, product in products.items():
        if world_size % product:
            raise UsageError(
                f"The parallel sizes {sizes} make {product}, which does not divide the {world_size} rank(s). "
                "Lower a size, or change --actor-num-gpus-per-node or --actor-num-nodes."
            )
    if stages == 1 and (parallel.decoder_first_pipeline_num_layers or parallel.decoder_last_pipeline_num_layers):
        raise UsageError("Only a pipeline has a first and a last stage. Add --pipeline-model-parallel-size.")
    ranks, size = config.data_parallel_size, training.global_batch_size
    if size < ranks:
        raise UsageError(f"A step of {size} responses cannot feed {ranks} data ranks. Raise --global-batch-size.")
    if not training.use_dynamic_batch_size and -(-size // training.micro_batch_size) % ranks:
        raise UsageError(
            f"A step of {size} responses in micro-batches of {training.micro_batch_size} does not divide among "
            f"{ranks} data ranks. Change --global-batch-size, or add --use-dynamic-batch-size."
        )


def _check_engines(config: Config) -> None:
    cluster = config.cluster
    width = cluster.rollout_num_gpus_per_engine
    if not cluster.rollout_num_gpus:
        return
    if cluster.group.num_gpus % width:
        other = f"the group of {cluster.group.model} in --sglang-config" if cluster.has_groups else "--rollout-num-gpus"
        raise UsageError(
            f"--rollout-num-gpus-per-engine {width} does not divide the engines' {cluster.group.num_gpus} GPU(s). "
            f"Change it, or {other}."
        )
    if cluster.colocate and cluster.rollout_num_gpus > cluster.trainer_count:
        raise UsageError(f"With --colocate, --rollout-num-gpus can be at most the {cluster.trainer_count} of training.")
    room = cluster.engine_gpus_per_node
    if not cluster.is_external and (width % room if width > room else cluster.colocate and room % width):
        raise UsageError(
            f"An engine cannot span nodes unless it takes them whole, and one of {width} GPUs on nodes of {room} "
            f"would. Make --rollout-num-gpus-per-engine a divisor or a multiple of {room}."
        )
    is_searched = config.memory.auto_layout and "rollout_num_gpus_per_engine" not in config.given
    if not (is_searched or cluster.is_external):  # the search checks each size that it tries
        _check_engine_parallelism(config)
    _check_sync_through_files(config)
    bound = config.rollout.max_staleness or 0
    if config.generates_while_training and cluster.update_weights_interval > bound + 1:
        raise UsageError(
            f"With --update-weights-interval {cluster.update_weights_interval} the engines lag by more than "
            f"--max-staleness {bound}. Lower the first to {bound + 1}, or raise the second."
        )
    if config.is_async and (cluster.colocate or cluster.offload_rollout):
        raise UsageError(
            "In train-async the engines generate during training, so they cannot share GPUs or sleep. "
            "Replace --colocate or --offload with --rollout-num-gpus N, or use `slime train`."
        )


def _check_groups(config: Config) -> None:
    cluster = config.cluster
    for address in cluster.rollout_external_engine_addrs:
        if not re.fullmatch(r"([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address, re.ASCII):
            raise UsageError(f"--rollout-external-engine-addrs takes HOST:PORT or [IPV6]:PORT, not '{address}'.")
        if cluster.rollout_external_engine_addrs.count(address) > 1:
            raise UsageError(f"--rollout-external-engine-addrs names {address} twice. Name each engine once.")
    if config.memory.auto_layout and (cluster.has_groups or cluster.is_external):
        raise UsageError(
            "The layout search covers neither --sglang-config nor --rollout-external-engine-addrs. Search without "
            "them, and give the layout as flags."
        )
    if not cluster.has_groups:
        return
    if cluster.colocate and engine_places(cluster)[-1].nodes.stop > cluster.actor_num_nodes:
        raise UsageError(
            "In this order, the groups of --sglang-config leave gaps on the nodes, and need more of them than "
            "--actor-num-nodes. Put the wider engines first."
        )
    if config.is_continuous and cluster.offload_rollout and any(group.frozen_path for group in cluster.groups):
        raise UsageError(
            "A continuous rollout may call a frozen model while that is released. Give the engines GPUs of their own."
        )


def _check_engine_parallelism(config: Config) -> None:
    engine, width = config.engine, config.cluster.rollout_num_gpus_per_engine
    if engine.sglang_dp_size > 1 and not engine.sglang_enable_dp_attention:
        raise UsageError(
            f"--sglang-dp-size {engine.sglang_dp_size} is not supported without --sglang-enable-dp-attention. Add "
            "that, or get more copies of the model by lowering --rollout-num-gpus-per-engine."
        )
    for name, size in ("sglang_dp_size", engine.sglang_dp_size), ("sglang_ep_size", engine.sglang_ep_size):
        if width % size:
            raise UsageError(f"{flag_name(name)} {size} does not divide --rollout-num-gpus-per-engine {width}.")
    if engine.sglang_moe_dense_tp_size not in (None, 1, width):
        raise UsageError(f"SGLang takes --sglang-moe-dense-tp-size 1 or {width}, an engine's size. Use one of them.")
    if (engine.sglang_max_running_requests or width) < engine.sglang_dp_size:
        raise UsageError("--sglang-max-running-requests is for a whole engine. Make it at least --sglang-dp-size.")


def _check_sync_through_files(config: Config) -> None:
    cluster = config.cluster
    if cluster.syncs_through_files and not cluster.update_weight_disk_dir:
        raise UsageError("--update-weight-transport disk needs --update-weight-disk-dir, a folder that all nodes see.")
    if cluster.syncs_through_files and cluster.custom_update_weight_post_write_path is True:
        raise UsageError("--custom-update-weight-post-write-path needs a value.")


def _check_restatements(config: Config) -> None:
    args = vars(config.flat())
    for name, own in support.SGLANG_RESTATEMENTS.items():
        if config.sglang_options.get(name, [str(args[own])]) != [str(args[own])]:
            raise UsageError(f"{flag_name(f'sglang_{name}')} is set by the library: use {flag_name(own)}.")


def _check_algorithm(config: Config) -> None:
    algorithm, plugins = config.algorithm, config.trainer_plugins
    if algorithm.advantage_estimator.startswith("reinforce") and not algorithm.normalize_advantages:
        raise UsageError(f"{algorithm.advantage_estimator} whitens its advantages. Add --normalize-advantages.")
    if (algorithm.loss_type == "custom_loss") != bool(plugins.custom_loss_function_path):
        raise UsageError("--loss-type custom_loss and --custom-loss-function-path go together. Give both, or neither.")
    if (algorithm.opd_type == "megatron") != bool(algorithm.opd_teacher_load):
        raise UsageError("--opd-type megatron and --opd-teacher-load go together. Give both, or neither.")
    if algorithm.loss_type == "sft_loss":
        values = vars(config.flat()) | {"advantage_estimator": algorithm.has_critic}
        if unused := [flag_name(name) for name in _OF_POLICY_GRADIENTS if values[name]]:
            raise UsageError(f"--loss-type sft_loss has no advantages, and no use for {unused[0]}. Leave that out.")
    if algorithm.tis_clip_low > algorithm.tis_clip:
        raise UsageError("--tis-clip-low is above --tis-clip. Lower it.")
    if not algorithm.compute_advantages_and_returns:
        own = plugins.rollout_data_postprocess_path, config.rollout_plugins.custom_convert_samples_to_train_data_path
        needs = algorithm.has_critic, algorithm.use_opd, algorithm.has_reference, plugins.custom_advantage_function_path
        if any(needs) or (algorithm.loss_type == "policy_loss" and not any(own)):
            raise UsageError(
                "--disable-compute-advantages-and-returns is for a loss without advantages, a critic, a teacher or a "
                "reference. Leave it out, or use --loss-type sft_loss."
            )


def _check_fp8(config: Config) -> None:
    if config.precision.fp8_format and config.tuning.uses_lora:
        raise UsageError("--fp8-format does not go with LoRA, whose update FP8 would round away. Leave one out.")
    if config.precision.fp8_format and config.device == "cuda" and config.training.fp32:
        raise UsageError("On a GPU, --fp8-format needs --bf16. Leave out --fp32.")


def _check_tuning(config: Config) -> None:
    args = vars(config.flat())
    if not config.tuning.uses_lora:
        for name in "lora_alpha", "target_modules", "exclude_modules":
            if args[name]:
                raise UsageError(f"{flag_name(name)} needs --lora-rank. Add that, or leave it out.")
        return
    for name in "freeze_params_name_list", "only_train_params_name_list":
        if args[name]:
            raise UsageError(
                f"LoRA freezes the whole model, so {flag_name(name)} has nothing to choose. "
                "Choose the adapters with --target-modules and --exclude-modules."
            )
    if config.bias_update_rate:
        raise UsageError("LoRA leaves the base unchanged, its routers' bias too. Add --moe-router-bias-update-rate 0.")


def _check_speculation(config: Config) -> None:
    engine = config.engine
    chain = engine.sglang_speculative_eagle_topk == 1
    is_ngram = engine.sglang_speculative_algorithm == "NGRAM"
    has_draft = bool(engine.sglang_speculative_draft_model_path or config.draft.train_draft)
    if is_ngram and has_draft:
        raise UsageError("--sglang-speculative-algorithm NGRAM uses no draft. Use EAGLE3, or leave the draft out.")
    if engine.speculative_max_batch_size and engine.rollout_engine == "sglang":
        if is_ngram or not chain:
            raise UsageError(
                "SGLang can pause only an EAGLE3 draft with --sglang-speculative-eagle-topk 1. "
                "Leave --speculative-max-batch-size out."
            )
        if any(name.startswith("speculative_adaptive") for name in config.sglang_options):
            raise UsageError("--speculative-max-batch-size sets SGLang's --sglang-speculative-adaptive. Keep one.")
    if config.drafts_with_mtp and has_draft:
        raise UsageError(
            "--sglang-speculative-algorithm EAGLE drafts with the model's own MTP layer, which --enable-mtp-training "
            "trains. Use EAGLE3 with --sglang-speculative-draft-model-path or --train-draft."
        )
    if not (is_ngram or has_draft or config.drafts_with_mtp):
        raise UsageError(
            "--sglang-speculative-algorithm needs --sglang-speculative-draft-model-path, or --train-draft to make "
            "a draft. Add one of them, or leave it out."
        )
    if engine.rollout_engine == "sglang" and config.device == "cpu":
        raise UsageError("SGLang cannot speculate without a GPU. Use --rollout-engine embedded.")
    if engine.rollout_engine == "embedded" and not chain:
        raise UsageError("The embedded engine drafts a chain, not a tree. Use --sglang-speculative-eagle-topk 1.")
    if chain and engine.sglang_speculative_num_draft_tokens != engine.sglang_speculative_num_steps + 1:
        raise UsageError(
            "With --sglang-speculative-eagle-topk 1, --sglang-speculative-num-draft-tokens must be "
            f"--sglang-speculative-num-steps + 1 = {engine.sglang_speculative_num_steps + 1}."
        )


def _check_draft_training(config: Config) -> None:
    for name in "pipeline_model_parallel_size", "context_parallel_size":
        if getattr(config.parallel, name) > 1:
            raise UsageError(
                f"--train-draft does not work with {flag_name(name)}: a rank must see all layers and all tokens of "
                "a sample. Use data, tensor or expert parallelism, or leave the draft frozen."
            )
    if config.rollout.debug_rollout_only:
        raise UsageError("--train-draft needs trainers, and --debug-rollout-only has none. Keep one.")
    if config.draft.draft_vocab_size and config.engine.sglang_speculative_draft_model_path:
        raise UsageError("--draft-vocab-size is for a new draft, and one is named. Leave one of the two out.")
