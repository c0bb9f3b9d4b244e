"""Shows the result of a layout search, as text and as JSON."""

from collections.abc import Sequence
from typing import Any

from slime.config import Config
from slime.config.section import flag_name
from slime.core.units import GIB
from slime.memory.allocations import ENGINE_GPU, GPU, HOST
from slime.memory.plan_text import plan_json, plan_summary, plan_table
from slime.memory.search import SEARCHED, Layout
from slime.memory.sizes import recomputation


def ranking_text(layouts: Sequence[Layout]) -> str:
    """Return the layouts as a table, each one's flags, and the parts of the first one's estimate."""
    rows = [{"#": str(number)} | _columns(layout) for number, layout in enumerate(layouts, 1)]
    widths = {title: max(len(title), *(len(row[title]) for row in rows)) for title in rows[0]}
    lines = ["Layouts that fit, fastest first:", "  ".join(title.rjust(width) for title, width in widths.items())]
    lines += ["  ".join(row[title].rjust(width) for title, width in widths.items()) for row in rows]
    lines += ["", "Flags to add:"]
    lines += [f"{number}  {' '.join(layout.flags) or 'none'}" for number, layout in enumerate(layouts, 1)]
    best = layouts[0]
    lines += ["", f"A round of the first, if each sample has all {best.plan.workload.sample_tokens:,} tokens:"]
    for part in best.time.parts:
        basis = "from rates measured on one H100" if part.is_measured else "assumed, never measured"
        lines.append(f"  {part.phase:<10}{part.name:<22}{part.seconds:9.1f} s  {basis}")
    if best.time.overlaps:
        lines.append("  Generation and training overlap, so only the longer one counts.")
    if best.plan.workload.speculates:
        lines.append("  What speculation gains or loses is not counted.")
    return "\n".join(lines)


def layout_json(layout: Layout) -> dict[str, Any]:
    parts = [
        {"phase": part.phase, "name": part.name, "seconds": round(part.seconds, 3), "measured": part.is_measured}
        for part in layout.time.parts
    ]
    own = {"flags": layout.flags, "round_seconds": round(layout.time.seconds, 3), "round_parts": parts}
    return own | plan_json(layout.plan)


def choice_text(layout: Layout) -> str:
    return f"--auto-layout chose {' '.join(layout.flags) or 'nothing, since the flags fix the whole layout'}."


def fixed_notes(config: Config) -> list[str]:
    flags = [flag_name(name) for name in SEARCHED if name in config.given]
    return [f"Given, and so not searched: {', '.join(flags)}."] if flags else []


def failure_text(closest: Layout) -> str:
    added = f" with {' '.join(closest.flags)}" if closest.flags else ""
    plan = closest.plan
    return (
        f"No layout fits. This is the plan{added}:\n\n{plan_table(plan)}\n\n{plan_summary(plan, mentions_search=False)}"
    )


def _columns(layout: Layout) -> dict[str, str]:
    plan, config = layout.plan, layout.plan.workload.config
    parallel = config.parallel
    method, layers = recomputation(config, plan.placement) or ("block", 0)
    columns = {
        "round, s": f"{layout.time.seconds:.1f}",
        "generate": f"{layout.time.of('generate'):.1f}",
        "train": f"{layout.time.of('train'):.1f}",
        "TP": parallel.tensor_model_parallel_size,
        "PP": parallel.pipeline_model_parallel_size,
        "CP": parallel.context_parallel_size,
        "EP": parallel.expert_model_parallel_size,
        "DP": config.data_parallel_size,
        "tokens": plan.workload.micro_batch_tokens,
        "recomputed": "all" if method == "uniform" else layers,
        "optimizer": "host" if plan.placement.optimizer_on_host or not plan.workload.on_gpu else "GPU",
        "engine": config.cluster.rollout_num_gpus_per_engine if config.cluster.rollout_num_gpus else "-",
        "GPU GiB": f"{plan.peak(GPU, ENGINE_GPU) / GIB:.1f}",
        "host GiB": f"{plan.peak(HOST) / GIB:.1f}",
    }
    return {title: str(value) for title, value in columns.items()}
