"""Says whether a job fits, from its flags alone. Takes those of `slime train`, --json and --async."""

import contextlib
import json
import sys

from slime.checkpoint.draft_source import new_draft_spec
from slime.checkpoint.hf_weights import as_stored
from slime.checkpoint.hub import model_folder
from slime.config import Config, parse_config
from slime.config.flags import parse_flags
from slime.config.hardware import gpu_sizes
from slime.config.help import help_text, wants_help
from slime.core.errors import UsageError
from slime.data.prompt_size import prompt_set_bytes
from slime.layers import MTP
from slime.memory.limits import find_limits
from slime.memory.plan import make_plan
from slime.memory.plan_text import plan_json, plan_summary, plan_table
from slime.memory.workload import Workload
from slime.models import ModelSpec
from slime.models.eagle3 import DraftSpec, load_draft_spec
from slime.models.flags import checked_spec, spec_from_flags
from slime.observability.plain_text import printable
from slime.rollout.notices import flag_notices

_USUAL_PROMPT_TOKENS = 512
_ONLY_CONFIG = ("config.json",)


def main(argv: list[str]) -> int:
    if wants_help(argv):
        print(help_text("slime plan FLAGS [--json] [--async]", __doc__, argv))
        return 0
    flags = [word for word in argv if word not in ("--json", "--async")]
    for_gpus = "max_gpu_memory_gib" in parse_flags(flags).values
    config = parse_config(flags, gpu_count=len(gpu_sizes()) or int(for_gpus), is_async="--async" in argv)
    print_notices(config)
    notes = []
    if not (prompt_tokens := config.data.rollout_max_prompt_len):
        prompt_tokens = _USUAL_PROMPT_TOKENS
        notes.append(f"Prompts are taken to have {prompt_tokens} tokens; --rollout-max-prompt-len sets that.")
    if config.device == "cpu":
        notes.append("This plan is for a machine without a GPU; --max-gpu-memory-gib makes it one for GPUs.")
    if (prompt_bytes := prompt_set_bytes(config)) is None:
        notes.append("--prompt-data cannot be read here, so the memory of its prompts is not counted.")
    spec = _spec(config)
    workload = Workload(config, spec, _draft(config, spec), prompt_tokens, prompt_set_bytes=prompt_bytes or 0)
    if workload.may_take_turns and not config.data.rollout_max_context_len:
        notes.append("A sample is taken to have one response. For several turns, set --rollout-max-context-len.")
    plan = make_plan(workload, find_limits(config, for_this_machine=False))
    if "--json" in argv:
        print(json.dumps(plan_json(plan) | {"notes": notes}, indent=2))
    else:
        print(plan_table(plan), "", *notes, plan_summary(plan), sep="\n")
    return 0 if plan.fits else 1


def print_notices(config: Config) -> None:
    """Print what a run would say of its flags. It goes to stderr, since stdout may be JSON."""
    for notice in *config.notices, *flag_notices(config):
        print(printable(f"note: {notice}"), file=sys.stderr)


def _spec(config: Config) -> ModelSpec:
    if name := config.checkpoint.hf_checkpoint:
        folder = model_folder(name, "--hf-checkpoint", _ONLY_CONFIG)
        spec = checked_spec(config.model, folder)
        with contextlib.suppress(UsageError):  # a plan needs no weights, so a download may be under way
            return as_stored(spec, folder)
        return spec
    return spec_from_flags(config.model)


def _draft(config: Config, target: ModelSpec) -> DraftSpec | MTP | None:
    if config.drafts_with_mtp:
        return target.mtp
    if name := config.engine.sglang_speculative_draft_model_path:
        return load_draft_spec(model_folder(name, "--sglang-speculative-draft-model-path", _ONLY_CONFIG))
    return new_draft_spec(config, target)
