"""Each kind of file gives the rows that were saved in it, or a message that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatrain_cli.data.readers import arrow_rows, csv_rows, json_rows, text_decoding, text_rows
from megatrain_cli.data.records import BadRowError
from megatrain_cli.data.sources.resolve import open_sources
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings

ROWS = [
    {"prompt": "007", "completion": "NA"},
    {"prompt": 'a, "b"; c\td|e', "completion": "1.50"},
    {"prompt": " café 🙂\n\none\u2028two\x85", "completion": "null"},
]
PIECES = ["a", " ", ",", ";", "\t", "|", '"', "\n", "\\", "é", "🙂", "\u2028", "007", "{", "]", "'"]


@pytest.fixture
def records(tmp_path):
    def records(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        (source,) = open_sources(DataSettings(path=tmp_path / name, **settings), lambda _: None)
        return list(source.records(lambda _: None))

    return records


@pytest.fixture
def read(records):
    def read(*arguments, **settings):
        found = records(*arguments, **settings)
        for place, row, _ in found:
            if isinstance(row, BadRowError):
                raise InputError(f"{place}: {row}")
        return [record.row for record in found]

    return read


def as_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def as_csv(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **{"lineterminator": "\n", **dialect})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def as_arrow(table, new_writer=pq.ParquetWriter):
    table, sink = pa.Table.from_pylist(table) if isinstance(table, list) else table, io.BytesIO()
    with new_writer(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def as_zip(members):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return sink.getvalue()


TEXT_FILES = {
    "a.jsonl": as_jsonl(ROWS),
    "jsonl.txt": as_jsonl(ROWS),
    "a.json": json.dumps(ROWS, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, indent=2),
    "spread.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": as_csv(ROWS),
    "semicolons.CSV": as_csv(ROWS, delimiter=";"),
    "quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "titled.csv": "Our rows, 2025;;\n;;\n\n" + as_csv(ROWS, delimiter=";") + ";;\n\n",
    "declared.csv": "sep=|\n" + as_csv(ROWS, delimiter="|"),
    "joined.csv": as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:]),
    "capitals.csv": as_csv(ROWS).replace("prompt,completion", " Prompt,COMPLETION ,,"),
    "a.tsv": as_csv(ROWS, delimiter="\t"),
}
FILES = {
    **{name: text.encode() for name, text in TEXT_FILES.items()},
    "a.parquet": as_arrow(ROWS),
    "a.arrow": as_arrow(ROWS, pa.ipc.new_stream),
    "a.feather": as_arrow(ROWS, pa.ipc.new_file),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


@pytest.mark.parametrize("name", TEXT_FILES)
def test_text_files_read_alike_however_they_were_saved(read, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"):
        for line_end in ("\n", "\r\n", "\r"):
            assert read(name, TEXT_FILES[name].replace("\n", line_end).encode(encoding)) == ROWS


@pytest.mark.parametrize("name", FILES)
def test_every_file_may_be_compressed(read, name):
    content = FILES[name]
    assert read(name, content) == ROWS
    for suffix, compress in COMPRESSORS.items():
        assert read(f"{name}.{suffix}", compress(content[:20]) + compress(content[20:])) == ROWS
    assert read("a.zip", as_zip({f"set/{name}": content, f"__MACOSX/set/._{name}": "x", "README.md": "x"})) == ROWS


def test_the_first_bytes_tell_the_compression_whatever_the_name(read):
    content = FILES["a.jsonl"]
    assert read("a.jsonl.gz", content) == read("a.jsonl", gzip.compress(content)) == ROWS
    skippable_frame = b"\x50\x2a\x4d\x18\x04\0\0\0size"  # as pzstd writes
    assert read("a.jsonl.zst", skippable_frame + COMPRESSORS["zst"](content)) == ROWS


@pytest.mark.parametrize("suffix", [*COMPRESSORS, "zip"])
def test_a_download_that_broke_off_is_refused(read, suffix):
    compress = COMPRESSORS.get(suffix, lambda content: as_zip({"a.jsonl": content}))
    with pytest.raises(InputError, match="is cut off or damaged"):
        read(f"a.jsonl.{suffix}", compress(FILES["a.jsonl"])[:-12])


def test_random_cells_come_back_unchanged(read, monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        texts = ["x" + "".join(rng.choices(PIECES, k=rng.randrange(6))) for _ in range(8)]
        names = rng.choice([["text"], ["prompt", "completion"], ["id", "text"]])
        rows = [{name: rng.choice(texts)[:: rng.choice([1, -1])] for name in names} for _ in range(4)]
        assert read("a.csv", as_csv(rows, delimiter=rng.choice(",;\t|")), allow=("multiline_cells",)) == rows
        # Small chunks put an edge inside every kind of value.
        monkeypatch.setattr(json_rows, "_CHUNK_CHARACTERS", rng.randrange(1, 40))
        rows = [row | {"n": rng.choice([-1.5e-7, None, True, [[], {}]])} for row in rows]
        text = json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        assert read("a.json", text) == rows
        with pytest.raises(InputError, match=r"cut off|not valid JSON"):
            read("a.json", text[: rng.randrange(1, len(text))])


def test_a_table_holds_lists_as_json(read):
    messages = [{"role": "user", "content": "Hi"}]
    assert read("a.csv", as_csv([{"messages": json.dumps(messages), "system": ""}])) == [
        {"messages": messages, "system": None}
    ]
    assert read("a.csv", 'input_ids,labels\n"[1, 2]",\n') == [{"input_ids": [1, 2], "labels": None}]
    rows = [{"prompt": "[1]", "completion": '[{"name": "Ann", "role": "user"}, {"from": "Oslo", "value": 3}]'}]
    assert read("a.csv", as_csv(rows)) == rows


def test_tables_typed_by_hand(read):
    assert read("a.csv", 'prompt, completion\na, "b, c"\n') == [{"prompt": "a", "completion": "b, c"}]
    assert read("a.csv", "text\nOne, two; three\n") == [{"text": "One, two; three"}]
    assert read("a.csv", "Text\nid,text\n1,a\n") == [{"text": "a", "id": "1"}]
    assert read("a.csv", "Title\nQ;A\n1;2\n", columns={"prompt": "q", "completion": "A"}) == [
        {"prompt": "1", "completion": "2"}
    ]


def test_tool_calls_in_parquet_keep_their_own_arguments(read):
    def calling(**arguments):
        call = {"role": "assistant", "content": None, "tool_calls": [{"name": "f", "arguments": arguments}]}
        return {"messages": [{"role": "user", "content": "Hi"}, call]}

    rows = [calling(city="Oslo"), calling(numbers=[1, None], options={"exact": True})]
    assert pq.read_table(io.BytesIO(as_arrow(rows))).to_pylist() != rows
    assert read("a.parquet", as_arrow(rows)) == rows


def test_arrows_maps_and_json_columns_become_objects(read):
    tools = pa.array(['[{"a": null}]'], pa.json_())
    table = pa.table({"tools": tools, "meta": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))})
    assert read("a.arrow", as_arrow(table, pa.ipc.new_stream)) == [{"tools": [{"a": None}], "meta": {"k": 1}}]


@pytest.mark.parametrize(
    ("unit", "documents"),
    [
        ("file", {2: " One\ntwo\u2028too\n \n\nThree"}),
        ("paragraph", {2: " One\ntwo\u2028too", 6: "Three"}),
        ("line", {2: " One", 3: "two\u2028too", 6: "Three"}),
    ],
)
def test_plain_text(records, unit, documents):
    found = records("a.txt", "\r\n One\r\ntwo\u2028too\r\n \r\n\r\nThree\r\n\r\n".encode("utf-16"), text_rows=unit)
    assert {record.place.number: record.row["text"] for record in found} == documents


def test_a_sample_reads_only_the_opening_of_a_long_document(tmp_path):
    (tmp_path / "book.txt").write_text("word " * 2**19)
    (source,) = open_sources(DataSettings(path=tmp_path / "book.txt"), lambda _: None)
    (record,) = source.records(lambda _: None, is_sample=True)
    assert (type(record.row["text"]), record.size) == (str, 2**20)


def as_tar():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.jsonl"))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.json", '[\n{"text": "a"},\n7]', r"a.json, row 2 \(line 3\): expected a JSON object"),
        ("a.json", '[{"text": "a", "text": "b"}]', r"row 1 \(line 1\): text: given twice"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: a comma or ] must follow row 1"),
        ("a.json", '[\n{"text":\n oops}]', "line 3: not valid JSON .* oops"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.json", "[]", "holds no rows"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "line 4: this row has 3 cells, and the header has 2"),
        ("a.csv", "prompt,completion\na\n", "line 2: this row has 1 cell,"),
        ("a.tsv", 'prompt\tcompletion\n"Hi", I said\tYes\n', "line 2: a cell's quotes do not pair up"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: a cell's quotes do not pair up"),
        ("a.csv", "body,kind\nHi,text\nYes,code\n", "no header .* Line 1 has `body`, `kind`.* data.columns"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are named `text`"),
        ("a.csv", "Text,TEXT\na,b\n", "line 2: text: both `Text` and `TEXT`"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "line 2: text: this is not valid Unicode"),
        ("a.csv", "messages\n[{'role': 'user'}]\n", "line 2: messages: this cell is not valid JSON.*json.dumps"),
        ("a.csv", "text\n", "holds no rows"),
        ("a.txt", "a\ncafé".encode("cp1252"), "line 2: this is not valid Unicode"),
        ("a.txt", "a\nb\0", "line 2: this holds a NUL"),
        ("a.parquet", FILES["a.parquet"][:-20], "cannot be read as Parquet or Arrow"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.xlsx", as_zip({"[Content_Types].xml": ""}), "is a spreadsheet"),
        ("a.tar.gz", as_tar(), "is a tar archive"),
        ("a.gz", gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"{}")))), "more than 3 times"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_fault_is_named(read, name, content, complaint):
    with pytest.raises(InputError, match=complaint):
        read(name, content)


def test_a_cut_off_first_line_of_jsonl_is_one_bad_row(records):
    bad, good = records("a.jsonl", '{"text": "a",\n{"text": "b"}\n')
    assert "cut off" in str(bad.row)
    assert good.row == {"text": "b"}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.jsonl", as_jsonl),
        ("a.json", json.dumps),
        ("a.csv", as_csv),
        ("a.parquet", as_arrow),
        ("a.txt", lambda rows: "\n".join(row["text"] for row in rows)),
    ],
)
def test_a_row_over_the_limit_is_refused(read, monkeypatch, name, save):
    for module in (arrow_rows, csv_rows, text_decoding, json_rows, text_rows):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    rows = [{"text": "a" * 900}] * 3
    assert read(name, save(rows), text_rows="line") == rows
    with pytest.raises(InputError, match=r"(line|row) \d: this (row|line) is over"):
        read(name, save([*rows, {"text": "a" * 5000}]), text_rows="line")


@pytest.mark.parametrize(("name", "save"), [("a.csv", as_csv), ("a.jsonl", as_jsonl), ("a.parquet", as_arrow)])
def test_messages_as_json_text_are_read_in_each_column_by_itself(read, name, save):
    asked = [{"name": "Ann", "role": "user", "content": "Hi"}]
    called = [{"tool_calls": [{"name": "f"}], "role": "assistant"}]
    for row in (
        {"prompt": "Hi", "completion": called},
        {"prompt": asked, "completion": "Yes"},
        {"prompt": asked, "completion": called},
        {"messages": asked + called},
        {"text": "a", "history": "[1901] Founded."},
    ):
        spelt = {key: json.dumps(value) if isinstance(value, list) else value for key, value in row.items()}
        assert read(name, save([spelt])) == [row]
    with pytest.raises(InputError, match="prompt: this cell is not valid JSON"):
        read(name, save([{"prompt": str(asked), "completion": "Yes"}]))


def test_a_stray_quote_that_merges_rows_of_a_tsv_is_pointed_out(tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\nq0\t"a\nb"\nq1\t"Yes\nq2\tNo\nq3\tIt is 5"\n')
    events = []
    list(open_sources(DataSettings(path=path, allow=("multiline_cells",)), events.append)[0].records(events.append))
    (warning,) = [event.text for event in events if isinstance(event, Notice) and event.warning]
    assert "line 4: a quoted cell runs on to line 6" in warning
