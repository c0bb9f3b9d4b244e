"""Starts sglang-router, and ends it."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
from pathlib import Path

from slime.backends.engine_process import reserve_port
from slime.config.section import flag_name
from slime.core.errors import RunError, UsageError

# The router runs no Python once it serves, so a shell beside it waits for the owner's end of standard input to close.
_WITH_LIFELINE = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@"'
_LOG_TAIL_LINES = 10


class RouterProcess:
    """A process group of its own, which dies with this object's process."""

    def __init__(self, options: dict[str, list[str]], host: str, port: int | None, log_path: Path) -> None:
        try:
            socket.create_server((host, port or 0)).close()  # else whoever has the port would be taken for this router
        except OSError as error:
            raise UsageError(f"Cannot use --sglang-router-port {port}: {error.strerror}. Name another.") from None
        (free_port, holder), (metrics_port, metrics_holder) = reserve_port(host), reserve_port("127.0.0.1")
        self._holders, self._log_path = (holder, metrics_holder), log_path
        self.url = f"http://{host}:{port or free_port}"
        options = {"host": [host], "port": [str(port or free_port)], "prometheus_port": [str(metrics_port)]} | options
        words = [word for name, values in options.items() for word in (flag_name(name), *values)]
        # It would send its requests through a proxy, and look for the engines' tokenizer on the hub.
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                ["sh", "-c", _WITH_LIFELINE, "sh", sys.executable, "-m", "sglang_router.launch_router", *words],
                env=environment | {"HF_HUB_OFFLINE": "1", "NO_COLOR": "1"},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def check_alive(self) -> None:
        if (code := self._process.poll()) is not None:
            lines = self._log_path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
            raise RunError("\n".join([f"The router ended with exit code {code}. The end of {self._log_path}:", *lines]))

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate(timeout=60)
        for holder in self._holders:
            holder.close()


def allow_open_files(count: int) -> None:
    """For this process and those that it starts. Each request in flight is a socket, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
