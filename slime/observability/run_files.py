"""The names of a run folder's files, and atomic, versioned reading and writing of the JSON ones."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slime.core.durable_files import replacing
from slime.core.errors import UsageError

FORMAT_VERSION = 1
CONFIG, PLAN, METRICS, MEMORY = "config.json", "plan.json", "metrics.jsonl", "memory.jsonl"
FUNCTIONS = "functions"  # a folder, for those that `slime.train` was given
RUN_FLAGS, SPARE_RUN_FLAGS = "run.yaml", "repeat.yaml"  # the second if the user has a file of the first name there


def write_atomically(path: Path, text: str) -> None:
    with replacing(path, durable=False) as file:  # `slime report` may write beside the run
        file.write(text.encode())


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that `write_json` wrote. Raise ValueError for any other, and UsageError for a newer format."""
    content = json.loads(path.read_bytes())
    check_version(content, FORMAT_VERSION, path)
    del content["format_version"]
    return content


def check_version(content: object, known: int, path: Path) -> None:
    if not isinstance(content, dict) or not isinstance(version := content.get("format_version"), int):
        raise ValueError("it has no format_version")
    if version > known:
        raise UsageError(f"{path} has format {version}, and this release reads format {known}. Upgrade slime.")
