"""The records of one file, of any kind."""

import io
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Literal

from megatrain_cli.data.formats.cells import parse_json_cells
from megatrain_cli.data.formats.columns import Columns
from megatrain_cli.data.readers.compression import (
    BUFFER_BYTES,
    MOST_WRAPPINGS,
    buffered,
    check_first_bytes,
    decompressed,
    detect_compression,
    explaining_damage,
)
from megatrain_cli.data.readers.csv_rows import read_table
from megatrain_cli.data.readers.expansion import MOST_EXPANSION_ON_DISK, Allowance, Metered
from megatrain_cli.data.readers.file_kinds import detect_kind
from megatrain_cli.data.readers.json_rows import read_json_lines, read_json_values
from megatrain_cli.data.readers.text_decoding import as_text
from megatrain_cli.data.readers.text_rows import read_plain_text
from megatrain_cli.data.records import Record
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.data.sources.folders import choose_files
from megatrain_cli.errors import DiskError, InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.sources import Format

_BYTES_TRIED = 2**19


@dataclass(frozen=True)
class FileReader:
    """Yields rows whose columns have our names."""

    columns: Columns
    text_rows: Literal["file", "paragraph", "line"]
    split: str | None  # of a zip archive
    format: Format
    report: Report
    quoted_cells: bool = True

    def read(self, stream: io.BufferedReader, name: str) -> Iterator[Record]:
        size = None
        if stream.seekable():
            if detect_compression(stream.peek(BUFFER_BYTES)) is not None:
                check_first_bytes(stream.read(_BYTES_TRIED), name)
            size = stream.seek(0, io.SEEK_END)
            stream.seek(0)
        yield from self._read(stream, name, 0, Allowance(name, size))

    def _read(self, stream: io.BufferedReader, name: str, wrappings: int, allowance: Allowance) -> Iterator[Record]:
        if wrappings > MOST_WRAPPINGS:
            raise InputError(f"data.path: {name} is compressed more than {MOST_WRAPPINGS} times over. Unpack it.")
        head = stream.peek(BUFFER_BYTES)
        compression = detect_compression(head)
        text_column = self.columns.renamed.get("text", "text") if self.format == "text" else None
        if compression == "zip":
            yield from self._read_zip(stream, name, wrappings, allowance)
        elif compression is not None:
            with decompressed(stream, compression, name, allowance) as unpacked:
                yield from self._read(unpacked, name, wrappings + 1, allowance)
        elif (kind := detect_kind(head, name, text_column)) == "arrow":
            from megatrain_cli.data.readers.arrow_rows import (
                read_arrow,  # pyarrow takes memory that other files can spare
            )

            with _seekable(stream, wrappings, allowance) as file:
                yield from self._renamed(read_arrow(file, name, allowance), name)
        else:
            with as_text(stream) as text:
                if kind == "text" and self.format == "prompt":
                    unit: Literal["paragraph", "line"] = "paragraph" if self.text_rows == "paragraph" else "line"
                    self.report(Notice(f"Each {unit} of plain text is one prompt (data.text_rows)."))
                    yield from read_plain_text(text, name, unit, "prompt")
                elif kind == "text":
                    self._explain_plain_text()
                    yield from read_plain_text(text, name, self.text_rows)
                elif kind == "table":
                    records = read_table(text, name, self.columns, self.report, quoted_cells=self.quoted_cells)
                    yield from self._renamed(records, name, is_table=True)
                else:
                    read_json = read_json_lines if kind == "json_lines" else read_json_values
                    yield from self._renamed(read_json(text, name), name)

    def _explain_plain_text(self) -> None:
        self.report(Notice(f"Each {self.text_rows} of plain text is one document (data.text_rows)."))

    def _read_zip(self, stream: io.BufferedReader, name: str, wrappings: int, allowance: Allowance) -> Iterator[Record]:
        with (
            explaining_damage("zip", name),
            _seekable(stream, wrappings, allowance) as file,
            zipfile.ZipFile(file) as archive,
        ):
            members = [member.filename for member in archive.infolist() if not member.is_dir()]
            if "[Content_Types].xml" in members or "mimetype" in members:
                raise InputError(
                    f"data.path: {name} is a spreadsheet or a document. Save it as CSV UTF-8, or as plain text."
                )
            chosen = choose_files(members, self.split, name, self.report)
            allowance.check(sum(archive.getinfo(member).file_size for member in chosen))
            for member in chosen:
                try:
                    packed = archive.open(member)
                except RuntimeError as error:  # a password, or a method that Python lacks
                    raise InputError(f"data.path: {name} cannot be unpacked ({error}). Unpack it first.") from error
                with buffered(Metered(packed, allowance)) as unpacked:
                    yield from self._read(unpacked, f"{name}/{member}", wrappings + 1, allowance)

    def _renamed(self, records: Iterator[Record], name: str, *, is_table: bool = False) -> Iterator[Record]:
        unseen = dict(self.columns.renamed)
        has_rows = False
        for record in records:
            if not isinstance(record.row, BadRowError):
                try:
                    row = self.columns.rename(record.row)
                    has_rows = True
                    unseen = unseen and {ours: theirs for ours, theirs in unseen.items() if ours not in row}
                    record = Record(
                        record.place, parse_json_cells(row, self.columns.task, is_table=is_table), record.size
                    )
                except BadRowError as problem:
                    record = Record(record.place, problem)
            yield record
        # A column such as `system` may be missing from any one row, so a misspelt name shows only now.
        if has_rows and unseen:
            raise InputError(
                f"data.columns: no row of {name} has `{next(iter(unseen.values()))}`. Check the spelling, or give "
                "`columns` only to the entries of data.path that need them."
            )


@contextmanager
def _seekable(stream: io.BufferedReader, wrappings: int, allowance: Allowance) -> Iterator[IO[bytes]]:
    """Parquet and zip are read from the end, which a stream that is being decompressed cannot reach cheaply."""
    if not wrappings:
        yield stream
        return
    on_disk = Allowance(allowance.name, allowance.file_bytes, MOST_EXPANSION_ON_DISK)
    with tempfile.TemporaryFile() as copy:
        while chunk := stream.read(BUFFER_BYTES):
            on_disk.spend(len(chunk))
            try:
                copy.write(chunk)
            except OSError as error:
                raise DiskError(f"The data could not be unpacked in {tempfile.gettempdir()} (TMPDIR)", error) from error
        copy.seek(0)
        yield copy
