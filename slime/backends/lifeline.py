"""Ends an engine when its owner goes, however the owner goes."""

import os
import shutil
import signal
import threading

LIFELINE_VARIABLE = "SLIME_LIFELINE_FD"
DOOR_VARIABLE = "SLIME_DOOR"
ADMIN_KEY_VARIABLE = "SLIME_ADMIN_KEY"


def exit_with_parent() -> None:
    """The owner holds one end of a pipe. When that closes, this process group is killed. Without an owner, a no-op."""
    descriptor = os.environ.pop(LIFELINE_VARIABLE, None)
    if descriptor is not None:
        threading.Thread(target=_wait_then_kill, args=(int(descriptor),), name="lifeline", daemon=True).start()


def _wait_then_kill(descriptor: int) -> None:
    os.read(descriptor, 1)
    shutil.rmtree(os.path.dirname(os.environ[DOOR_VARIABLE]), ignore_errors=True)
    os.killpg(0, signal.SIGKILL)
