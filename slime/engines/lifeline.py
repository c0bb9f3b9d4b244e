"""Ends an engine when its owner goes, however the owner goes."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable

import psutil

LIFELINE_VARIABLE = "SLIME_LIFELINE_FD"
DOOR_VARIABLE = "SLIME_DOOR"
ADMIN_KEY_VARIABLE = "SLIME_ADMIN_KEY"


def exit_with_parent() -> None:
    """The owner holds one end of a pipe. When that closes, this process group is killed. Without an owner, a no-op.

    The server's children watch the server: Ray kills an actor's own children before they can act.
    """
    if descriptor := os.environ.pop(LIFELINE_VARIABLE, None):
        _kill_group_after(lambda: os.read(int(descriptor), 1))
    elif DOOR_VARIABLE in os.environ:
        _kill_group_after(_server_has_gone)


def _server_has_gone() -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(os.getpgrp())
        while server.status() != psutil.STATUS_ZOMBIE:
            time.sleep(1)


def _kill_group_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        wait()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()
