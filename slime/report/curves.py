"""The learning curves that the report knows, and their charts for a run."""

from dataclasses import dataclass

from slime.report.charts import Chart, Line, line_chart
from slime.report.metric_history import REWARD
from slime.report.run_record import RunRecord

MOST_EVALUATION_SETS = 8  # the style sheet has as many colours


@dataclass(frozen=True)
class Curve:
    title: str
    key: str
    floor: float | None = 0
    is_headline: bool = False


# The first that a run has is its goal.
CURVES = (
    Curve("Reward", REWARD, None, is_headline=True),
    Curve("Reverse KL to the teacher", "rollout/opd_reverse_kl", is_headline=True),
    Curve("Log-prob gap", "train/train_rollout_logprob_abs_diff", is_headline=True),
    Curve("Accept length", "rollout/spec_accept_length", 1, is_headline=True),
    Curve("MTP loss", "train/mtp_loss"),
    Curve("Load-balancing loss", "train/load_balancing_loss"),
    Curve("Draft loss", "train/draft_loss"),
    Curve("Draft accuracy", "train/draft_accuracy"),
    Curve("Loss", "train/loss", None),
    Curve("Response length", "rollout/response_lengths"),
    Curve("Truncated share", "rollout/truncated"),
    Curve("Turns of an episode", "rollout/agent/turns"),
    Curve("Tool calls", "rollout/agent/tool_calls"),
    Curve("Malformed calls", "rollout/agent/malformed_calls"),
    Curve("Forks", "rollout/agent/forks"),
    Curve("Entropy", "train/entropy_loss"),
    Curve("KL to the reference", "train/kl_loss"),
    Curve("Value loss", "train/critic-value_loss"),
    Curve("Gradient norm", "train/grad_norm"),
)


@dataclass(frozen=True)
class Panel:
    title: str
    source: str
    chart: Chart
    is_large: bool = False


def curves_of(run: RunRecord) -> list[Curve]:
    series = run.metrics.series
    is_taught = run.is_supervised or (run.config.get("use_opd") and REWARD in series and not any(series[REWARD].values))
    hidden = {REWARD} if is_taught else set()
    hidden |= {"rollout/truncated"} if run.is_supervised else set()
    return [curve for curve in CURVES if curve.key in series and curve.key not in hidden]


def learning_panels(run: RunRecord) -> list[Panel]:
    panels: list[Panel] = []
    for curve in curves_of(run):
        line = Line(curve.title, run.metrics.series[curve.key], "c0")
        panels.append(Panel(curve.title, curve.key, line_chart([line], curve.floor), is_large=not panels))
    sources = list(run.metrics.source_rewards.items())
    if panels and panels[0].source == REWARD:
        for start in reversed(range(0, len(sources), MOST_EVALUATION_SETS)):
            shown = sources[start : start + MOST_EVALUATION_SETS]
            lines = [Line(name, series, f"c{index}") for index, (name, series) in enumerate(shown)]
            panels.insert(1, Panel("Reward by source", "rollout/source/*/raw_reward", line_chart(lines), True))
    if scores := list(run.metrics.scores.items())[:MOST_EVALUATION_SETS]:
        lines = [Line(name, series, f"c{index}") for index, (name, series) in enumerate(scores)]
        panels.insert(
            1, Panel("Evaluation", f"eval/{scores[0][0] if len(scores) == 1 else '*'}", line_chart(lines), True)
        )
    return panels
