"""Starts an engine's server, watches it, and stops it."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import psutil

from slime.config.hardware import cuda_runtime_variables
from slime.core.errors import RunError
from slime.core.heartbeat import stacks_of
from slime.core.network import http_url, url_host
from slime.engines.client import EngineClient
from slime.engines.lifeline import ADMIN_KEY_VARIABLE, LIFELINE_VARIABLE
from slime.engines.server_process import ServerProcess, reserve_port, reserve_ports
from slime.engines.sglang.options import adaptive_options, sglang_environment, sglang_options
from slime.engines.spec import EngineAddress, EngineSpec, Rendezvous
from slime.engines.sweeper import Sweeper
from slime.weight_sync.rpc import RPC_PATH_VARIABLE

_SGLANG_PORTS = 14  # with DP attention, it derives further ports from that of its rendezvous
# For the embedded engine, and for trainers.
COMPUTE_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",  # glibc trims only its main heap fully, and memory has to be flat from round to round
    "GOMP_SPINCOUNT": "10000",  # on shared cores, a thread that spins for long holds up the one that it waits for
    # On a CPU, each new length of a bfloat16 product would stay in these caches.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "32",
    "LRU_CACHE_CAPACITY": "32",
}


class EngineProcess:
    """Runs an engine's server in a process group of its own, which dies with this object's process.

    An engine has one on each of its nodes. Those with a `node_rank` above 0 need the first one's `rendezvous`.
    """

    def __init__(
        self,
        spec: EngineSpec,
        log_path: Path,
        name: str = "engine-0",
        host: str = "127.0.0.1",
        environment: Mapping[str, str] | None = None,
        node_rank: int = 0,
        rendezvous: Rendezvous | None = None,
    ) -> None:
        self._folder = tempfile.mkdtemp(prefix="slime-", dir="/tmp")  # private, and short enough for a socket
        port, holder = reserve_port(host)
        self._port_holders, meeting_port = [holder], port
        has_rendezvous = spec.node_count > 1 or spec.dp_size > 1
        meeting_host = host if spec.node_count > 1 else "127.0.0.1"
        if spec.kind == "sglang" and has_rendezvous and not node_rank:
            meeting_port, holders = reserve_ports(meeting_host, _SGLANG_PORTS)
            self._port_holders += holders
        self.rendezvous = rendezvous or Rendezvous(f"{url_host(meeting_host)}:{meeting_port}", secrets.token_hex(16))
        ranks = spec.tp_size // spec.node_count
        self.address = EngineAddress(
            name,
            http_url(host, port),
            f"{self._folder}/rpc",
            self.rendezvous.admin_key,
            log_path,
            spec.tp_size,
            local_ranks=range(node_rank * ranks, (node_rank + 1) * ranks),
            is_follower=node_rank > 0,
        )
        if spec.kind == "sglang":
            module, options, defaults = "sglang.server", sglang_options(spec), sglang_environment(spec, host)
            if spec.node_count == 1:  # torch's TCP store would listen on every interface
                defaults["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{self._folder}/store"
            options |= adaptive_options(spec, Path(self._folder))
        else:
            module, options, defaults = "embedded", spec.embedded_options(), COMPUTE_ENVIRONMENT
            if spec.ties_head:
                options["keep_head_tied"] = []
        options |= {"host": [host], "port": [str(port)]}
        if has_rendezvous:
            options |= {"nnodes": [str(spec.node_count)], "node_rank": [str(node_rank)]}
            options["dist_init_addr"] = [self.rendezvous.address]
        read_end, self._lifeline = os.pipe()
        private = {
            LIFELINE_VARIABLE: str(read_end),
            RPC_PATH_VARIABLE: self.address.rpc_path,
            ADMIN_KEY_VARIABLE: self.address.admin_key,
        }
        self._process = ServerProcess(
            name,
            [sys.executable, "-u", "-m", f"slime.engines.{module}"],
            options,
            defaults | dict(os.environ) | cuda_runtime_variables() | dict(environment or {}) | private,
            log_path,
            stdin=subprocess.DEVNULL,
            pass_fds=[read_end],
        )
        os.close(read_end)
        self._sweeper = Sweeper(self._folder, [self.pid])
        self._is_stopped = False

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait_until_ready(self, timeout: float = 600) -> EngineAddress:
        client, deadline = EngineClient(self.address), time.monotonic() + timeout
        while not client.is_up():
            self.check_alive()
            if time.monotonic() > deadline:
                raise RunError(
                    f"{self.address.name} did not start within {timeout:.0f} s. If it is only slow, raise "
                    f"--distributed-timeout-minutes. {self._process.log_tail()}"
                )
            time.sleep(0.1)
        return self.address

    def check_alive(self) -> None:
        self._process.check_alive()

    def stacks(self) -> str:
        """Return the Python stacks of the server and its children. Kill it afterwards: a child may die of this."""
        processes = []
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [server := psutil.Process(self.pid), *server.children()]
        return "\n".join(f"Process {each.pid}:\n{stacks_of(each, self.address.log_path)}" for each in processes)

    def kill(self) -> None:
        """Kill the server, from any thread. `stop` still has to clean up."""
        self._process.kill()

    def stop(self) -> None:
        if self._is_stopped:
            return
        self._is_stopped = True
        self._sweeper.sweep()
        os.close(self._lifeline)
        for holder in self._port_holders:
            holder.close()
        self._process.stop()
