"""Splits a model among the ranks of a parallel layout, and refuses a layout that does not fit the model."""

import itertools

from slime.config.layout import ModelShard, Shard
from slime.config.section import flag_name
from slime.config.sections import Config, ParallelConfig
from slime.core.errors import UsageError
from slime.layers import WideNormAttention
from slime.models.spec import ModelSpec

# Options for a mixture of experts, with the values at which they do nothing.
_FOR_EXPERTS = {
    "expert_model_parallel_size": 1,
    "use_rollout_routing_replay": False,
    "use_routing_replay": False,
    "moe_aux_loss_coeff": 0,
}


def model_shard(config: Config, spec: ModelSpec, rank: int) -> ModelShard:
    """Return what a rank holds. Ranks are in Megatron's order: TP, CP, DP, PP; or for experts ETP, EP, DP, PP."""
    parallel = config.parallel
    stage, rank = divmod(rank, config.cluster.trainer_count // parallel.pipeline_model_parallel_size)
    tp, ep = parallel.tensor_model_parallel_size, parallel.expert_model_parallel_size
    etp = parallel.expert_tensor_parallel_size
    layers = stage_layers(parallel, spec)[stage]
    return ModelShard(layers, Shard(rank % tp, tp), Shard(rank // etp % ep, ep), Shard(rank % etp, etp))


def uses_sequence_parallel(parallel: ParallelConfig, spec: ModelSpec) -> bool:
    """Return whether it is on. Experts need it, or all TP ranks would send them the same tokens."""
    return parallel.tensor_model_parallel_size > 1 and (parallel.sequence_parallel or spec.num_experts > 0)


def stage_layers(parallel: ParallelConfig, spec: ModelSpec) -> list[range]:
    """Return the layers of each pipeline stage."""
    counts = [0] * parallel.pipeline_model_parallel_size
    counts[-1] = parallel.decoder_last_pipeline_num_layers or 0
    counts[0] = parallel.decoder_first_pipeline_num_layers or 0
    left, stages = spec.num_layers - sum(counts), counts.count(0)
    if (left < stages or left % stages) if stages else left:
        raise UsageError(
            f"Of the model's {spec.num_layers} layers, {left} are left for {stages} pipeline stages to share evenly. "
            "Change --pipeline-model-parallel-size, --decoder-first-pipeline-num-layers or "
            "--decoder-last-pipeline-num-layers."
        )
    bounds = itertools.accumulate((count or left // stages for count in counts), initial=0)
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def check_layout(config: Config, spec: ModelSpec) -> None:
    """Check the rules of a layout that depend on the model."""
    training = config.training
    _check_mtp(config, spec)
    for layers in stage_layers(config.parallel, spec):
        if spec.frozen_names:
            _check_trains(config, spec, layers)
        if training.recompute_method == "uniform" and len(layers) % training.recompute_num_layers:
            raise UsageError(
                f"--recompute-num-layers {training.recompute_num_layers} does not divide a rank's {len(layers)} "
                "layers. Choose a number that does, or --recompute-method block."
            )
    limit, context = spec.sglang_max_length, config.data.rollout_max_context_len or spec.max_position_embeddings
    if limit and context > limit and config.engine.rollout_engine == "sglang" and config.cluster.rollout_num_gpus:
        raise UsageError(
            f"SGLang ignores this model's sliding window, so beyond {limit} tokens it would sample from another model "
            f"than the one that is trained. Add --rollout-max-context-len {limit}."
        )
    if config.engine.rollout_engine == "sglang" and config.cluster.rollout_num_gpus:
        if spec.is_recurrent and config.device == "cpu":
            raise UsageError("SGLang cannot run this model's linear attention on a CPU. Use --rollout-engine embedded.")
        if isinstance(spec.layers[0].attention, WideNormAttention) and config.device == "cpu":
            raise UsageError("SGLang cannot run this model's QK norms on a CPU. Use --rollout-engine embedded.")
        if spec.sglang_obstacle:
            raise UsageError(spec.sglang_obstacle)
    if spec.is_recurrent and config.trainer_plugins.custom_model_provider_path:
        raise UsageError("--custom-model-provider-path cannot replace a model's linear attention. Leave it out.")
    args = vars(config.flat())
    for name, unset in _FOR_EXPERTS.items():
        if not spec.num_experts and args[name] != unset:
            raise UsageError(f"{flag_name(name)} is for a mixture of experts, and this is none. Leave it out.")
    if training.moe_router_bias_update_rate and not spec.flags().get("moe_router_enable_expert_bias"):
        raise UsageError(
            "--moe-router-bias-update-rate is for routers with a bias, and this model has none. Leave it out."
        )
    for layer, _ in spec.runs():
        for option, what, size, split_by in layer.divisors(config.cluster.rollout_num_gpus_per_engine):
            if split_by and args[split_by] > 1:
                what, size = f"{what} of one rank of {flag_name(split_by)} {args[split_by]}", size // args[split_by]
            if size % args[option]:
                raise UsageError(
                    f"{flag_name(option)} {args[option]} does not divide the model's {what} evenly. "
                    f"Use a divisor of {size}."
                )


def _check_trains(config: Config, spec: ModelSpec, layers: range) -> None:
    """Refuse a pipeline stage without a trained parameter, for which Megatron can make no optimizer."""
    has_mtp = config.training.enable_mtp_training and layers.stop == spec.num_layers
    if any(spec.count_trained(ModelShard(layers))) or has_mtp:
        return
    if len(layers) == spec.num_layers:
        raise UsageError("Every parameter is frozen, so there is nothing to train. Freeze fewer.")
    raise UsageError(
        f"The pipeline stage of layers {layers.start} to {layers.stop - 1} has nothing to train. "
        "Train a parameter or an adapter there, or lower --pipeline-model-parallel-size."
    )


def _check_mtp(config: Config, spec: ModelSpec) -> None:
    trains = config.training.enable_mtp_training
    if not (trains or config.drafts_with_mtp):
        return
    flag = "--enable-mtp-training" if trains else "--sglang-speculative-algorithm EAGLE"
    if not spec.mtp:
        raise UsageError(f"{flag} needs a model with an MTP layer, and this one has none. Leave it out.")
    if trains and spec.mtp.count > 1:
        raise UsageError(f"{flag} trains a single MTP layer, and this model has {spec.mtp.count}. Leave it out.")
    if (
        spec.is_fp8
        and not trains
        and config.engine.rollout_engine == "sglang"
        and not config.rollout.debug_rollout_only
    ):
        raise UsageError(
            f"With {flag}, SGLang cannot read an FP8 MTP layer beside a dequantized model. "
            "Add --enable-mtp-training, so that the trainer sends it, or use the model's bfloat16 release."
        )
