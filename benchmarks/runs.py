"""What benchmarks read from a run folder."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1]


def series(folder: Path, name: str) -> list[float]:
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [record[name] for record in records if name in record]
