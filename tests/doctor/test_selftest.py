"""`slime selftest` passes on a sound machine, and each of its checks fails on its own kind of fault."""

import math
import re
import subprocess
import sys

import pytest

from slime.commands import selftest
from slime.core.errors import UsageError
from slime.doctor.selftest import memory_finding, parity_finding, sync_finding
from tests.runs import environment


def slime_selftest(folder, *flags):
    """The exit code, the status of each check, and the report."""
    words = [sys.executable, "-m", "slime", "selftest", *flags]
    variables = environment(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", NCCL_DEBUG="WARN", SGLANG_API_KEY="hunter2")
    code = subprocess.run(words, cwd=folder, env=variables).returncode
    report = (folder / "slime-selftest.md").read_text()
    rows = re.findall(r"^(ok|warn|fail|skip) +(\S+(?: \S+)*)  ", report, re.MULTILINE)
    return code, {name: status for status, name in rows}, report


@pytest.mark.parametrize(
    ("checksums", "gaps", "status"),
    [
        ("abc", [0.01, 0.02], "ok"),
        ("abb", [0.01, 0.02], "fail"),
        ("a", [0.01], "fail"),
        ("abc", [0.01, 0.2], "fail"),
        ("abc", [0.01, math.nan], "fail"),
    ],
)
def test_a_sync_must_change_the_weights_and_give_the_trainers_log_probs(checksums, gaps, status):
    assert sync_finding("here to there", checksums, gaps, largest_gap=0.05).status == status


@pytest.mark.parametrize(
    ("found", "expected", "status"), [(1.02, 1, "ok"), (0.5, 1, "fail"), (math.nan, 1, "fail"), (0, 0, "fail")]
)
def test_a_layout_must_give_the_gradient_of_one_rank(found, expected, status):
    assert parity_finding({"norm": found}, {"norm": expected}, tolerance=0.03).status == status


def test_a_peak_above_the_plan_is_a_warning():
    assert memory_finding("a GPU", {"a": (10, 11), "b": (10, 5)}).status == "ok"
    assert memory_finding("a GPU", {"a": (10, 12), "b": (10, 5)}).status == "warn"


@pytest.mark.parametrize(
    ("gpu_count", "argv", "cause"),
    [
        (1, [], "needs two GPUs"),
        (3, ["--ranks", "4"], "from 2 to 2"),
        (8, ["--ranks", "3"], "even number"),
        (2, ["--deadline", "0"], "above 0"),
        (2, ["--rank", "2"], "--rank"),
        (2, ["--report", "absent/report.md"], "Cannot write --report"),
    ],
)
def test_mistakes(gpu_count, argv, cause, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(selftest, "gpu_sizes", lambda: (1 << 30,) * gpu_count)
    with pytest.raises(UsageError, match=cause):
        selftest.main(argv)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_this_machine_passes(tmp_path):
    code, statuses, report = slime_selftest(tmp_path)
    layouts = [f"parity, {layout}" for layout in ("DP", "TP2", "PP2", "CP2")]
    assert code == 0 and "No check has failed" in report
    assert {statuses[name] for name in ("versions", "sync, colocated", "sync, separate", "memory", *layouts)} == {"ok"}
    assert "NCCL_DEBUG=WARN" in report and "hunter2" not in report


@pytest.mark.slow
def test_weights_that_never_change_fail_it(tmp_path):
    code, statuses, report = slime_selftest(tmp_path, "--only", "separate", "--lr", "0")
    assert (code, statuses["sync, separate"]) == (1, "fail") and "Failed: sync, separate." in report
    assert "1 of 8 syncs changed" in report
