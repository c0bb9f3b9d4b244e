"""The flags that are declared are those that are documented, and each does something."""

import ast

import pytest

from slime.config.flags import FLAGS
from slime.config.help import help_text
from slime.config.sections import SECTION_OF
from slime.core.errors import UsageError
from tests.runs import ROOT
from tools.write_flag_reference import PAGE, flag_reference

# They name an option to check it or to remark on it, which is no effect.
ONLY_JUDGING = {"config/notices.py", "config/rules.py", "config/support.py"}


def names_read_in(path):
    """Attributes; and strings, as for getattr or a dict of values, also after a prefix such as f"eval_{key}"."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    prefixes = ["", *(text for text in strings if text.endswith("_"))]
    attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}
    return attributes | {prefix + text for prefix in prefixes for text in strings}


def test_the_reference_is_current():
    is_current = PAGE.read_text() == flag_reference()
    assert is_current, "docs/flags.md is out of date. Run: python tools/write_flag_reference.py"


def test_every_option_is_read():
    package = ROOT / "slime"
    sources = [path for path in package.rglob("*.py") if str(path.relative_to(package)) not in ONLY_JUDGING]
    unread = SECTION_OF.keys() - {name for path in sources for name in names_read_in(path)}
    assert not unread, "Give these an effect, or move them to HINTS in slime/config/support.py."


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
