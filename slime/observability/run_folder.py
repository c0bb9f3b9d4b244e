"""Writes the files of --run-dir. A run that reuses a folder appends to them."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from slime.config import Config
from slime.config.config_file import HEADER, config_text
from slime.core.errors import UsageError
from slime.observability.run_files import (
    CONFIG,
    MEMORY,
    METRICS,
    RUN_FLAGS,
    SPARE_RUN_FLAGS,
    read_json,
    write_atomically,
    write_json,
)
from slime.observability.samples import SampleFile
from slime.observability.sinks import MetricSinks


def run_folder_path(run_dir: str | None) -> Path:
    return Path(run_dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}").expanduser().absolute()


class RunFolder(contextlib.AbstractContextManager["RunFolder"]):
    def __init__(self, config: Config) -> None:
        self.path = run_folder_path(config.run.run_dir)
        self.logs = self.path / "logs"
        if (self.path / CONFIG).is_file() and not self.logs.is_dir():
            raise UsageError(f"--run-dir {self.path} has a config.json that is not a run's. Name another folder.")
        with contextlib.suppress(OSError, ValueError):
            read_json(self.path / CONFIG)  # refuses a newer format, whose files must not get lines of this one
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            for lines in METRICS, MEMORY:
                _end_torn_line(self.path / lines)
        except OSError as error:
            raise UsageError(f"Cannot use {self.path} as --run-dir: {error.strerror}. Name another folder.") from None
        self.samples = SampleFile(self.path)
        self.write(CONFIG, config.shown())
        self._write_flags(config)
        self._sinks = MetricSinks(config.logging, config.shown(), self.path)

    def __exit__(self, error_type: object, *_: object) -> None:
        self._sinks.close(failed=error_type is not None)

    def log_metrics(self, record: Mapping[str, Any]) -> None:
        self.append(METRICS, record)
        self._sinks.log(record)

    def write(self, name: str, content: Mapping[str, Any]) -> None:
        write_json(self.path / name, content)

    def append(self, name: str, record: Mapping[str, Any]) -> None:
        with (self.path / name).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def _write_flags(self, config: Config) -> None:
        for path in self.path / RUN_FLAGS, self.path / SPARE_RUN_FLAGS:
            if not path.exists() or path.read_bytes().startswith(HEADER.encode()):
                return write_atomically(path, config_text(config.command_line))


def _end_torn_line(path: Path) -> None:
    """End a partial last line, which a killed run may have left and which would swallow the next record."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb+") as file:
            file.seek(-1, os.SEEK_END)
            if file.read(1) != b"\n":
                file.write(b"\n")


def send_output_to(path: Path) -> None:
    """Redirect this process's stdout and stderr to a file, including what C code prints."""
    path.parent.mkdir(parents=True, exist_ok=True)  # another node may not have the folder
    with path.open("ab") as log:
        for stream in sys.stdout, sys.stderr:
            stream.flush()
        for descriptor in 1, 2:
            os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = path.open("a", buffering=1)
