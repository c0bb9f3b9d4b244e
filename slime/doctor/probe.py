"""Runs a probe in a process of its own, so that a crash or a hang is a finding like any other."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import psutil

from slime.core.plugins import load_function

# "fail" is for what would stop a run with this machine's defaults. "warn" slows one, or needs a flag to matter.
Status = Literal["ok", "skip", "warn", "fail"]
_CLEAN_UP_SECONDS = 10
_OUTPUT_LINES = 5


@dataclass(frozen=True)
class Finding:
    status: Status
    text: str
    fix: str = ""


@dataclass(frozen=True)
class Probe:
    function: str  # a dotted path, so that only the probe's process imports what it needs
    if_broken: Status  # when it raises, crashes or hangs
    fix: str
    arguments: tuple[str, ...] = ()


def finding_row(name: str, finding: Finding, name_width: int) -> str:
    head = f"{finding.status:<4}  {name:<{name_width}}  "
    body = f"{finding.text}\nFix: {finding.fix}" if finding.fix else finding.text
    return head + textwrap.indent(body, " " * len(head)).lstrip()


def run_probe(probe: Probe, deadline: float) -> Finding:
    """Run the probe in a subprocess for at most `deadline` seconds, and return its finding."""
    with tempfile.TemporaryDirectory(prefix="slime-doctor-") as folder:
        result, log = Path(folder, "finding.json"), Path(folder, "output")
        with log.open("wb") as output:
            process = psutil.Popen(
                [sys.executable, "-P", "-u", "-m", "slime.doctor.probe", probe.function, str(result), *probe.arguments],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            code = process.wait(deadline)
        except psutil.TimeoutExpired:
            cause = f"No answer within {deadline:g} s. If this machine is only slow, raise --deadline."
        else:
            if code == 0 and result.is_file():
                return Finding(**json.loads(result.read_text()))
            cause = f"The probe crashed: {signal.strsignal(-code)}." if code and code < 0 else "The probe failed."
        finally:
            last_lines = log.read_text(errors="replace").strip().splitlines()[-_OUTPUT_LINES:]
            _end(process)
        return Finding(probe.if_broken, "\n".join([cause, *last_lines]), probe.fix)


def _end(process: psutil.Popen) -> None:
    """End the probe's process and its descendants. Ray's workers leave the process group, so that is not used.

    SIGINT comes first, which lets the probe remove its files.
    """
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGINT)
        psutil.wait_procs([process], _CLEAN_UP_SECONDS)
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs([process], _CLEAN_UP_SECONDS)


if __name__ == "__main__":  # the process of one probe: FUNCTION RESULT_FILE [ARGUMENT...]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts a background job with it ignored
    Path(sys.argv[2]).write_text(json.dumps(asdict(load_function(sys.argv[1])(*sys.argv[3:]))))
