import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_rows import read_prompt_rows
from slime.data.prompt_text import MAX_ROW_CHARACTERS

ROWS = [{"input": f"José\u2028asks {number}", "label": number} for number in range(5)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def read(path, **options):
    return list(read_prompt_rows(DataConfig(prompt_data=str(path), **{"label_key": "label"} | options)))


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=700)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(params=["jsonl", "json", "parquet"])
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


def test_nested_columns_messages_and_tools_survive_each_format(path):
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
        ("", "in no split of its folder"),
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


COLUMNS = {name: [row[name] for row in ROWS] for name in ROWS[0]}


@pytest.mark.parametrize("suffix", ["json", "jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps(ROWS),
        "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
        "\n".join(LINES),
        "\n".join(json.dumps(row, indent=2) for row in ROWS),
        json.dumps(COLUMNS),
        json.dumps({name: dict(enumerate(cells, 7)) for name, cells in COLUMNS.items()}),
        json.dumps(dict(enumerate(ROWS))),
        json.dumps({"columns": list(COLUMNS), "index": [0] * 5, "data": [list(row.values()) for row in ROWS]}),
        json.dumps({"train": ROWS}),
    ],
    ids=["array", "pretty", "lines", "jq", "lists", "pandas-columns", "pandas-index", "pandas-split", "wrapped"],
)
def test_json_is_read_by_its_content(text, suffix, tmp_path):
    path = tmp_path / f"prompts.{suffix}"
    path.write_bytes(text.encode())
    assert [{"input": row.prompt, "label": row.label} for row in read(path)] == ROWS
    assert [row.label for row in read(f"{path}@[-4:3]")] == [1, 2]


def test_one_conversation_is_a_row_and_not_a_column(tmp_path):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
    (row,) = read(write(tmp_path / "one.jsonl", [{"input": messages}]), label_key=None)
    assert row.prompt == messages


@pytest.mark.parametrize("nested", [json.dumps, repr])
@pytest.mark.parametrize(
    "name, above, encoding, dialect",
    [
        ("a.csv", "", "utf-8", {"lineterminator": "\n"}),
        ("a.csv", "", "utf-8-sig", {"quoting": csv.QUOTE_ALL}),
        ("a.csv", "sep=;\r\n", "utf-8", {"delimiter": ";"}),
        ("a.csv", "My prompts,,\r\n,,\r\n", "utf-8", {}),
        ("a.tsv", "", "utf-16", {"delimiter": "\t"}),
    ],
)
def test_tables_as_spreadsheets_save_them(name, above, encoding, dialect, nested, tmp_path):
    prompts = ['José said "a, b; c"\n\nand\tleft', [{"role": "user", "content": "It's\n1"}], "[1, 2]", "x" * 200_000]
    text = io.StringIO()
    writer = csv.writer(text, **dialect)
    writer.writerow(["Input", "MODEL", "metadata"])
    for prompt in prompts:
        writer.writerows([[prompt if isinstance(prompt, str) else nested(prompt), nested({"truth": 7}), ""], [""] * 3])
    (tmp_path / name).write_bytes((above + text.getvalue()).encode(encoding))
    rows = read(tmp_path / name, label_key="model.truth")
    assert [(row.prompt, row.label, row.metadata) for row in rows] == [(prompt, 7, {}) for prompt in prompts]
    (row,) = read(f"{tmp_path / name}@[-3:2]", label_key=None)
    assert row.place.endswith(f"line {6 + above.count(chr(10))}")


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.csv", b'input,label\n"a\nb",1\nc, d,2', "line 4 has 3 cells, but the header has 2"),
        ("a.csv", b"input,label\na", "line 2 has 1 cells"),
        ("a.csv", b'input,label\na,1\n"b,2\nc,3', "line 3 is not valid CSV"),
        ("a.csv", b"input,label\nJos\xe9,1", "line 2 is not UTF-8"),
        ("a.csv", b"question;label\na;1", "no column 'input'.*'question', 'label'"),
        ("a.csv", b"input,label,input\na,1,b", "'input' twice"),
        ("a.csv", b"input;label\na;1,000\nb;0,5", "line 3: the label 0,5"),
        ("a.csv", b"input,label\n[{'role': 'user'} {'role': 'user'}],1", "line 2: the messages"),
        ("a.csv", b"", "has no rows"),
        ("a.json", b'[\n{"input": "a", "label": 1},\n{"input":\n"b"}]', "line 3, row 2 has no column 'label'"),
        ("a.json", b'[\n{"input": "a",\n"label": }]', "line 2, row 1 is not valid JSON.*line 3"),
        ("a.json", b'[\n{"input": "a", "label": 1}', "line 2.*the file ends"),
        ("a.json", b'[\n{"input": "\xe9"}]', "line 2 is not UTF-8"),
        ("a.json", b"```json\n[]\n```", "line 1 is not valid JSON.*```json"),
        ("a.json", b'{"input": ["a", "b"], "label": [1]}', "columns differ in length"),
        ("a.jsonl", b'{"input": "a"\n{"input": "b"}', "line 1 is not valid JSON"),
    ],
)
def test_a_broken_table_or_document_is_named_by_its_line(name, content, cause, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        read(tmp_path / name)


@pytest.mark.parametrize("suffix", ["jsonl", "json", "parquet", "csv"])
def test_a_row_past_the_limit_is_refused(suffix, tmp_path):
    path, prompt = tmp_path / f"prompts.{suffix}", "x" * MAX_ROW_CHARACTERS + "\nx"
    if suffix == "csv":
        path.write_text(f'input,label\n"\n{prompt[3:]}xx",1')
    else:
        write(path, [ROWS[0], {"input": prompt, "label": 1}])
    with pytest.raises(UsageError, match=r"(line|row) 2 has more than 16,000,000 characters"):
        read(path)


def test_an_array_may_end_in_a_comma_or_break_after_the_selection(tmp_path):
    path = tmp_path / "prompts.json"
    path.write_text("[\n" + "".join(f"{line},\n" for line in LINES) + "]")
    assert [row.place for row in read(path)] == [f"{path}, line {row + 1}, row {row}" for row in range(1, 6)]
    path.write_text(json.dumps(ROWS)[:-5])
    assert [row.label for row in read(f"{path}@[:4]")] == [0, 1, 2, 3]


@pytest.mark.parametrize("last", ["3,Total,12", ",GRAND TOTAL:,12", "Total,2,12", "Total,,12", "Summe"])
def test_a_closing_row_of_totals_is_refused(last, tmp_path):
    path = tmp_path / "a.csv"
    path.write_text(f"id,input,label\n1,Total,5\n2,Sum 3 and 4,7\n{last}\n\n")
    with pytest.raises(UsageError, match=r"line 4 looks like a row of totals.*a.csv@\[:-1\]"):
        read(path)
    assert [row.label for row in read(f"{path}@[:-1]")] == ["5", "7"]
    assert [row.label for row in read(f"{path}@[:1]")] == ["5"]


def test_a_32_bit_label_is_the_number_that_was_written(tmp_path):
    short = pyarrow.float32()
    nested = pyarrow.array([{"truths": [2.7, None]}], pyarrow.struct([("truths", pyarrow.list_(short))]))
    table = pyarrow.table({"input": ["a"], "label": pyarrow.array([0.1], short), "metadata": nested})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    (row,) = read(tmp_path / "a.parquet")
    assert (row.label, row.metadata) == (0.1, {"truths": [2.7, None]})
