"""A grader process: reads `[answer, expected]` as a line of JSON, and writes a line with the result."""

import ctypes
import json
import resource
import signal
import sys

import psutil

from slime.core.units import GIB
from slime.rollout.rm_hub.math_algebra import equivalent

_PR_SET_PDEATHSIG = 1


def main() -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    if sys.platform == "linux":  # an idle grader ends with its input, but a busy one reads none
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    equivalent(r"\frac{x+1}{\sqrt{4}}", "0.5x+0.5")  # loads what the first real answer would
    _limit_memory()
    print(json.dumps({"ready": True}), file=replies, flush=True)
    for line in sys.stdin:  # no timeout here could interrupt arithmetic in C, so the owner kills this process
        try:
            reply: dict[str, object] = {"correct": bool(equivalent(*json.loads(line)))}
        except Exception as error:
            reply = {"error": f"{type(error).__name__}: {error}"[:200]}
        print(json.dumps(reply), file=replies, flush=True)


def _limit_memory() -> None:
    """Cap this process's memory. A tower of powers can take gigabytes before its deadline."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux" and soft == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + GIB, hard))


if __name__ == "__main__":
    main()
