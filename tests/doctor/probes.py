"""Probes that misbehave."""

import ctypes
import os
import signal
import subprocess
import time


def crash():
    print("about to crash")
    ctypes.string_at(0)


def fail():
    raise OSError("planted")


def hang():
    """With a child outside its process group, as Ray's workers are."""
    print(os.getpid(), subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
    signal.signal(signal.SIGINT, lambda *_: os._exit(1))
    time.sleep(600)
