"""Rows from Parquet and Arrow files."""

import struct
from collections.abc import Callable, Iterator
from copy import copy
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from megatrain_cli.data.readers import arrow_sizes
from megatrain_cli.data.readers.compression import Allowance
from megatrain_cli.data.readers.json_rows import parse_json
from megatrain_cli.data.readers.text_decoding import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_LARGE
from megatrain_cli.data.records import BadRowError, Place, Record, Row, SourceError, shorten

_ROWS_AT_ONCE = 128
_SIGNATURE_BYTES = 8  # of an Arrow file, whose messages follow
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

Restore = Callable[[Any], Any]


def read_arrow(file: IO[bytes], name: str, allowance: Allowance) -> Iterator[Record]:
    """The rows of a file that can seek."""
    number = 0
    try:
        if allowance.file_bytes <= arrow_sizes.MOST_BYTES_READ_AHEAD:
            trial = copy(allowance)
            for batch in _batches(file, allowance):
                trial.spend(arrow_sizes.characters_of_rows(batch), batch.num_rows)
        for batch in _batches(file, allowance):
            if len(set(batch.schema.names)) < batch.num_columns:
                raise SourceError(f"{name} has two columns of one name. Rename one.")
            allowance.spend(arrow_sizes.characters_of_rows(batch), batch.num_rows)
            restorers = {field.name: restore for field in batch.schema if (restore := _restorer(field.type, name))}
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                for row, size in _rows(batch.slice(start, _ROWS_AT_ONCE), restorers):
                    number += 1
                    yield Record(Place(name, number, "row"), row, size)
    except (pa.ArrowException, OSError, ValueError, OverflowError, IndexError, struct.error) as error:
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise SourceError(f"{name} cannot be read as Parquet or Arrow ({reason}). Copy or export it again.") from error


def _batches(file: IO[bytes], allowance: Allowance) -> Iterator[Any]:
    file.seek(0)
    head = file.read(6)
    file.seek(0)
    if head.startswith(b"PAR1"):
        # With a buffer, a column is read a part at a time, however large its row group is.
        parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        arrow_sizes.check_parquet(file, parquet.metadata, allowance)
        for group in range(parquet.num_row_groups):
            rows = arrow_sizes.parquet_rows_at_once(parquet.metadata, group, allowance, _ROWS_AT_ONCE)
            yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)
    elif head == b"ARROW1":
        reader = pa.ipc.open_file(file)
        file.seek(_SIGNATURE_BYTES)
        arrow_sizes.check_compressed_arrow(file, allowance, reader.num_record_batches)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        arrow_sizes.check_compressed_arrow(file, allowance)
        file.seek(0)
        yield from pa.ipc.open_stream(file)


def _rows(batch: Any, restorers: dict[str, Restore]) -> Iterator[tuple[Row | BadRowError, int]]:
    """The batch's rows, each with its share of the bytes."""
    size = max(batch.nbytes, arrow_sizes.characters_of_rows(batch))
    if size <= MAX_ROW_CHARACTERS:
        for row in batch.to_pylist():
            yield _restore_row(row, restorers), size // batch.num_rows
    elif batch.num_rows == 1:
        yield BadRowError(TOO_LARGE), size
    else:
        for index in range(batch.num_rows):
            yield from _rows(batch.slice(index, 1), restorers)


def _restore_row(row: Row, restorers: dict[str, Restore]) -> Row | BadRowError:
    for column, restore in restorers.items():
        try:
            row[column] = _apply(restore, row[column])
        except (BadRowError, ValueError) as error:
            return BadRowError(f"its JSON cannot be read: {error}", shorten(column))
    return row


def _restorer(kind: Any, name: str, depth: int = 1) -> Restore | None:
    """What turns a value of this type back into the JSON that it was made from. None where it is that already."""
    if depth > MAX_DEPTH:
        raise SourceError(f"{name} has a column that is nested more than {MAX_DEPTH} levels deep, the limit.")
    if getattr(kind, "extension_name", None) == "arrow.json":
        return parse_json
    if isinstance(kind, pa.MapType):
        restore_item = _restorer(kind.item_type, name, depth + 1)
        return lambda pairs: {key: _apply(restore_item, item) for key, item in pairs}
    if isinstance(kind, _LIST_TYPES):
        restore = _restorer(kind.value_type, name, depth + 1)
        return None if restore is None else lambda items: [_apply(restore, item) for item in items]
    if isinstance(kind, pa.StructType):
        fields = {field.name: _restorer(field.type, name, depth + 1) for field in kind}
        # A struct has every key that any row has, so a tool call would get the arguments of all other tools, as nulls.
        # Only a message's own null content is meant.
        may_be_null = ("content", "value") if depth == 2 and ("role" in fields or "from" in fields) else ()
        return lambda value: {
            key: _apply(fields[key], item) for key, item in value.items() if item is not None or key in may_be_null
        }
    return None


def _apply(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)
