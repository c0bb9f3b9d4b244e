"""The driver of a run that `slime.train` has started. Its flags come on stdin, and its error goes to a descriptor."""

import json
import os
import signal
import sys
import threading

from slime.cli import run_tool


def _stop_with_the_caller() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the caller is gone
    for stream in sys.stdout, sys.stderr:  # a broken pipe would cut the save short
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    argv = json.loads(sys.stdin.readline())
    threading.Thread(target=_stop_with_the_caller, daemon=True).start()
    with open(int(sys.argv[1]), "w") as errors:
        run_tool("train", argv, errors)
