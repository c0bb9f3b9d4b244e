"""The flags that are declared are those that are documented."""

import pytest

from slime.config.flags import FLAGS
from slime.config.help import help_text
from slime.core.errors import UsageError
from tools.write_flag_reference import OPTIONS, PAGE, flag_reference, typed_options


def test_the_reference_is_current():
    is_current = (PAGE.read_text(), OPTIONS.read_text()) == (flag_reference(), typed_options())
    assert is_current, "docs/flags.md or config/options.py is out of date. Run: python tools/write_flag_reference.py"


def test_help_has_every_flag_and_fits_the_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    text = help_text("slime train FLAGS", "Trains.", ["--help"])
    assert FLAGS.keys() <= set(text.replace(",", " ").split())
    assert max(map(len, text.splitlines())) <= 100


def test_a_word_narrows_the_help():
    text = help_text("slime train FLAGS", "Trains.", ["--lr", "1", "--help", "Fault"])
    assert "--rollout-health-check-timeout" in text
    assert "--adam-eps" not in text
    with pytest.raises(UsageError, match="No flag mentions 'pigeon'"):
        help_text("slime train FLAGS", "Trains.", ["-h", "pigeon"])
