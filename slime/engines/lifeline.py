"""Kills an engine when the process that started it ends, even by SIGKILL."""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Callable

import psutil

from slime.core.heartbeat import STACKS_SIGNAL
from slime.weight_sync.rpc import RPC_PATH_VARIABLE

LIFELINE_VARIABLE = "SLIME_LIFELINE_FD"
ADMIN_KEY_VARIABLE = "SLIME_ADMIN_KEY"


def exit_with_parent() -> None:
    """Kill this process group when the parent's end of a pipe closes. A server that was started by hand has none.

    The server's children watch the server: Ray kills an actor's own children before they can act.
    """
    if descriptor := os.environ.pop(LIFELINE_VARIABLE, None):
        _kill_group_after(lambda: os.read(int(descriptor), 1))
    elif RPC_PATH_VARIABLE in os.environ:
        _kill_group_after(_wait_for_server_exit)


def _wait_for_server_exit() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(os.getpgrp())
        while server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)


def _kill_group_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        wait()
        os.killpg(0, signal.SIGKILL)

    faulthandler.register(STACKS_SIGNAL)  # the parent asks for the stacks before it kills an engine that hangs
    threading.Thread(target=watch, name="lifeline", daemon=True).start()
