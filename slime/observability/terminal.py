"""A run's terminal output: a progress bar, and one line for each round."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from slime.observability.plain_text import printable

_SHOWN_CHARACTERS = 160
# Label, metric, format.
_FIGURES = (
    ("reward", "rollout/raw_reward", "6.3f"),
    ("length", "rollout/response_lengths", "6.1f"),
    ("accept", "rollout/spec_accept_length", ".2f"),
    ("loss", "train/loss", "+.4f"),
    ("value loss", "train/critic-value_loss", ".4f"),
    ("gap", "train/train_rollout_logprob_abs_diff", ".1e"),
)
_SECONDS = {"generate": "rollout", "train": "train", "switch": "handover", "save": "save_model"}


class Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = TextColumn("{task.description:<14}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        self._progress = Progress(
            *columns,
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._task = self._progress.add_task("start", total=None)

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def say(self, text: str, style: str | None = None) -> None:
        """Print a line, with control characters escaped, because it may hold a model's output."""
        self._console.print(printable(text), style=style)

    def notices(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.say(f"note: {text}", "dim")

    def warnings(self, texts: Iterable[str]) -> None:
        for text in texts:
            self.say(f"warning: {text}", "yellow")

    def show_phase(self, phase: str) -> None:
        self._progress.update(self._task, description=phase.replace("_", " "))

    def show_rounds(self, done: int, total: int) -> None:
        self._progress.update(self._task, completed=done, total=total)

    def show_round(self, rollout_id: int, metrics: Mapping[str, float]) -> None:
        figures = [f"{label} {metrics[key]:{style}}" for label, key, style in _FIGURES if key in metrics]
        seconds = [
            f"{label} {metrics[key]:.1f}s"
            for label, name in _SECONDS.items()
            if (key := f"perf/{name}_time") in metrics
        ]
        peaks = [
            f"{label} {metrics[key]:.1f} GiB"
            for label, key in (("GPU", "memory/gpu_peak_gib"), ("host", "memory/host_peak_gib"))
            if metrics.get(key)
        ]
        self.say(" | ".join(" ".join(part) for part in ([f"round {rollout_id:>3}"], figures, seconds, peaks) if part))

    def show_evaluation(self, rounds_trained: int, metrics: Mapping[str, float]) -> None:
        shown = {key.removeprefix("eval/"): value for key, value in metrics.items() if key.count("/") == 1}
        figures = [f"{name} {value:.3f}" for name, value in shown.items() if not name.endswith("truncated_ratio")]
        self.say(f"eval after {rounds_trained} rounds | {' '.join(figures)}", "bold")

    def show_samples(self, title: str, samples: Sequence[tuple[str, str, float]]) -> None:
        """Print samples, each of which is a prompt, a response and a reward."""
        self.say(title, "bold")
        for prompt, response, reward in samples:
            asked, answered = prompt[-_SHOWN_CHARACTERS:], response[:_SHOWN_CHARACTERS]
            ellipsis = "" if answered == response else "..."
            self.say(f"  {asked!r} -> {answered!r}{ellipsis}  reward {reward:g}")
