"""Starts sglang-router, and ends it."""

import os
import socket
import subprocess
import sys
from pathlib import Path

from slime.core.errors import UsageError
from slime.engines.server_process import ServerProcess, reserve_port

# The router runs no Python once it serves, so a shell beside it waits for the owner's end of standard input to close.
_WITH_LIFELINE = 'exec 3<&0; (read _ <&3; kill -9 0) & exec "$@"'


class RouterProcess:
    """A process group of its own, which dies with this object's process."""

    def __init__(self, options: dict[str, list[str]], host: str, port: int | None, log_path: Path) -> None:
        try:
            socket.create_server((host, port or 0)).close()  # else whoever has the port would be taken for this router
        except OSError as error:
            raise UsageError(f"Cannot use --sglang-router-port {port}: {error.strerror}. Name another.") from None
        (free_port, holder), (metrics_port, metrics_holder) = reserve_port(host), reserve_port("127.0.0.1")
        self._holders = holder, metrics_holder
        self.url = f"http://{host}:{port or free_port}"
        options = {"host": [host], "port": [str(port or free_port)], "prometheus_port": [str(metrics_port)]} | options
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
