"""Suggests flags that make a job fit. Each suggestion has been planned."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from slime.config.rules import check_rules
from slime.config.section import flag_name
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.allocations import HOST
from slime.memory.plan import Plan, least_shortfall
from slime.memory.workload import Workload
from slime.models.layout import check_layout
from slime.models.tuning import tuned

_Change = tuple[str, dict[str, Any]]
_MOST_AT_ONCE = 3
_MOST_SHOWN = 4
_LORA_RANK = 32


def suggestions(plan: Plan) -> list[str]:
    """Return suggestions, each of which is enough alone. Those that leave the results unchanged come first."""
    changes = list(_changes(plan.workload))
    found: list[tuple[_Change, ...]] = []
    counts = range(1, _MOST_AT_ONCE + 1)
    for chosen in itertools.chain.from_iterable(itertools.combinations(changes, count) for count in counts):
        options = [name for _, values in chosen for name in values]
        needless = any(all(change in chosen for change in earlier) for earlier in found)
        too_much = any(set(options) == {name for _, values in earlier for name in values} for earlier in found)
        if len(set(options)) == len(options) and not needless and not too_much and _fits(plan, chosen):
            found.append(chosen)
        if len(found) == _MOST_SHOWN:
            break
    found += _with_lora(plan, changes)
    larger = [
        f"--max-{'host' if shortfall.place == HOST else 'gpu'}-memory-gib "
        f"{math.ceil((plan.limits.of(shortfall.place) + shortfall.nbytes) / GIB)}"
        for shortfall in sorted(plan.shortfalls, key=lambda shortfall: shortfall.nbytes)
    ]
    flags = [", ".join(text for text, _ in chosen) for chosen in found]
    return [*flags, f"{', '.join(larger)}, if the hardware has that much"]


def _with_lora(plan: Plan, changes: list[_Change]) -> list[tuple[_Change, ...]]:
    """Return the fewest changes with which LoRA would fit, if this is full training and there are any."""
    if plan.workload.spec.frozen_names or plan.workload.config.rollout.debug_rollout_only:
        return []
    text, values = f"--lora-rank {_LORA_RANK}", dict[str, Any](lora_rank=_LORA_RANK)
    if plan.workload.config.bias_update_rate:
        text, values = f"{text} --moe-router-bias-update-rate 0", values | {"moe_router_bias_update_rate": 0.0}
    spec = tuned(plan.workload.spec, plan.workload.config.updated(**values).tuning)
    plan = replace(plan, workload=replace(plan.workload, spec=spec))
    for count in range(_MOST_AT_ONCE):
        for others in itertools.combinations(changes, count):
            options = [name for _, own in others for name in own]
            if len(set(options)) == len(options) and _fits(plan, chosen := ((text, values), *others)):
                return [chosen]
    return []


def _fits(plan: Plan, chosen: tuple[_Change, ...]) -> bool:
    config = plan.workload.config.updated(**{name: value for _, values in chosen for name, value in values.items()})
    try:
        check_rules(config)
        check_layout(config, plan.workload.spec)
        return not least_shortfall(replace(plan.workload, config=config), plan.limits)
    except UsageError:
        return False


def _changes(workload: Workload) -> Iterator[_Change]:
    config = workload.config
    cluster, training, engine = config.cluster, config.training, config.engine
    if engine.sglang_max_total_tokens:
        yield "no --sglang-max-total-tokens", {"sglang_max_total_tokens": None}
    if engine.sglang_max_running_requests and workload.spec.is_recurrent:
        yield "no --sglang-max-running-requests", {"sglang_max_running_requests": None}
    if engine.sglang_mem_fraction_static:
        yield "no --sglang-mem-fraction-static", {"sglang_mem_fraction_static": None}
    if config.optimizer.optimizer_cpu_offload:
        yield "no --optimizer-cpu-offload", {"optimizer_cpu_offload": False}
    if config.optimizer.defer_optimizer_step == "on":
        yield "--defer-optimizer-step auto", {"defer_optimizer_step": "auto"}
    if not (cluster.offload_train and cluster.offload_rollout):
        yield "--offload-train --offload-rollout", {"offload_train": True, "offload_rollout": True}
    full = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    if training.recompute_granularity and any(getattr(training, name) != value for name, value in full.items()):
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1", full
    if (tokens := training.max_tokens_per_gpu) and tokens > workload.sample_tokens:
        for smaller in sorted({max(tokens >> shift, workload.sample_tokens) for shift in (1, 2, 3, 20)}, reverse=True):
            yield f"--max-tokens-per-gpu {smaller}", {"max_tokens_per_gpu": smaller}
    elif not tokens and training.micro_batch_size > 1:
        yield "--micro-batch-size 1", {"micro_batch_size": 1}
    if training.logit_chunk_tokens > 256:
        yield "--log-probs-chunk-size 256", {"log_probs_chunk_size": 256}
    if config.algorithm.use_kl_loss and not config.algorithm.kl_loss_coef:
        yield "no --use-kl-loss", {"use_kl_loss": False}
    yield from _layouts(workload)
    if cluster.colocate and workload.on_gpu:
        for factor in (2, 4, 8):
            if (count := cluster.actor_num_gpus_per_node * factor) <= 8:
                values = {"actor_num_gpus_per_node": count, "rollout_num_gpus": count * cluster.actor_num_nodes}
                yield f"--actor-num-gpus-per-node {count}", values
    if "fp32" in (config.optimizer.exp_avg_dtype, config.optimizer.exp_avg_sq_dtype):
        moments = {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "bf16"}
        yield "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16", moments
    for shift in (1, 2, 3):
        if shorter := (workload.sample_tokens - workload.prompt_tokens) >> shift:
            yield f"--rollout-max-response-len {shorter}", {"rollout_max_response_len": shorter}


def _layouts(workload: Workload) -> Iterator[_Change]:
    config, has_experts = workload.config, workload.spec.num_experts > 0
    kinds = ["tensor_model", "context", "pipeline_model"]
    if has_experts:
        kinds.append("expert_model")
    for name, factor in itertools.product((f"{kind}_parallel_size" for kind in kinds), (2, 4, 8)):
        if (config.cluster.trainer_count if name.startswith("expert") else config.data_parallel_size) % factor == 0:
            values = {name: getattr(config.parallel, name) * factor}
            if has_experts and name.startswith("tensor"):  # or its default would follow
                values["expert_tensor_parallel_size"] = config.parallel.expert_tensor_parallel_size
            yield " ".join(f"{flag_name(key)} {size}" for key, size in values.items()), values
