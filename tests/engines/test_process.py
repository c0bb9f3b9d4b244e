"""An engine's life: a failed start, a stop, and the death of its owner."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from slime.config.sections import FaultConfig
from slime.core.errors import RunError, UsageError
from slime.engines.client import EngineClient
from slime.engines.process import EngineProcess
from slime.engines.server_process import ServerProcess
from slime.engines.sglang.options import check_sglang, sglang_options
from slime.engines.spec import EngineSpec, Speculation
from slime.ray.engine_watchdog import EngineWatchdog
from tests.engines.harness import needs_sglang, wait_for

OWNER = """
import sys
from pathlib import Path
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
process = EngineProcess(EngineSpec(sys.argv[1], Path(sys.argv[2])), Path(sys.argv[3]))
print(process.pid, process.address.rpc_path, flush=True)
sys.stdin.read()
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("kind", ["embedded", pytest.param("sglang", marks=[needs_sglang, pytest.mark.slow])])
def test_engine_dies_with_its_owner(kind, tiny_model, tmp_path):
    log = tmp_path / "engine.log"
    command = [sys.executable, "-c", OWNER, kind, tiny_model, log]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
        pid, rpc_path = owner.stdout.readline().split()
        server = psutil.Process(int(pid))
        wait_for(lambda: len(server.children()) >= 3 if kind == "sglang" else "Serving" in log.read_text(), 300)
        family = [server, *server.children(recursive=True)]
        if kind == "sglang":  # as Ray does, while the children are still importing
            server.kill()
        owner.kill()
    wait_for(lambda: not any(map(is_alive, family)))
    wait_for(lambda: not Path(rpc_path).parent.exists())


def test_a_failed_start_shows_its_cause(tmp_path):
    process = EngineProcess(EngineSpec("embedded", tmp_path), tmp_path / "engine.log")
    with pytest.raises(RunError, match=r"(?s)exit code 2.*has no tokenizer\.json"):
        process.wait_until_ready()
    process.stop()


def test_the_port_is_held_while_the_engine_starts(tiny_model, tmp_path):
    process = EngineProcess(EngineSpec("embedded", tiny_model), tmp_path / "engine.log")
    with socket.socket() as rival:
        address = ("127.0.0.1", urlsplit(process.address.url).port)
        try:
            with pytest.raises(OSError, match="in use"):
                rival.bind(address)
        finally:
            process.stop()
        rival.bind(address)


def test_a_stopped_engine_is_a_clear_error(tiny_model, tmp_path):
    process = EngineProcess(EngineSpec("embedded", tiny_model), tmp_path / "engine.log")
    with pytest.raises(RunError, match="did not start within 0 s"):
        process.wait_until_ready(timeout=0)
    process.stop()
    process.stop()
    assert not psutil.pid_exists(process.pid)
    client = EngineClient(process.address)
    with pytest.raises(RunError, match="engine-0 did not answer /flush_cache"):
        client.flush_cache()
    with pytest.raises(RunError, match="engine-0 has stopped"), client.sessions():
        pass


def test_a_silent_engine_is_not_probed_before_the_first_wait_is_over(tiny_model, tmp_path):
    process = EngineProcess(EngineSpec("embedded", tiny_model), tmp_path / "engine.log")
    os.kill(process.pid, signal.SIGSTOP)
    faults = FaultConfig(rollout_health_check_interval=0.05, rollout_health_check_first_wait=1)
    watch, began = EngineWatchdog(process, "embedded", faults), time.monotonic()
    try:
        watch.set_serving(True)
        watch.start()
        wait_for(lambda: watch.kill_reason)
        assert time.monotonic() - began >= 1
        assert "failed a probe of /health" in watch.kill_reason
    finally:
        watch.stop()
        process.stop()


@needs_sglang
def test_sglang_knows_every_option_of_a_gpu_engine(tiny_model, tiny_draft):
    options = sglang_options(EngineSpec("sglang", tiny_model, device="cuda", speculation=Speculation(tiny_draft)))
    assert {"enable_memory_saver", "enable_draft_weights_cpu_backup", "speculative_algorithm"} <= options.keys()
    assert "enable_weights_cpu_backup" not in options
    check_sglang(options, needs_memory_saver=False)


@needs_sglang
def test_sglang_options_are_checked_by_name():
    check_sglang(["attention_backend", "cuda_graph_max_bs_decode", "log_level"], needs_memory_saver=False)
    with pytest.raises(UsageError, match=r"--sglang-atention-backend.*--sglang-attention-backend"):
        check_sglang(["atention_backend"], needs_memory_saver=False)


def test_a_server_whose_last_thread_is_slow_to_end_counts_as_dead(tmp_path):
    """As one that is killed on a GPU, where freeing the memory takes a while."""
    code = """import ctypes, os, threading
threading.Timer(2, os._exit, [9]).start()
ctypes.CDLL(None).pthread_exit(None)"""
    server = ServerProcess("engine-0", [sys.executable, "-c", code], {}, os.environ, tmp_path / "log")
    while psutil.Process(server.pid).status() != psutil.STATUS_ZOMBIE:
        time.sleep(0.01)
    with pytest.raises(RunError, match="ended with exit code 9"):
        server.check_alive()


@pytest.mark.slow
@needs_sglang
def test_sglang_waits_for_the_gpu_before_it_unmaps_memory():
    code = """from unittest import mock
from slime.engines.sglang.server import apply_workarounds
apply_workarounds()
from sglang.srt.utils import torch_memory_saver_adapter as module
calls = mock.Mock()
module._memory_saver = calls
with mock.patch("torch.cuda.synchronize", calls.synchronize):
    module._TorchMemorySaverAdapterReal().pause("weights")
assert calls.mock_calls == [mock.call.synchronize(), mock.call.pause(tag="weights")], calls.mock_calls"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"SGLANG_USE_CPU_ENGINE": "1"}, check=True)
