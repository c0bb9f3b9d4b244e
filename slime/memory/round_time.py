"""Estimates how long a round takes, well enough to rank layouts. Every sample is taken to be as long as it may be."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from slime.config.layout import ModelShard
from slime.core.units import GIB
from slime.layers import DecoderLayer, MoE
from slime.memory import sizes
from slime.memory.sizes import Placement
from slime.memory.workload import Workload
from slime.models.layout import engine_elements, model_shard, stage_layers

_CUDNN_TOKENS = 4096  # shorter samples take the flash kernel
_STEP_BYTES = 32  # what AdamW reads and writes for each element
_DEFERRED_BYTES = 56  # the same for a deferred step and the next selection


@dataclass(frozen=True)
class Rates:
    """What one device does in a second, and the seconds of what has a fixed cost."""

    dense_flops: float
    moe_flops: float
    cudnn_flops: float
    flash_flops: float
    dense_pass_seconds: float  # for each parameter in each micro-batch, mostly to add up its gradient
    expert_pass_seconds: float
    memory_bytes: float
    decode_layer_seconds: float  # of a decode step, beside its reads and FLOPs
    host_link_bytes: float  # each way at once
    one_way_link_bytes: float
    sync_bytes: float
    switch_seconds: float  # the engines' release and resume, and the guard
    node_link_bytes: float
    network_bytes: float
    node_latency: float  # of a collective
    network_latency: float


# docs/layout-search.md says where each comes from. The last four are assumed.
H100 = Rates(
    dense_flops=548e12,
    moe_flops=498e12,
    cudnn_flops=451e12,
    flash_flops=272e12,
    dense_pass_seconds=3.0e-12,
    expert_pass_seconds=1.0e-12,
    memory_bytes=2.5e12,
    decode_layer_seconds=50e-6,
    host_link_bytes=27 * GIB,
    one_way_link_bytes=44 * GIB,
    sync_bytes=173 * GIB,
    switch_seconds=0.44,
    node_link_bytes=300e9,
    network_bytes=40e9,
    node_latency=10e-6,
    network_latency=40e-6,
)
# All assumed.
CPU = Rates(
    dense_flops=1e11,
    moe_flops=1e11,
    cudnn_flops=1e11,
    flash_flops=1e11,
    dense_pass_seconds=1e-9,
    expert_pass_seconds=1e-9,
    memory_bytes=1e10,
    decode_layer_seconds=500e-6,
    host_link_bytes=1e10,
    one_way_link_bytes=1e10,
    sync_bytes=2e9,
    switch_seconds=0.1,
    node_link_bytes=1e9,
    network_bytes=1e9,
    node_latency=200e-6,
    network_latency=500e-6,
)


class Part(NamedTuple):
    phase: str  # generate, train or sync
    name: str
    seconds: float
    is_measured: bool  # whether its rates were, and not only assumed


@dataclass(frozen=True)
class RoundTime:
    parts: tuple[Part, ...]
    overlaps: bool  # generation and training run at once

    def of(self, phase: str) -> float:
        return sum(part.seconds for part in self.parts if part.phase == phase)

    @property
    def seconds(self) -> float:
        busy = self.of("generate"), self.of("train")
        return (max(busy) if self.overlaps else sum(busy)) + self.of("sync")


def round_time(workload: Workload, placement: Placement, kv_tokens: int) -> RoundTime:
    """Estimate a round. It never gets shorter with a smaller KV cache, or with more offloading or recomputation."""
    config = workload.config
    parts = [*generation_parts(workload, kv_tokens), *training_parts(workload, placement)]
    if config.cluster.rollout_num_gpus:
        parts += _sync_parts(workload, placement)
    parts = [part._replace(is_measured=part.is_measured and workload.on_gpu) for part in parts if part.seconds]
    return RoundTime(tuple(parts), config.is_async or config.generates_while_training)


def generation_parts(workload: Workload, kv_tokens: int) -> Iterator[Part]:
    """Yield the time of the busiest engine. It runs as many requests at once as its KV caches hold in full."""
    config, spec, rates = workload.config, workload.spec, _rates(workload)
    cluster, rollout = config.cluster, config.rollout
    response = workload.sample_tokens - workload.prompt_tokens
    if not cluster.rollout_num_gpus or response <= 0:
        return
    width, layout = cluster.rollout_num_gpus_per_engine, workload.engine_layout
    if config.is_continuous:  # the batch stays full from round to round
        groups = rollout.rollout_batch_size / cluster.engine_count
    else:
        groups = math.ceil(rollout.over_sampling_batch_size / cluster.engine_count)
    requests = groups * rollout.n_samples_per_prompt
    batch = max(1, min(workload.running_requests, layout.dp_size * kv_tokens / workload.sample_tokens))
    if not config.is_continuous:
        batch = min(batch, requests)
    steps = response * requests / batch

    gemm_flops, attention_flops = _token_flops(workload, spec.unsharded, workload.prompt_tokens)
    gemm_seconds = gemm_flops / _gemm_rate(workload) / width
    prompt_tokens = groups * workload.prompt_tokens
    yield Part(
        "generate", "prefill", prompt_tokens * (gemm_seconds + attention_flops / rates.flash_flops / width), True
    )

    elements: float = engine_elements(spec, layout) - spec.frozen_count // layout.attention_size
    if experts := spec.count_elements(spec.unsharded)[1]:  # a step reads only those that one of its tokens chose
        elements -= experts / width * (1 - spec.router_top_k / spec.num_experts) ** batch
    weight_bytes = workload.synced_bytes / (spec.parameter_count + spec.frozen_count)  # less in FP8
    weight_seconds = elements * weight_bytes / rates.memory_bytes
    step_seconds = spec.num_layers * rates.decode_layer_seconds + max(weight_seconds, batch * gemm_seconds)
    context_bytes = (workload.prompt_tokens + response / 2) * workload.kv_token_bytes
    context_bytes += 2 * 4 * spec.state_size(layout.attention_size)
    readers = min(layout.dp_size, batch)  # each group of DP attention reads only its own requests' cache
    cache_seconds = requests / readers * response * context_bytes / rates.memory_bytes
    yield Part("generate", "decoding", steps * step_seconds + cache_seconds, True)

    if width > 1:  # two all-reduces in each layer
        group = _Group(
            rates, width, 1, cluster.actor_num_gpus_per_node if cluster.colocate else cluster.num_gpus_per_node
        )
        token_bytes = 2 * spec.hidden_size * workload.item_bytes
        seconds = steps * group.gather(batch * token_bytes) + group.gather(prompt_tokens * token_bytes)
        yield Part("generate", "engine collectives", 2 * spec.num_layers * seconds, False)


def training_parts(workload: Workload, placement: Placement) -> Iterator[Part]:
    """Yield the time of the slowest pipeline stage."""
    config, spec, rates = workload.config, workload.spec, _rates(workload)
    parallel, training, algorithm = config.parallel, config.training, config.algorithm
    stages, steps = parallel.pipeline_model_parallel_size, training.num_steps_per_rollout
    samples = math.ceil(training.global_batch_size / config.data_parallel_size)
    in_one = training.micro_batch_size
    if training.max_tokens_per_gpu:
        in_one = max(1, training.max_tokens_per_gpu * parallel.context_parallel_size // workload.sample_tokens)
    micro_batches = math.ceil(samples / in_one)
    tokens = samples * workload.sample_tokens / micro_batches / parallel.context_parallel_size

    stage_ranks = config.cluster.trainer_count // stages
    ranges = stage_layers(parallel, spec)
    # No stage between the first and the last is longer than the second.
    shards = [model_shard(config, spec, stage * stage_ranks) for stage in sorted({0, min(1, stages - 1), stages - 1})]
    passes = [_micro_batch_seconds(workload, placement, shard, tokens) for shard in shards]
    compute, collectives = max(passes, key=sum)
    yield Part("train", "forward and backward", steps * micro_batches * compute, True)
    yield Part("train", "pipeline bubble", steps * (len(ranges) - 1) * (compute + collectives), False)

    learners = 1 + algorithm.has_critic
    size = max((sizes.trainer_size(config, spec, shard) for shard in shards), key=lambda size: size.length)
    reduction = 0.0
    expert_ranks = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
    for elements, stride in (size.dense, parallel.tensor_model_parallel_size), (size.experts, expert_ranks):
        if elements:  # gradients are scattered in float32, and weights gathered
            reduction += _trainers(workload, stage_ranks // stride, stride).gather(elements * (4 + workload.item_bytes))
    yield Part("train", "trainer collectives", steps * (micro_batches * collectives + learners * reduction), False)

    step_seconds = size.shard_size * _STEP_BYTES / rates.memory_bytes
    if placement.optimizer_on_host:
        streamed = (1 - placement.deferred_share) * size.shard_size * sizes.state_item_bytes(config)
        gemm_flops = max(_token_flops(workload, shard, 0)[0] for shard in shards) / parallel.tensor_model_parallel_size
        pass_seconds = 3 * micro_batches * tokens * gemm_flops / _gemm_rate(workload)
        deferred = _deferred_seconds(workload, placement, size.shard_size, pass_seconds)
        step_seconds = max(step_seconds, streamed / rates.host_link_bytes + deferred)
    yield Part("train", "optimizer steps", steps * learners * step_seconds, placement.optimizer_on_host)
    whole, frozen = (max(sum(count(shard)) for shard in shards) for count in (spec.count_elements, spec.count_frozen))
    moved = whole * len(config.copied_models) * placement.reference_on_host
    # Frozen weights come from the host once for training, and once for the sync.
    moved += (size.shard_size * learners + 2 * frozen) * placement.weights_sleep_on_host
    yield Part("train", "offloading", moved * workload.item_bytes / rates.host_link_bytes, True)


def _deferred_seconds(workload: Workload, placement: Placement, shard_size: int, pass_seconds: float) -> float:
    """Return what the deferred part of a step adds to passes of that length, with its share of the saves."""
    config, rates, length = workload.config, _rates(workload), placement.deferred_share * shard_size
    gradient, state_bytes = 4 * length / rates.one_way_link_bytes, length * sizes.state_item_bytes(config)
    uploaded = max(0, sizes.selection_bytes(config, length) - placement.selection_gpu_bytes)
    seconds = gradient + uploaded * (1 / rates.host_link_bytes - 1 / rates.one_way_link_bytes)
    seconds += length * _DEFERRED_BYTES / rates.memory_bytes
    seconds += max(0, gradient + state_bytes / rates.host_link_bytes - pass_seconds)
    if (saves := config.checkpoint).save and saves.save_interval and not saves.no_save_optim:
        steps = saves.save_interval * config.training.num_steps_per_rollout
        seconds += (gradient + 2 * state_bytes / rates.one_way_link_bytes) / steps
    return seconds


def _sync_parts(workload: Workload, placement: Placement) -> Iterator[Part]:
    config, rates = workload.config, _rates(workload)
    cluster = config.cluster
    is_local = cluster.colocate and config.parallel.trainers_per_shard == cluster.rollout_num_gpus_per_engine == 1
    rate = rates.sync_bytes
    if cluster.actor_num_nodes > 1 or cluster.rollout_num_gpus > cluster.num_gpus_per_node:
        rate = min(rate, rates.network_bytes)
    interval = cluster.update_weights_interval if config.is_async or config.generates_while_training else 1
    yield Part("sync", "weight sync", workload.synced_bytes / rate / interval, is_local)
    yield Part("sync", "release and resume", rates.switch_seconds * workload.engines_release, True)


def _micro_batch_seconds(
    workload: Workload, placement: Placement, shard: ModelShard, tokens: float
) -> tuple[float, float]:
    """Return a stage's seconds of compute and of collectives for one micro-batch, in all the passes of a round."""
    config, rates = workload.config, _rates(workload)
    training, algorithm = config.training, config.algorithm
    takes_cudnn = config.parallel.context_parallel_size == 1 and workload.sample_tokens >= _CUDNN_TOKENS
    attention_rate = rates.cudnn_flops if takes_cudnn and training.fused_kernels else rates.flash_flops
    gemm_flops, attention_flops = _token_flops(workload, shard, workload.sample_tokens)
    forward = tokens * (gemm_flops / _gemm_rate(workload) + attention_flops / attention_rate) / shard.tensor.count

    method, count = sizes.recomputation(config, placement) or ("block", 0)
    recomputed = 1 if method == "uniform" else min(1, count / len(shard.layers))
    learners = 1 + algorithm.has_critic
    # The frozen models, the critic's values, and the old policy's log-probs of all steps but the first.
    forward_only: float = len(algorithm.frozen_models) + algorithm.has_critic
    if algorithm.loss_type == "policy_loss":
        forward_only += 1 - 1 / training.num_steps_per_rollout
    dense, experts = workload.spec.count_elements(shard)
    fixed = dense * rates.dense_pass_seconds + experts * rates.expert_pass_seconds  # LoRA's merges cost about as much
    passes = 3 - sum(workload.spec.count_frozen(shard)) / (dense + experts)  # a frozen weight has no gradient's GEMM
    compute = forward * (learners * (passes + recomputed) + forward_only) + learners * fixed
    return compute, _forward_collectives(workload, shard, tokens) * (learners * (2 + recomputed) + forward_only)


def _forward_collectives(workload: Workload, shard: ModelShard, tokens: float) -> float:
    """Return the seconds of a forward pass's collectives. None overlaps with compute."""
    config, spec = workload.config, workload.spec
    tp, cp = shard.tensor.count, config.parallel.context_parallel_size
    tensor_group, context_group = _trainers(workload, tp, 1), _trainers(workload, cp, tp)
    expert_group = _trainers(workload, shard.experts.count * shard.expert_tensor.count, 1)
    hidden_bytes = tokens * spec.hidden_size * workload.item_bytes
    stages = config.parallel.pipeline_model_parallel_size
    seconds = _trainers(workload, stages, config.cluster.trainer_count // stages).exchange(hidden_bytes / tp)
    for layer, count in spec.runs(shard.layers):
        is_routed = isinstance(layer.mlp, MoE)
        has_dense_mlp = not isinstance(layer.mlp, MoE) or layer.mlp.shared is not None
        own = 2 * (1 + has_dense_mlp) * tensor_group.gather(hidden_bytes)
        if layer.attention.state_shapes:  # linear attention trades tokens for heads, and back
            own += 2 * context_group.exchange(2 * hidden_bytes / tp)
        else:
            own += context_group.gather(cp * tokens * layer.full_attention.cache_size(tp) * workload.item_bytes)
        if is_routed:
            own += 2 * expert_group.exchange(spec.router_top_k * shard.expert_tensor.count * hidden_bytes / tp)
        seconds += count * own
    return seconds


def _token_flops(workload: Workload, shard: ModelShard, length: int) -> tuple[int, int]:
    """Return the forward FLOPs of a token in these layers: those of its GEMMs, and those of attention."""
    spec = workload.spec
    gemms = 2 * spec.vocab_size * spec.hidden_size * (shard.layers.stop == spec.num_layers)
    attention = 0
    for layer, count in spec.runs(shard.layers):
        gemms += count * _layer_flops(layer, 0)
        attention += count * (_layer_flops(layer, length) - _layer_flops(layer, 0))
    return gemms, attention


@functools.cache
def _layer_flops(layer: DecoderLayer, length: int) -> int:
    return layer.flops(length)


def _rates(workload: Workload) -> Rates:
    return H100 if workload.on_gpu else CPU


def _gemm_rate(workload: Workload) -> float:
    return _rates(workload).moe_flops if workload.spec.num_experts else _rates(workload).dense_flops


class _Group(NamedTuple):
    """The ranks of a collective: `size` of them, `stride` apart."""

    rates: Rates
    size: int
    stride: int
    node_size: int

    @property
    def local(self) -> int:
        """How many of them share a node."""
        return min(self.size, max(1, self.node_size // self.stride))

    @property
    def latency(self) -> float:
        return self.rates.node_latency if self.local == self.size else self.rates.network_latency

    def gather(self, nbytes: float) -> float:
        """Return the seconds of an all-gather or reduce-scatter of this total size. Each rank has its own NIC."""
        if self.size == 1:
            return 0
        rate = self.rates.node_link_bytes
        if self.local < self.size:
            rate = min(rate, self.local * self.rates.network_bytes)
        return self.latency + nbytes * (1 - 1 / self.size) / rate

    def exchange(self, nbytes: float) -> float:
        """Return the seconds of an all-to-all in which each rank deals out this many bytes."""
        if self.size == 1:
            return 0
        near, far = (self.local - 1) / self.rates.node_link_bytes, (self.size - self.local) / self.rates.network_bytes
        return self.latency + nbytes / self.size * max(near, far)


def _trainers(workload: Workload, size: int, stride: int) -> _Group:
    return _Group(_rates(workload), size, stride, workload.config.cluster.actor_num_gpus_per_node)
