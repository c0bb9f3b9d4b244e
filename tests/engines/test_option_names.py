"""When SGLang is asked for its options. What it answers is tested in test_process.py."""

import sys

import pytest

from slime.core.errors import UsageError
from slime.engines.sglang import options


@pytest.fixture
def python(tmp_path, monkeypatch):
    """A script that takes the place of the subprocess's interpreter."""
    if not options.importlib.util.find_spec("sglang"):
        pytest.skip("needs SGLang")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "executable", str(script := tmp_path / "python"))
    monkeypatch.setattr(options, "_ask_sglang_for_flags", options._ask_sglang_for_flags.__wrapped__)
    script.touch(0o755)
    return lambda code: script.write_text(f"#!/bin/sh\n{code}\n")


def test_sglang_is_asked_only_about_names_that_the_cache_lacks(python, tmp_path):
    asked = tmp_path / "asked"
    python(f"echo >> {asked}; echo --page-size")
    options.check_option_names([])
    assert not asked.exists()
    for _ in range(2):
        options.check_option_names(["page_size"])
    assert asked.read_text() == "\n"
    with pytest.raises(UsageError, match="--sglang-log-level"):
        options.check_option_names(["log_level"])
    python("echo --log-level")
    options.check_option_names(["log_level"])


def test_an_sglang_that_does_not_load_gives_a_warning(python, capsys):
    python("echo ImportError: libcuda >&2; exit 1")
    options.check_option_names(["page_size"])
    assert "unchecked, as SGLang does not load here: ImportError: libcuda" in capsys.readouterr().err
