"""The quickstart's reward with --max-staleness and --use-tis, beside that of synchronous rounds.

usage: python -m benchmarks.staleness [--rounds N] [--seeds S...] [--max-staleness N]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.runs import ROOT, series


def train(flags: str, rounds: int, seed: int) -> tuple[float, float, float]:
    """Return the mean reward of the last 5 rounds and of all, and the mean staleness."""
    with tempfile.TemporaryDirectory() as name:
        run = Path(name, "run")
        flags += f" --fp32 --num-rollout {rounds} --seed {seed} --rollout-seed {seed} --run-dir {run}"
        subprocess.run(["bash", ROOT / "scripts/quickstart.sh", *flags.split()], check=True, stdout=subprocess.DEVNULL)
        rewards = series(run, "rollout/raw_reward")
        return fmean(rewards[-5:]), fmean(rewards), fmean(series(run, "rollout/staleness/mean"))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--max-staleness", type=int, default=2)
    options = parser.parse_args()
    print("| Rounds | Seed | Reward: last 5 rounds | All | Mean staleness |\n|---|---|---|---|---|")
    for name, flags in ("synchronous", ""), ("continuous", f"--max-staleness {options.max_staleness} --use-tis"):
        results = []
        for seed in options.seeds:
            results.append(train(flags, options.rounds, seed))
            print(f"| {name} | {seed} | {' | '.join(f'{value:.2f}' for value in results[-1])} |", flush=True)
        print(f"| {name} | mean | {' | '.join(f'{fmean(column):.2f}' for column in zip(*results, strict=True))} |")


if __name__ == "__main__":
    main()
