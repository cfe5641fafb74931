"""JSONL files, however they were saved, as numbered lines and then as rows."""

import codecs
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from megatrain_cli.data.rows import BadRowError, Row, describe, shorten
from megatrain_cli.errors import InputError
from megatrain_cli.events import Progress, Report

_WHAT_IS_READ = "Only uncompressed JSONL is read: one JSON object a line, with `messages`, `text` or `input_ids`."
_PROGRESS_BYTES = 2**18

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
_SIGNATURES = {
    b"PAR1": "a Parquet file",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x1f\x8b": "compressed with gzip",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a zip archive or a spreadsheet",
    b"version https://git-lfs": "a Git LFS pointer, whose data `git lfs pull` fetches",
}
_SUFFIXES = {".csv": "a CSV file", ".tsv": "a TSV file", ".txt": "plain text", ".md": "plain text"}


def read_lines(path: Path, report: Report) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with the number that an editor shows for it."""
    if path.is_dir():
        raise InputError(f"data.path: {path} is a folder. Give one file. {_WHAT_IS_READ}")
    with open_text(path, "data.path") as file:
        task, size, reported, is_first = f"Reading {path.name}", path.stat().st_size, 0, True
        for number, line in enumerate(file, start=1):
            # Files that were joined with `cat` each bring their byte-order mark.
            if line := line.lstrip("\ufeff").strip():
                if is_first:
                    _refuse_other_text(path, line)
                    is_first = False
                yield number, line
            if size and reported + _PROGRESS_BYTES <= (position := file.buffer.tell()) < size:
                report(Progress(task, reported := position, size))
        if size:
            report(Progress(task, size, size))


def parse_row(line: str) -> Row:
    try:
        line.encode()
    except UnicodeEncodeError as error:
        raise BadRowError(f"column {error.start + 1} is not valid Unicode. Save the file as UTF-8.") from None
    try:
        row = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadRowError(_explain(error, line)) from None
    except (RecursionError, ValueError):
        raise BadRowError("this JSON is nested too deeply, or holds a number of thousands of digits.") from None
    if not isinstance(row, dict):
        raise BadRowError(f"expected a JSON object, found {describe(row)}. {_WHAT_IS_READ}")
    return row


@contextmanager
def open_text(path: Path, setting: str) -> Iterator[TextIO]:
    """Lines end at LF, CRLF or CR alone. Undecodable bytes become lone surrogates, so that their line can be named."""
    try:
        with path.open("rb") as raw:
            head = raw.peek(32)
            for signature, kind in _SIGNATURES.items():
                if head.startswith(signature):
                    raise InputError(f"{setting}: {path} is {kind}. {_WHAT_IS_READ}")
            encoding = _detect_encoding(head)
            errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
            with io.TextIOWrapper(raw, encoding, errors) as file:
                yield file
    except OSError as error:
        raise InputError(f"{setting}: {path} cannot be read: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(
            f"{setting}: {path} is not valid {error.encoding} ({error.reason}). Save it as UTF-8."
        ) from error


def _detect_encoding(head: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(marks):
            return encoding
    # JSON and Jinja open with an ASCII character, which UTF-16 pairs with a zero byte.
    if head[:2].count(0) == 1:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _refuse_other_text(path: Path, first_line: str) -> None:
    """These are faults of the whole file: with `bad_rows: skip`, the odd line of it that parses would be trained."""
    if first_line.startswith("["):
        kind = "a JSON array (`jq -c '.[]'` converts one)"
    elif first_line == "{":
        kind = "JSON that is spread over several lines (`jq -c .` joins them)"
    elif not first_line.startswith("{") and path.suffix.lower() in _SUFFIXES:
        kind = _SUFFIXES[path.suffix.lower()]
    else:
        return
    raise InputError(f"data.path: {path} looks like {kind}. {_WHAT_IS_READ}")


def _explain(error: json.JSONDecodeError, line: str) -> str:
    if not line.startswith("{"):
        return f"{describe(line)} is not a JSON object. {_WHAT_IS_READ}"
    if error.pos >= len(line) or error.msg.startswith("Unterminated"):
        return "the JSON is cut off. A row must be whole on one line, with \\n for a line break inside text."
    near = shorten(line[error.pos :])
    return f"not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')}), from here: {near}"


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    # json would keep the last value and lose the others.
    row = dict(pairs)
    if len(row) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRowError("given twice in one object. Keep one.", shorten(repeated))
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
