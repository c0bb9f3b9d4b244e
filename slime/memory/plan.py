"""Places a job's state, sizes the KV cache, and says whether the job fits. Plain arithmetic, with no I/O."""

import functools
import itertools
from dataclasses import dataclass

from slime.config.layout import check_layout
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.holdings import CARD, ENGINE_CARD, HOST, PHASES, Holding, holdings
from slime.memory.sizes import Placement, spare_tokens
from slime.memory.workload import Workload

# The KV cache takes what is left, less this share of the limit, which absorbs the error of the estimates.
_HEADROOM = 0.04
_CPU_KV_BYTES = 2 * GIB  # a CPU gains little from a larger batch


@dataclass(frozen=True)
class Limits:
    card: int  # 0 without a GPU
    host: int

    def of(self, place: str) -> int:
        return self.host if place == HOST else self.card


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
    holdings: tuple[Holding, ...]

    @property
    def phases(self) -> list[str]:
        config = self.workload.config
        absent = ["reference"] * (not config.algorithm.frozen_models)
        absent += ["generate", "sync"] * (not config.cluster.rollout_num_gpus)
        absent += ["reference", "train", "sync"] * config.rollout.debug_rollout_only
        return [phase for phase in PHASES if phase not in absent]

    @property
    def places(self) -> list[str]:
        return [place for place in (CARD, ENGINE_CARD, HOST) if any(item.place == place for item in self.holdings)]

    def held(self, place: str, phase: str) -> list[Holding]:
        return [item for item in self.holdings if item.place == place and phase in item.phases]

    def total(self, place: str, phase: str) -> int:
        return sum(item.nbytes for item in self.held(place, phase))

    def peak(self, *places: str) -> int:
        return max(self.total(place, phase) for place in places for phase in self.phases)

    @property
    def allocator_limit(self) -> int | None:
        """What --max-gpu-memory-gib leaves for the tensors of a trainer."""
        if not (self.workload.on_gpu and self.workload.config.memory.max_gpu_memory_gib):
            return None
        outside = ("CUDA context", "sync staging")
        others = (item for item in self.held(CARD, "train") if item.owner != "trainer" or item.name in outside)
        return self.limits.card - sum(item.nbytes for item in others)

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
    """Of the placements that fit, the one with the largest useful KV cache, and then with the least travel."""
    check_layout(workload.config, workload.shape)
    plans = [_with_kv_cache(workload, limits, placement) for placement in _placements(workload)]
    if fitting := [plan for plan in plans if plan.fits]:
        return max(fitting, key=lambda plan: plan.kv_tokens)
    return min(plans, key=lambda plan: sum(shortfall.nbytes for shortfall in plan.shortfalls))


def _placements(workload: Workload) -> list[Placement]:
    """In the order of the bytes that cross the link in a round."""
    config = workload.config
    forced, has_reference = config.optimizer.optimizer_cpu_offload, bool(config.algorithm.frozen_models)
    if not workload.on_gpu:
        return [Placement(optimizer_on_host=forced, reference_on_host=has_reference)]
    may_sleep = config.cluster.offload_train and config.cluster.colocate
    choices = itertools.product(sorted({forced, True}), sorted({False, has_reference}), sorted({False, may_sleep}))
    peers = config.data_parallel_size * config.parallel.context_parallel_size
    steps = config.training.num_steps_per_rollout

    def travel(placement: Placement) -> float:
        optimizer = 10 * steps / peers * placement.optimizer_on_host
        return optimizer + 2 * placement.reference_on_host + 4 / peers * placement.weights_sleep_on_host

    return sorted(itertools.starmap(Placement, choices), key=travel)


def _with_kv_cache(workload: Workload, limits: Limits, placement: Placement) -> Plan:
    def plan(tokens: int) -> Plan:
        return Plan(workload, limits, placement, tokens, tuple(holdings(workload, placement, tokens)))

    if not workload.config.cluster.rollout_num_gpus:
        return plan(0)
    least = max(workload.sample_tokens, workload.eval_sample_tokens) + spare_tokens(workload.config)
    if (asked := _asked_kv_tokens(workload, limits, least)) is not None:
        return plan(asked)
    one = plan(1)
    cache = next(item for item in one.holdings if item.name == "KV cache")
    taken = max(one.total(cache.place, phase) for phase in one.phases if phase in cache.phases)
    room = int(limits.of(cache.place) * (1 - _HEADROOM) - taken) // cache.nbytes
    wanted = workload.running_requests * least
    if not workload.on_gpu:
        wanted = min(wanted, _CPU_KV_BYTES // workload.kv_token_bytes)
    return plan(max(least, min(wanted, room)))


def _asked_kv_tokens(workload: Workload, limits: Limits, least: int) -> int | None:
    engine, asked = workload.config.engine, {}
    if engine.sglang_max_total_tokens:
        asked["--sglang-max-total-tokens"] = engine.sglang_max_total_tokens
    if engine.sglang_mem_fraction_static and workload.on_gpu:
        room = engine.sglang_mem_fraction_static * limits.card - workload.engine_weight_bytes - workload.draft_bytes
        asked["--sglang-mem-fraction-static"] = max(0, int(room / workload.kv_token_bytes))
    for flag, tokens in asked.items():
        if tokens < least:
            raise UsageError(
                f"{flag} leaves a KV cache of {tokens:,} tokens, and the longest sample needs {least:,}. "
                "Raise it, leave it out, or lower --rollout-max-response-len."
            )
    return min(asked.values(), default=None)
