"""Health checks of an engine. One that hangs is killed, so that all who wait for it fail at once."""

import threading
import time

import psutil
import requests

from slime.config.sections import FaultConfig
from slime.engines.process import EngineProcess


class EngineWatchdog:
    def __init__(self, process: EngineProcess, kind: str, faults: FaultConfig) -> None:
        self._process, self._faults = process, faults
        # SGLang's server may outlive its scheduler. The embedded engine is one process, and would queue the token.
        self._serving_route = "health_generate" if kind == "sglang" else "health"
        self._route, self._quiet_until = "model_info", 0.0
        self._session = requests.Session()
        self._session.trust_env = False
        self._probing, self._stopped = threading.Lock(), threading.Event()
        self.kill_reason: str | None = None

    def start(self) -> None:
        threading.Thread(target=self._watch, name="engine watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def set_serving(self, is_serving: bool) -> None:
        """Choose the health check: one that generates while the engine serves, else one of its HTTP server alone."""
        with self._probing:  # a probe that generates must be over before the engine counts as idle
            self._route = self._serving_route if is_serving else "model_info"
            first_wait = self._faults.rollout_health_check_first_wait if is_serving else 0
            self._quiet_until = time.monotonic() + first_wait

    def probe(self) -> None:
        """Run one health check, and kill the engine if that fails."""
        address, timeout = self._process.address, self._faults.rollout_health_check_timeout
        with self._probing:
            try:
                url = f"{address.url}/{self._route}"
                self._session.get(url, timeout=timeout, headers={"Connection": "close"}).raise_for_status()
            except requests.RequestException as error:
                if self._stopped.is_set() or self.kill_reason or self._has_ended():
                    return
                self.kill_reason = (
                    f"{address.name} failed a probe of /{self._route} ({type(error).__name__}), and was killed. See "
                    f"{address.log_path}. If it is only slow, raise --rollout-health-check-timeout from {timeout:g} s."
                    f"\n{self._process.stacks()}"
                )
                self._process.kill()

    def _has_ended(self) -> bool:
        """Return whether the process has exited, in which case its exit code says more than a failed probe."""
        try:
            return psutil.Process(self._process.pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _watch(self) -> None:
        while not self._stopped.wait(self._faults.rollout_health_check_interval):
            if time.monotonic() >= self._quiet_until:
                self.probe()
