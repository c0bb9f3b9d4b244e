"""The top of the page: what the run is, how far it has come, and what needs attention."""

import math
import time
from dataclasses import dataclass
from pathlib import PurePath

from slime.report import wording
from slime.report.curves import MOST_EVALUATION_SETS
from slime.report.metric_history import ROUND_SECONDS
from slime.report.run_record import RunRecord

SILENT_SECONDS = 300  # a live run renews its status at least once a minute
_GRADER_ERRORS, _RESTARTS = "rollout/grader_errors", "faults/engine_restarts"
FAULT_METRICS = (_GRADER_ERRORS, _RESTARTS)
_RECENT_ROUNDS = 20


@dataclass(frozen=True)
class Overview:
    state: str | None  # a status's, or "silent"
    facts: list[str]
    done: int
    total: int | None
    times: list[str]
    warnings: list[str]
    notes: list[str]


def overview_of(run: RunRecord) -> Overview:
    status, done = run.status, run.metrics.rounds_done
    state: str | None = status.state if status else None
    if status and state == "running" and time.time() - status.updated > SILENT_SECONDS:
        state = "silent"
    total = status.total_rounds if status and status.total_rounds is not None else run.config.get("num_rollout")
    total = total if isinstance(total, int) and total > 0 else None
    verb = "running" if state == "running" else "ran"
    times = [f"{verb} for {wording.duration(status.updated - status.started)}"] if status else []
    if state == "running" and total and total > done and ROUND_SECONDS in run.metrics.series:
        left = (total - done) * run.metrics.series[ROUND_SECONDS].mean(slice(-_RECENT_ROUNDS, None))
        times.append(f"about {wording.duration(left)} left")
    return Overview(state, _facts(run), done, total, times, _warnings(run), _notes(run))


def _facts(run: RunRecord) -> list[str]:
    flag = run.config.get
    facts = [PurePath(str(flag("hf_checkpoint"))).name] if flag("hf_checkpoint") else []
    if flag("num_rollout") == 0 or flag("debug_rollout_only"):
        facts.append("evaluation only" if flag("num_rollout") == 0 else "rollout only")
    elif method := "sft" if run.is_supervised else flag("advantage_estimator"):
        facts.append(str(method).upper().replace("_PLUS_PLUS", "++").replace("_BASELINE", " with a baseline"))
    if flag("rollout_batch_size") and flag("n_samples_per_prompt"):
        facts.append(
            f"{flag('rollout_batch_size')} \N{MULTIPLICATION SIGN} {flag('n_samples_per_prompt')} samples a round"
        )
    words = {
        "use_opd": "distillation",
        "debug_train_only": "no engines",
        "colocate": "colocated",
        "sglang_speculative_algorithm": "with speculation",
    }
    return facts + [text for name, text in words.items() if flag(name)]


def _warnings(run: RunRecord) -> list[str]:
    series, warnings = run.metrics.series, []
    for key, each in sorted(series.items()):
        if math.isnan(sum(each.values)):
            bad = [index for index, value in zip(each.rounds, each.values, strict=True) if math.isnan(value)]
            since = f"{wording.counted(len(bad), 'round')}, first in " if len(bad) > 1 else ""
            warnings.append(f"{key} was not finite in {since}round {bad[0]:,}.")
    if _GRADER_ERRORS in series and (errors := sum(series[_GRADER_ERRORS].values)) > 0:
        warnings.append(f"The grader failed on {wording.counted(round(errors), 'sample')}, which counted as wrong.")
    if _RESTARTS in series and (restarts := series[_RESTARTS].values[-1]) > 0:
        warnings.append(f"{wording.counted(round(restarts), 'engine')} had to be replaced.")
    return warnings + run.flaws


def _notes(run: RunRecord) -> list[str]:
    notes = []
    if run.metrics.went_back:
        left, resumed = run.metrics.went_back
        notes.append(
            f"The run went back from round {left:,} to round {resumed:,}. The curves follow the later attempt."
        )
    if (count := len(run.metrics.scores)) > MOST_EVALUATION_SETS:
        notes.append(f"The chart has the first {MOST_EVALUATION_SETS} of {count} evaluation sets.")
    return notes
