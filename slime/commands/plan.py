"""Says whether a job fits, from its flags alone. Takes those of `slime train`, --search, --json and --async."""

import contextlib
import itertools
import json
import sys
from dataclasses import replace
from typing import Any

from slime.checkpoint.draft_source import new_draft_spec
from slime.checkpoint.hf_weights import as_stored
from slime.checkpoint.hub import model_folder
from slime.checkpoint.lora_source import tuned_spec
from slime.checkpoint.sources import frozen_served_models
from slime.config import Config, parse_config
from slime.config.config_file import expanded
from slime.config.flags import parse_flags
from slime.config.hardware import gpu_sizes
from slime.config.help import help_text, wants_help
from slime.config.mix import prompt_limit
from slime.core.errors import UsageError
from slime.data.prompt_size import prompt_set_bytes
from slime.layers import MTP
from slime.memory.limits import find_limits
from slime.memory.plan import Limits, make_plan
from slime.memory.plan_text import plan_json, plan_summary, plan_table
from slime.memory.search import Layout, LayoutSearch, with_host_limit
from slime.memory.search_text import choice_text, failure_text, fixed_notes, layout_json, ranking_text
from slime.memory.workload import USUAL_PROMPT_TOKENS, Workload
from slime.models import ModelSpec
from slime.models.eagle3 import DraftSpec, load_draft_spec
from slime.models.flags import checked_spec, spec_from_flags, with_images_if_asked
from slime.observability.plain_text import printable
from slime.rollout.notices import flag_notices

_SHOWN_LAYOUTS = 5
_ONLY_CONFIG = ("config.json",)


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(help_text("slime plan FLAGS [--search] [--json] [--async]", __doc__, argv))
        return 0
    details, text = plan_report([word for word in argv if word not in ("--json", "--search")], "--search" in argv)
    print(json.dumps(details, indent=2) if "--json" in argv else text)
    return 0 if details["fits"] else 1


def plan_report(argv: list[str], search: bool) -> tuple[dict[str, Any], str]:
    """Return the plan of a command line, as data and as text."""
    flags = expanded([*argv, "--auto-layout"] if search else argv)
    for_gpus = "max_gpu_memory_gib" in parse_flags(flags).values
    config = parse_config(flags, gpu_count=len(gpu_sizes()) or int(for_gpus))
    print_notices(config)
    notes = []
    if not (prompt_tokens := prompt_limit(config)):
        prompt_tokens = USUAL_PROMPT_TOKENS
        notes.append(f"Prompts are taken to have {prompt_tokens} tokens; --rollout-max-prompt-len sets that.")
    if config.device == "cpu":
        notes.append("This plan is for a machine without a GPU; --max-gpu-memory-gib makes it one for GPUs.")
    if (prompt_bytes := prompt_set_bytes(config)) is None:
        notes.append("--prompt-data cannot be read here, so the memory of its prompts is not counted.")
    spec = tuned_spec(_spec(config), config.tuning)
    workload = Workload(config, spec, _draft(config, spec), prompt_tokens, prompt_set_bytes=prompt_bytes or 0)
    frozen = frozen_served_models(config, has_weights=False)
    workload = replace(workload, frozen_specs={name: own for name, (_, own) in frozen.items()})
    if workload.may_take_turns and not config.data.rollout_max_context_len:
        notes.append("A sample is taken to have one response. For several turns, set --rollout-max-context-len.")
    limits = find_limits(config, for_this_machine=False)
    if config.memory.auto_layout:
        layouts = _searched(workload, limits, _SHOWN_LAYOUTS if search else 1, notes)
        if search or not layouts[0].plan.fits:
            return _search_report(layouts, notes)
        plan = layouts[0].plan
        notes.append(choice_text(layouts[0]))
    else:
        plan = make_plan(workload, limits)
    return plan_json(plan) | {"notes": notes}, "\n".join([plan_table(plan), "", *notes, plan_summary(plan)])


def _searched(workload: Workload, limits: Limits, count: int, notes: list[str]) -> list[Layout]:
    """Return the best layouts, or else one that does not fit. Add to `notes` what the search has assumed."""
    notes += fixed_notes(workload.config)
    is_host_open = workload.on_gpu and not gpu_sizes() and not workload.config.memory.max_host_memory_gib
    if is_host_open:  # this machine is none of the job's
        limits = replace(limits, host=sys.maxsize)
        notes.append("Each node is taken to have the host memory that a layout needs; --max-host-memory-gib limits it.")
    search = LayoutSearch(workload, limits)
    layouts = list(itertools.islice(search.ranked(), count)) or [search.closest()]
    return list(map(with_host_limit, layouts)) if is_host_open else layouts


def _search_report(layouts: list[Layout], notes: list[str]) -> tuple[dict[str, Any], str]:
    best, ranking = layouts[0], [layout_json(layout) for layout in layouts if layout.plan.fits]
    details = plan_json(best.plan) | {"flags": best.flags, "layouts": ranking, "notes": notes}
    if best.plan.fits:
        return details, "\n".join([ranking_text(layouts), "", *notes, plan_summary(best.plan)])
    return details, "\n".join([failure_text(best), *notes])


def print_notices(config: Config) -> None:
    """Print what a run would say of its flags. It goes to stderr, since stdout may be JSON."""
    for notice in *config.notices, *flag_notices(config):
        print(printable(f"note: {notice}"), file=sys.stderr)


def with_best_layout(config: Config, limits: Limits) -> Config:
    """Return the config of a run with --auto-layout, with the layout filled in and a notice that names it."""
    spec = tuned_spec(_spec(config), config.tuning)
    prompt_tokens = prompt_limit(config) or USUAL_PROMPT_TOKENS
    prompt_bytes = prompt_set_bytes(config) or 0
    workload = Workload(config, spec, _draft(config, spec), prompt_tokens, prompt_set_bytes=prompt_bytes)
    search = LayoutSearch(workload, limits)
    if not (best := next(search.ranked(), None)):
        raise UsageError("\n".join([failure_text(search.closest()), *fixed_notes(config)]))
    return best.plan.workload.config.model_copy(update={"notices": (*config.notices, choice_text(best))})


def _spec(config: Config) -> ModelSpec:
    if name := config.checkpoint.hf_checkpoint:
        folder = model_folder(name, "--hf-checkpoint", _ONLY_CONFIG)
        spec = with_images_if_asked(config, checked_spec(config.model, folder), folder)
        with contextlib.suppress(UsageError):  # a plan needs no weights, so a download may be under way
            return as_stored(spec, folder)
        return spec
    if config.reads_images:
        raise UsageError("No flag describes a vision tower, which --multimodal-keys needs. Give --hf-checkpoint.")
    return spec_from_flags(config.model)


def _draft(config: Config, target: ModelSpec) -> DraftSpec | MTP | None:
    if config.drafts_with_mtp:
        return target.mtp
    if name := config.engine.sglang_speculative_draft_model_path:
        return load_draft_spec(model_folder(name, "--sglang-speculative-draft-model-path", _ONLY_CONFIG))
    return new_draft_spec(config, target)
