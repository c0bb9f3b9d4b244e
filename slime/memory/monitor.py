"""Measures the memory of one node's processes from outside, at the end of a phase and during it. Needs no torch."""

import contextlib
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import pynvml

from slime.config.hardware import gpu_handle
from slime.memory.snapshot import PoolSnapshot, ProcessSnapshot, SelfReport, pool_name

_SAMPLE_SECONDS = 0.02
_HOST_EVERY = 5  # samples: a host grows far more slowly than a GPU


@dataclass(frozen=True)
class Watched:
    report: SelfReport
    gpu: str | None = None
    is_engine: bool = False
    counts_host: bool = True  # not for the further GPUs of one process tree


class NodeMonitor:
    """Samples a node's memory in a thread, to catch the peaks.

    Create it before the job touches the GPUs: what they hold then is counted as another job's.
    """

    def __init__(self, node: str, gpus: list[str]) -> None:
        if gpus:
            pynvml.nvmlInit()
        self._node, self._devices = node, {gpu: _Device(gpu) for gpu in dict.fromkeys(gpus)}
        self._watched: Mapping[str, Watched] = {}
        self._pids: dict[str, set[int]] = {}
        self._peaks: dict[str | None, dict[str, int]] = {}
        self._lock, self._stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self._sample, name="memory sampler", daemon=True).start()

    def watch(self, watched: Mapping[str, Watched], find_children: bool = True) -> None:
        """Set the processes to measure. `find_children` reads the whole process table, so once a round is enough."""
        trees, roots = self._pids, {name: item.report.pid for name, item in watched.items()}
        if find_children or roots != {name: item.report.pid for name, item in self._watched.items()}:
            trees = _process_trees(roots)
        with self._lock:
            self._watched, self._pids = watched, trees

    def read(self) -> tuple[dict[str, ProcessSnapshot], dict[str, PoolSnapshot]]:
        """Return the current usage by process and by pool, with the peaks since the last call."""
        with self._lock:
            host = self._host_usage()
            pools = {pool_name(self._node): self._pool(None, host, psutil.virtual_memory().available)}
            gpu_bytes: dict[str, int] = {}
            exact = {}
            for gpu, device in self._devices.items():
                usage, exact[gpu] = self._gpu_usage(gpu)
                gpu_bytes |= usage
                pools[pool_name(self._node, gpu)] = self._pool(gpu, usage, device.memory().free)
                device.sampled = 0
            processes = {
                name: ProcessSnapshot(
                    node=self._node,
                    host=host[name],
                    gpu=item.gpu,
                    card=gpu_bytes.get(name, 0),
                    card_is_exact=item.gpu is not None and exact[item.gpu],
                    allocated=item.report.allocated,
                    movable_host=item.report.movable_host,
                    movable_card=item.report.movable_gpu,
                )
                for name, item in self._watched.items()
            }
        return processes, pools

    def stop(self) -> None:
        self._stopped.set()

    def _pool(self, gpu: str | None, usage: dict[str, int], free: int) -> PoolSnapshot:
        self._note(gpu, usage)
        peak = self._peaks.pop(gpu)
        return PoolSnapshot(gpu is not None, sum(usage.values()), free, sum(peak.values()), peak)

    def _note(self, gpu: str | None, usage: dict[str, int]) -> None:
        if sum(usage.values()) >= sum(self._peaks.get(gpu, {}).values()):
            self._peaks[gpu] = usage

    def _sample(self) -> None:
        count = 0
        while not self._stopped.wait(_SAMPLE_SECONDS if self._devices else _SAMPLE_SECONDS * _HOST_EVERY):
            count += 1
            with self._lock:
                if not self._devices or count % _HOST_EVERY == 0:
                    self._note(None, self._host_usage())
                for gpu, device in self._devices.items():
                    # Asking by process is slower. Beside another job, our peak need not be the GPU's.
                    if (used := device.memory().used) != device.sampled:
                        device.sampled = used
                        self._note(gpu, self._gpu_usage(gpu)[0])

    def _host_usage(self) -> dict[str, int]:
        return {
            name: max(0, sum(map(host_bytes, self._pids[name])) - item.report.borrowed_host) if item.counts_host else 0
            for name, item in self._watched.items()
        }

    def _gpu_usage(self, gpu: str) -> tuple[dict[str, int], bool]:
        """Return a GPU's used bytes by process, and whether NVML attributed them.

        If it did not, the engines are charged with all that is unexplained.
        """
        device, here = self._devices[gpu], {name: item for name, item in self._watched.items() if item.gpu == gpu}
        by_pid = device.bytes_by_pid()
        usage = {name: sum(by_pid.get(pid, 0) for pid in self._pids[name]) for name in here}
        if any(usage.values()) or not here:
            return usage, True
        usage = {name: item.report.reserved for name, item in here.items()}
        unexplained = device.memory().used - device.foreign - sum(usage.values())
        charged = [name for name, item in here.items() if item.is_engine] or list(here)[:1]
        return usage | {name: max(0, usage[name] + unexplained // len(charged)) for name in charged}, False


class _Device:
    def __init__(self, gpu: str) -> None:
        self._handle = gpu_handle(gpu)
        self.foreign: int = self.memory().used
        self.sampled = 0

    def memory(self) -> pynvml.c_nvmlMemory_v2_t:
        return pynvml.nvmlDeviceGetMemoryInfo(self._handle, version=pynvml.nvmlMemory_v2)

    def bytes_by_pid(self) -> dict[int, int]:
        try:
            processes = pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle)
        except pynvml.NVMLError:
            return {}
        return {process.pid: process.usedGpuMemory or 0 for process in processes}


def host_bytes(pid: int) -> int:
    """Return the resident memory of a process that the system cannot drop, so without libraries and mapped files."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status") as status:
        if kib := [int(line.split()[1]) for line in status if line.startswith(("RssAnon:", "RssShmem:"))]:
            return 1024 * sum(kib)
    try:
        return psutil.Process(pid).memory_info().rss
    except psutil.Error:
        return 0


def _process_trees(roots: Mapping[str, int]) -> dict[str, set[int]]:
    """Return the PIDs of each root's process tree. A process belongs to its nearest ancestor among the roots."""
    children = _children_by_parent()
    trees: dict[str, set[int]] = {}
    for name, root in roots.items():
        trees[name], waiting = set(), [root]
        while waiting:
            trees[name].add(pid := waiting.pop())
            waiting += [child for child in children.get(pid, []) if child not in roots.values()]
    return trees


def _children_by_parent() -> dict[int, list[int]]:
    children: dict[int, list[int]] = {}
    for process in psutil.process_iter(["ppid"]):
        if process.pid:
            children.setdefault(process.info["ppid"], []).append(process.pid)
    return children
