"""Which reader a file needs. Its first bytes decide where they can, and its suffix where they cannot."""

import json
import re
from pathlib import PurePosixPath
from typing import Literal

from megatrain_cli.data.records import SourceError

Kind = Literal["json_lines", "json_values", "table", "arrow", "text", "zip"]

_SUFFIXES: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json_lines"),
    **dict.fromkeys((".csv", ".tsv", ".tab"), "table"),
    **dict.fromkeys((".parquet", ".pq", ".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    ".zip": "zip",
}
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_ARROW = re.compile(rb"PAR1[\x00-\x08\x0e-\x1f]|ARROW1\0|\xff\xff\xff\xff")
# A line that JSON cannot begin so, or one with words after its last brace and quote.
_PROSE = re.compile(r"""\s*(?!true\b|false\b|null\b|NaN\b)[^\s\ufeff{}\[\]",\d-]|\{.*\}[ .,:]+\w[^"{}]*$""")
_UNREAD = {
    rb"version https://git-lfs": "a Git LFS pointer. Fetch its data with `git lfs pull`",
    rb"(?s).{257}ustar(\x0000|  \0)": "a tar archive. Unpack it, and give the folder",
    rb"7z\xbc\xaf|Rar!\x1a": "a 7z or RAR archive. Unpack it, and give the folder",
    rb"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV UTF-8, or as plain text",
    rb"%PDF-": "a PDF. Extract its text to a .txt file",
}


def without_compression(name: str) -> PurePosixPath:
    path = PurePosixPath(name)
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED_SUFFIXES else path


def kind_by_name(name: str) -> Kind | None:
    return _SUFFIXES.get(without_compression(name).suffix.lower())


def detect_kind(head: bytes, name: str, text_column: str | None = None) -> Kind:
    """The kind of a file that opens with `head`. `text_column` is given where data.format asks for documents."""
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    if _ARROW.match(head):
        return "arrow"
    for signature, what in _UNREAD.items():
        if re.match(signature, head):
            raise SourceError(f"{name} is {what}.")
    text = head.decode(json.detect_encoding(head), "replace").lstrip("\ufeff \t\r\n")
    named = kind_by_name(name)
    if named in ("table", "text") and not re.match(r'(\[\s*)?\{\s*"[^"\n]*"\s*:', text):
        return named
    if named == "text" and (_is_mostly_prose(text) or (text_column and f'"{text_column.lower()}"' not in text.lower())):
        return named
    if named == "arrow" and head and not text.startswith(("[", "{")):
        return named
    return "json_values" if text.startswith("[") or _opens_spread_object(text) else "json_lines"


def _is_mostly_prose(text: str) -> bool:
    """Whether text that opens with JSON is a document. Rows saved as .txt stay rows, even with a stray line."""
    lines = re.split("[\r\n]", text)
    prose = sum(bool(_PROSE.match(line)) for line in lines)
    return prose > 0 and prose >= sum(line.startswith("{") and not _PROSE.match(line) for line in lines)


def _opens_spread_object(text: str) -> bool:
    """Whether the first object spans lines. After a row of JSONL that is merely cut off, a line opens with a brace."""
    return bool(re.match(r'\{[ \t]*[\r\n]\s*"|\{[^\r\n]*[,\[{][ \t]*[\r\n]+([ \t]*"|[ \t]+\{\s*"(role|from)")', text))
