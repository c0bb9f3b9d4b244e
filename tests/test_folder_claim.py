import errno
import fcntl
import os
import subprocess
import sys

import pytest

from slime.core.errors import UsageError
from slime.core.folder_claim import claimed
from tests.runs import environment

HOLDER = """
import sys
from slime.core.folder_claim import claimed
with claimed({"--save": sys.argv[1]}):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_claim_holds_under_any_name_and_ends_with_a_killed_holder(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "saved")
    command = [sys.executable, "-c", HOLDER, tmp_path / "saved"]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        for _ in range(2):  # a refusal leaves the claim in place
            refusal = pytest.raises(UsageError, match=f"--run-dir .*saved is in use by process {holder.pid} on")
            with refusal, claimed({"--run-dir": str(tmp_path / "link")}):
                pass
        holder.kill()
    with claimed({"--save": str(tmp_path / "saved")}):
        pass
    assert not os.listdir(tmp_path / "saved")


def test_only_folders_that_were_used_stay(tmp_path):
    with claimed({"a": f"{tmp_path}/used", "b": f"{tmp_path}/used/", "c": f"{tmp_path}/not/used", "d": None}):
        (tmp_path / "used" / "file").touch()
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "used", tmp_path / "used" / "file"]


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"Cannot use .* as --save"), claimed({"--save": f"{tmp_path}/file/saved"}):
        pass


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_gets_a_warning(code, tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with claimed({"--save": str(tmp_path)}):
        assert "Cannot lock" in capsys.readouterr().err
    assert not os.listdir(tmp_path)
