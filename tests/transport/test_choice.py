"""What --rollout-data-transport accepts, and what it says at start-up."""

import subprocess
import sys
from pathlib import Path

import pytest
import ray

from slime.core.errors import UsageError
from slime.transport import Transport, actor_options, check_transport
from slime.transport.contract import CHECKS, check_contract

EXAMPLE = "examples.custom_transport.file_transport.FileTransport"


class OnlyPuts(Transport):
    def put(self, payload):
        return payload.tobytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nixel", "unknown. Give object-store, nixl, or the dotted path"),
        ("no_such_package.Mine", "Cannot import"),
        ("pathlib.Path", "must name a subclass"),
        ("os.getcwd", "must name a subclass"),
        (f"{__name__}.OnlyPuts", r"incomplete. Define get\."),
        (EXAMPLE, "Set BATCH_FOLDER"),
    ],
)
def test_a_wrong_choice_is_explained(name, message, monkeypatch):
    monkeypatch.delenv("BATCH_FOLDER", raising=False)
    with pytest.raises(UsageError, match=message):
        check_transport(name)


def test_only_nixl_turns_on_direct_transport():
    assert actor_options("object-store") == {}
    assert actor_options("nixl") == {"enable_tensor_transport": True}


@pytest.mark.parametrize("absent", ["nixl", "nixl_"], ids=["all of it", "its compiled part"])
def test_without_nixl_the_run_says_what_to_install(absent, tmp_path):
    """A real interpreter, whose packages are this one's without NIXL."""
    for entry in Path(ray.__file__).parents[1].iterdir():
        if not entry.name.startswith(absent):
            (tmp_path / entry.name).symlink_to(entry)
    program = (
        f"import site; site.addsitedir({str(tmp_path)!r}); from slime.transport import check_transport\n"
        "check_transport('object-store'); print('object-store works'); check_transport('nixl')"
    )
    command = [sys.executable, "-S", "-E", "-c", program]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    assert "object-store works" in done.stdout, done.stderr
    assert "UsageError: --rollout-data-transport nixl needs NIXL on every node. Run: pip install" in done.stderr


def test_an_old_ray_is_named(monkeypatch):
    check_transport("nixl")
    monkeypatch.setattr(ray, "__version__", "2.9.3")
    with pytest.raises(UsageError, match=r"needs Ray 2.61 or later, and this is 2.9.3. Run: pip install"):
        check_transport("nixl")


def test_the_driver_checks_a_transport_without_importing_torch():
    program = "import sys, slime.transport as t; t.check_transport('nixl'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], check=True, timeout=120)


@pytest.mark.slow
def test_the_example_keeps_the_contract(ray_address, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BATCH_FOLDER", str(tmp_path))
    check_contract(EXAMPLE, options={"runtime_env": {"env_vars": {"BATCH_FOLDER": str(tmp_path)}}})
    assert capsys.readouterr().out.count("ok: ") == len(CHECKS)
    assert len(list(tmp_path.iterdir())) == 2  # the round of the producer that was killed
