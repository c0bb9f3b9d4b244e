"""Places a job's state, sizes the KV cache, and says whether the job fits. Plain arithmetic, with no I/O."""

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from slime.config.rules import deferral_obstacle
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.allocations import ENGINE_GPU, GPU, HOST, PHASES, Allocation, allocations
from slime.memory.round_time import training_parts
from slime.memory.sizes import (
    OPTIMIZER_PIECE,
    OPTIMIZER_SLOTS,
    Placement,
    selection_bytes,
    selections_fit,
    spare_tokens,
    trainer_size,
)
from slime.memory.workload import Workload
from slime.models.layout import check_engine_layout, check_layout, model_shard, stage_layers

# The KV cache and stored activations take what is left, less this share of the limit, which absorbs errors.
_HEADROOM = 0.04
_STATE_SHARE = 0.3  # of a GPU, the most that recurrent states take unless a flag asks for more
_CPU_KV_BYTES = 2 * GIB  # a CPU gains little from a larger batch
_FLOPS_PER_LINK_BYTE = 10_000  # what a GPU computes while one byte crosses to the host
_SELECTION_SLACK = 1.1  # over the estimate of a deferred step's selection
_SLOT_BYTES = OPTIMIZER_SLOTS * OPTIMIZER_PIECE * 10


@dataclass(frozen=True)
class Limits:
    gpu: int  # 0 without a GPU
    host: int

    def of(self, place: str) -> int:
        return self.host if place == HOST else self.gpu


@dataclass(frozen=True)
class Shortfall:
    phase: str
    place: str
    nbytes: int


@dataclass(frozen=True)
class Plan:
    workload: Workload
    limits: Limits
    placement: Placement
    kv_tokens: int
    allocations: tuple[Allocation, ...]
    groups: tuple["Plan", ...] = ()  # with --sglang-config, one for each group. `allocations` are the tightest one's.

    @property
    def phases(self) -> list[str]:
        config = self.workload.config
        absent = []
        if not config.algorithm.frozen_models:
            absent += ["reference"]
        if not config.cluster.rollout_num_gpus:
            absent += ["generate", "sync"]
        if config.rollout.debug_rollout_only:
            absent += ["reference", "train", "sync"]
        return [phase for phase in PHASES if phase not in absent]

    @property
    def places(self) -> list[str]:
        return [place for place in (GPU, ENGINE_GPU, HOST) if any(item.place == place for item in self.allocations)]

    def allocated(self, place: str, phase: str) -> list[Allocation]:
        return [item for item in self.allocations if item.place == place and phase in item.phases]

    def total(self, place: str, phase: str) -> int:
        return sum(item.nbytes for item in self.allocated(place, phase))

    def peak(self, *places: str) -> int:
        return max(self.total(place, phase) for place in places for phase in self.phases)

    @property
    def allocator_limit(self) -> int | None:
        """What --max-gpu-memory-gib leaves for the tensors of a rank.

        Torch's cache grows up to this. So a part of the headroom is kept from it, for the errors of the other sizes.
        """
        if not (self.workload.on_gpu and self.workload.config.memory.max_gpu_memory_gib):
            return None
        outside = ("CUDA context", "sync staging")
        others = (item for item in self.allocated(GPU, "train") if item.owner != "trainer" or item.name in outside)
        headroom = min(max(0, self.limits.gpu - self.total(GPU, "train")), int(_HEADROOM * self.limits.gpu))
        return self.limits.gpu - sum(item.nbytes for item in others) - headroom // 2

    @property
    def shortfalls(self) -> list[Shortfall]:
        """The worst phase of each place that is over its limit."""
        worst = {place: max(self.phases, key=functools.partial(self.total, place)) for place in self.places}
        found = [Shortfall(phase, place, self.peak(place) - self.limits.of(place)) for place, phase in worst.items()]
        return [shortfall for shortfall in found if shortfall.nbytes > 0]

    @property
    def fits(self) -> bool:
        return not self.shortfalls


def make_plan(workload: Workload, limits: Limits) -> Plan:
    """Choose, of the placements that fit, the one with the largest useful KV cache, and then the fastest."""
    check_layout(workload.config, workload.spec)
    if not workload.config.cluster.has_groups or workload.config.cluster.is_external:
        return _keeping_logits(_with_deferred_step([_best_plan(workload, limits)]))[0]
    groups = workload.for_groups()
    for group in groups:
        check_engine_layout(group.config, group.spec)
    alone = [_best_plan(group, limits) for group in groups]
    placement = Placement(*map(max, zip(*(astuple(plan.placement) for plan in alone), strict=True)))  # all have one
    placed = [_with_kv_cache(plan.workload, limits, placement) for plan in alone]
    plans = tuple(_keeping_logits(_with_deferred_step(placed)))
    tightest = max(plans, key=lambda plan: max(plan.peak(place) / limits.of(place) for place in plan.places))
    return replace(tightest, workload=workload, kv_tokens=plans[0].kv_tokens, groups=plans)


def _best_plan(workload: Workload, limits: Limits) -> Plan:
    workload = _with_request_limit(workload, limits)
    plans = [_with_kv_cache(workload, limits, placement) for placement in _placements(workload)]
    if not (fitting := [plan for plan in plans if plan.fits]):
        return min(plans, key=lambda plan: sum(shortfall.nbytes for shortfall in plan.shortfalls))
    kv_tokens = max(plan.kv_tokens for plan in fitting)
    return min((_recomputing_least(plan) for plan in fitting if plan.kv_tokens == kv_tokens), key=_lost_time)


def least_shortfall(workload: Workload, limits: Limits) -> int:
    """Return 0 if a job fits, or else about how many bytes it lacks. This is much quicker than a whole plan."""
    workload, lacking = _with_request_limit(workload, limits), []
    for placement in reversed(_placements(workload)):
        shortfalls = _with_kv_cache(workload, limits, placement).shortfalls
        lacking.append(sum(item.nbytes for item in shortfalls))
        # The first has the most on the host. On the GPU, another saves at most the slots of a streamed optimizer.
        is_hopeless = len(lacking) == 1 and any(item.place != HOST and item.nbytes > _SLOT_BYTES for item in shortfalls)
        if is_hopeless or not shortfalls:
            break
    return min(lacking)


def largest_kv_cache(workload: Workload, limits: Limits) -> int:
    """Return the tokens of the KV cache with all offloaded that may be, whether or not the host has room for that."""
    workload = _with_request_limit(workload, limits)
    return _with_kv_cache(workload, limits, _placements(workload)[-1]).kv_tokens


def _with_request_limit(workload: Workload, limits: Limits) -> Workload:
    """Run fewer requests at once if their recurrent states, which no request can do without, would crowd the engine."""
    room = _STATE_SHARE * limits.gpu if workload.on_gpu else _CPU_KV_BYTES
    workload = replace(workload, request_limit=None)
    if workload.state_bytes <= room or "max_mamba_cache_size" in workload.config.sglang_options:
        return workload
    return replace(workload, request_limit=max(1, int(workload.running_requests * room / workload.state_bytes)))


def _placements(workload: Workload) -> list[Placement]:
    """List the candidate placements. Each recomputes all layers, unless the flags decide that."""
    config = workload.config
    defers = config.optimizer.defer_optimizer_step == "on"
    forced, has_reference = config.optimizer.optimizer_cpu_offload or defers, bool(config.copied_models)
    longest_stage = max(map(len, stage_layers(config.parallel, workload.job.spec)))
    is_named = config.training.recompute_granularity or config.trainer_plugins.custom_model_provider_path
    layers = 0 if is_named or config.rollout.debug_rollout_only else longest_stage
    if not workload.on_gpu:
        return [Placement(forced, has_reference, recomputed_layers=layers, deferred_share=float(defers))]
    may_sleep = config.cluster.offload_train and config.cluster.colocate
    choices = itertools.product(sorted({forced, True}), sorted({False, has_reference}), sorted({False, may_sleep}))
    return [Placement(*choice, recomputed_layers=layers, deferred_share=float(defers)) for choice in choices]


def _recomputing_least(plan: Plan) -> Plan:
    def recomputing(layers: int) -> Plan:
        return _plan(plan.workload, plan.limits, replace(plan.placement, recomputed_layers=layers), plan.kv_tokens)

    def has_room(layers: int) -> bool:
        place = GPU if plan.workload.on_gpu else HOST
        return recomputing(layers).total(place, "train") <= plan.limits.of(place) * (1 - _HEADROOM)

    return recomputing(bisect.bisect_left(range(plan.placement.recomputed_layers), True, key=has_room))


def _with_deferred_step(plans: Sequence[Plan]) -> Sequence[Plan]:
    """Give a deferred optimizer step the memory that is left, if the step then pays. The plans share a placement."""
    workload, placement = plans[0].workload.job, plans[0].placement
    config, mode = workload.config, workload.config.optimizer.defer_optimizer_step
    may_defer = workload.on_gpu and placement.optimizer_on_host and not config.rollout.debug_rollout_only
    if mode == "off" or not may_defer or deferral_obstacle(config) or not all(plan.fits for plan in plans):
        return plans

    def changed(plans: Sequence[Plan], **changes: Any) -> list[Plan]:
        return [_plan(own.workload, own.limits, replace(own.placement, **changes), own.kv_tokens) for own in plans]

    def left(plans: Sequence[Plan], place: str, phases: Sequence[str]) -> float:
        limit = plans[0].limits.of(place) * (1 - _HEADROOM)
        return max(0, limit - max(plan.total(place, phase) for plan in plans for phase in phases))

    def seconds(plans: Sequence[Plan]) -> float:
        return sum(part.seconds for part in training_parts(workload, plans[0].placement))

    deferring = plans
    if mode == "auto":
        needed = changed(plans, deferred_share=1.0)[0].peak(HOST) - plans[0].peak(HOST)
        share = min(100, int(100 * left(plans, HOST, plans[0].phases) / needed)) / 100
        if not (share and selections_fit(config) and selections_fit(config.for_critic())):
            return plans
        most = changed(plans, deferred_share=share, recomputed_layers=_placements(workload)[0].recomputed_layers)
        layers = max(_recomputing_least(own).placement.recomputed_layers for own in most)
        deferring = changed(most, recomputed_layers=layers)
    shard_size = trainer_size(config, workload.spec, model_shard(config, workload.spec, 0)).shard_size
    wanted = _SELECTION_SLACK * selection_bytes(config, deferring[0].placement.deferred_share * shard_size)
    deferring = changed(deferring, selection_gpu_bytes=int(min(wanted, left(deferring, GPU, ["train"]))))
    pays = all(plan.fits for plan in deferring) and seconds(deferring) < seconds(plans)
    return deferring if pays or mode == "on" else plans


def _keeping_logits(plans: Sequence[Plan]) -> Sequence[Plan]:
    """Spare the backward pass a GEMM of the head if there is still room. That gains the least, so it comes last."""
    placement = replace(plans[0].placement, keeps_logits=True)
    keeping = [_plan(own.workload, own.limits, placement, own.kv_tokens) for own in plans]
    has_room = all(own.total(GPU, "train") <= own.limits.gpu * (1 - _HEADROOM) for own in keeping)
    return keeping if plans[0].workload.on_gpu and has_room else plans


def _lost_time(plan: Plan) -> float:
    """Estimate a round's cost of offloading and recomputing, in bytes per parameter over the host link."""
    config, placement = plan.workload.config, plan.placement
    peers = config.data_parallel_size * config.parallel.context_parallel_size
    optimizer = 10 * config.training.num_steps_per_rollout / peers * placement.optimizer_on_host
    spec = plan.workload.spec
    trained, frozen = (
        sum(count(spec.unsharded)) / spec.parameter_count for count in (spec.count_trained, spec.count_frozen)
    )
    sleep = 4 * (trained / peers + frozen) * placement.weights_sleep_on_host
    transfers = trained * optimizer + 2 * placement.reference_on_host + sleep
    share = placement.recomputed_layers * config.parallel.pipeline_model_parallel_size / plan.workload.spec.num_layers
    flops = 2 * share * config.rollout.samples_per_round * plan.workload.sample_tokens / peers
    return transfers + flops / _FLOPS_PER_LINK_BYTE


def _plan(workload: Workload, limits: Limits, placement: Placement, kv_tokens: int) -> Plan:
    return Plan(workload, limits, placement, kv_tokens, tuple(allocations(workload, placement, kv_tokens)))


def _with_kv_cache(workload: Workload, limits: Limits, placement: Placement) -> Plan:
    plan = functools.partial(_plan, workload, limits, placement)
    if not workload.config.cluster.rollout_num_gpus or workload.config.cluster.is_external:
        return plan(0)
    least = max(workload.sample_tokens, workload.eval_sample_tokens) + spare_tokens(workload.config)
    if (asked := _asked_kv_tokens(workload, limits, least)) is not None:
        return plan(asked)
    one = plan(1)
    cache = next(item for item in one.allocations if item.name == "KV cache")
    taken = max(one.total(cache.place, phase) for phase in one.phases if phase in cache.phases)
    room = int(limits.of(cache.place) * (1 - _HEADROOM) - taken) // cache.nbytes
    wanted = workload.requests_per_cache * least
    if not workload.on_gpu:
        wanted = min(wanted, _CPU_KV_BYTES // workload.kv_token_bytes)
    return plan(max(least, min(wanted, room)))


def _asked_kv_tokens(workload: Workload, limits: Limits, least: int) -> int | None:
    engine, asked = workload.config.engine, {}
    if engine.sglang_max_total_tokens:
        asked["--sglang-max-total-tokens"] = engine.sglang_max_total_tokens
    if engine.sglang_mem_fraction_static and workload.on_gpu:
        room = engine.sglang_mem_fraction_static * limits.gpu - workload.engine_weight_bytes - workload.draft_bytes
        room -= workload.state_bytes
        asked["--sglang-mem-fraction-static"] = max(0, int(room / workload.kv_token_bytes))
    for flag, tokens in asked.items():
        if tokens < least:
            raise UsageError(
                f"{flag} leaves a KV cache of {tokens:,} tokens, and the longest sample needs {least:,}. "
                "Raise it, leave it out, or lower --rollout-max-response-len."
            )
    return min(asked.values(), default=None)
