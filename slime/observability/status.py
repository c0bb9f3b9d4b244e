"""The content of status.json: whether a run goes on, or how it has ended."""

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from slime.config.sections import without_secrets
from slime.core.errors import RunError, UsageError
from slime.observability.plain_text import without_middle
from slime.observability.run_files import read_json

STATUS = "status.json"
_ERROR_CHARACTERS = 4000


@dataclass(frozen=True)
class Status:
    started: float  # Unix time, as is `updated`
    updated: float
    state: Literal["running", "finished", "failed", "interrupted"] = "running"
    total_rounds: int | None = None
    error: str | None = None

    def ended_by(self, error: BaseException | None) -> "Status":
        if error is None:
            return replace(self, state="finished")
        if isinstance(error, KeyboardInterrupt):
            return replace(self, state="interrupted")
        message = str(error) if isinstance(error, RunError | UsageError) else f"{type(error).__name__}: {error}"
        return replace(self, state="failed", error=without_middle(without_secrets(message), _ERROR_CHARACTERS))

    def renewed(self) -> "Status":
        return replace(self, updated=time.time())


_STATUS = TypeAdapter(Status)


def read_status(path: Path) -> Status:
    return _STATUS.validate_python(read_json(path))
