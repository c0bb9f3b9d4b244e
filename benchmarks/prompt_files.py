"""Times the reading of a large prompt file in each format. With a model, it also times a run's whole loading."""

import argparse
import csv
import json
import random
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

from slime.checkpoint.hub import model_folder
from slime.config import parse_config
from slime.config.sections import DataConfig
from slime.data.prompt_rows import read_prompt_rows
from slime.rollout.runner import RolloutRunner


def make_rows(count: int, questions: list[str]) -> list[dict]:
    """Return rows that all differ: each is one of the questions, after a number of its own."""
    rng = random.Random(0)
    return [{"input": f"Problem {number}. {rng.choice(questions)}", "label": number % 997} for number in range(count)]


def write_file(path: Path, rows: list[dict]) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), *map(dict.values, rows)])
    else:
        path.write_text("\n".join(map(json.dumps, rows)) if path.suffix == ".jsonl" else json.dumps(rows))


def time_loading(path: Path, model: str, flags: list[str]) -> None:
    """Do what the rollout manager does at a start: load the tokenizer, and read, check and measure every row."""
    folder = model_folder(model, "--model", ("*.json", "*.jinja"))
    base = f"--prompt-data {path} --label-key label --rm-type math --apply-chat-template --rollout-shuffle"
    config = parse_config([*base.split(), "--rollout-batch-size", "8", *flags], gpu_count=0)
    began = time.process_time()
    runner = RolloutRunner(config, folder, context_length=8192)
    seconds = time.process_time() - began
    print(
        f"{runner.prompt_count:>9} rows  loaded    {seconds:6.1f} CPU s, the longest of {runner.longest_prompt} tokens"
    )
    runner.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the run.")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", nargs="+", default=["jsonl", "json", "csv", "parquet"])
    parser.add_argument("--model", help="A model's folder or name. It loads the file of the first format.")
    parser.add_argument("--questions", help="A prompt file with the column `question`. Default: one short question.")
    args, flags = parser.parse_known_args()
    questions = ["A shop has 90 pens, and sells 7 of them each day. How many are left after a week? Box the answer."]
    if args.questions:
        questions = [
            row.prompt for row in read_prompt_rows(DataConfig(prompt_data=args.questions, input_key="question"))
        ]
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"rows.{suffix}") for suffix in args.formats]
        for path in paths:
            write_file(path, make_rows(args.rows, questions))
            began = time.process_time()
            read = sum(1 for _ in read_prompt_rows(DataConfig(prompt_data=str(path), label_key="label")))
            print(f"{read:>9} rows  {path.suffix:<9} {time.process_time() - began:6.1f} CPU s", flush=True)
        if args.model:
            time_loading(paths[0], args.model, flags)


if __name__ == "__main__":
    main()
