import pytest

from tests.runs import run_script


def test_interpreted_programs_give_the_plain_result():
    """In a process of its own, since Triton reads the variable when it is imported."""
    pytest.importorskip("triton")
    done = run_script("tests/algorithms/fused.py", "", TRITON_INTERPRET="1")
    assert done.returncode == 0, done.stderr
