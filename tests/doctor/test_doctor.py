"""Whatever a probe does is a finding, and only what would stop a run is exit code 1."""

import importlib.util
import resource
import subprocess
import sys

import psutil
import pytest

from slime.commands import doctor
from slime.config.hardware import gpu_sizes
from slime.core.errors import UsageError
from slime.doctor import host
from slime.doctor.probe import Probe, run_probe
from tests.runs import environment, still_alive


def slime_doctor(*probes, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "slime", "doctor", *probes], env=environment(**variables), capture_output=True, text=True
    )
    rows = [line.split() for line in done.stdout.splitlines()[:-2] if not line.startswith(" ")]
    print(done.stdout, done.stderr)
    return done.returncode, {name: status for status, name, *_ in rows}, done.stdout


@pytest.mark.parametrize(
    ("function", "parts"),
    [("crash", ["Segmentation fault", "about to crash"]), ("fail", ["The probe failed", "OSError: planted"])],
)
def test_a_broken_probe_is_a_finding(function, parts):
    finding = run_probe(Probe(f"tests.doctor.probes.{function}", "warn", "Fix it."), deadline=60)
    assert (finding.status, finding.fix) == ("warn", "Fix it.")
    assert all(part in finding.text for part in parts)


def test_a_probe_that_hangs_is_ended_with_its_children():
    cause, pids = run_probe(Probe("tests.doctor.probes.hang", "fail", ""), deadline=2).text.splitlines()
    assert "No answer within 2 s" in cause
    assert not still_alive([psutil.Process(pid) for pid in map(int, pids.split()) if psutil.pid_exists(pid)])


def test_an_untested_version_is_a_warning_and_a_package_that_does_not_load_is_a_failure(tmp_path):
    """As after an install that was cut short."""
    (tmp_path / "ray-9.0.dist-info").mkdir()
    (tmp_path / "ray-9.0.dist-info" / "METADATA").write_text("Name: ray\nVersion: 9.0\n")
    (tmp_path / "ray.py").write_text("def cut_short(")
    code, statuses, text = slime_doctor("versions", PYTHONPATH=str(tmp_path))
    assert (code, statuses) == (0, {"versions": "warn"})
    assert "ray 9.0" in text
    code, statuses, text = slime_doctor("trainer", PYTHONPATH=str(tmp_path))
    assert (code, statuses) == (1, {"trainer": "fail"})
    assert "SyntaxError" in text and "Fix: In a new environment, run: pip install" in text


def test_shared_memory(tmp_path, monkeypatch):
    assert host.shared_memory(tmp_path / "absent").status == "fail"
    for enough, status in (1, "ok"), (1 << 60, "warn"):
        monkeypatch.setattr(host, "_ENOUGH_SHARED_BYTES", enough)
        assert host.shared_memory(tmp_path).status == status


@pytest.mark.skipif(bool(gpu_sizes()), reason="would pin memory under the limit")
def test_a_low_locked_memory_limit_matters_with_rdma(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (16 << 10, limits[1]))
    try:
        without = host.locked_memory(tmp_path)
        (tmp_path / "mlx5_0").mkdir()
        with_rdma = host.locked_memory(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, limits)
    assert (without.status, with_rdma.status) == ("ok", "warn")
    assert "16 KiB" in with_rdma.text and "ulimit -l" in with_rdma.fix


@pytest.mark.parametrize(("argv", "cause"), [(["gpu"], "no probe 'gpu'"), (["--deadline", "nan"], "above 0")])
def test_mistakes(argv, cause):
    with pytest.raises(UsageError, match=cause):
        doctor.main(argv)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("nixl"), reason="NIXL is not installed")
def test_this_machine_is_well_and_a_broken_nixl_stops_no_run():
    code, statuses, _ = slime_doctor()
    assert code == 0
    assert {statuses[name] for name in ("trainer", "engine", "ray", "nixl")} == {"ok"}
    assert slime_doctor("nixl", UCX_TLS="no_such_transport")[:2] == (0, {"nixl": "warn"})
