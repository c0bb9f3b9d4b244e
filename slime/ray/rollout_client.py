"""The driver's client of the rollout manager. It runs one rollout or evaluation at a time."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.core import preemption
from slime.core.durable_files import make_folder, replacing
from slime.core.errors import RunError
from slime.memory.snapshot import SelfReport
from slime.ray.actor_group import ActorGroup
from slime.ray.calls import wait_for_any
from slime.ray.placement_group import Nodes, sees_only
from slime.ray.rollout import NAME, RolloutManager
from slime.ray.watchdog import Calls
from slime.transport import actor_options

_STOPPING_SECONDS = 60
_CURSOR_SECONDS = 5  # for a newer cursor than the one that is kept


class RolloutClient(ActorGroup):
    def __init__(self, config: Config, sources: ModelSources, nodes: Nodes) -> None:
        # A second thread answers while the first generates.
        options = actor_options(config.cluster.rollout_data_transport) | {"max_concurrency": 2}
        manager = nodes.start(RolloutManager, NAME, 0, config, sources, env=sees_only(None), **options)
        super().__init__({NAME: manager}, nodes.watchdog)
        self._pending: dict[str, Any] = {}
        self._report: SelfReport | None = None
        self._cursors: dict[int, ray.ObjectRef] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def start(self, method: str, rollout_id: int) -> None:
        self._pending = self.begin(method, rollout_id)

    def finish(self, check_others: Callable[[], None]) -> Any:
        """Wait for the pending call and return its result. `check_others` runs meanwhile, and raises to give up."""
        check_deadline = self._watchdog.deadline()

        def check(calls: Calls) -> None:
            preemption.check()
            check_others()
            check_deadline(calls)

        wait_for_any(self._pending, check)
        pending, self._pending, self._report = self._pending, {}, None
        return self.wait(pending)[0]

    def interrupt(self) -> None:
        """Stop the pending rollout. Its finished groups are kept for the next start of that round."""
        deadline = time.monotonic() + _STOPPING_SECONDS
        while self._pending and not self._is_done(0.1):
            self.call("interrupt")
            if time.monotonic() > deadline:
                raise RunError(f"{NAME} did not stop generating within {_STOPPING_SECONDS} s. See its log.")
        self._pending = {}

    def keep_cursor(self, rollout_id: int) -> None:
        """Put the data cursor after that round into Ray's object store, where it outlives the manager."""
        calls = self.begin("cursor_files", rollout_id)
        wait_for_any(calls, self._watchdog.deadline())
        self._cursors = {number: kept for number, kept in self._cursors.items() if number == rollout_id - 1}
        self._cursors[rollout_id] = calls[NAME]

    def save_kept_cursor(self, rollout_id: int, is_async: bool) -> list[str]:
        """Write the cursor after that round, whatever has become of the manager. Return warnings."""
        self.begin("interrupt")
        cursor = None
        if is_async:  # it may have finished groups of the next round by now
            with contextlib.suppress(RayError):
                cursor = ray.get(self.begin("cursor_files", rollout_id)[NAME], timeout=_CURSOR_SECONDS)
        if not (cursor := cursor or self.wait({NAME: self._cursors[rollout_id]})[0]):  # a plugin saves it
            self.interrupt()
            return self.call("save", rollout_id)[0]
        files, warnings = cursor
        for path, content in files.items():
            try:
                make_folder(path.parent)
                with replacing(path) as file:
                    file.write(content)
            except OSError as error:
                raise RunError(f"Cannot write {path}: {error}.") from None
        return warnings

    def pause(self) -> None:
        self.call("pause")
        self._report = None

    def report(self) -> SelfReport:
        """Return the manager's memory report, which is cached until a rollout ends or pauses."""
        if self._report is None:
            [self._report] = self.call("report")
        return self._report

    def _is_done(self, timeout: float) -> bool:
        return bool(ray.wait(list(self._pending.values()), timeout=timeout)[0])
