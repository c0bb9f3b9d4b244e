import json

import pyarrow
import pyarrow.parquet
import pytest

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_rows import read_prompt_rows

ROWS = [{"input": f"José\u2028asks {number}", "label": number} for number in range(5)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(path, **options):
    return list(read_prompt_rows(DataConfig(prompt_data=str(path), **{"label_key": "label"} | options)))


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=700)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(params=["jsonl", "parquet"])
def path(request, tmp_path):
    return tmp_path / f"prompts.{request.param}"


@pytest.mark.parametrize(
    "content",
    [
        "\n".join(LINES).encode(),
        "\r\n".join(LINES).encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        ("\n" + "\n \t\n".join(LINES) + "\n\n").encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
        "\r\n".join(LINES).encode("utf-16"),
    ],
    ids=["clean", "bom-crlf", "cr", "blank-lines", "joined", "utf-16"],
)
def test_a_file_reads_the_same_however_it_was_saved(content, tmp_path):
    path = tmp_path / "prompts.JSONL"
    path.write_bytes(content)
    assert [{"input": row.prompt, "label": row.label} for row in read(path)] == ROWS
    assert [row.label for row in read(f"{path}@[-5:-3]")] == [0, 1]


@pytest.mark.parametrize("start, stop", [(1, 3), (1000, 1050), (None, 2), (-2, None), (2040, -1), (2090, 9999)])
def test_a_selection_is_a_python_slice(path, start, stop):
    write(path, [{"input": "a", "label": number} for number in range(2100)])
    rows = read(f"{path}@[{start or ''}:{stop or ''}]")
    assert [row.label for row in rows] == list(range(2100))[start:stop]
    assert all(row.place.endswith(f" {row.label + 1}") for row in rows)


def test_nested_columns_messages_and_tools_survive_both_formats(path):
    tools = [{"name": "add", "parameters": {"a": "int"}}, {"name": "neg", "parameters": {"b": "int"}}]
    messages = [{"role": "user", "content": "Hi", "name": "Ann"}, {"role": "assistant", "content": "Yes?"}]
    write(path, [{"input": messages, "model": {"truth": "7"}, "extra": {"split": "train"}, "tools": tools}])
    (row,) = read(path, label_key="model.truth", metadata_key="extra")
    assert (row.prompt, row.label, row.metadata) == (messages, "7", {"split": "train", "tools": tools})


def test_metadata_and_tools_may_be_json_text_or_null(path):
    first = {"input": "a", "label": 1, "metadata": '{"level": 2}', "tools": '[{"name": "add"}]'}
    write(path, [first, first | {"metadata": None, "tools": None}])
    assert [row.metadata for row in read(path)] == [{"level": 2, "tools": [{"name": "add"}]}, {}]


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"input": "a", "label": 1', "not valid JSON"),
        (b'["a", 1]', "not an object"),
        (b'{"input": "Jos\xe9", "label": 1}', "not UTF-8"),
        (b'{"question": "a", "info": {"id": 1}}', "no column 'input'.*'question', 'info', 'info.id'.*--input-key"),
        (b'{"input": "a"}', "no column 'label'.*--label-key"),
        (b'{"input": " ", "label": 1}', "is empty"),
        (b'{"input": 7, "label": 1}', "a string, or a list of messages"),
        (b'{"input": [{"from": "human", "value": "a"}], "label": 1}', "a string, or a list of messages"),
        (b'{"input": "a", "label": 1, "metadata": "easy"}', "not an object.*--metadata-key"),
        (b'{"input": "a", "label": 1, "tools": {}}', "not a list.*--tool-key"),
    ],
)
def test_a_broken_row_is_named_by_its_line(line, cause, tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(LINES[0].encode() + b"\n\n" + line)
    with pytest.raises(UsageError, match=f"prompts.jsonl, line 3.*{cause}"):
        read(path)
    assert len(read(f"{path}@[:1]")) == 1


@pytest.mark.parametrize(
    "name, cause",
    [
        ("absent.jsonl", "does not exist"),
        ("", "is a folder"),
        ("text.txt", "unknown kind.*jsonl or .parquet"),
        ("text.parquet", "as Parquet"),
        ("text.jsonl@[9:]", "has no rows"),
        ("text.jsonl@[3]", "Write it as"),
    ],
)
def test_an_unusable_file_is_refused(name, cause, tmp_path):
    for suffix in "txt", "parquet", "jsonl":
        (tmp_path / f"text.{suffix}").write_text("\n".join(LINES))
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / name)


def test_a_named_optional_column_must_occur(path):
    with pytest.raises(UsageError, match=r"no column 'extra'.*--metadata-key"):
        read(write(path, ROWS), metadata_key="extra")
