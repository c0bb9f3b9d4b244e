"""Turns GSM8K's train.jsonl and test.jsonl (Cobbe et al., 2021) into Parquet files with `messages` and `label`."""

import argparse
import json
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

INSTRUCTION = "\n\nThink step by step, and put the final answer in \\boxed{}."


def converted(line: str) -> dict[str, Any]:
    row = json.loads(line)
    label = row["answer"].rpartition("####")[2].strip().replace(",", "")
    return {"messages": [{"role": "user", "content": row["question"] + INSTRUCTION}], "label": label}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="The folder with the two files.")
    parser.add_argument("destination", type=Path)
    args = parser.parse_args()
    for split in "train", "test":
        if not (path := args.source / f"{split}.jsonl").is_file():
            parser.error(f"{path} does not exist. Fetch it from github.com/openai/grade-school-math.")
        rows = [converted(line) for line in path.read_text(encoding="utf-8-sig").split("\n") if line.strip()]
        args.destination.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), args.destination / f"{split}.parquet")
        print(f"Wrote {len(rows)} prompts to {args.destination / split}.parquet")


if __name__ == "__main__":
    main()
