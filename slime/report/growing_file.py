"""Follows a file of JSON lines while a run appends to it."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


class GrowingFile:
    """`take` gets each record once, and raises ValueError for one that makes no sense."""

    def __init__(self, path: Path, take: Callable[[Any], None]) -> None:
        self._path, self._take = path, take
        self._offset = self._lines = self._damaged = self._first_damaged = 0
        self._is_torn = False

    def read_on(self) -> bool:
        """Returns whether there was more."""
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
        name, others = self._path.name, f", and so are {self._damaged - 1:,} more" * (self._damaged > 1)
        damaged = [f"Line {self._first_damaged:,} of {name} is damaged and left out{others}."] * bool(self._damaged)
        return damaged + [f"The last line of {name} is unfinished and left out."] * self._is_torn
