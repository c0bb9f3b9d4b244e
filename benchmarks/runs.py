"""What several benchmarks need: a clock, the metrics of a run, and a way to report a result."""

import json
import time
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).parents[1]
ROW = "ROW "  # begins the lines that `python -m benchmarks` collects


def seconds(work: Callable[[], object]) -> float:
    import torch

    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def series(folder: Path, name: str) -> list[float]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]


def report(what: str, ours: float, baseline: float, unit: str, against: str) -> None:
    """Print a row of the table of results. The unit is "s" or a rate, and a ratio above 1 means that ours is faster."""
    ratio = baseline / ours if unit == "s" else ours / baseline
    first, second = (f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}" for value in (ours, baseline))
    print(f"{ROW}| {what} | {first} | {second}, {against} | {ratio:.2f} |", flush=True)
