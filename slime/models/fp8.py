"""Where a run uses FP8, and what that asks of the model and the layout."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from slime.config import Config
from slime.config.layout import ModelShard, Shard
from slime.core.errors import UsageError
from slime.core.units import round_up
from slime.layers import Attention, DecoderLayer
from slime.layers.block import Block
from slime.layers.fp8 import BLOCK, CUBLAS_DEPTH, block_rows, is_quantized, quantized_slices, splits_blocks
from slime.models.hf_config import read_hf_config
from slime.models.spec import ModelSpec


def serves_fp8(config: Config, spec: ModelSpec) -> bool:
    """Return whether the policy's engines, and its exports, have FP8 weights."""
    chosen = config.precision.rollout_fp8
    return spec.is_fp8 if chosen is None else chosen


def check_fp8_engines(config: Config, spec: ModelSpec) -> None:
    """Check what SGLang needs for FP8 weights, apart from the sizes of their shards."""
    if config.engine.rollout_engine != "sglang" or not config.cluster.rollout_num_gpus:
        return
    is_stock = config.cluster.group.is_stock
    if (is_stock or config.rollout.debug_rollout_only) and serves_fp8(config, spec) != spec.is_fp8:
        whose = "An external engine without slime's loader" if is_stock else "With --debug-rollout-only, SGLang"
        raise UsageError(
            f"{whose} serves --hf-checkpoint as it is stored. Leave out --rollout-fp8 or --no-rollout-fp8, and name "
            "a folder in the precision that you want."
        )
    if serves_fp8(config, spec) and config.device == "cuda" and config.training.fp32:
        raise UsageError("SGLang's FP8 kernels need --bf16. Leave out --fp32, or add --no-rollout-fp8.")


def check_fp8_shards(block: Block, ranks: int, flag: str) -> None:
    """Check that each of an SGLang engine's `ranks` gets whole blocks of weights. `flag` may lower their number."""
    if isinstance(block, Attention):  # with more ranks than KV heads, each has a copy of one
        block = replace(block, num_kv_heads=max(block.num_kv_heads, ranks))
    for count, fix in (1, "Use"), (ranks, f"Change --rollout-num-gpus-per-engine or {flag}, or use"):
        weights = block.weights(ModelShard(range(0), Shard(0, count)))
        for hf in quantized_slices(weight.within("", "") for weight in weights):
            rows, columns = hf.shape
            if columns % BLOCK or (rows % BLOCK and "kv_a_proj" not in hf.name):  # that one is last, and never split
                raise UsageError(
                    f"SGLang needs FP8 weights in whole blocks of {BLOCK}, and a rank's {hf.name[1:]} would have "
                    f"{rows} by {columns}. {fix} --no-rollout-fp8."
                )


def quantized_copy_bytes(spec: ModelSpec, shard: ModelShard, is_fused: bool) -> tuple[int, int]:
    """Return the bytes of a trainer's FP8 weights, and those of the transposes that a backward pass needs."""
    own = [
        (count, _copy_bytes(layer, replace(shard, layers=range(0)), is_fused))
        for layer, count in spec.runs(shard.layers)
    ]
    return sum(count * sizes[0] for count, sizes in own), sum(count * sizes[1] for count, sizes in own)


@functools.cache
def _copy_bytes(layer: DecoderLayer, shard: ModelShard, is_fused: bool) -> tuple[int, int]:
    plain = transposed = 0
    for weight in (weight for weight in layer.weights(shard) if weight.is_linear):
        count, depth = math.prod(weight.shape[:-2]), CUBLAS_DEPTH if is_fused and not weight.is_expert else BLOCK
        rows, columns = block_rows(weight)[0], round_up(weight.shape[-1], BLOCK)
        plain += count * rows * round_up(columns, depth)
        transposed += count * columns * round_up(rows, depth)
    return plain + 4 * plain // BLOCK**2, transposed + 4 * transposed // BLOCK**2


def _first_split(config: Config, spec: ModelSpec) -> str | None:
    """Return a tensor of which the first trainer holds parts of blocks. It scales those on their own."""
    parallel = config.parallel
    tensor, expert_tensor = (
        Shard(0, parallel.tensor_model_parallel_size),
        Shard(0, parallel.expert_tensor_parallel_size),
    )
    shard = ModelShard(range(0), tensor, Shard(0, max(spec.num_experts, 1)), expert_tensor)
    slices = (hf for layer, _ in spec.runs() for hf in quantized_slices(layer.weights(shard)))
    return next((hf.name for hf in slices if splits_blocks(hf)), None)


def fp8_notices(config: Config, spec: ModelSpec, folder: Path) -> Iterator[str]:
    if not serves_fp8(config, spec):
        return
    if config.precision.fp8_format and config.precision.fp8_forward and (name := _first_split(config, spec)):
        yield f"A trainer's slice of {name} ends within a block of {BLOCK}, so the engines round it differently."
    algorithm = config.algorithm
    is_corrected = algorithm.use_tis or algorithm.use_rollout_logprobs or algorithm.loss_type != "policy_loss"
    trains = config.rollout.num_rollout != 0 and not config.rollout.debug_rollout_only
    if config.cluster.rollout_num_gpus and trains and not is_corrected:
        yield "FP8 engines sample from another policy than the trainer's, and nothing corrects for that. Add --use-tis."
    stored = read_hf_config(folder).get("quantization_config") or {}
    kept = {key.rstrip(".") for key in stored.get("modules_to_not_convert") or stored.get("ignored_layers") or ()}
    if kept and not config.rollout.debug_rollout_only:
        for module in (module for item in spec.inventory() for module in item.linear_widths):
            parts = module.split(".") if is_quantized(f"{module}.weight") else []
            if any(".".join(parts[start:stop]) in kept for stop in range(len(parts) + 1) for start in range(stop)):
                yield f"{folder} keeps {module} out of FP8, but this run quantizes every projection."
                return
