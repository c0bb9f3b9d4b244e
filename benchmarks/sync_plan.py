"""Counts the bytes that each rank moves in a weight sync, and times the sync's bookkeeping. Needs no GPU or weights.

usage: python -m benchmarks.sync_plan --hf-checkpoint FOLDER_WITH_CONFIG_JSON LAYOUT_FLAGS

The buckets and the rounds are the library's own. What each engine rank wants is derived from the flags here, where in
a run SGLang's layers say it.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from slime.config import Config, parse_config
from slime.config.layout import EngineLayout, ModelShard, Shard, engine_layout
from slime.core.units import GIB, round_up
from slime.layers import MLP, Attention
from slime.layers.weights import HfSlice, Weight
from slime.models import ModelSpec, load_spec
from slime.models.layout import engine_elements, model_shard
from slime.weight_sync import buckets, schedule
from slime.weight_sync.checksum import verify
from slime.weight_sync.control import Loader

ITEM_BYTES = 2


def slices_of(weights: Iterable[Weight]) -> list[HfSlice]:
    return [hf for weight in weights for item in weight.slices for hf in item.hf_slices if hf.shape[0]]


def trainer_replicas(config: Config, spec: ModelSpec) -> list[list[list[int]]]:
    """Return the ranks of each replica of the dense weights and of the experts, in Megatron's order."""
    parallel, count = config.parallel, config.cluster.trainer_count
    per_stage = count // parallel.pipeline_model_parallel_size
    widths = [parallel.tensor_model_parallel_size]
    if spec.num_experts:
        widths.append(parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size)
    return [
        [[rank for rank in range(count) if rank % per_stage // width == copy] for copy in range(per_stage // width)]
        for width in widths
    ]


def trainer_shards(config: Config, spec: ModelSpec, replicas: list[list[list[int]]]) -> list[buckets.Shard]:
    shards = []
    for group, own in enumerate(replicas):
        for owner, rank in enumerate(own[0]):
            weights = spec.weights(model_shard(config, spec, rank))
            for hf in slices_of([weight for weight in weights if weight.is_expert == group and not weight.is_copy]):
                nbytes = round_up(ITEM_BYTES * hf.shape[0] * (hf.shape[1] if hf.shape[1:] else 1), buckets.ALIGNMENT)
                shards.append(buckets.Shard(hf, "bfloat16", nbytes, group, owner))
    return shards


def engine_wants(spec: ModelSpec, layout: EngineLayout, rank: int, loader: Loader) -> schedule.Wants:
    """Return the slices that one engine rank needs. The general loader takes whole tensors."""

    def shard(ranks: int, index: int = rank) -> ModelShard:
        experts = (
            Shard(rank // layout.expert_size, layout.ep_size),
            Shard(rank % layout.expert_size, layout.expert_size),
        )
        return ModelShard(range(spec.num_layers), Shard(index % ranks, ranks), *experts)

    ends = [spec.embedding.weight(shard(layout.attention_size).tensor)]
    ends += spec.head.weights(spec.embedding, shard(layout.head_size))
    found = {hf.name: hf for hf in slices_of(ends)}
    found[f"{spec.hf_prefix}.norm.weight"] = slices_of(spec.norm.weights(shard(1)))[0]
    first = 0
    for layer, count in spec.runs():
        own = {}
        for child in layer.children():
            ranks = layout.mlp_size if isinstance(child.block, MLP) else layout.shared_expert_size
            block_shard = shard(layout.attention_size if child.block is layer.attention else ranks)
            own |= {f"{child.hf_name}.{hf.name}": hf for hf in slices_of(child.block.weights(block_shard))}
        attention = layer.attention
        if isinstance(attention, Attention) and (copies := layout.attention_size // attention.num_kv_heads) > 1:
            whole_heads = slices_of(attention.weights(shard(attention.num_kv_heads, rank // copies)))
            own |= {f"{attention.hf_name}.{hf.name}": hf for hf in whole_heads if hf.name[:3] in ("k_p", "v_p")}
        for number in range(first, first := first + count):
            found |= {f"{spec.hf_prefix}.layers.{number}.{name}": hf for name, hf in own.items()}
    wants = {}
    for name, hf in found.items():
        axis = int(hf.shape[1:] != hf.whole_shape[1:])
        span = axis, hf.offset[axis], hf.offset[axis] + hf.shape[axis]
        wants[name] = [span if loader == "direct" else (0, 0, hf.whole_shape[0])]
    return wants


def seconds_to_verify(
    shards: list[buckets.Shard], replicas: list[list[list[int]]], of_engine: list[schedule.Wants], engines: int
) -> float:
    """Return the CPU time of the checksums' comparison, which every sync repeats."""
    sent, by_name = defaultdict(list), defaultdict(list)
    for number, shard in enumerate(shards):
        by_name[shard.hf_slice.name].append((number, shard.hf_slice))
        for ranks in replicas[shard.group]:
            sent[ranks[shard.owner]].append((number, shard.hf_slice.name, 0))
    arrived = [
        [
            (number, spans[0][1], 0)
            for name, spans in wants.items()
            for number, hf in by_name[name]
            if schedule.wanted_slice(hf.offset, hf.shape, spans)
        ]
        for wants in of_engine
    ]
    began = time.process_time()
    verify(1, sent.values(), {f"engine-{number}": arrived for number in range(engines)})
    return time.process_time() - began


def main() -> None:
    config = parse_config(["--rollout-batch-size", "1024", *sys.argv[1:]], gpu_count=8)
    spec = load_spec(Path(str(config.checkpoint.hf_checkpoint)))
    cluster, layout, replicas = config.cluster, engine_layout(config), trainer_replicas(config, spec)
    shards, first = trainer_shards(config, spec, replicas), 0 if cluster.colocate else cluster.trainer_count
    print(f"A broadcast brings each rank {sum(shard.nbytes for shard in shards) / GIB:.1f} GiB.")
    for loader in get_args(Loader):
        of_engine = [engine_wants(spec, layout, rank, loader) for rank in range(layout.size)]
        wants = {first + rank: of_engine[rank % layout.size] for rank in range(cluster.rollout_num_gpus)}
        began = time.process_time()
        planned = buckets.plan_buckets(shards, cluster.update_weight_buffer_size)
        limit = max(bucket.nbytes for bucket in planned["direct"])
        rounds = schedule.plan_exchange(shards, planned[loader], limit, replicas, wants)
        seconds = time.process_time() - began
        sent, received = schedule.bytes_by_rank(rounds)
        if loader == "direct":  # from the model's description, and not from the exchange
            held = ITEM_BYTES * engine_elements(spec, layout) / GIB
            share = held * cluster.rollout_num_gpus / cluster.trainer_count
            print(f"The least possible: a trainer sends {share:.1f} GiB, and an engine rank gets {held:.1f}.")
        print(
            f"{loader}: a trainer sends at most {max(sent.values()) / GIB:.1f} GiB, and an engine rank gets at most "
            f"{max(received.values()) / GIB:.1f}. The busiest ranks of {len(rounds)} rounds add up to "
            f"{schedule.critical_bytes(rounds) / GIB:.1f}. CPU time: {seconds:.2f} s to plan, "
            f"{seconds_to_verify(shards, replicas, of_engine, cluster.engine_count):.2f} s to verify.",
            flush=True,
        )


if __name__ == "__main__":
    main()
