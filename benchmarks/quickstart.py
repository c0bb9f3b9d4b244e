"""Rounds of the quickstart's task on the CPU, beside TRL's GRPOTrainer.

usage: python -m benchmarks.quickstart TRL_PYTHON [--rounds N] [--seeds S...] [--runs slime:fp32 trl:bf16 ...]

TRL_PYTHON is the interpreter of an environment with `pip install trl`.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.runs import ROOT, series

RUNS = ["slime:fp32", "slime:bf16", "trl:bf16", "trl:fp32"]
Series = tuple[list[float], list[float]]  # each round's seconds and reward


def ours(precision: str, rounds: int, seed: int, folder: Path) -> Series:
    flags = f"--{precision} --num-rollout {rounds} --seed {seed} --rollout-seed {seed} --run-dir {folder}/run"
    subprocess.run(["bash", ROOT / "scripts/quickstart.sh", *flags.split()], check=True, stdout=subprocess.DEVNULL)
    return series(folder / "run", "perf/step_time"), series(folder / "run", "rollout/raw_reward")


def trl(python: str, precision: str, rounds: int, seed: int, folder: Path) -> Series:
    command = [python, "-m", "benchmarks.trl_round", precision, str(rounds), str(seed), folder / "trl.json"]
    subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
    result = json.loads((folder / "trl.json").read_text())
    return result["seconds"], result["rewards"]


def show(name: str, precision: str, seed: int, seconds: list[float], rewards: list[float]) -> None:
    """Summarize round times. The first warms up; later ones shorten as answers do, and ours as groups become right."""
    times = f"{mean(seconds[1:]):.2f} | {mean(seconds[1:6]):.2f}"
    learning = f"{mean(rewards[:5]):.2f} | {mean(rewards[-5:]):.2f} | {mean(rewards):.2f}"
    print(f"| {name} | {precision} | {seed} | {times} | {learning} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("trl_python")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS)
    options = parser.parse_args()
    print("| Trainer | Precision | Seed | Round, s | Rounds 1 to 5, s | Reward: first 5 | Last 5 | All |")
    print("|---" * 8 + "|")
    for seed in options.seeds:
        for trainer, precision in (run.split(":") for run in options.runs):
            with tempfile.TemporaryDirectory() as name:
                run = precision, options.rounds, seed, Path(name)
                show(trainer, precision, seed, *(ours(*run) if trainer == "slime" else trl(options.trl_python, *run)))


if __name__ == "__main__":
    main()
