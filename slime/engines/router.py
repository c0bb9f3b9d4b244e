"""The sglang-router of a run, its own or the user's, and the engines that are behind it."""

import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import requests

from slime.config import Config
from slime.core.errors import RunError
from slime.engines.router_options import router_options, starts_router
from slime.engines.router_process import RouterProcess
from slime.engines.server_process import allow_open_files

_CALL_SECONDS = 10


class Router:
    def __init__(self, config: Config, host: str, logs: Path) -> None:
        flags, self._process = config.router, None
        if starts_router(config):
            allow_open_files(2 * config.cluster.engine_count * config.engine.sglang_server_concurrency + 1024)
            self._process = RouterProcess(router_options(config), host, flags.sglang_router_port, logs / "router.log")
        self.url = self._process.url if self._process else f"http://{flags.sglang_router_ip}:{flags.sglang_router_port}"
        self._patience = 60 * config.cluster.distributed_timeout_minutes
        self._mend = f"See {logs / 'router.log'}." if self._process else "Check --sglang-router-ip and its port."
        self._session = requests.Session()
        self._session.trust_env = False
        self._engines: set[str] = set()

    def serve(self, urls: Collection[str]) -> None:
        """Returns when these engines get requests, and those of an earlier call no longer do."""
        if self._process and not self._engines:
            self._wait_until(self._is_up, "start")
        workers, gone = self._workers(), self._engines.difference(urls)
        if strangers := workers.keys() - self._engines - set(urls):
            raise RunError(
                f"The router at {self.url} has other engines, which would answer with other weights: "
                f"{', '.join(sorted(strangers))}. Remove them, or name another router."
            )
        self._engines = set(urls)
        for url in gone & workers.keys():
            self._call("DELETE", f"workers/{workers[url]['id']}")
        for url in self._engines - workers.keys():
            self._call("POST", "workers", {"url": url, "worker_type": "regular"})
        self._wait_until(lambda: self._workers().keys() == self._engines, "take on the engines")

    def check_alive(self) -> None:
        if self._process:
            self._process.check_alive()

    def close(self) -> None:
        if self._process:
            self._process.stop()
        elif self._engines:
            self.serve([])

    def _is_up(self) -> bool:
        try:
            self._workers()
        except RunError:
            return False
        return True

    def _workers(self) -> dict[str, dict[str, Any]]:
        try:
            return {worker["url"]: worker for worker in self._call("GET", "workers").json()["workers"]}
        except (ValueError, LookupError, TypeError):
            raise RunError(f"The server at {self.url} is no sglang-router. {self._mend}") from None

    def _wait_until(self, is_done: Callable[[], bool], task: str) -> None:
        deadline = time.monotonic() + self._patience
        while not is_done():
            self.check_alive()
            if time.monotonic() > deadline:
                raise RunError(f"The router at {self.url} did not {task} within {self._patience:g} s. {self._mend}")
            time.sleep(0.05)

    def _call(self, method: str, route: str, body: dict[str, str] | None = None) -> requests.Response:
        try:
            reply = self._session.request(method, f"{self.url}/{route}", json=body, timeout=_CALL_SECONDS)
            reply.raise_for_status()
        except requests.RequestException as error:
            raise RunError(f"The router at {self.url} failed on {method} /{route} ({error}). {self._mend}") from None
        return reply
