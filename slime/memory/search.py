"""Searches the layouts of a job for those that fit, and ranks them by the estimated time of a round.

A full plan takes milliseconds, and a large job has thousands of layouts. So each layout waits in a heap under a lower
bound of its time, and is planned only once nothing else can be faster.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from slime.config import Config
from slime.config.rules import check_rules
from slime.config.section import flag_name
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.allocations import HOST
from slime.memory.plan import Limits, Plan, largest_kv_cache, least_shortfall, make_plan
from slime.memory.round_time import RoundTime, generation_parts, round_time, training_parts
from slime.memory.sizes import Placement
from slime.memory.workload import Workload
from slime.models.layout import check_layout

Options = dict[str, Any]

TP, PP = "tensor_model_parallel_size", "pipeline_model_parallel_size"
CP, EP, ETP = "context_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"
ENGINE_SIZE = "rollout_num_gpus_per_engine"
_STAGE_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_MICRO_BATCH = ("max_tokens_per_gpu", "micro_batch_size")
_PLACEMENT = ("recompute_granularity", "optimizer_cpu_offload")
SEARCHED = (TP, PP, *_STAGE_ENDS, CP, EP, ETP, *_MICRO_BATCH, ENGINE_SIZE, *_PLACEMENT)

_HOST_MARGIN = 1.1  # in a run, the flag is also the guard's limit
_LEAST_CP_TOKENS = 1024  # of a sample on one rank
_MOST_MICRO_BATCH_TOKENS = 32768  # unless one sample has more; beyond it, a pass's fixed cost no longer shows


@dataclass(frozen=True)
class Layout:
    options: Options  # those that the search has set
    plan: Plan
    time: RoundTime

    @property
    def flags(self) -> list[str]:
        words = []
        for name, value in self.options.items():
            words += [flag_name(name)] if value is True else [flag_name(name), str(value)]
        return words


class LayoutSearch:
    """The layouts of one job. An option in `Config.given` keeps its value in all of them."""

    def __init__(self, workload: Workload, limits: Limits) -> None:
        self._workload = replace(workload, config=workload.config.updated(auto_layout=False))
        self._limits = limits
        self._refusals: list[UsageError] = []
        # Each layout of the trainers, with the bytes that it lacks even without engines.
        self._trainers = list(self._checked_trainers())
        self._engines = [
            options
            for options in _engine_sizes(workload)
            if self._trainers and self._allows(self._trainers[0][0] | options)
        ]
        if not self._engines:
            cause = self._refusals[-1 if self._trainers else 0]
            raise UsageError(f"No layout goes with these flags. {cause}")

    def ranked(self) -> Iterator[Layout]:
        """Yield the layouts that fit, fastest first. Of those with the same parallel sizes, only the best is."""
        config = self._workload.config
        overlaps = config.is_async or config.generates_while_training
        trainers = [options for options, lacking in self._trainers if not lacking]
        training = [tuple(training_parts(self._with(options), Placement())) for options in trainers]
        heap: list[tuple[float, int, Options, int | Layout | None]] = []
        for engine in self._engines:
            if not (room := self._most_kv_tokens(self._with(engine))):
                continue
            generation = tuple(generation_parts(self._with(engine), room))
            for options, parts in zip(trainers, training, strict=True):
                heap.append((RoundTime(generation + parts, overlaps).seconds, len(heap), options | engine, None))
        heapq.heapify(heap)
        seen = set()
        while heap:
            _, order, options, known = heapq.heappop(heap)
            if (sizes := tuple(options.get(name) for name in (TP, PP, CP, EP))) in seen:
                continue
            if isinstance(known, Layout):
                seen.add(sizes)
                yield known
                continue
            try:
                if known is None:
                    workload = self._with(options)
                    kv_tokens = largest_kv_cache(workload, self._limits)
                    bound = round_time(workload, Placement(), kv_tokens).seconds
                    heapq.heappush(heap, (bound, order, options, kv_tokens))
                elif (layout := self._planned(options)).plan.fits:
                    heapq.heappush(heap, (layout.time.seconds, order, options, layout))
            except UsageError:  # such as a KV cache that a flag makes too small for this engine
                continue

    def closest(self) -> Layout:
        """Return a layout that lacks little memory, for a job of which none fits."""
        trainer = min(reversed(self._trainers), key=lambda each: each[1])[0]
        layouts = []
        for engine in self._engines:
            try:
                layouts.append(self._planned(trainer | engine))
            except UsageError as error:
                self._refusals.append(error)
        if not layouts:
            raise UsageError(f"No layout goes with these flags. {self._refusals[-1]}")
        return min(layouts, key=lambda layout: sum(shortfall.nbytes for shortfall in layout.plan.shortfalls))

    def _checked_trainers(self) -> Iterator[tuple[Options, int]]:
        for sizes in _parallel_sizes(self._workload):
            for micro_batch in _micro_batches(self._with(sizes)):
                workload = _without_engines(self._with(sizes | micro_batch))
                if not self._is_valid(workload.config):
                    break
                lacking = least_shortfall(workload, self._limits)
                yield sizes | micro_batch, lacking
                if lacking:  # and so would larger micro-batches
                    break

    def _planned(self, options: Options) -> Layout:
        """Plan a layout. The plan itself places the state, and recomputes as little as it can."""
        workload = self._with(options)
        check_rules(workload.config)
        plan = make_plan(workload, self._limits)
        layout = Layout(options, plan, round_time(plan.workload, plan.placement, plan.kv_tokens))
        placement = plan.placement
        may_offload = workload.on_gpu and "optimizer_cpu_offload" not in workload.config.given
        if plan.fits and may_offload and placement.recomputed_layers and not placement.optimizer_on_host:
            other = self._planned(options | {"optimizer_cpu_offload": True})  # which leaves room for activations
            if other.plan.fits and other.time.seconds < layout.time.seconds:
                return other
        return layout

    def _most_kv_tokens(self, workload: Workload) -> int:
        """Return the tokens that an engine's weights leave room for, or 0 if those are less than a sample."""
        if not workload.config.cluster.rollout_num_gpus:
            return 1
        room = self._limits.gpu - workload.engine_weight_bytes if workload.on_gpu else self._limits.host
        tokens = room // workload.kv_token_bytes
        return tokens if tokens >= workload.sample_tokens else 0

    def _with(self, options: Options) -> Workload:
        config = self._workload.config
        config = config.updated(**options).model_copy(update={"given": config.given | set(options)})
        if ETP not in config.given:
            config = config.updated(expert_tensor_parallel_size=config.parallel.tensor_model_parallel_size)
        return replace(self._workload, config=config)

    def _allows(self, options: Options) -> bool:
        return self._is_valid(self._with(options).config)

    def _is_valid(self, config: Config) -> bool:
        try:
            check_rules(config)
            check_layout(config, self._workload.spec)
        except UsageError as error:
            self._refusals.append(error)
            return False
        return True


def with_host_limit(layout: Layout) -> Layout:
    """Add the flag for the host memory that a layout takes, for a search that had no limit on that."""
    plan = layout.plan
    options = {"max_host_memory_gib": math.ceil(_HOST_MARGIN * plan.peak(HOST) / GIB)}
    workload = replace(plan.workload, config=plan.workload.config.updated(**options))
    limits = replace(plan.limits, host=options["max_host_memory_gib"] * GIB)
    return Layout(layout.options | options, replace(plan, workload=workload, limits=limits), layout.time)


def _without_engines(workload: Workload) -> Workload:
    return replace(workload, config=workload.config.updated(rollout_num_gpus=0, sglang_dp_size=1, sglang_ep_size=1))


def _parallel_sizes(workload: Workload) -> Iterator[Options]:
    """Yield the parallel sizes that divide the ranks, the smallest first. TP stays within a node."""
    config, spec = workload.config, workload.spec
    ranks = config.cluster.trainer_count

    def choices(name: str, candidates: list[int]) -> list[int]:
        return [getattr(config.parallel, name)] if name in config.given else candidates

    def is_whole(product: int, *names: str) -> bool:
        """Say whether sizes divide the ranks. If only the user's do not, they pass, for the rules to name them."""
        given = math.prod(getattr(config.parallel, name) for name in names if name in config.given)
        return ranks % product == 0 or product == given

    for pp, tp, cp in itertools.product(
        choices(PP, [size for size in _divisors(ranks) if size <= spec.num_layers]),
        choices(TP, _divisors(config.cluster.actor_num_gpus_per_node)),
        choices(
            CP, [size for size in _divisors(ranks) if size == 1 or size * _LEAST_CP_TOKENS <= workload.sample_tokens]
        ),
    ):
        if not is_whole(pp * tp * cp, PP, TP, CP):
            continue
        sizes: Options = {TP: tp, PP: pp, **_stage_ends(config, spec.num_layers, pp), CP: cp}
        if not spec.num_experts:
            yield _not_given(config, sizes | ({"sequence_parallel": True} if tp > 1 else {}))
            continue
        [etp] = choices(ETP, [1])  # sharding an expert multiplies the traffic, and saves no more than EP does
        for ep in choices(EP, _divisors(spec.num_experts)):
            if is_whole(pp * ep * etp, PP, EP, ETP):
                yield _not_given(config, sizes | {EP: ep, ETP: etp})


def _stage_ends(config: Config, layers: int, stages: int) -> Options:
    """Shorten the first and the last stage, which also hold the vocabulary, if the layers do not divide evenly."""
    if layers % stages == 0 or config.given & set(_STAGE_ENDS):
        return {}
    left = layers - (stages - 2) * math.ceil(layers / stages)
    if left < 2:  # then the ends have to be the longer stages
        left = layers - (stages - 2) * (layers // stages)
    return dict(zip(_STAGE_ENDS, (left - left // 2, left // 2), strict=True))


def _micro_batches(workload: Workload) -> list[Options]:
    """List micro-batches of 1, 2, 4... of the longest samples, smallest first."""
    config = workload.config
    if config.training.max_tokens_per_gpu or (
        "micro_batch_size" in config.given and not config.training.use_dynamic_batch_size
    ):
        return [{}]
    sample = math.ceil(workload.sample_tokens / config.parallel.context_parallel_size)
    share = math.ceil(config.training.global_batch_size / max(1, config.data_parallel_size))
    counts = [1]
    while counts[-1] < share and 2 * counts[-1] * sample <= _MOST_MICRO_BATCH_TOKENS:
        counts.append(min(2 * counts[-1], share))
    return [
        _not_given(config, {"use_dynamic_batch_size": True}) | {"max_tokens_per_gpu": count * sample}
        for count in counts
    ]


def _engine_sizes(workload: Workload) -> list[Options]:
    config = workload.config
    if ENGINE_SIZE in config.given or config.engine.rollout_engine == "embedded" or not config.cluster.rollout_num_gpus:
        return [{}]
    return [{ENGINE_SIZE: size} for size in _divisors(config.cluster.rollout_num_gpus)]


def _not_given(config: Config, options: Options) -> Options:
    return {name: value for name, value in options.items() if name not in config.given}


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
