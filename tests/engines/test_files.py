"""What can go wrong between the trainers' files and the engines."""

import errno
import shutil
from unittest import mock

import pytest

from slime.core.errors import RunError
from tests.engines.harness import log_prob_gap, source_of, weights_of
from tests.training.harness import join_alone
from tests.training.syncing import through_files


def flip_the_last_bit(folder):
    [path] = folder.glob("*.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def cut_short(folder):
    [path] = folder.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("harm", "cause"),
    [(flip_the_last_bit, "did not arrive"), (cut_short, "Cannot read"), (shutil.rmtree, "must be shared by all nodes")],
)
def test_files_that_do_not_reach_an_engine_whole_are_noticed(harm, cause, embedded, reference, tmp_path):
    join_alone("cpu")
    source, engines, folder = source_of(weights_of(reference)), [embedded.process.address], tmp_path / "weights"
    with pytest.raises(RunError, match=cause):
        through_files(source, engines, folder, after_writing=lambda: harm(folder))(1)
    through_files(source, engines, folder)(2)
    assert log_prob_gap(reference, embedded.generate()) < 1e-4


def test_a_full_disk_is_an_error_that_names_the_flag(embedded, reference, tmp_path):
    join_alone("cpu")
    send = through_files(source_of(weights_of(reference)), [embedded.process.address], tmp_path / "weights")
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("os.posix_fallocate", side_effect=full), pytest.raises(RunError, match=r"No space.*-disk-dir"):
        send(1)
