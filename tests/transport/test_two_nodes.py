import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_both_transports_cross_from_one_node_to_another():
    command = [sys.executable, "-m", "tests.transport.two_nodes"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "ok: object-store" in done.stdout and "ok: nixl" in done.stdout
