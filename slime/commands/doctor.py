"""Tries what a run needs, here or on a cluster, and says how to fix what fails. Exits with 1 if a run would stop."""

import argparse
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from slime.config.hardware import gpu_sizes
from slime.core.errors import UsageError
from slime.core.installation import install_command
from slime.core.units import MIB
from slime.doctor.host import LOCKED_MEMORY_FIX, SHARED_MEMORY_FIX
from slime.doctor.probe import Finding, Probe, finding_row, run_probe
from slime.ray.cluster import connected_cluster, running_cluster_address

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
_ALL_REDUCE, _TRANSPORTS = "all-reduce", {"ray": "object-store", "nixl": "nixl"}
_NAME_WIDTH = max(map(len, _PROBES))
_STORE_BYTES = 512 * MIB


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="slime doctor", description=__doc__, allow_abbrev=False)
    known = f"{', '.join(_PROBES)}. With --cluster, also {_ALL_REDUCE}"
    parser.add_argument("probes", nargs="*", metavar="PROBE", help=f"Some of {known}. Default: all.")
    parser.add_argument("--deadline", type=float, default=120, metavar="SECONDS", help="For each probe. Default: 120.")
    parser.add_argument("--cluster", action="store_true", help="Try each node of the Ray cluster, and its network.")
    parser.add_argument("--shared", nargs="+", default=[], metavar="FOLDER", help="Folders that the nodes must share.")
    parser.add_argument("--plugin", nargs="+", default=[], metavar="PATH", help="Functions that must import.")
    args = parser.parse_args(argv)
    names = [*_PROBES, _ALL_REDUCE] if args.cluster else [*_PROBES]
    if unknown := [name for name in args.probes if name not in names]:
        raise UsageError(f"There is no probe '{unknown[0]}'. Name none for all, or some of {known}.")
    check_deadline(args.deadline)
    if args.shared and not args.cluster:
        raise UsageError("--shared needs --cluster. Add that, or leave it out.")
    folders = [Path(name).expanduser().absolute() for name in args.shared]
    if absent := [folder for folder in folders if not folder.is_dir()]:
        raise UsageError(f"--shared {absent[0]} is not a folder here. Name one that exists.")
    names, failed = args.probes or names, []
    if args.cluster:
        if running_cluster_address() is None:
            print("No Ray cluster is running, so this machine is the only node. Set RAY_ADDRESS to try another.")
        findings = cluster_findings(connected_cluster(_STORE_BYTES), names, args.deadline, folders, args.plugin)
    else:
        probes = [*((name, _PROBES[name]) for name in names), *(("plugin", _importing(path)) for path in args.plugin)]
        findings = ((name, run_probe(probe, args.deadline)) for name, probe in probes)
    for name, finding in findings:
        print(finding_row(name, finding, _NAME_WIDTH), flush=True)
        if finding.status == "fail" and name not in failed:
            failed.append(name)
    print(f"\nA run would stop at: {', '.join(failed)}." if failed else "\nNothing that was tried would stop a run.")
    return 1 if failed else 0


def check_deadline(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise UsageError(f"--deadline {seconds:g} is no time to wait. Give a number of seconds above 0.")


def cluster_findings(
    connection: AbstractContextManager[object],
    names: Sequence[str],
    deadline: float,
    shared: Sequence[Path] = (),
    plugins: Sequence[str] = (),
) -> Iterator[tuple[str, Finding]]:
    """Connect to a cluster, and yield the finding of each probe for all its nodes."""
    with connection:
        from slime.doctor.cluster import ClusterDoctor

        with ClusterDoctor(deadline) as doctor:
            yield "nodes", doctor.take_nodes()
            if not doctor.nodes:
                return
            for name in names:
                if name == _ALL_REDUCE:
                    yield name, doctor.all_reduce()
                elif name in _TRANSPORTS:
                    yield name, doctor.transfer(_TRANSPORTS[name])
                else:
                    yield name, doctor.on_each_node(_PROBES[name])
                if name == "versions" and len(doctor.nodes) > 1:
                    yield "same-versions", doctor.same_versions()
            for folder in shared:
                yield "shared", doctor.shared(folder)
            for path in plugins:
                yield "plugin", doctor.on_each_node(_importing(path))


def _importing(path: str) -> Probe:
    return Probe("slime.doctor.packages.plugin", "fail", "Install what the plugin imports, on each node.", (path,))
