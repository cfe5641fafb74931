"""A small file that expands without end is refused before much of it is unpacked."""

import bz2
import gzip
import io
import lzma
import random
import re
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatrain_cli.data.readers import compression, text_decoding, text_rows
from megatrain_cli.data.readers.arrow_rows import characters_in
from megatrain_cli.data.readers.text_rows import read_plain_text
from megatrain_cli.data.sources.resolve import open_sources
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import DataSettings

MEGABYTE = 2**20
POOLS = []  # a pool must outlive whatever it allocated
ROW = b'{"text": "a"}\n'
TOO_FAR = "unpacks to more than 1,000 times its size"


def zipped(content, name="rows.jsonl", method=zipfile.ZIP_BZIP2):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr(name, content)
    return file.getvalue()


PACKERS = {
    "gzip twice": lambda content: gzip.compress(gzip.compress(content)),
    "bzip2": bz2.compress,
    "xz": lambda content: lzma.compress(content, preset=0),
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.fixture
def low_limits(monkeypatch):
    """So that megabytes stand for gigabytes."""
    monkeypatch.setattr(compression, "_BYTES_ALWAYS_ALLOWED", MEGABYTE)
    monkeypatch.setattr(text_decoding, "_MOST_BLANK_LINES", 3000)
    monkeypatch.setattr(text_decoding, "_LONGEST_LINE_SKIPPED", MEGABYTE)


def records(path, **settings):
    (source,) = open_sources(DataSettings(path=path, **settings), lambda _: None)
    return source.records(lambda _: None)


def written(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize("packer", PACKERS)
def test_rows_that_expand_too_far_are_refused_before_the_first(tmp_path, low_limits, packer):
    row = b'{"text": "' + b"a" * 100_000 + b'"}\n'
    with pytest.raises(InputError, match=TOO_FAR):
        next(records(written(tmp_path / "rows.jsonl", PACKERS[packer](row * 30))))
    assert len(list(records(written(tmp_path / "few.jsonl", PACKERS[packer](row * 5))))) == 5


def test_the_layers_of_a_file_share_one_limit(tmp_path, low_limits):
    row = b'{"text": "' + b"a" * 100_000 + b'"}\n'
    with pytest.raises(InputError, match=TOO_FAR):
        list(records(written(tmp_path / "rows.zip", zipped(gzip.compress(row * 30), "rows.jsonl.gz"))))


def test_what_is_unpacked_on_a_disk_has_a_lower_limit(tmp_path, low_limits):
    content = gzip.compress(b"PAR1\x15" + random.Random(0).randbytes(5000) + bytes(3 * MEGABYTE))
    with pytest.raises(InputError, match="more than 100 times its size"):
        next(records(written(tmp_path / "rows.parquet.gz", content)))


BLANK = {
    "rows.jsonl": ROW + b"\n" * 5000,
    "now-and-then.jsonl": (ROW + b"\n" * 1000) * 5,
    "wide.jsonl": ROW + (b" " * 100_000 + b"\n") * 5,
    "array.json": b"[" + ROW + b" " * 500_000 + b"]",
    "arrays.json": b"[]" * 5000,
    "rows.csv": b"text,id\na,1\n" + b",\n" * 5000,
    "book.txt": b"\n" * 5000 + b"a",
}


@pytest.mark.parametrize("name", BLANK)
def test_blank_lines_without_end_are_refused(tmp_path, low_limits, name):
    with pytest.raises(InputError, match=r"line \d+: up to here the file is almost all blank"):
        list(records(written(tmp_path / f"{name}.gz", gzip.compress(BLANK[name]))))


def test_blank_lines_between_all_rows_are_not(tmp_path, low_limits):
    assert len(list(records(written(tmp_path / "rows.jsonl", (ROW + b"\n\n\n") * 5000)))) == 5000


def test_a_line_without_end_is_not_read_to_its_end(tmp_path, low_limits, monkeypatch):
    monkeypatch.setattr(text_decoding, "MAX_ROW_CHARACTERS", 1000)
    with pytest.raises(InputError, match=r"line 2: this row is over .* too long even to skip"):
        list(records(written(tmp_path / "rows.jsonl", ROW + b'{"text": "' + b"a" * 3 * MEGABYTE)))


def repeated(count, text="a" * 50_000):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [text])


TABLES = {
    "one long text": lambda: pa.array(["a" * 8 * MEGABYTE]),
    "a text in many rows": lambda: repeated(200),
    "a text many times in a row": lambda: pa.ListArray.from_arrays([0, 200], repeated(200)),
    "a long list": lambda: pa.ListArray.from_arrays([0, 2 * MEGABYTE], np.zeros(2 * MEGABYTE, np.int8)),
    "many nulls": lambda: pa.nulls(2 * MEGABYTE),
}


def write_table(path, table):
    if path.suffix == ".parquet":
        pq.write_table(table, path, compression="zstd", store_schema=False, max_rows_per_page=2**30)
    else:
        new = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
        with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrow"])
@pytest.mark.parametrize("table", TABLES)
def test_a_table_that_expands_too_far_is_refused_before_it_is_unpacked(tmp_path, low_limits, table, suffix):
    path = write_table(tmp_path / f"rows.{suffix}", pa.table({"text": TABLES[table]()}))
    default = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(default))
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(InputError, match=TOO_FAR):
            next(records(path))
    finally:
        pa.set_memory_pool(default)
    assert pool.max_memory() < 2 * MEGABYTE


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrow", "jsonl.gz"])
def test_millions_of_tiny_rows_are_refused_before_the_first(tmp_path, suffix):
    path = tmp_path / f"rows.{suffix}"
    if suffix == "jsonl.gz":
        written(path, gzip.compress(ROW * 100_000) * 40)
    else:
        write_table(path, pa.table({"text": repeated(4_000_000, "a")}))
    with pytest.raises(InputError, match="more than 10 rows or lines for each of its bytes"):
        next(records(path))


@pytest.mark.parametrize("suffix", ["parquet", "feather", "arrow"])
def test_chats_that_share_a_long_prompt_are_read(tmp_path, low_limits, suffix):
    rng = random.Random(0)
    system = {"role": "system", "content": "Be brief. " * 300}
    # Enough text that Parquet gives up its dictionary part of the way.
    rows = [{"messages": [system, {"role": "user", "content": rng.randbytes(300).hex()}]} for _ in range(2500)]
    path = write_table(tmp_path / f"rows.{suffix}", pa.Table.from_pylist(rows))
    assert [record.row for record in records(path)] == rows


def test_a_text_counts_each_time_that_it_is_used_in_every_arrow_type():
    text = "a" * 1000
    texts = pa.array([text] * 6)
    for array in (
        texts,
        repeated(6, text),
        pa.DictionaryArray.from_arrays([0, 0, 1, None, 2, 0], ["b" * 9000, text, text * 2]),
        texts.cast(pa.string_view()),
        texts.cast(pa.binary(1000)),
        pa.RunEndEncodedArray.from_arrays([6], [text]),
        pa.array([[text]] * 6, pa.list_(pa.string(), 1)),
        pa.ListViewArray.from_arrays([0] * 6, [1] * 6, pa.array([text])),
        pa.array([{"key": text}] * 6),
        pa.array([[("", text)]] * 6, pa.map_(pa.string(), pa.string())),
    ):
        assert characters_in(array.slice(2, 3)) == pytest.approx(3000, abs=15), array.type


@pytest.mark.parametrize("unit", ["file", "paragraph", "line"])
def test_plain_text_is_divided_alike_wherever_its_blocks_end(monkeypatch, unit):
    rng = random.Random(0)
    pattern = {"file": r"(?s:.*)", "paragraph": r"(?:\n.*\S.*)*", "line": ""}[unit]
    for _ in range(300):
        text = "".join(rng.choices(["a", "b c", " ", "\n", "\n", "\t"], k=rng.randrange(25)))
        expected = [
            (text.count("\n", 0, found.start()) + 1, re.sub(r"\n\s*\Z", "", found[0]))
            for found in re.finditer(rf"(?m)^.*\S.*{pattern}", text)
        ]
        monkeypatch.setattr(text_rows, "_BLOCK_CHARACTERS", rng.randrange(1, 30))
        found = read_plain_text(io.StringIO(text), "book.txt", unit)
        assert [(record.place.number, record.row["text"]) for record in found] == expected
