"""The probes of `slime doctor --cluster`: those of one machine on every node, and real traffic between the nodes."""

import contextlib
import os
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from slime.core.errors import UsageError
from slime.core.network import interface_variables, listening_socket
from slime.core.units import GIB, MIB, format_bytes
from slime.doctor.probe import Finding, Probe, Status, run_probe
from slime.ray.cluster import gpus_per_node, worker_environment, working_nodes
from slime.ray.placement_group import gpus_of_slots, sees_only
from slime.ray.preflight import installed_versions, marked, sharing_problem, version_differences
from slime.transport import actor_options, check_transport

_WORST_FIRST: tuple[Status, ...] = ("fail", "warn", "ok", "skip")
_SPARE_SECONDS = 30  # for a node to end a probe that has passed its deadline
_REDUCED_BYTES = {"cuda": 256 * MIB, "cpu": 16 * MIB}
_REPEATS = 5
_NETWORK_FIX = (
    "The nodes must reach each other on all ports, at the addresses that Ray has for them. If they have several "
    "networks, set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME on each. NCCL_DEBUG=INFO there shows what NCCL chose."
)
_TRANSPORT_FIXES = {
    "object-store": "Open the ports of Ray's object managers between the nodes.",
    "nixl": "Set UCX_NET_DEVICES on each node, or try UCX_TLS=tcp. Only --rollout-data-transport nixl is affected.",
}


@dataclass(frozen=True)
class _Node:
    name: str
    ray_id: str
    address: str
    actor: Any  # holds the node's GPUs
    gpus: list[str]


class _Runner:
    """An actor that calls what it is sent, in the folder that the doctor was started in."""

    def __init__(self, folder: Path) -> None:
        if folder.is_dir():
            os.chdir(folder)

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)


class ClusterDoctor(contextlib.AbstractContextManager["ClusterDoctor"]):
    """Probes the cluster that this process is connected to. Call `take_nodes` first."""

    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._actors = contextlib.ExitStack()
        self.nodes: list[_Node] = []

    def __exit__(self, *_: object) -> None:
        self._actors.close()

    def take_nodes(self) -> Finding:
        """Start an actor on each node that a job would use. The other probes leave out those that do not answer."""
        uses_gpus = gpus_per_node() > 0
        records = [node for node in working_nodes() if node["Resources"].get("GPU") or not uses_gpus]
        if not records:
            return Finding("fail", "The cluster has no node that a job could run on.", "Start its workers.")
        starting, silent = [], []
        for record in sorted(records, key=lambda record: record["NodeManagerAddress"]):
            count = int(record["Resources"]["GPU"]) if uses_gpus else 0
            actor = self._start(_Runner, record["NodeID"], num_gpus=count).remote(Path.cwd())
            self._actors.callback(ray.kill, actor)
            starting.append((record, actor, actor.run.remote(_identify, count)))
        ray.wait([call for *_, call in starting], num_returns=len(starting), timeout=self._deadline)
        for record, actor, call in starting:
            address = record["NodeManagerAddress"]
            try:
                host_name, gpus = ray.get(call, timeout=0)
            except RayError as error:
                silent.append(f"{address}: {self._cause(error)}")
            else:
                self.nodes.append(_Node(f"{host_name} ({address})", record["NodeID"], address, actor, gpus))
        text = f"{len(self.nodes)} node(s) answer, with {sum(len(node.gpus) for node in self.nodes)} GPU(s)."
        if silent:
            fix = "End the jobs that hold their GPUs, and give all nodes the same Python environment."
            return Finding("fail", "\n".join([text, *silent]), fix)
        return Finding("ok", text)

    def on_each_node(self, probe: Probe) -> Finding:
        return self._merged(self._findings(run_probe, probe, self._deadline))

    def same_versions(self) -> Finding:
        try:
            versions = self._get([node.actor.run.remote(installed_versions) for node in self.nodes])
        except RayError as error:
            return Finding("fail", self._cause(error))
        if differences := version_differences({node.name: own for node, own in zip(self.nodes, versions, strict=True)}):
            return Finding("warn", "\n".join(differences))
        return Finding("ok", "All nodes have the same versions.")

    def shared(self, folder: Path) -> Finding:
        with marked(folder, "--shared") as mark:
            return self._merged(self._findings(_shares, folder, mark))

    def all_reduce(self) -> Finding:
        """Reduce and gather among one rank for each GPU, or for each node, in the environment of a trainer."""
        places = [(node, gpu) for node in self.nodes for gpu in node.gpus or [""]]
        if len(places) < 2:
            return Finding("skip", "It needs two GPUs, or two nodes.")
        device, host = "cuda" if self.nodes[0].gpus else "cpu", self.nodes[0].address
        try:
            with contextlib.ExitStack() as stack:
                ranks = []
                for rank, (node, gpu) in enumerate(places):
                    variables = sees_only(gpu) | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
                    if node.gpus.count(gpu) > 1:  # NCCL lets two ranks share a GPU only if it takes them for two hosts
                        variables["NCCL_HOSTID"] = f"rank-{rank}"
                    remote = self._start(_Rank, node.ray_id, variables)
                    ranks.append(remote.remote(rank, len(places), device, self._deadline))
                    stack.callback(ray.kill, ranks[-1])
                [port] = self._get([ranks[0].open_store.remote(host)])
                results = self._get([rank.measure.remote(host, port) for rank in ranks])
        except RayError as error:
            return Finding("fail", self._cause(error), _NETWORK_FIX)
        seconds, held = map(max, zip(*results, strict=True))
        nbytes, backend = _REDUCED_BYTES[device], "NCCL" if device == "cuda" else "gloo"
        rate = 2 * (len(places) - 1) / len(places) * nbytes / seconds
        text = (
            f"{len(places)} ranks summed {format_bytes(nbytes)} over {backend} at a bus bandwidth of "
            f"{rate / GIB:.2f} GiB/s, and gathered in rank order."
        )
        return Finding("ok", f"{text} The group holds {format_bytes(held)} of a GPU." if device == "cuda" else text)

    def transfer(self, transport: str) -> Finding:
        """Send a batch from the first node to each other, as the rollout manager does to the trainers."""
        try:
            check_transport(transport)
        except UsageError as error:
            return Finding("skip", str(error))
        first, readers = self.nodes[0], self.nodes[1:] or self.nodes
        try:
            with contextlib.ExitStack() as stack:
                peers = []
                for node in first, *readers:
                    remote = self._start(_Peer, node.ray_id, sees_only(None), **actor_options(transport))
                    peers.append(remote.remote(transport, self._deadline))
                    stack.callback(ray.kill, peers[-1])
                for round_number in range(2):  # the first also connects
                    [ticket] = self._get([peers[0].send.remote(round_number)])
                    times = [self._get([peer.receive.remote(ticket, round_number)])[0] for peer in peers[1:]]
        except RayError as error:
            return Finding("warn" if transport == "nixl" else "fail", self._cause(error), _TRANSPORT_FIXES[transport])
        seconds, slowest = max(zip(times, (node.name for node in readers), strict=True))
        return Finding(
            "ok",
            f"A batch of {format_bytes(ticket.nbytes)} went from {first.name} to {len(readers)} node(s), bit for bit. "
            f"The lowest rate was {ticket.nbytes / seconds / GIB:.2f} GiB/s, to {slowest}.",
        )

    def _findings(self, function: Callable[..., Finding], *arguments: Any) -> Iterator[Finding]:
        for call in [node.actor.run.remote(function, *arguments) for node in self.nodes]:
            try:
                yield ray.get(call, timeout=self._deadline + _SPARE_SECONDS)
            except RayError as error:
                yield Finding("fail", self._cause(error))

    def _merged(self, findings: Iterator[Finding]) -> Finding:
        """Combine the nodes' findings into one with the worst status. Nodes that found the same share a line."""
        names: defaultdict[Finding, list[str]] = defaultdict(list)
        for node, finding in zip(self.nodes, findings, strict=True):
            names[finding].append(node.name)
        ranked = sorted(names, key=lambda finding: _WORST_FIRST.index(finding.status))
        if len(ranked) == 1:
            return replace(ranked[0], text=f"All nodes: {ranked[0].text}")
        return replace(ranked[0], text="\n".join(f"{', '.join(names[each])}: {each.text}" for each in ranked))

    def _start(self, actor: type, node_id: str, variables: Mapping[str, str] | None = None, **options: Any) -> Any:
        runtime_env = {"env_vars": worker_environment()["env_vars"] | dict(variables or {})}
        place = NodeAffinitySchedulingStrategy(node_id, soft=False)
        return ray.remote(num_cpus=0, scheduling_strategy=place, runtime_env=runtime_env, **options)(actor)

    def _get(self, calls: Sequence[ray.ObjectRef]) -> list[Any]:
        return ray.get(list(calls), timeout=self._deadline)

    def _cause(self, error: RayError) -> str:
        if isinstance(error, GetTimeoutError):
            return f"No answer within {self._deadline:g} s. If the cluster is only slow, raise --deadline."
        return "\n".join(str(getattr(error, "cause", None) or error).strip().splitlines()[-5:])


def _identify(gpu_count: int) -> tuple[str, list[str]]:
    return socket.gethostname(), gpus_of_slots(ray.get_gpu_ids(), gpu_count)


def _shares(folder: Path, mark: Path) -> Finding:
    if problem := sharing_problem(mark):
        return Finding("fail", f"{folder} {problem}.", "Mount one file system at that path, here and on each node.")
    return Finding("ok", f"{folder} is the same folder as here, and can be written.")


class _Rank:
    """One member of the all-reduce."""

    def __init__(self, rank: int, size: int, device: str, seconds: float) -> None:
        from slime.engines.sglang.compat import match_nccl_settings

        match_nccl_settings()
        os.environ.update(interface_variables(ray.util.get_node_ip_address()))
        self._rank, self._size, self._device, self._timeout = rank, size, device, timedelta(seconds=seconds)

    def open_store(self, host: str) -> int:
        from torch.distributed import TCPStore

        listener = listening_socket(host)
        port = listener.getsockname()[1]
        self._store = TCPStore(
            host, port, self._size, True, self._timeout, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return port

    def measure(self, host: str, port: int) -> tuple[float, int]:
        """Return the seconds of an all-reduce, and the GPU memory that the group took. Raise if a result is wrong."""
        import torch
        import torch.distributed as dist

        rank, size, on_gpu = self._rank, self._size, self._device == "cuda"
        store = dist.TCPStore(host, port, size, timeout=self._timeout) if rank else self._store
        values = torch.full((_REDUCED_BYTES[self._device] // 4,), rank + 1.0, device=self._device)
        piece = values[: MIB // 4].clone()
        gathered = piece.repeat(size)
        free = torch.cuda.mem_get_info()[0] if on_gpu else 0
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=self._timeout)
        dist.all_reduce(values)
        dist.all_gather_into_tensor(gathered, piece)
        held = free - torch.cuda.mem_get_info()[0] if on_gpu else 0
        if not values.min().item() == values.max().item() == size * (size + 1) / 2:
            raise RuntimeError(f"Rank {rank} got a wrong sum.")
        if (order := (gathered.view(size, -1).mean(1) - 1).tolist()) != list(range(size)):
            raise RuntimeError(f"Rank {rank} gathered the ranks in the order {order}.")
        dist.all_reduce(piece[:1])  # a barrier
        piece[0].item()  # waits for the GPU
        began = time.perf_counter()
        for _ in range(_REPEATS):
            dist.all_reduce(values)
        values[0].item()
        return (time.perf_counter() - began) / _REPEATS, held


class _Peer:
    """One end of a transfer. Both ends build the batch from its round's number."""

    def __init__(self, transport: str, seconds: float) -> None:
        from slime.transport import BatchReceiver, BatchSender

        self._sender, self._receiver = BatchSender(transport), BatchReceiver(transport, "cpu", seconds)

    def send(self, round_number: int) -> Any:
        self._sender.release(round_number - 1)
        return self._sender.send(round_number, [_batch(round_number)[0]])[0]

    def receive(self, ticket: Any, round_number: int) -> float:
        from slime.transport.contract.batches import assert_identical

        began = time.perf_counter()
        batch = self._receiver.receive(ticket)
        seconds = time.perf_counter() - began
        assert_identical(batch, _batch(round_number)[1], "cpu")
        return seconds


def _batch(seed: int) -> Any:
    from slime.transport.contract.batches import odd_batch

    return odd_batch(seed, 64, 32768)
