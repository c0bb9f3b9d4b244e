"""What a command does on one signal and on several."""

import subprocess
import sys

import pytest

from tests.runs import environment

COMMAND = """
import signal, sys, time
from slime.core import preemption

def send_after(seconds):
    time.sleep(seconds)
    signal.raise_signal(signal.SIGTERM)

preemption.interrupt_on_signals()
try:
    with preemption.grace_period(float(sys.argv[1])):
        send_after(0)
        send_after(float(sys.argv[2]))
        preemption.check()
except KeyboardInterrupt as error:
    send_after(0)
    print(f"{error!r}, and cleaned up")
"""


@pytest.mark.parametrize(
    ("grace", "second_signal", "raised"),
    [(60, 0, "Preempted()"), (60, 0.4, "A second signal"), (0.1, 60, "--preemption-grace-seconds 0.1 has passed")],
)
def test_a_later_signal_ends_the_grace_period_but_not_the_clean_up(grace, second_signal, raised):
    words = [sys.executable, "-c", COMMAND, str(grace), str(second_signal)]
    output = subprocess.check_output(words, env=environment(), text=True)
    assert raised in output and "cleaned up" in output
