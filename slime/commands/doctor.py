"""Tries what a run needs on this machine, and says how to fix what fails. Exits with 1 if a run would stop."""

import argparse
import math
import textwrap

from slime.config.hardware import gpu_sizes
from slime.core.errors import UsageError
from slime.core.installation import install_command
from slime.doctor.host import LOCKED_MEMORY_FIX, SHARED_MEMORY_FIX
from slime.doctor.probe import Finding, Probe, run_probe

_REINSTALL = f"In a new environment, run: {install_command('gpu' if gpu_sizes() else '')}"
_PROBES = {
    "versions": Probe("slime.doctor.packages.versions", "fail", _REINSTALL),
    "trainer": Probe("slime.doctor.packages.trainer", "fail", _REINSTALL),
    "engine": Probe("slime.doctor.packages.engine", "fail", _REINSTALL),
    "gpus": Probe(
        "slime.doctor.gpus.gpus",
        "fail",
        "The CUDA version that nvidia-smi shows must be at least torch's. Update the driver, or end what fills a GPU.",
    ),
    "shared-memory": Probe("slime.doctor.host.shared_memory", "fail", SHARED_MEMORY_FIX),
    "locked-memory": Probe("slime.doctor.host.locked_memory", "fail", LOCKED_MEMORY_FIX),
    "ray": Probe(
        "slime.doctor.transports.object_store",
        "fail",
        "Ray needs a writable /tmp, connections on 127.0.0.1, and some hundreds of processes and threads (ulimit -u).",
    ),
    "nixl": Probe(
        "slime.doctor.transports.nixl",
        "warn",
        "Unset UCX_TLS, or try UCX_TLS=tcp. Runs without --rollout-data-transport nixl are not affected.",
    ),
    "memory-saver": Probe(
        "slime.doctor.gpus.memory_saver",
        "fail",
        "--colocate needs torch-memory-saver, a libcudart.so from pip or in LD_LIBRARY_PATH, and no "
        f"expandable_segments in PYTORCH_CUDA_ALLOC_CONF. To install it, run: {install_command('gpu')}",
    ),
}
_NAME_WIDTH = max(map(len, _PROBES))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="slime doctor", description=__doc__, allow_abbrev=False)
    parser.add_argument("probes", nargs="*", metavar="PROBE", help=f"Some of {', '.join(_PROBES)}. Default: all.")
    parser.add_argument("--deadline", type=float, default=120, metavar="SECONDS", help="For each probe. Default: 120.")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.probes if name not in _PROBES]:
        raise UsageError(f"There is no probe '{unknown[0]}'. Name some of {', '.join(_PROBES)}, or none for all.")
    if not 0 < args.deadline < math.inf:
        raise UsageError(f"--deadline {args.deadline:g} is no time to wait. Give a number of seconds above 0.")
    failed = []
    for name in args.probes or _PROBES:
        finding = run_probe(_PROBES[name], args.deadline)
        print(_row(name, finding), flush=True)
        if finding.status == "fail":
            failed.append(name)
    print(f"\nA run would stop at: {', '.join(failed)}." if failed else "\nNothing that was tried would stop a run.")
    return 1 if failed else 0


def _row(name: str, finding: Finding) -> str:
    head = f"{finding.status:<4}  {name:<{_NAME_WIDTH}}  "
    body = f"{finding.text}\nFix: {finding.fix}" if finding.fix else finding.text
    return head + textwrap.indent(body, " " * len(head)).lstrip()
