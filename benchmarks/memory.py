"""Compares finished runs with their plans, and shows how much their memory drifted.

usage: python -m benchmarks.memory RUN_DIR... [--plot FILE]      The plot, of the first run, needs matplotlib.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from slime.core.units import GIB, MIB
from slime.observability.run_files import MEMORY, PLAN

WARM_UP_ROUNDS = 3
PLACES = {"GPU": True, "host": False}


def snapshots(folder: Path) -> list[dict[str, Any]]:
    return [record for record in map(json.loads, (folder / MEMORY).open()) if "pools" in record]


def largest(snapshot: dict[str, Any], place: str, figure: str) -> int:
    return max((pool[figure] for pool in snapshot["pools"].values() if pool["is_card"] == PLACES[place]), default=0)


def by_phase(folder: Path, place: str) -> dict[str, dict[int, int]]:
    used: dict[str, dict[int, int]] = defaultdict(dict)
    for snapshot in snapshots(folder):
        if snapshot["round"] >= 0:
            used[snapshot["phase"]][snapshot["round"]] = largest(snapshot, place, "used")
    return used


def compare(folder: Path) -> None:
    plan = json.loads((folder / PLAN).read_text())
    first_round = min(snapshot["round"] for snapshot in snapshots(folder) if snapshot["round"] >= 0)
    for place, planned in ("GPU", plan["gpu_peak_gib"]), ("host", plan["host_peak_gib"]):
        if measured := max(largest(snapshot, place, "peak") for snapshot in snapshots(folder)) / GIB:
            steady = [
                [size for index, size in sizes.items() if index >= first_round + WARM_UP_ROUNDS]
                for sizes in by_phase(folder, place).values()
            ]
            drifts = [max(sizes) - min(sizes) for sizes in steady if len(sizes) > 1]
            drift = f"{max(drifts) / MIB:.0f}" if drifts else "-"
            error = planned / measured - 1
            print(f"| {folder.name} | {place} | {planned:.2f} | {measured:.2f} | {error:+.1%} | {drift} |")


def plot(folder: Path, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    for axes, place in zip(figure.subplots(1, 2), PLACES, strict=True):
        peaks: dict[int, int] = defaultdict(int)
        for snapshot in snapshots(folder):
            peaks[snapshot["round"]] = max(peaks[snapshot["round"]], largest(snapshot, place, "peak"))
        peaks.pop(-1)
        axes.plot(list(peaks), [size / GIB for size in peaks.values()], "k--", label="peak of the round")
        for phase in "generate", "release", "sync", "resume_cache":
            sizes = by_phase(folder, place)[phase]
            axes.plot(list(sizes), [size / GIB for size in sizes.values()], ".-", label=f"after {phase}")
        axes.set(title=f"Memory of the {place}", xlabel="round", ylabel="GiB")
        axes.set_ylim(0, 1.1 * max(peaks.values()) / GIB or 1)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path)
    parser.add_argument("--plot", type=Path)
    args = parser.parse_args()
    for folder in args.runs:
        if not all((folder / name).is_file() for name in (PLAN, MEMORY)):
            parser.error(f"{folder} lacks {PLAN} or {MEMORY}. Name the --run-dir of a job that has run.")
    print("| Run | Place | Planned peak, GiB | Measured, GiB | Error | Drift from round 3, MiB |")
    print("|---" * 6 + "|")
    for folder in args.runs:
        compare(folder)
    if args.plot:
        plot(args.runs[0], args.plot)


if __name__ == "__main__":
    main()
