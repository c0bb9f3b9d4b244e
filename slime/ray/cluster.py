"""Joins the user's Ray cluster, or starts a private one that stays on loopback."""

import contextlib
import logging
import os
import secrets
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from slime.config.hardware import gpu_sizes
from slime.core.errors import UsageError
from slime.core.preemption import shielding_children
from slime.core.units import GIB
from slime.engines.sweeper import Sweeper

_LOOPBACK = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else Ray swaps 127.0.0.1 for the outward address
    "AWS_EC2_METADATA_DISABLED": "true",
    "RAY_worker_niceness": "0",  # at Ray's default, any other load starves the actors
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
}
_TOKEN = secrets.token_hex(32)  # one per process, because Ray caches it


def running_cluster_address() -> str | None:
    """Return the address that `ray job submit` set or `ray start` left. Another job's private cluster is not found."""
    if address := os.environ.get("RAY_ADDRESS"):
        return None if address == "local" else address
    marker = Path(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir(), "ray", "ray_current_cluster")
    return marker.read_text().strip() if marker.is_file() else None


@contextlib.contextmanager
def loopback_environment() -> Iterator[str]:
    """Set the variables that keep Ray on loopback, and yield a scratch folder for it. Start Ray within the block.

    Ray asks cloud metadata addresses where it runs, even with usage statistics off, unless the home folder has a
    cluster file. So it gets a home that has one; `worker_environment` gives the real one back to the actors.
    """
    # Not the user's TMPDIR: Ray's socket paths must stay under about 100 characters.
    with tempfile.TemporaryDirectory(prefix="slime-", dir="/tmp", ignore_cleanup_errors=True) as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        # By default Ray keeps its token in the home folder, where the actors would not find it.
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _TOKEN}
        with mock.patch.dict(os.environ, _LOOPBACK | token):
            if "ray" in sys.modules:  # it read the variable when it was imported
                sys.modules["ray._private.ray_constants"].ENABLE_RAY_CLUSTER = False  # type: ignore[attr-defined]
            yield folder


def scratch_home(folder: str) -> contextlib.AbstractContextManager[object]:
    """Set HOME to the folder from `loopback_environment`. Wrap the call that starts Ray's head in it."""
    return mock.patch.dict(os.environ, HOME=folder)


def worker_environment() -> dict[str, dict[str, str]]:
    """Return the `runtime_env` that gives actors the driver's home folder and import path."""
    folders = [os.getcwd(), str(Path(__file__).parents[2]), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    search_path = os.pathsep.join(dict.fromkeys(os.path.abspath(folder) for folder in folders if folder))
    return {"env_vars": {"HOME": str(Path.home()), "PYTHONPATH": search_path}}


@contextlib.contextmanager
def private_cluster(object_store_bytes: int = 2 * GIB) -> Iterator[str]:
    """Start Ray on this machine, connect to it, and yield its address."""
    with loopback_environment() as folder, contextlib.ExitStack() as stack:
        import ray

        runtime_env, others = worker_environment(), set(psutil.Process().children())
        # If a signal cuts the shutdown short, Ray would finish it as Python exits, and make its folder anew.
        stack.callback(ray.shutdown)
        try:
            with scratch_home(folder), shielding_children():  # Ray must outlive the signal, for the run to be saved
                context = _connect(
                    address="local",
                    _node_ip_address="127.0.0.1",
                    _temp_dir=f"{folder}/ray",  # Ray lets everybody write in the folder that it gets
                    include_dashboard=False,
                    num_cpus=1,  # Ray starts an idle worker for each; our actors reserve none
                    num_gpus=len(gpu_sizes()) or None,  # Ray would count a GPU that is named twice once
                    object_store_memory=object_store_bytes,
                    runtime_env=runtime_env,
                )
            # After a kill, Ray's agents would stay for a minute, and its folder for good.
            stack.callback(Sweeper(folder, [child.pid for child in {*psutil.Process().children()} - others]).sweep)
            yield context.address_info["gcs_address"]
        finally:
            _shut_down({*psutil.Process().children()} - others)


def _shut_down(daemons: set[psutil.Process]) -> None:
    """End a private cluster. Its processes block SIGTERM, and Ray would wait a second for each before it kills it."""
    import ray

    workers = []
    for daemon in daemons:
        with contextlib.suppress(psutil.NoSuchProcess):
            workers += daemon.children() if daemon.name() == "raylet" else []
    with mock.patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
        ray.shutdown()
    for worker in workers:  # one that is stopped would not notice
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


@contextlib.contextmanager
def joined_cluster() -> Iterator[bool]:
    """Connect to the running Ray cluster, unless this process is connected. Yield False if there is none."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield True
        return
    if (address := running_cluster_address()) is None:
        yield False
        return
    import ray

    try:
        _connect(address=address)
    except ConnectionError as error:
        raise UsageError(
            f"Cannot reach the Ray cluster at {address}: {error} Start it, or set RAY_ADDRESS=local for a private one."
        ) from None
    try:
        yield True
    finally:
        ray.shutdown()


@contextlib.contextmanager
def connected_cluster(object_store_bytes: int) -> Iterator[None]:
    """Connect to the running Ray cluster if there is one, and else to a new private one."""
    with joined_cluster() as is_joined, contextlib.nullcontext() if is_joined else private_cluster(object_store_bytes):
        yield


def working_nodes() -> list[dict[str, Any]]:
    """Return Ray's records of the nodes that can run a job, which a head without CPUs and GPUs cannot."""
    import ray

    return [node for node in ray.nodes() if node["Alive"] and {"CPU", "GPU"} & node["Resources"].keys()]


def gpus_per_node() -> int:
    """Return the GPUs of the cluster's usual GPU node, or 0 if CUDA_VISIBLE_DEVICES='' asks for a run on CPUs."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    counts = (int(node["Resources"].get("GPU", 0)) for node in working_nodes())
    return max(statistics.multimode(filter(None, counts)), default=0)


def _connect(**options: Any) -> Any:
    """Call `ray.init` and keep our SIGTERM handler. Ray's would dump the stack, and exit with a code of its own."""
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        return ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
    except SystemExit:  # the signal came meanwhile
        raise KeyboardInterrupt from None
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)
