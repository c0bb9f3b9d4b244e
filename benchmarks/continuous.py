"""Trained tokens per second with --max-staleness, beside a synchronous round of the same colocated job.

usage: python -m benchmarks.continuous FOLDER [--seconds S] [--max-staleness N] [--tiny] [FLAGS of slime train]
       python -m benchmarks.continuous --simulate

The model is a random Qwen3-4B, which is made in FOLDER, and each response is forced to a length of a long-tailed
workload. Round 0 warms up, and round 1 is synchronous. Continuous rounds follow for as long as S allows. They begin in
the steady state: the first groups come with as many tokens as a simulation has given them after 20 rounds. At the
end, the simulation's costs are fitted to the measured rounds, and it gives the long run for each bound.

Those first tokens, and the warm-up's, are random and have made-up log-probs, which inflates the log-prob gap.
"""

import argparse
import copy
import itertools
import json
import math
import random
import string
import time
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.rollout_simulation import Costs, Group, Shape, Simulation, Work, draw_groups, steady_rounds
from benchmarks.runs import series
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.commands.train import started
from slime.config import parse_config
from slime.core.sample import Sample

BOUNDS = (1, 2, 4, 8)
FIRST_CONTINUOUS, MOST_ROUNDS, SEED = 2, 100, 0
TINY = Shape(groups=4, group_size=2, prompt_tokens=20, median=16, shortest=2, longest=160)
JOB = """--colocate --actor-num-gpus-per-node 1 --use-tis --use-dynamic-batch-size --max-tokens-per-gpu 10240
    --lr 1e-6 --lr-decay-style constant --memory-guard warn --custom-rm-path tests.plugins.even_tokens
    --rollout-function-path benchmarks.continuous.rollout
    --custom-generate-function-path benchmarks.continuous.generate"""


def rollout(args: Namespace, rollout_id: int, source: Any, evaluation: bool = False) -> Any:
    from slime.rollout.collection import Collection
    from slime.rollout.event_loop import run
    from slime.rollout.sglang_rollout import generate_rollout

    if rollout_id < FIRST_CONTINUOUS:
        return run(Collection(args, rollout_id, source).run())
    return generate_rollout(args, rollout_id, source)


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    from slime.rollout import sglang_rollout

    state, place = sglang_rollout.GenerateState(args), (sample.index or 0) % args.n_samples_per_prompt
    sample.tokens, sample.status = state.prompt_ids(sample), Sample.Status.TRUNCATED
    if done := sample.metadata["done"][place]:
        size = state.tokenizer.vocab_size
        sample.append_response_tokens(tokens=random.choices(range(size), k=done), log_probs=[-math.log(size)] * done)
    forced = {"max_new_tokens": sample.metadata["lengths"][place], "ignore_eos": True}
    return await sglang_rollout.generate(args, sample, sampling_params | forced)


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


def write_prompts(path: Path, shape: Shape, groups: list[Group]) -> None:
    rng = random.Random(SEED)
    with path.open("w") as file:
        for group in groups:  # the model's tokenizer has a token for each digit
            text = "".join(rng.choices(string.digits, k=shape.prompt_tokens))
            file.write(json.dumps({"input": text, "metadata": vars(group)}) + "\n")


def expected_work(shape: Shape, bound: int, synchronous: list[Group], continuous: list[Group]) -> Iterator[Work]:
    """Simulate the very rounds that are measured."""
    yield Simulation(shape, 0, iter(copy.deepcopy(synchronous))).run_round()
    simulation = Simulation(shape, bound, iter(copy.deepcopy(continuous)))
    while True:
        yield simulation.run_round()


def show_long_run(shape: Shape, costs: Costs) -> None:
    print("| Simulated, 100 rounds | Round, s | Trained tokens/s | Gain | Mean staleness |\n|---|---|---|---|---|")
    rates = []
    for bound in (0, *BOUNDS):
        works = steady_rounds(shape, bound, SEED)
        seconds, staleness = fmean(map(costs.round, works)), fmean(age for work in works for age in work.staleness)
        rates.append(fmean(work.trained for work in works) / seconds)
        name = f"N = {bound}" if bound else "synchronous"
        print(
            f"| {name} | {seconds:.1f} | {rates[-1]:,.0f} | {rates[-1] / rates[0]:.2f} | {staleness:.1f} |", flush=True
        )


def last_round(folder: Path, shape: Shape) -> dict[str, float]:
    names = "rollout_time", "train_time", "step_time", "running_requests", "continued_tokens"
    figures = {name: series(folder, f"perf/{name}")[-1] for name in names}
    return figures | {"tokens": series(folder, "rollout/response_len/mean")[-1] * shape.groups * shape.group_size}


def show_results(shape: Shape, rounds: list[dict[str, float]], works: list[Work]) -> None:
    def total(name: str, chosen: list[dict[str, float]]) -> float:
        return sum(figures[name] for figures in chosen)

    before, after = (total("tokens", chosen) / total("step_time", chosen) for chosen in (rounds[:1], rounds[1:]))
    print(f"RESULT trained tokens/s: synchronous {before:,.0f}, continuous {after:,.0f}: {after / before:.2f} times")
    generating, training = [figures["rollout_time"] for figures in rounds], total("train_time", rounds)
    costs = replace(
        Costs().fitted(works, generating),
        trained=training / total("tokens", rounds),
        switch=(total("step_time", rounds) - sum(generating) - training) / len(rounds),
    )
    print(f"RESULT fitted: {costs}")
    for name, own in ("default", Costs()), ("fitted", costs):
        pairs = (
            f"{own.generation(work):.1f} for {seconds:.1f}" for work, seconds in zip(works, generating, strict=True)
        )
        print(f"RESULT seconds of generation, simulated with the {name} costs, for those measured: {', '.join(pairs)}")
    show_long_run(shape, costs)


def main() -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seconds", type=float, default=1500, help="no round starts that would end later")
    parser.add_argument("--max-staleness", type=int, default=8)
    parser.add_argument("--tiny", action="store_true", help="a tiny model and workload, for a CPU")
    parser.add_argument("--simulate", action="store_true", help="only simulate, with the default costs")
    options, flags = parser.parse_known_args()
    shape, bound, folder = TINY if options.tiny else Shape(), options.max_staleness, options.folder
    if options.simulate:
        show_long_run(shape, Costs())
        return
    if not folder or (folder / "run").exists():
        parser.error("name a FOLDER that holds no earlier run")
    if not (folder / "model/config.json").exists():
        make_random_checkpoint("tiny" if options.tiny else "qwen3-4B", folder / "model")
    warm_up, synchronous, continuous = scenario(shape, bound)
    write_prompts(folder / "prompts.jsonl", shape, warm_up + synchronous + continuous)
    own = f"""--hf-checkpoint {folder}/model --prompt-data {folder}/prompts.jsonl --run-dir {folder}/run
        --rollout-batch-size {shape.groups} --n-samples-per-prompt {shape.group_size} --max-staleness {bound}
        --rollout-max-response-len {shape.longest} --num-rollout {MOST_ROUNDS}
        --rollout-max-context-len {shape.prompt_tokens + shape.longest}"""
    rounds: list[dict[str, float]] = []
    with started(parse_config([*JOB.split(), *own.split(), *flags])) as loop:
        assert loop is not None
        loop.start()
        for rollout_id in range(MOST_ROUNDS - bound - 1):  # the last ones would drain the queue
            loop.run_round(rollout_id)
            figures, elapsed = last_round(folder / "run", shape), time.monotonic() - began
            shown = ", ".join(f"{name} {value:,.1f}" for name, value in figures.items())
            print(f"RESULT round {rollout_id}, at {elapsed:.0f} s: {shown}", flush=True)
            rounds += [figures] if rollout_id else []
            if len(rounds) > 1 and elapsed + fmean(item["step_time"] for item in rounds[1:]) > options.seconds:
                break
        works = list(itertools.islice(expected_work(shape, bound, synchronous, continuous), len(rounds)))
        show_results(shape, rounds, works)


if __name__ == "__main__":
    main()
