"""Keeps report.html and status.json current while a run goes on, from a thread: no round waits for it."""

import contextlib
import threading
import time
from dataclasses import asdict, replace
from logging import getLogger
from pathlib import Path
from typing import Self

from slime.observability.run_files import write_atomically, write_json
from slime.observability.status import STATUS, Status
from slime.report.page import REPORT, Page

_LOOK_SECONDS = 2
_IDLE_SECONDS = 60  # after which the page is written though nothing is new, to show that the run lives
_SHARE_OF_A_CORE = 0.01


class LiveReport(contextlib.AbstractContextManager["LiveReport"]):
    def __init__(self, folder: Path) -> None:
        self._folder, self._page = folder, Page(folder)
        self._status = Status(started=time.time(), updated=time.time())
        self._stopped, self._has_warned = threading.Event(), False
        self._thread = threading.Thread(target=self._keep_current, name="report", daemon=True)
        self._written = -float("inf")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._stopped.set()
        self._thread.join()
        self._status = self._status.ended_by(error)
        self._refresh(always=True)

    def expect(self, total_rounds: int) -> None:
        self._status = replace(self._status, total_rounds=total_rounds)

    def _keep_current(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            cost = self._refresh(always=time.monotonic() - self._written > _IDLE_SECONDS)
            pause = min(max(_LOOK_SECONDS, cost / _SHARE_OF_A_CORE), _IDLE_SECONDS)

    def _refresh(self, always: bool) -> float:
        """Rewrite the status and, if there is news or `always`, the page. Return the CPU time of rendering it.

        Reading the new lines is not counted, since each is read only once.
        """
        try:
            write_json(self._folder / STATUS, asdict(self._status.renewed()))
            if not (self._page.run.read_on() or always):
                return 0
            began = time.thread_time()
            write_atomically(self._folder / REPORT, self._page.render())
            self._written = time.monotonic()
            return time.thread_time() - began
        except Exception as error:  # a page is not worth a run
            if not self._has_warned:
                getLogger(__name__).warning("%s is not current: %r. `slime report` makes it again.", REPORT, error)
            self._has_warned = True
            return 0
