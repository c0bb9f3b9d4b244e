"""What a node has, where it is not a whole machine with IPv4 and CUDA on the loader's path."""

import _ctypes
import shutil
import subprocess
import sys

import pynvml
import pytest

from slime.config import hardware, parse_config
from slime.core.network import http_url, interface_variables, ucx_devices
from slime.core.units import MIB
from slime.ray.placement_group import gpus_of_slots


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/slurm/job_7/step_0", {"slurm/job_7/memory.max": 64 * MIB, "slurm/job_7/step_0/memory.max": "max"}),
        ("0::/slurm/job_7", {"memory.max": 64 * MIB, "slurm/job_7/memory.max": 99 * MIB}),
        ("5:memory:/slurm/job_7\n4:cpu,cpuacct:/", {"memory/slurm/job_7/memory.limit_in_bytes": 64 * MIB}),
        ("5:memory:/docker/of_the_host", {"memory/memory.limit_in_bytes": 64 * MIB}),
    ],
    ids=["v2, Slurm", "v2, a container", "v1, Slurm", "v1, a container"],
)
def test_the_lowest_memory_limit_of_the_own_cgroups_counts(own, files, cgroups):
    cgroups(own, files | {"slurm/job_8/memory.max": MIB, "memory/slurm/job_8/memory.limit_in_bytes": MIB})
    assert hardware.host_size() == 64 * MIB


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/pod", {"pod/cpu.max": "250000 100000"}, 3),
        ("0::/pod", {"pod/cpu.max": "max 100000"}, 64),
        ("4:cpu,cpuacct:/pod", {"cpu/pod/cpu.cfs_quota_us": 200000, "cpu/pod/cpu.cfs_period_us": 100000}, 2),
        ("4:cpu,cpuacct:/pod", {"cpu/pod/cpu.cfs_quota_us": -1, "cpu/pod/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_a_pods_quota_limits_the_threads(own, files, cores, cgroups, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128))
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    cgroups(own, files)
    assert hardware.usable_cores() == cores


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    def write(own, files):
        for name, value in (files | {"own": own}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")

    monkeypatch.setattr(hardware, "_CGROUPS", tmp_path)
    monkeypatch.setattr(hardware, "_OWN_CGROUPS", tmp_path / "own")
    return write


def test_the_loader_finds_the_cuda_runtime_that_pip_installed(tmp_path, monkeypatch):
    (folder := tmp_path / "nvidia/cu99/lib").mkdir(parents=True)
    (tmp_path / "nvidia/__init__.py").touch()
    shutil.copy(_ctypes.__file__, folder / "libcudart.so.99")  # any library will do
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/the/users")
    variables = hardware.cuda_runtime_variables()
    assert variables == {"LD_LIBRARY_PATH": f"/the/users:{folder}"}
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcudart.so.99')"]
    assert [subprocess.run(load, env=own, capture_output=True).returncode for own in ({}, variables)] == [1, 0]


def test_gpus_that_are_named_by_uuid_come_in_bus_order(monkeypatch):
    on_the_bus = ["GPU-f3", "GPU-0a", "GPU-9c"]
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetIndex", on_the_bus.index)
    assert gpus_of_slots(sorted(on_the_bus), 3) == on_the_bus


@pytest.mark.parametrize(("gpu_count", "width", "node_size"), [(1, 32, 8), (8, 32, 8), (4, 8, 4), (1, 4, 4)])
def test_a_wide_engine_does_not_widen_the_nodes(gpu_count, width, node_size, monkeypatch):
    monkeypatch.setattr("slime.config.derive.check_rules", lambda *_, **__: None)
    flags = f"--rollout-batch-size 8 --rollout-num-gpus {width} --rollout-num-gpus-per-engine {width}"
    assert parse_config(flags.split(), gpu_count).cluster.num_gpus_per_node == node_size


def test_libraries_get_the_interface_of_the_nodes_address(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "the_users")
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert interface_variables("127.0.0.1") == {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "the_users"}
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    assert ucx_devices("127.0.0.1", tmp_path) == "lo,mlx5_0:1"


@pytest.mark.parametrize("host", ["fd00::1", "[fd00::1]"])
def test_a_url_has_an_ipv6_address_in_brackets(host):
    assert http_url(host, 80) == "http://[fd00::1]:80"
