"""Times the reading of a large prompt file in each format, and its templating if a model is named."""

import argparse
import csv
import json
import tempfile
import time
from pathlib import Path

import pyarrow
import pyarrow.parquet

from slime.config.sections import DataConfig
from slime.data.prompt_rows import read_prompt_rows
from slime.data.prompts import PromptSet


def write_files(folder: Path, count: int) -> list[Path]:
    question = "A shop has {} pens, and sells 7 of them each day. How many are left after a week? Box the answer."
    rows = [{"input": question.format(number), "label": number - 49} for number in range(count)]
    paths = lines, array, table, parquet = [folder / f"a.{suffix}" for suffix in ("jsonl", "json", "csv", "parquet")]
    lines.write_text("\n".join(map(json.dumps, rows)))
    array.write_text(json.dumps(rows))
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *map(dict.values, rows)])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), parquet)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", type=Path, help="A model's folder.")
    args = parser.parse_args()
    for count in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            for path in write_files(Path(folder), count):
                data = DataConfig(prompt_data=str(path), label_key="label", apply_chat_template=True)
                began = time.process_time()
                read = sum(1 for _ in read_prompt_rows(data))
                print(f"{read:>9} rows  {path.suffix:<9} {time.process_time() - began:6.1f} CPU s", flush=True)
            if args.model:
                began = time.process_time()
                read = len(PromptSet(data, args.model, context_length=1024).rows)
                print(f"{read:>9} rows  templated {time.process_time() - began:6.1f} CPU s", flush=True)


if __name__ == "__main__":
    main()
