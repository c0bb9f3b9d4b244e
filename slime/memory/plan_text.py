"""A plan as a table with bars, as a few sentences, and as JSON."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from slime.core.units import GIB, format_bytes
from slime.memory.allocations import ENGINE_GPU, GPU, HOST
from slime.memory.plan import Plan
from slime.memory.suggestions import suggestions
from slime.memory.workload import USUAL_PROMPT_TOKENS, Workload

_BAR_WIDTH = 40
_MARKS = {"trainer": "#", "engine": "=", "rollout manager": "+"}
_TITLES = {GPU: "Each GPU", ENGINE_GPU: "Each engine's GPU", HOST: "Each node's host"}
_PLACE_NAMES = {GPU: "GPU", ENGINE_GPU: "engine GPU", HOST: "host"}


def plan_table(plan: Plan) -> str:
    lines = []
    for place in plan.places:
        limit = plan.limits.of(place)
        rows = {f"{_TITLES[place]}, GiB": list(plan.phases)}
        for name in dict.fromkeys(f"{item.owner}: {item.name}" for item in plan.allocations if item.place == place):
            sizes = [_by_name(plan, place, phase).get(name) for phase in plan.phases]
            rows[f"  {name}"] = ["-" if size is None else f"{size / GIB:.2f}" for size in sizes]
        lines += [f"{name:<38}" + "".join(f"{cell:>11}" for cell in cells) for name, cells in rows.items()]
        for phase in plan.phases:
            total = plan.total(place, phase)
            excess = f"  over by {format_bytes(total - limit)}" if total > limit else ""
            lines.append(f"  {phase:<10}{_bar(plan, place, phase)} {total / GIB:7.2f} of {limit / GIB:.2f}{excess}")
        lines.append("")
    return "\n".join([*lines, "  ".join(f"{mark} {owner}" for owner, mark in _MARKS.items())])


def plan_summary(plan: Plan, mentions_search: bool = True) -> str:
    if not plan.fits:
        causes = [
            f"In the {item.phase} phase, the {_PLACE_NAMES[item.place]} is short of {format_bytes(item.nbytes)}."
            for item in plan.shortfalls
        ]
        options = [f"  {suggestion}" for suggestion in suggestions(plan)]
        if mentions_search and not plan.workload.config.rollout.debug_rollout_only:
            options.append(_search_hint(plan.workload))
        return "\n".join([f"The job does not fit. {' '.join(causes)} It would fit with one of these:", *options])
    peaks = [
        f"{_PLACE_NAMES[place]} {plan.peak(place) / GIB:.1f} of {plan.limits.of(place) / GIB:.1f} GiB"
        for place in plan.places
    ]
    sentences = [f"The job fits, with samples of up to {plan.workload.sample_tokens:,} tokens: {', '.join(peaks)}."]
    if plan.workload.on_gpu:
        placement = plan.placement
        moved = []
        if placement.optimizer_on_host:
            moved.append("the optimizer")
        if placement.reference_on_host:
            moved.append("the reference")
        if placement.weights_sleep_on_host:
            moved.append("the weights of an idle trainer")
        sentences.append(f"On the host: {', '.join(moved) or 'nothing'}.")
    if share := plan.placement.deferred_share:
        sentences.append(f"Deferred: {share:.0%} of the optimizer's step.")
    if layers := plan.placement.recomputed_layers:
        sentences.append(f"Recomputed layers: {layers}.")
    if plan.groups:
        caches = (f"{own.kv_tokens:,} tokens ({own.workload.config.cluster.group.model})" for own in plan.groups)
        sentences.append(f"KV caches: {', '.join(caches)}.")
    elif plan.kv_tokens:
        sentences.append(f"KV cache: {plan.kv_tokens:,} tokens.")
    return " ".join(sentences)


def plan_json(plan: Plan) -> dict[str, Any]:
    def gib(nbytes: float) -> float:
        return round(nbytes / GIB, 3)

    return {
        "fits": plan.fits,
        "gpu_peak_gib": gib(plan.peak(GPU, ENGINE_GPU)),
        "host_peak_gib": gib(plan.peak(HOST)),
        "gpu_limit_gib": gib(plan.limits.gpu),
        "host_limit_gib": gib(plan.limits.host),
        "sample_tokens": plan.workload.sample_tokens,
        "kv_cache_tokens": plan.kv_tokens,
        "placement": asdict(plan.placement),
        "phases": [
            {
                "name": phase,
                "gpu_gib": gib(max(plan.total(GPU, phase), plan.total(ENGINE_GPU, phase))),
                "host_gib": gib(plan.total(HOST, phase)),
                "owners": {
                    place: {name: gib(size) for name, size in _by_name(plan, place, phase).items()}
                    for place in plan.places
                },
            }
            for phase in plan.phases
        ],
        "shortfalls": [{"phase": item.phase, "place": item.place, "gib": gib(item.nbytes)} for item in plan.shortfalls],
        "remedies": [] if plan.fits else suggestions(plan),
    }


def _search_hint(workload: Workload) -> str:
    hint = "`slime plan --search` ranks the layouts that fit, and --auto-layout trains with the first."
    if workload.prompt_tokens > USUAL_PROMPT_TOKENS and not workload.config.data.rollout_max_prompt_len:
        hint += f" Both read no prompts, so add --rollout-max-prompt-len {workload.prompt_tokens}."
    return f"{hint} Leave out the flags that they are to choose."


def _by_name(plan: Plan, place: str, phase: str) -> dict[str, int]:
    return {f"{item.owner}: {item.name}": item.nbytes for item in plan.allocated(place, phase)}


def _bar(plan: Plan, place: str, phase: str) -> str:
    scale, by_owner = max(plan.limits.of(place), plan.peak(place)), Counter[str]()
    for item in plan.allocated(place, phase):
        by_owner[item.owner] += item.nbytes
    bar, reached = "", 0
    for owner, nbytes in by_owner.items():
        reached += nbytes
        bar = bar.ljust(round(_BAR_WIDTH * reached / scale), _MARKS[owner])
    return f"[{bar.ljust(_BAR_WIDTH, '.')}]"
