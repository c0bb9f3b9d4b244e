"""Rounds of the quickstart's task on the CPU, beside TRL's GRPOTrainer.

usage: python -m benchmarks.quickstart TRL_PYTHON [--rounds N] [--seeds S...] [--runs slime:default trl:bf16 ...]

TRL_PYTHON is the interpreter of an environment with `pip install trl`. `slime:default` is the quickstart as it is, and
`slime:bf16` has no --dither-master-weights.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.runs import ROOT, series

RUNS = ["slime:default", "slime:fp32", "slime:bf16", "trl:bf16", "trl:fp32"]
Series = tuple[list[float], list[float]]  # each round's seconds and reward


def ours(precision: str, rounds: int, seed: int, folder: Path) -> Series:
    flags = f"--num-rollout {rounds} --seed {seed} --rollout-seed {seed} --run-dir {folder}/run"
    if precision != "default":
        flags += f" --{precision}"
    subprocess.run(["bash", ROOT / "scripts/quickstart.sh", *flags.split()], check=True, stdout=subprocess.DEVNULL)
    return series(folder / "run", "perf/step_time"), series(folder / "run", "rollout/raw_reward")


def trl(python: str, precision: str, rounds: int, seed: int, folder: Path) -> Series:
    command = [python, "-m", "benchmarks.trl_round", precision, str(rounds), str(seed), folder / "trl.json"]
    subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
    result = json.loads((folder / "trl.json").read_text())
    return result["seconds"], result["rewards"]


def show(name: str, precision: str, seed: int, seconds: list[float], rewards: list[float]) -> None:
    """Summarize round times. Later ones shorten as answers do, and ours as groups become right."""
    times = f"{sum(seconds[:10]):.1f} | {mean(seconds):.2f}"
    learning = " | ".join(f"{mean(part):.2f}" for part in (rewards[:5], rewards[5:10], rewards[-5:]))
    print(f"| {name} | {precision} | {seed} | {times} | {learning} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trl_python")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    options = parser.parse_args()
    if options.rounds < 10:
        parser.error("--rounds must be at least 10")
    print("| Trainer | Precision | Seed | First 10 rounds, s | A round, s | Reward: first 5 | Next 5 | Last 5 |")
    print("|---" * 8 + "|")
    for seed in options.seeds:
        for trainer, precision in (run.split(":") for run in options.runs):
            with tempfile.TemporaryDirectory() as name:
                run = precision, options.rounds, seed, Path(name)
                show(trainer, precision, seed, *(ours(*run) if trainer == "slime" else trl(options.trl_python, *run)))


if __name__ == "__main__":
    main()
