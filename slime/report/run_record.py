"""Reads all that the report shows from a run's folder. Reading again costs only what is new."""

import json
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, FiniteFloat

from slime.core.errors import UsageError
from slime.observability.run_files import CONFIG, MEMORY, METRICS, PLAN, read_json
from slime.observability.samples import SAMPLES, read_samples
from slime.observability.status import STATUS, read_status
from slime.report.memory_history import MemoryHistory
from slime.report.metric_history import MetricHistory

T = TypeVar("T")


class GrowingFile:
    """Follows a JSONL file while a run appends to it.

    `take` gets each record once, and raises ValueError for one that makes no sense.
    """

    def __init__(self, path: Path, take: Callable[[Any], None]) -> None:
        self._path, self._take = path, take
        self._offset = self._lines = self._damaged = self._first_damaged = 0
        self._is_torn = False

    def read_on(self) -> bool:
        """Read the new lines, and return whether there were any."""
        before, self._is_torn = self._offset, False
        if not self._path.exists():
            return False
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # its rest may yet come
                    self._is_torn = True
                    break
                self._offset, self._lines = self._offset + len(line), self._lines + 1
                try:
                    self._take(json.loads(line))
                except (ValueError, RecursionError):
                    self._damaged, self._first_damaged = self._damaged + 1, self._first_damaged or self._lines
        return self._offset > before

    @property
    def flaws(self) -> list[str]:
        name, flaws = self._path.name, []
        if self._damaged:
            others = f", and so are {self._damaged - 1:,} more" if self._damaged > 1 else ""
            flaws.append(f"Line {self._first_damaged:,} of {name} is damaged and left out{others}.")
        if self._is_torn:
            flaws.append(f"The last line of {name} is unfinished and left out.")
        return flaws


class PlannedPhase(BaseModel):
    name: str
    gpu_gib: FiniteFloat
    host_gib: FiniteFloat


class StoredPlan(BaseModel):
    gpu_limit_gib: FiniteFloat
    host_limit_gib: FiniteFloat
    phases: list[PlannedPhase]


class RunRecord:
    def __init__(self, folder: Path, wanted_metrics: Collection[str]) -> None:
        self.folder, self.config = folder, _config_of(folder)
        self.metrics, self.memory = MetricHistory(wanted_metrics), MemoryHistory(folder / MEMORY)
        self._files = GrowingFile(folder / METRICS, self.metrics.take), GrowingFile(folder / MEMORY, self.memory.take)
        self.flaws: list[str] = []

    def read_on(self) -> bool:
        """Read what the run has written since the last call, and return whether there were new lines."""
        has_grown = [file.read_on() for file in self._files]
        self.flaws = [flaw for file in self._files for flaw in file.flaws]
        self.plan = self._optional(PLAN, lambda path: StoredPlan.model_validate(read_json(path)))
        self.status = self._optional(STATUS, read_status)
        self.samples = self._optional(SAMPLES, read_samples)
        return any(has_grown)

    @property
    def is_supervised(self) -> bool:
        """Whether the run uses the SFT loss, in which case its rewards mean nothing."""
        return self.config.get("loss_type") == "sft_loss"

    def _optional(self, name: str, read: Callable[[Path], T]) -> T | None:
        try:
            return read(self.folder / name)
        except FileNotFoundError:
            return None
        except ValueError:
            self.flaws.append(f"{name} is damaged and left out.")
            return None


def _config_of(folder: Path) -> dict[str, Any]:
    try:
        return read_json(folder / CONFIG)
    except (FileNotFoundError, NotADirectoryError):
        cause = f"it has no {CONFIG}" if folder.is_dir() else "there is no such folder"
    except ValueError:
        cause = f"its {CONFIG} is damaged, or not a run's"
    inner = max(folder.glob(f"*/{METRICS}"), key=lambda path: path.stat().st_mtime, default=None)
    fix = f"Name one of those in it, such as {inner.parent}" if inner else "Name the --run-dir of one, or one in runs/"
    raise UsageError(f"{folder} is not the folder of a run: {cause}. {fix}.")
