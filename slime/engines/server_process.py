"""A server's process, with the port and the open files that it needs."""

import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from slime.config.section import flag_name
from slime.core.errors import RunError
from slime.core.network import address_family

_LOG_TAIL_LINES = 25
_PORT_ATTEMPTS = 1000


class ServerProcess:
    """Runs a server in its own process group, with output to a log. `streams` are arguments of `Popen`."""

    def __init__(
        self,
        name: str,
        command: list[str],
        options: Mapping[str, list[str]],
        environment: Mapping[str, str],
        log_path: Path,
        **streams: Any,
    ) -> None:
        self._name, self._log_path = name, log_path
        words = [*command, *(word for option, values in options.items() for word in (flag_name(option), *values))]
        with log_path.open("ab") as log:
            self._process = subprocess.Popen(
                words, env=environment, stdout=log, stderr=subprocess.STDOUT, start_new_session=True, **streams
            )
        self.pid = self._process.pid

    def check_alive(self) -> None:
        # A killed server is a zombie at once, but has no exit code until its last thread has freed the GPU.
        with contextlib.suppress(psutil.NoSuchProcess, subprocess.TimeoutExpired):
            if self._process.poll() is None and psutil.Process(self.pid).status() == psutil.STATUS_ZOMBIE:
                self._process.wait(timeout=60)
        if (code := self._process.poll()) is not None:
            raise RunError(f"{self._name} ended with exit code {code}. {self.log_tail()}")

    def log_tail(self) -> str:
        lines = self._log_path.read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
        return "\n".join([f"The end of {self._log_path}:", *lines])

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def stop(self) -> None:
        """Kill the server and wait for it. It has no state worth a graceful shutdown."""
        self.kill()
        self._process.communicate(timeout=60)


def reserve_port(host: str) -> tuple[int, socket.socket]:
    """Hold a free port while a server starts. Linux gives it to nobody else, yet lets the server listen on it."""
    holder = socket.socket(address_family(host))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    port = holder.getsockname()[1]
    if sys.platform != "linux":
        holder.close()
    return port, holder


def reserve_ports(host: str, count: int) -> tuple[int, list[socket.socket]]:
    """Hold `count` consecutive free ports, as `reserve_port` holds one, and return the first."""
    for _ in range(_PORT_ATTEMPTS):
        first, holder = reserve_port(host)
        with contextlib.ExitStack() as stack, contextlib.suppress(OSError, OverflowError):
            holders = [stack.enter_context(holder)]
            for port in range(first + 1, first + count):
                holders.append(stack.enter_context(socket.socket(holder.family)))
                holders[-1].bind((host, port))  # without SO_REUSEADDR yet, so that another holder's port is refused
                holders[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            stack.pop_all()
            return first, holders
    raise RunError(f"{host} has no {count} consecutive free ports, which SGLang needs. End what uses its ports.")


def allow_open_files(count: int) -> None:
    """Raise the limit on open files, also for child processes. Each request in flight is a socket."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
