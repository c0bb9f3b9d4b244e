"""`python -m benchmarks`, rehearsed with tiny models."""

import subprocess
import sys

import pytest

from tests.runs import ROOT, environment


@pytest.mark.slow
def test_the_table_has_each_result_and_a_failure_stops_no_other(tmp_path):
    (broken := tmp_path / "models/tiny-moe").mkdir(parents=True)
    (broken / "config.json").write_text("{}")
    command = [sys.executable, "-m", "benchmarks", tmp_path, "--tiny", "--only", "moe", "sharing"]
    done = subprocess.run(command, cwd=ROOT, env=environment(OMP_NUM_THREADS="1"), capture_output=True, text=True)
    assert done.returncode == 1 and "error: moe failed" in done.stderr
    heading, _, _, _, failure, row = done.stdout.splitlines()
    assert heading.startswith("CPU; torch 2.") and "moe failed" in failure
    model, _, *figures = (cell.split()[0] for cell in row.strip("|").split("|"))
    ours, baseline, ratio = map(float, figures)
    assert model == "tiny" and ratio == pytest.approx(baseline / ours, rel=0.03)
    [logs] = (path.parent for path in tmp_path.glob("*/table.md"))
    assert (logs / "table.md").read_text() == done.stdout
    assert "config.json" in (logs / "moe.log").read_text()
