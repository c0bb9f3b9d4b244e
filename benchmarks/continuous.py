"""Trained tokens per second with --max-staleness, beside a synchronous round.

usage: python -m benchmarks.continuous FOLDER [--seconds S] [--max-staleness N] [--fp8] [--baseline B] [--tiny] [FLAGS]
       python -m benchmarks.continuous --simulate

The model is a random Qwen3-4B, which is made in FOLDER, and each response is forced to a length of a long-tailed
workload. FLAGS are those of `slime train`. Round 0 warms up. Continuous rounds follow for as long as S allows. They
begin in the steady state: the first groups come with as many tokens as a simulation has given them after 20 rounds. At
the end, the simulation's costs are fitted to the measured rounds, and it gives the long run.

Those first tokens, and the warm-up's, are random and have made-up log-probs, which inflates the log-prob gap.

  --fp8        FP8 in the engine's weights and KV cache, and in the trainer
  --baseline   where the synchronous round runs. `job`: in the same job, after the warm-up. `none`: nowhere. The folder
               of a checkout: first, in a job of its own with that code, and without --fp8
"""

import argparse
import copy
import itertools
import json
import os
import random
import shutil
import string
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.rollout_simulation import Costs, Group, Shape, Simulation, Work, draw_groups, steady_rounds
from benchmarks.runs import ROOT, report, series
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.commands.train import started
from slime.config import parse_config
from slime.engines.client import EngineClient

BOUNDS = (1, 2, 4, 8)
MOST_ROUNDS, SEED = 100, 0
TINY = Shape(groups=4, group_size=2, prompt_tokens=20, median=16, shortest=2, longest=160)
JOB = """--colocate --actor-num-gpus-per-node 1 --use-tis --use-dynamic-batch-size --max-tokens-per-gpu 10240
    --lr 1e-6 --lr-decay-style constant --memory-guard warn --custom-rm-path tests.plugins.even_tokens"""
FP8 = "--rollout-fp8 --fp8-format e4m3 --sglang-kv-cache-dtype fp8_e4m3"

Figures = dict[str, float]


def rollout(args: Namespace, rollout_id: int, source: Any, evaluation: bool = False, synchronous: int = 1) -> Any:
    """Run that many synchronous rounds, and then continuous ones."""
    from slime.rollout.collection import Collection
    from slime.rollout.event_loop import run
    from slime.rollout.sglang_rollout import generate_rollout

    if rollout_id < synchronous:
        return run(Collection(args, rollout_id, source).run())
    return generate_rollout(args, rollout_id, source)


def rollout_with_baseline(args: Namespace, rollout_id: int, source: Any, evaluation: bool = False) -> Any:
    return rollout(args, rollout_id, source, synchronous=2)


def scenario(shape: Shape, bound: int) -> tuple[list[Group], list[Group], list[Group]]:
    """Return the groups of the warm-up, of the synchronous round, and of the continuous rounds."""
    groups = draw_groups(shape, SEED)
    synchronous = list(itertools.islice(groups, shape.groups))
    # Its long samples have all but their last tokens, so that training meets their shapes without a wait.
    warm_up = [Group(item.lengths, [length - 2 for length in item.lengths]) for item in synchronous]
    warm_up.sort(key=lambda item: max(item.lengths), reverse=True)
    short = Group([shape.shortest] * shape.group_size, [0] * shape.group_size)
    warm_up = [item if rank % 8 == 0 else short for rank, item in enumerate(warm_up)]
    simulation = Simulation(shape, bound, groups)
    for _ in range(20):
        simulation.run_round()
    later = itertools.islice(groups, MOST_ROUNDS * shape.groups)
    return warm_up, synchronous, [*simulation.admitted.values(), *later]


def warm_up_short_prefills(engine: EngineClient) -> None:
    """Compile the kernels for a few new tokens, which a timed round needs when most of a prompt is cached."""
    for length in 3, 8, 16:
        engine.post("generate", input_ids=[length] * length, sampling_params={"max_new_tokens": 1})


def write_prompts(path: Path, shape: Shape, groups: list[Group]) -> None:
    rng = random.Random(SEED)
    with path.open("w") as file:
        for group in groups:  # the model's tokenizer has a token for each digit
            text = "".join(rng.choices(string.digits, k=shape.prompt_tokens))
            file.write(json.dumps({"input": text, "metadata": vars(group)}) + "\n")


def expected_work(shape: Shape, bound: int, groups: list[Group], count: int) -> list[Work]:
    """Simulate the very rounds that are measured."""
    simulation = Simulation(shape, bound, iter(copy.deepcopy(groups)))
    return [simulation.run_round() for _ in range(count)]


def show_long_run(shape: Shape, costs: Costs, bounds: tuple[int, ...] = (0, *BOUNDS)) -> None:
    print("| Simulated, 100 rounds | Round, s | Trained tokens/s | Mean staleness |\n|---|---|---|---|")
    for bound in bounds:
        works = steady_rounds(shape, bound, SEED)
        seconds, staleness = fmean(map(costs.round, works)), fmean(age for work in works for age in work.staleness)
        name, rate = f"N = {bound}" if bound else "synchronous", fmean(work.trained for work in works) / seconds
        print(f"| {name} | {seconds:.1f} | {rate:,.0f} | {staleness:.1f} |", flush=True)


def last_round(run: Path, shape: Shape, name: str) -> Figures:
    """Print and return the figures of a run's last round."""
    names = "rollout_time", "train_time", "step_time", "running_requests", "continued_tokens"
    figures = {name: values[-1] for name in names if (values := series(run, f"perf/{name}"))}
    figures["tokens"] = series(run, "rollout/response_len/mean")[-1] * shape.groups * shape.group_size
    print(f"RESULT {name}: {', '.join(f'{key} {value:,.1f}' for key, value in figures.items())}", flush=True)
    return figures


def total(name: str, rounds: list[Figures]) -> float:
    return sum(figures[name] for figures in rounds)


def fitted_costs(rounds: list[Figures], works: list[Work], fit: Callable[..., Costs]) -> Costs:
    generating, training = [figures["rollout_time"] for figures in rounds], total("train_time", rounds)
    costs = replace(
        fit(works, generating),
        trained=training / total("tokens", rounds),
        switch=(total("step_time", rounds) - sum(generating) - training) / len(rounds),
    )
    pairs = (f"{costs.generation(work):.1f} for {taken:.1f}" for work, taken in zip(works, generating, strict=True))
    print(f"RESULT fitted: {costs}\nRESULT seconds of generation, simulated for those measured: {', '.join(pairs)}")
    return costs


def job_flags(run: Path, shape: Shape, groups: list[Group]) -> list[str]:
    write_prompts(prompts := run.with_suffix(".jsonl"), shape, groups)
    return f"""{JOB} --hf-checkpoint {run.parent}/model --prompt-data {prompts} --run-dir {run}
        --rollout-batch-size {shape.groups} --n-samples-per-prompt {shape.group_size}
        --rollout-max-response-len {shape.longest} --rollout-max-context-len {shape.prompt_tokens + shape.longest}
        """.split()


def run_checkout(checkout: Path, run: Path, shape: Shape, groups: list[Group], flags: list[str]) -> Figures:
    """Run the warm-up and the synchronous round with other code."""
    shutil.copy(ROOT / "benchmarks/forced_lengths.py", run.parent)
    own = "--num-rollout", "2", "--custom-generate-function-path", "forced_lengths.generate"
    paths = os.pathsep.join([str(checkout), str(run.parent), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "train.py", *job_flags(run, shape, groups), *own, *flags]
    subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": paths}, check=True)
    return last_round(run, shape, f"synchronous, in {checkout}")


def measure(options: Namespace, shape: Shape, flags: list[str]) -> None:
    began, folder, bound = time.monotonic(), options.folder.absolute(), options.max_staleness
    if not (folder / "model/config.json").exists():
        make_random_checkpoint("tiny" if options.tiny else "qwen3-4B", folder / "model")
    warm_up, synchronous, continuous = scenario(shape, bound)
    is_in_job, run = options.baseline == "job", folder / "run"
    baseline, rounds = list[Figures](), list[Figures]()
    if options.baseline not in ("job", "none"):
        checkout = Path(options.baseline).absolute()
        baseline.append(run_checkout(checkout, folder / "baseline", shape, warm_up + synchronous, flags))
    own = f"""--max-staleness {bound} --num-rollout {MOST_ROUNDS} {FP8 if options.fp8 else ""}
        --rollout-function-path benchmarks.continuous.{"rollout_with_baseline" if is_in_job else "rollout"}
        --custom-generate-function-path benchmarks.forced_lengths.generate"""
    groups = warm_up + (synchronous if is_in_job else []) + continuous
    with started(parse_config([*job_flags(run, shape, groups), *own.split(), *flags])) as loop:
        assert loop is not None
        loop.start()
        warm_up_short_prefills(EngineClient(loop.job.engines.addresses()[0]))
        for rollout_id in range(MOST_ROUNDS - bound - 1):  # the last ones would drain the queue
            loop.run_round(rollout_id)
            elapsed = time.monotonic() - began
            figures = last_round(run, shape, f"round {rollout_id}, at {elapsed:.0f} s")
            if rollout_id:
                (baseline if is_in_job and rollout_id == 1 else rounds).append(figures)
            if rounds and elapsed + total("step_time", rounds) / len(rounds) > options.seconds:
                break
        rate = total("tokens", rounds) / total("step_time", rounds)
        print(f"RESULT continuous: {rate:,.0f} trained tokens/s")
        if baseline:
            before = total("tokens", baseline) / total("step_time", baseline)
            against = "a synchronous round" + ("" if is_in_job else f" of {Path(options.baseline).name}")
            report("Long-tailed rounds, continuous", rate, before, "trained tokens/s", against)
        works = expected_work(shape, bound, continuous, len(rounds))
        if is_in_job:
            works = expected_work(shape, 0, synchronous, 1) + works
            show_long_run(shape, fitted_costs(baseline + rounds, works, Costs().fitted))
        else:  # these rounds say nothing about a nearly empty batch
            show_long_run(shape, fitted_costs(rounds, works, Costs().scaled), (bound,))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=1500, help="no round starts that would end later")
    parser.add_argument("--max-staleness", type=int, default=8)
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--baseline", default="job")
    parser.add_argument("--tiny", action="store_true", help="a tiny model and workload, for a CPU")
    parser.add_argument("--simulate", action="store_true", help="only simulate, with the default costs")
    options, flags = parser.parse_known_args()
    shape = TINY if options.tiny else Shape()
    if options.simulate:
        show_long_run(shape, Costs())
    elif not options.folder or any((options.folder / name).exists() for name in ("run", "baseline")):
        parser.error("name a FOLDER that holds no earlier run")
    elif options.baseline not in ("job", "none") and not Path(options.baseline, "train.py").exists():
        parser.error("--baseline must be `job`, `none`, or a folder with train.py")
    else:
        measure(options, shape, flags)


if __name__ == "__main__":
    main()
