import os
import subprocess
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from slime.core.units import MIB
from slime.memory.monitor import NodeMonitor, Watched
from slime.memory.snapshot import SelfReport, engine_parts
from slime.utils.memory_utils import available_memory, print_memory

SPIKE = "import time; input(); held = b'x' * (200 << 20); time.sleep(1); del held; print(flush=True); input()"


def test_a_peak_between_snapshots_is_charged_to_the_nearest_watched_ancestor():
    monitor = NodeMonitor("node", [])
    with subprocess.Popen([sys.executable, "-c", SPIKE], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        monitor.watch({"parent": Watched(SelfReport(os.getpid())), "child": Watched(SelfReport(child.pid))})
        monitor.read()
        os.write(child.stdin.fileno(), b"\n")
        child.stdout.readline()
        processes, pools = monitor.read()
        child.kill()
    monitor.stop()
    peak = pools["node host"].peak_by_process
    assert peak["child"] - processes["child"].host == pytest.approx(200 * MIB, rel=0.05)
    assert abs(peak["parent"] - processes["parent"].host) < 100 * MIB


def test_an_engine_counts_once_on_each_of_its_gpus_and_once_on_the_host():
    assert engine_parts("engine", ["0", "0"]) == {"engine": "0"}
    assert engine_parts("engine", []) == {"engine": None}
    parts = engine_parts("engine", ["2", "3"])
    assert parts == {"engine": "2", "engine on card 3": "3"}
    monitor = NodeMonitor("node", [])
    monitor.watch({name: Watched(SelfReport(os.getpid()), counts_host=name == "engine") for name in parts})
    processes, pools = monitor.read()
    monitor.stop()
    assert pools["node host"].used == processes["engine"].host > 0


def test_a_peak_on_a_gpu_is_seen_while_another_job_shrinks():
    script, held, ended = [], {}, threading.Event()

    def memory(*_, **__):
        if script:
            held[0], held[os.getpid()] = script.pop(0)
        elif held:
            ended.set()
        return SimpleNamespace(used=sum(held.values()), free=0)

    nvml = mock.Mock(nvmlDeviceGetMemoryInfo=memory)
    nvml.nvmlDeviceGetComputeRunningProcesses = lambda _: [mock.Mock(pid=p, usedGpuMemory=n) for p, n in held.items()]
    with mock.patch.multiple("slime.memory.monitor", pynvml=nvml, gpu_handle=str):
        monitor = NodeMonitor("node", ["0"])
        monitor.watch({"trainer": Watched(SelfReport(os.getpid()), gpu="0")})
        script += [(50, 1), (10, 20), (10, 2)]
        assert ended.wait(60)
        monitor.stop()
        assert monitor.read()[1]["node card 0"].peak == 20


def test_a_plugin_sees_its_garbage_go():
    cycle = [b"x" * (300 * MIB)]
    cycle.append(cycle)
    before = available_memory()["host_process_GB"]
    del cycle
    assert print_memory("after a cycle", clear_before_print=True)["host_process_GB"] < before - 0.25
