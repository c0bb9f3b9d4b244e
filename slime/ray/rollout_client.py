"""The driver's client of the rollout manager. It runs one rollout or evaluation at a time."""

import time
from collections.abc import Callable
from typing import Any

import ray

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.core.errors import RunError
from slime.memory.snapshot import SelfReport
from slime.ray.actor_group import ActorGroup
from slime.ray.placement_group import Nodes, sees_only
from slime.ray.rollout import NAME, RolloutManager
from slime.transport import actor_options

_CHECK_SECONDS = 1
_STOPPING_SECONDS = 60


class RolloutClient(ActorGroup):
    def __init__(self, config: Config, sources: ModelSources, nodes: Nodes) -> None:
        # A second thread answers while the first generates.
        options = actor_options(config.cluster.rollout_data_transport) | {"max_concurrency": 2}
        manager = nodes.start(RolloutManager, 0, config, sources, env=sees_only(None), **options)
        super().__init__({NAME: manager}, nodes.context.logs)
        self._pending: dict[str, Any] = {}
        self._report: SelfReport | None = None

    @property
    def is_busy(self) -> bool:
        return bool(self._pending)

    def start(self, method: str, rollout_id: int) -> None:
        self._pending = self.begin(method, rollout_id)

    def finish(self, check_others: Callable[[], None]) -> Any:
        """Wait for the pending call and return its result. `check_others` runs each second, and raises to give up."""
        while not self._is_done(_CHECK_SECONDS):
            check_others()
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

    def report(self) -> SelfReport:
        """Return the manager's memory report, which is cached until the next rollout ends."""
        if self._report is None:
            [self._report] = self.call("report")
        return self._report

    def _is_done(self, timeout: float) -> bool:
        return bool(ray.wait(list(self._pending.values()), timeout=timeout)[0])
