"""Checks parity, weight sync and memory on this machine's GPUs by short training runs, and writes a report.

Other flags are added to every run, such as --sglang-attention-backend triton. Exits with 1 if a check fails.
"""

import argparse
import itertools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from slime.commands.doctor import check_deadline, cluster_findings
from slime.config.flags import parse_flags
from slime.config.hardware import gpu_sizes
from slime.config.sections import without_secrets
from slime.core.errors import UsageError
from slime.doctor.probe import finding_row
from slime.doctor.selftest import RUN_PARTS, SelfTest
from slime.ray.cluster import private_cluster

_PARTS = ("machine", *RUN_PARTS)
_MOST_RANKS = 8
_PROBES = ("versions", "gpus", "shared-memory", "all-reduce")
_PROBE_SECONDS = 120
_NAME_WIDTH = 15
_SHOWN_VARIABLES = ("CUDA_", "NCCL_", "GLOO_", "UCX_", "PYTORCH_", "TORCH_", "SGLANG_")
_LOG_LINES = 30


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="slime selftest", description=__doc__, allow_abbrev=False)
    parser.add_argument("--ranks", type=int, help="2, 4, 6 or 8. Default: by the GPUs; without any, 2 processes.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="The parts to run. Default: all.")
    parser.add_argument("--report", type=Path, default=Path("slime-selftest.md"), help="Default: %(default)s.")
    parser.add_argument("--deadline", type=float, default=900, metavar="SECONDS", help="For each run. Default: 900.")
    args, flags = parser.parse_known_args(argv)
    parsed = parse_flags(flags)
    shown_flags = without_secrets(parsed.values | parsed.sglang_options)
    ranks = _ranks(args.ranks, len(gpu_sizes()))
    check_deadline(args.deadline)
    try:
        report = args.report.open("w", buffering=1)  # line by line, so that an interrupted test leaves what it found
    except OSError as error:
        raise UsageError(f"Cannot write --report {args.report}: {error.strerror}. Name another file.") from None
    began, failed = time.monotonic(), []
    with report, tempfile.TemporaryDirectory(prefix="slime-selftest-") as folder:
        print(f"# slime selftest\n\n{ranks} ranks on {platform.platform()}. Flags: {shown_flags}\n\n```", file=report)
        probes = cluster_findings(private_cluster(), _PROBES, _PROBE_SECONDS) if "machine" in args.only else ()
        runs = SelfTest(Path(folder), ranks, bool(gpu_sizes()), flags, args.deadline).findings(args.only)
        for name, finding in itertools.chain(probes, runs):
            print(row := finding_row(name, finding, _NAME_WIDTH), flush=True)
            print(row, file=report)
            if finding.status == "fail":
                failed.append(name)
        verdict = f"Failed: {'; '.join(failed)}." if failed else "No check has failed."
        print(f"```\n\n{verdict} It took {time.monotonic() - began:.0f} s.", file=report)
        for title, text in (_machine() | (_logs(Path(folder)) if failed else {})).items():
            print(f"\n## {title}\n\n```\n{text.rstrip()}\n```", file=report)
    print(f"\n{verdict} The report is in {args.report}.")
    return 1 if failed else 0


def _ranks(asked: int | None, gpu_count: int) -> int:
    if gpu_count == 1:
        raise UsageError("This needs two GPUs. To let one stand in for both, set CUDA_VISIBLE_DEVICES=0,0.")
    most = min(gpu_count - gpu_count % 2, _MOST_RANKS) if gpu_count else _MOST_RANKS
    if asked is not None and (asked % 2 or not 2 <= asked <= most):
        raise UsageError(f"--ranks {asked} is not supported here. Give an even number from 2 to {most}.")
    return asked or (most if gpu_count else 2)


def _machine() -> dict[str, str]:
    """Return the variables that steer the libraries, and what nvidia-smi says, by title."""
    variables = {name: value for name, value in sorted(os.environ.items()) if name.startswith(_SHOWN_VARIABLES)}
    sections = {"Environment": "\n".join(f"{name}={value}" for name, value in without_secrets(variables).items())}
    if shutil.which("nvidia-smi"):
        for command in ["nvidia-smi"], ["nvidia-smi", "topo", "-m"]:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
            sections[shlex.join(command)] = done.stdout
    return sections


def _logs(folder: Path) -> dict[str, str]:
    """Return the end of each log that holds a traceback, by its run and process."""
    texts = {path: path.read_text(errors="replace") for path in sorted(folder.glob("*/logs/*.log"))}
    return {
        str(path.relative_to(folder)): "\n".join(text.splitlines()[-_LOG_LINES:])
        for path, text in texts.items()
        if "Traceback" in text or "Fatal" in text
    }
