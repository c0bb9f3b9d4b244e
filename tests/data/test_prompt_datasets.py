"""Prompts from a folder of shards, a saved dataset, and a dataset on the hub."""

import gzip
import hashlib
import json
from urllib.parse import unquote

import datasets
import pytest
from huggingface_hub import constants

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_files import folder_of
from slime.data.prompt_rows import read_prompt_rows
from tests import mock_hub

ROWS = [{"input": [{"role": "user", "content": f"q{number}"}], "label": number} for number in range(6)]
CARD = """---
configs:
- {config_name: main, data_files: [{split: train, path: main/train-*}, {split: test, path: main/test-*}]}
- {config_name: other, data_files: [{split: train, path: main/test-*}]}
---
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / ".cache/downloads")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


def read(name):
    rows = read_prompt_rows(DataConfig(prompt_data=str(name), label_key="label"))
    return [{"input": row.prompt, "label": row.label} for row in rows]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "repository"
    (folder / "main").mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    for name, rows in ("train-0", ROWS[:2]), ("train-1", ROWS[2:5]), ("test-0", ROWS[5:]):
        datasets.Dataset.from_list(rows).to_parquet(folder / f"main/{name}.parquet")
    return folder


def test_shards_are_read_in_order_and_a_broken_row_by_its_file(tmp_path):
    (tmp_path / "json").mkdir()  # which is also the name of a format
    rows = [*ROWS, ROWS[0] | {"label": "of another type"}]
    for name, some in ("b", rows[3:]), ("a", rows[:3]):
        (tmp_path / f"json/{name}.jsonl").write_text(lines(some))
    assert (read("json"), read("json@[2:-1]")) == (rows, rows[2:-1])
    (tmp_path / "json/c.jsonl").write_text(lines(ROWS[:2]) + "{")
    with pytest.raises(UsageError, match=r"c\.jsonl, line 3"):
        read("json")


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("part-0.jsonl part-1.jsonl eval.jsonl", r"part-0\.jsonl is in no split"),
        ("train-0.jsonl more.jsonl", r"more\.jsonl is in no split"),
        ("a.jsonl b.jsonl c.csv", r"c\.csv"),
        ("test.jsonl", "no split train, only test"),
        ("", "cannot be read as a dataset"),
    ],
)
def test_no_shard_is_passed_over_in_silence(names, cause, tmp_path):
    (tmp_path / "shards").mkdir()
    for name in names.split():
        (tmp_path / "shards" / name).write_text("input,label\na,1" if name.endswith("csv") else lines(ROWS))
    with pytest.raises(UsageError, match=cause):
        read("shards")


def test_compressed_shards_are_read(tmp_path):
    (tmp_path / "shards").mkdir()
    (tmp_path / "shards/a.jsonl.gz").write_bytes(gzip.compress(lines(ROWS).encode()))
    assert read("shards@[1:]") == ROWS[1:]


def test_a_folder_has_subsets_and_splits(repository):
    assert (read(f"{repository}:main"), read(f"{repository}:main@test")) == (ROWS[:5], ROWS[5:])
    assert folder_of(f"{repository}:main@test@[:1]") == folder_of(f"{repository}/README.md") == repository
    for suffix, cause in ("", "main.*other"), (":mian", "mian"), (":main@dev", "no split dev, only train, test"):
        with pytest.raises(UsageError, match=f"(?s){cause}"):
            read(f"{repository}{suffix}")


def test_a_saved_dataset_is_read_as_it_was_selected():
    whole = datasets.Dataset.from_list(ROWS)
    whole.select([4, 1, 2]).save_to_disk("one", num_shards=2)
    datasets.DatasetDict(test=whole.select([5]), train=whole).save_to_disk("both")
    assert (read("one"), read("both@[-2:]"), read("both@test")) == ([ROWS[4], *ROWS[1:3]], ROWS[4:], ROWS[5:])
    with pytest.raises(UsageError, match="saved without splits"):
        read("one@test")


class _DatasetHub(mock_hub._Handler):
    def do_GET(self):
        folder, route = self.server.folder, unquote(self.path.partition("?")[0])
        files = [path for path in folder.rglob("*") if path.is_file()]
        entries = [{"type": "file", "path": str(f.relative_to(folder)), "size": f.stat().st_size} for f in files]
        entries = [entry | {"oid": "0"} for entry in [*entries, {"type": "directory", "path": "main"}]]
        kind, _, rest = route.partition("/owner/data")[2][1:].partition("/")
        name = rest.partition("/")[2]
        if "/owner/data" not in route:
            self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        elif kind == "resolve" and (folder / name).is_file():
            body = (folder / name).read_bytes()
            self.reply(200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": "a" * 40})
        elif kind == "resolve":
            self.reply(404, headers={"X-Error-Code": "EntryNotFound"})
        elif kind == "tree":
            is_deep = "recursive=true" in self.path.lower()
            below = [e for e in entries if is_deep or e["path"].rpartition("/")[0] == name]
            self.reply(200, json.dumps([e for e in below if e["path"].startswith(name) and e["path"] != name]).encode())
        elif kind == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.reply(200, json.dumps([e for e in entries if f"paths={e['path']}&" in asked + "&"]).encode())
        else:
            self.reply(200, json.dumps({"id": "owner/data", "sha": "a" * 40}).encode())

    do_HEAD = do_POST = do_GET


def test_a_dataset_is_found_by_its_name_and_then_in_the_cache(repository, tmp_path, monkeypatch):
    monkeypatch.setattr(mock_hub, "_Handler", _DatasetHub)
    with mock_hub.mock_hub(repository, tmp_path / ".hub", monkeypatch):
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", constants.ENDPOINT)
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
        assert (read("owner/data:main@[1:]"), read("owner/data:main@test")) == (ROWS[1:5], ROWS[5:])
        with pytest.raises(UsageError, match="other/data does not exist here, and the hub does not give it"):
            read("other/data")
        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        assert read("owner/data:main") == ROWS[:5]
