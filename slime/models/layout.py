"""Splits a model among the ranks of a parallel layout, and refuses a layout that does not fit the model."""

import functools
import itertools
import math
from collections.abc import Iterator

from slime.config.layout import EngineLayout, ModelShard, Shard, engine_layout
from slime.config.section import flag_name
from slime.config.sections import Config, ParallelConfig
from slime.core.errors import UsageError
from slime.layers import MLP, MTP, Attention, DecoderLayer, MoE, WideNormAttention
from slime.layers.block import Block
from slime.layers.fp8 import quantized_slices
from slime.models.fp8 import check_fp8_engines, check_fp8_shards, serves_fp8
from slime.models.spec import ModelSpec

# Options for a mixture of experts, with the values at which they do nothing.
_FOR_EXPERTS = {
    "expert_model_parallel_size": 1,
    "use_rollout_routing_replay": False,
    "use_routing_replay": False,
    "moe_aux_loss_coeff": 0,
}
_ENGINE_SIZE = "rollout_num_gpus_per_engine"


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
    _check_tower(config, spec)
    check_fp8_engines(config, spec)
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
        if spec.vision and config.device == "cpu":  # its processor imports kernels that PyPI lacks, even for text
            raise UsageError("SGLang cannot run a vision-language model on a CPU. Use --rollout-engine embedded.")
        if spec.sglang_obstacle:
            raise UsageError(spec.sglang_obstacle)
    check_engine_layout(config, spec)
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
        for option, what, size, split_by in layer.divisors(1):
            if option == _ENGINE_SIZE:
                continue
            if split_by and args[split_by] > 1:
                what, size = f"{what} of one rank of {flag_name(split_by)} {args[split_by]}", size // args[split_by]
            if size % args[option]:
                raise UsageError(
                    f"{flag_name(option)} {args[option]} does not divide the model's {what} evenly. "
                    f"Use a divisor of {size}."
                )
        if isinstance(layer.mlp, MoE):
            _check_expert_width(config, layer.mlp)


def _check_expert_width(config: Config, experts: MoE) -> None:
    """Refuse experts whose rows are no multiple of the 16 bytes that a grouped GEMM needs."""
    ranks, multiple = config.parallel.expert_tensor_parallel_size, 8 if config.training.bf16 else 4
    if (width := experts.expert.ffn_size) % (ranks * multiple):
        fix = "Lower --expert-tensor-parallel-size." if width % multiple == 0 else "Use a model with such experts."
        raise UsageError(
            f"An expert's width of {width} over {ranks} rank(s) is no multiple of {multiple} on each, as "
            f"{config.training.dtype} needs. {fix}"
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


def engine_elements(spec: ModelSpec, layout: EngineLayout) -> int:
    """Return the number of the model's elements that one rank of an engine holds."""
    vocabulary = spec.embedding.padded_vocab_size() * spec.hidden_size
    is_whole = layout.dp_size > 1 and spec.vision  # as SGLang has Qwen3.5's embedding
    ends = vocabulary // (1 if is_whole else layout.attention_size) + spec.hidden_size
    ends += 0 if spec.head.is_tied else vocabulary // layout.head_size
    layers = sum(count * _engine_elements_of(layer, layout) for layer, count in spec.runs())
    tower = sum(map(math.prod, spec.vision.hf_shapes().values())) if spec.vision else 0
    return ends + layers + tower // layout.attention_size


def engine_fp8_elements(spec: ModelSpec, layout: EngineLayout) -> int:
    """Return how many of `engine_elements` an FP8 engine quantizes."""
    return sum(count * _engine_elements_of(layer, layout, only_fp8=True) for layer, count in spec.runs())


def engine_mtp_elements(mtp: MTP, layout: EngineLayout) -> int:
    """Return the number of an MTP layer's elements that one rank of an engine holds."""
    around_the_layer = mtp.parameter_count - _engine_elements_of(mtp.layer, EngineLayout())
    return around_the_layer + _engine_elements_of(mtp.layer, layout)


@functools.cache
def _engine_elements_of(layer: DecoderLayer, layout: EngineLayout, only_fp8: bool = False) -> int:
    def count(block: Block, ranks: int) -> int:
        shard = ModelShard(range(0), Shard(0, ranks), Shard(0, layout.ep_size), Shard(0, layout.expert_size))
        if only_fp8:
            return sum(math.prod(hf.shape) for hf in quantized_slices(w.within("", "") for w in block.weights(shard)))
        return sum(weight.numel for weight in block.weights(shard) if not weight.is_buffer)

    attention, mlp, ranks = layer.attention, layer.mlp, layout.attention_size
    norms = sum(count(child.block, 1) for child in layer.children() if child.block is layer.norm)
    copies = 0
    if isinstance(attention, Attention) and ranks > attention.num_kv_heads:  # each rank has one whole KV head
        copies = 2 * attention.input_size * (attention.head_dim - attention.kv_size // ranks)
    mlp_ranks = layout.mlp_size if isinstance(mlp, MLP) else layout.shared_expert_size
    return norms + count(attention, ranks) + copies + count(mlp, mlp_ranks)


def _engine_splits(layer: DecoderLayer, layout: EngineLayout) -> Iterator[tuple[Block, int, str]]:
    """Yield each block that an engine shards, with the number of its shards and the flag that lowers that number."""
    yield layer.attention, layout.attention_size, "--sglang-dp-size"
    if not isinstance(mlp := layer.mlp, MoE):
        yield mlp, layout.mlp_size, "--sglang-moe-dense-tp-size"
        return
    yield mlp.expert, layout.expert_size, "--sglang-ep-size"
    if mlp.shared:
        yield mlp.shared.mlp, layout.shared_expert_size, "--sglang-moe-a2a-backend"


def check_engine_layout(config: Config, spec: ModelSpec) -> None:
    """Check that the engines that `config` describes can shard the model."""
    if config.engine.rollout_engine != "sglang" or not config.cluster.rollout_num_gpus or config.cluster.is_external:
        return
    layout, is_synced = engine_layout(config), config.cluster.group.frozen_path is None
    if not spec.num_experts and (layout.ep_size > 1 or layout.mlp_size < layout.size):
        raise UsageError(
            "--sglang-ep-size, --sglang-moe-a2a-backend and --sglang-moe-dense-tp-size are for a mixture of experts, "
            "and this is none. Leave them out."
        )
    if spec.num_experts % layout.ep_size:
        raise UsageError(
            f"An engine's {layout.ep_size} expert-parallel ranks cannot share the model's {spec.num_experts} experts "
            "evenly. Change --sglang-ep-size, which with --sglang-moe-a2a-backend is --rollout-num-gpus-per-engine."
        )
    # Of the dense families, SGLang 0.5.17 has DP attention in Qwen3 and Qwen3.5, the only ones with QK norms.
    if layout.dp_size > 1 and not (spec.num_experts or spec.flags().get("qk_layernorm")):
        raise UsageError("SGLang has no DP attention for this model. Use more engines in place of --sglang-dp-size.")
    if spec.head.is_tied and layout.head_size != layout.attention_size:
        raise UsageError(
            "This model's LM head is its embedding, which DP attention shards within each group. "
            "Add --sglang-enable-dp-lm-head."
        )
    for layer, _ in spec.runs():
        for block, ranks, flag in _engine_splits(layer, layout):
            for option, what, size, _ in block.divisors(ranks):
                if option == _ENGINE_SIZE and size % ranks:
                    split = "" if ranks == layout.size else f", which {flag} makes {ranks},"
                    raise UsageError(
                        f"{flag_name(option)} {layout.size}{split} does not divide the model's {what} evenly. "
                        f"Use a divisor of {size}."
                    )
            if is_synced and serves_fp8(config, spec):
                check_fp8_shards(block, ranks, flag)


def _check_tower(config: Config, spec: ModelSpec) -> None:
    if not (tower := spec.tower):
        return
    fed_layers = min(len(tower.deepstack), spec.num_layers)
    if len(stage_layers(config.parallel, spec)[0]) < fed_layers:
        raise UsageError(
            f"The vision tower feeds the model's first {fed_layers} layers, so the first pipeline stage must hold "
            f"them all. Use --decoder-first-pipeline-num-layers {fed_layers} or more, or fewer stages."
        )
    if tower.sglang_obstacle and config.engine.rollout_engine == "sglang" and config.cluster.rollout_num_gpus:
        raise UsageError(tower.sglang_obstacle)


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
            f"With {flag}, SGLang cannot read an FP8 MTP layer beside a model that a sync brings. "
            "Add --enable-mtp-training, so that the trainer sends it, or use the model's bfloat16 release."
        )
