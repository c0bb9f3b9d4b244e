"""The sglang-router of a run, its own or the user's, and the engines that are behind it."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import requests

from slime.config import Config
from slime.core.errors import RunError, UsageError
from slime.core.network import http_url, listening_socket, url_host
from slime.engines.router_options import router_options, starts_router
from slime.engines.server_process import ServerProcess, allow_open_files, reserve_port

_CALL_SECONDS = 10
# The router runs no Python once it serves, so a shell beside it waits for the owner's end of standard input to close.
_WITH_LIFELINE = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@"'


class RouterProcess:
    """Runs sglang-router in a process group of its own, which dies with this object's process."""

    def __init__(self, options: dict[str, list[str]], host: str, port: int | None, log_path: Path) -> None:
        try:
            listening_socket(host, port or 0).close()  # else whoever has the port would be taken for this router
        except OSError as error:
            raise UsageError(f"Cannot use --sglang-router-port {port}: {error.strerror}. Name another.") from None
        (free_port, holder), (metrics_port, metrics_holder) = reserve_port(host), reserve_port("127.0.0.1")
        self._holders = holder, metrics_holder
        self.url = http_url(host, port or free_port)
        options = {
            "host": [url_host(host)],
            "port": [str(port or free_port)],
            "prometheus_port": [str(metrics_port)],
        } | options
        # It would send its requests through a proxy, and look for the engines' tokenizer on the hub.
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"HF_HUB_OFFLINE": "1", "NO_COLOR": "1"}
        command = ["sh", "-c", _WITH_LIFELINE, "sh", sys.executable, "-m", "sglang_router.launch_router"]
        self._process = ServerProcess("The router", command, options, environment, log_path, stdin=subprocess.PIPE)

    def check_alive(self) -> None:
        self._process.check_alive()

    def stop(self) -> None:
        self._process.stop()
        for holder in self._holders:
            holder.close()


class Router:
    """Starts or connects to the router, and keeps its list of workers equal to the run's engines."""

    def __init__(self, config: Config, host: str, logs: Path) -> None:
        flags, self._process = config.router, None
        if starts_router(config):
            allow_open_files(2 * config.cluster.engine_count * config.engine.sglang_server_concurrency + 1024)
            self._process = RouterProcess(router_options(config), host, flags.sglang_router_port, logs / "router.log")
        self.url = (
            self._process.url if self._process else http_url(str(flags.sglang_router_ip), flags.sglang_router_port)
        )
        self._timeout = 60 * config.cluster.distributed_timeout_minutes
        self._fix = f"See {logs / 'router.log'}." if self._process else "Check --sglang-router-ip and its port."
        self._session = requests.Session()
        self._session.trust_env = False
        self._engines: set[str] = set()

    def serve(self, urls: Collection[str]) -> None:
        """Make these engines the router's workers, in place of any earlier ones, and wait until they are."""
        if self._process and not self._engines:
            self._wait_until(self._is_up, "start")
        workers, gone = self._workers(), self._engines.difference(urls)
        if foreign := workers.keys() - self._engines - set(urls):
            raise RunError(
                f"The router at {self.url} has other engines, which would answer with other weights: "
                f"{', '.join(sorted(foreign))}. Remove them, or name another router."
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
            raise RunError(f"The server at {self.url} is no sglang-router. {self._fix}") from None

    def _wait_until(self, is_done: Callable[[], bool], task: str) -> None:
        deadline = time.monotonic() + self._timeout
        while not is_done():
            self.check_alive()
            if time.monotonic() > deadline:
                raise RunError(f"The router at {self.url} did not {task} within {self._timeout:g} s. {self._fix}")
            time.sleep(0.05)

    def _call(self, method: str, route: str, body: dict[str, str] | None = None) -> requests.Response:
        try:
            reply = self._session.request(method, f"{self.url}/{route}", json=body, timeout=_CALL_SECONDS)
            reply.raise_for_status()
        except requests.RequestException as error:
            raise RunError(f"The router at {self.url} failed on {method} /{route} ({error}). {self._fix}") from None
        return reply
