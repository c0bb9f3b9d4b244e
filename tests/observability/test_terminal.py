import signal

import pytest

from slime.cli import run_tool
from slime.observability.terminal import Terminal
from tests.observability.folders import HOSTILE, SPELT_OUT


def test_a_models_words_stay_text(capsys):
    terminal = Terminal()
    terminal.warnings([HOSTILE])
    terminal.notices([HOSTILE])
    terminal.show_evaluation(1, {"eval/[bold]\x1b[2J": 1})
    terminal.show_samples("Answers:", [(HOSTILE, HOSTILE, 1)])
    output = capsys.readouterr().out
    assert f"warning: {SPELT_OUT}\nnote: {SPELT_OUT}\n" in output
    assert r"[bold]\x1b[2J 1.000" in output
    assert output.count("[bold red]") == 4
    assert output.replace("\n", "").isprintable()


def test_so_do_those_in_an_error(capsys, tmp_path):
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    with pytest.raises(SystemExit):
        run_tool("report", [f"{tmp_path}/\x1b[2J\u202e"])
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert r"/\x1b[2J\u202e is not the folder of a run" in capsys.readouterr().err
