import os
import random

import pytest
import torch

from slime.config.sections import DataConfig
from slime.core.errors import RunError, UsageError
from slime.data.cursor import PromptCursor
from slime.data.prompt_rows import PromptRow

SLIME_CURSOR = {"sample_offset": 2, "epoch_id": 1, "sample_group_index": 9, "sample_index": 18, "metadata": {}}


def cursor_over(count, **options):
    rows = [PromptRow(f"line {number}", "a", number, {"seen": []}) for number in range(count)]
    return PromptCursor(rows, DataConfig(**options))


def take(cursor, count):
    return [(item.label, item.group_index, item.index) for _ in range(count) for item in cursor.take(2)]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "rollout").mkdir()
    return tmp_path / "rollout" / "global_dataset_state_dict_3.pt"


def test_a_short_file_wraps_around_and_ids_run_on():
    assert take(cursor_over(2), 3) == [(0, 0, 0), (0, 0, 1), (1, 1, 2), (1, 1, 3), (0, 2, 4), (0, 2, 5)]


def test_each_epoch_is_shuffled_with_seed_plus_epoch():
    expected = []
    for seed in 5, 6, 7:
        order = list(range(7))
        random.Random(seed).shuffle(order)
        expected += order
    assert [label for label, _, _ in take(cursor_over(7, rollout_shuffle=True, rollout_seed=5), 21)[::2]] == expected


def test_samples_share_nothing():
    cursor = cursor_over(1)
    first, second = cursor.take(2)
    first.metadata["seen"].append(1)
    assert second.metadata == cursor.take(1)[0].metadata == {"seen": []}


@pytest.mark.parametrize("taken", [3, 7, 10])
def test_a_resumed_cursor_goes_on_alike(taken, file, tmp_path):
    first, second = cursor_over(7, rollout_shuffle=True), cursor_over(7, rollout_shuffle=True)
    take(first, taken)
    first.save(tmp_path, 3, first.position, {"metadata": {}})
    assert second.load(tmp_path, 3)[1] == []
    assert take(second, 12) == take(first, 12)
    assert torch.load(file, weights_only=True).keys() >= {*SLIME_CURSOR, "format_version"}
    assert list(file.parent.iterdir()) == [file]


def test_a_cursor_of_slime_is_read(file, tmp_path):
    torch.save(SLIME_CURSOR, file)
    cursor = cursor_over(7)
    assert cursor.load(tmp_path, 3)[1] == []
    assert take(cursor, 1) == [(2, 9, 18), (2, 9, 19)]


def test_a_missing_cursor_or_other_prompts_are_noticed(tmp_path):
    cursor = cursor_over(7)
    assert "is missing" in cursor.load(tmp_path, 3)[1][0]
    cursor.save(tmp_path, 3, cursor.position, {})
    assert "saved for 7 prompts in file order, but this run has 5" in cursor_over(5).load(tmp_path, 3)[1][0]


@pytest.mark.parametrize(
    "content, cause",
    [
        (SLIME_CURSOR | {"format_version": 3}, "has format 3"),
        (SLIME_CURSOR | {"metadata": random.Random()}, "would run code"),
        ({"samples": []}, "not a data cursor"),
    ],
)
def test_a_foreign_file_is_refused(content, cause, file, tmp_path):
    torch.save(content, file)
    with pytest.raises(UsageError, match=cause):
        cursor_over(7).load(tmp_path, 3)


def test_a_cut_file_is_refused(file, tmp_path):
    torch.save(SLIME_CURSOR, file)
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(UsageError, match="Cannot read the data cursor"):
        cursor_over(7).load(tmp_path, 3)


def test_a_failed_save_is_an_error_and_leaves_nothing(file, tmp_path):
    file.mkdir()
    cursor = cursor_over(7)
    with pytest.raises(RunError, match="Cannot write"):
        cursor.save(tmp_path, 3, cursor.position, {})
    assert list(file.parent.iterdir()) == [file]


def test_a_saved_cursor_outlasts_a_power_cut(tmp_path, monkeypatch):
    """Its name, and that of its folder, must be on the disk too."""
    synced, cursor = [], cursor_over(7)
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    cursor.save(tmp_path, 3, cursor.position, {})
    [file] = (tmp_path / "rollout").iterdir()
    assert synced == [path.stat().st_ino for path in (tmp_path, file, file.parent)]
