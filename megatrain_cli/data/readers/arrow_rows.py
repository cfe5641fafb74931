"""Rows from Parquet and Arrow files, whose unpacked size is checked before they are unpacked."""

import math
import struct
from collections.abc import Callable, Iterator
from copy import copy
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from megatrain_cli.data.readers.compression import Allowance
from megatrain_cli.data.readers.json_rows import parse_json
from megatrain_cli.data.readers.text_decoding import MAX_DEPTH, MAX_ROW_CHARACTERS, TOO_LARGE
from megatrain_cli.data.records import BadRowError, Place, Record, Row, SourceError, shorten

# A file this small is measured whole before its first row, which costs little.
MOST_BYTES_READ_AHEAD = 2**24
# The least that a number or a null takes in JSON, with its comma.
_CHARACTERS_A_VALUE = 2
_CHARACTERS_A_ROW = 12  # its braces and a column's name
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEW_TYPES = (pa.string_view(), pa.binary_view())
_ROWS_AT_ONCE = 128
_SIGNATURE_BYTES = 8  # of an Arrow file, whose messages follow
_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)

Restore = Callable[[Any], Any]


def characters_in(array: Any) -> int:
    """Roughly the array's size as rows. A text that is stored once counts each time that it is used."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return characters_in(array.storage)
    if isinstance(array, pa.StructArray):
        return len(array) + sum(characters_in(array.field(index)) for index in range(kind.num_fields))
    if isinstance(array, pa.ListArray | pa.LargeListArray) and len(array):  # a map is a list too
        first = array.offsets[0].as_py()
        last = array.offsets[-1].as_py()
        return len(array) + characters_in(array.values.slice(first, last - first))
    if isinstance(array, pa.FixedSizeListArray):
        return characters_in(array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size))
    if isinstance(array, pa.ListViewArray | pa.LargeListViewArray):
        return _at_their_mean(_sum(array.value_lengths()), array.values)
    if isinstance(array, pa.DictionaryArray) and kind.value_type in _TEXT_TYPES:
        # Only the texts in use are measured, so that the cost does not grow with the dictionary.
        used, counts = pc.value_counts(array.indices).flatten()
        return len(array) + _sum(pc.multiply(pc.binary_length(array.dictionary.take(used)), counts))
    if isinstance(array, pa.DictionaryArray):
        return _at_their_mean(len(array), array.dictionary)
    if isinstance(array, pa.RunEndEncodedArray):
        runs = array.values.slice(array.find_physical_offset(), array.find_physical_length())
        return _at_their_mean(len(array), runs)
    if kind in _TEXT_TYPES:
        return len(array) + _sum(pc.binary_length(array))
    if kind in _VIEW_TYPES and len(array):  # a view is four numbers, of which the first is the length
        lengths = np.frombuffer(array.buffers()[1], np.int32, 4 * len(array), 16 * array.offset)[::4]
        return len(array) + int(lengths.sum(dtype=np.int64))
    if isinstance(array, pa.FixedSizeBinaryArray):
        return len(array) * int(kind.byte_width)
    return len(array) * _CHARACTERS_A_VALUE


def _sum(numbers: Any) -> int:
    return int(pc.sum(numbers).as_py() or 0)


def _at_their_mean(count: int, values: Any) -> int:
    return count * characters_in(values) // max(1, len(values))


def characters_of_rows(batch: Any) -> int:
    return int(batch.num_rows) * _CHARACTERS_A_ROW + sum(map(characters_in, batch.columns))


def check_parquet(file: IO[bytes], metadata: Any, allowance: Allowance) -> None:
    """Refuses a file whose declared sizes, or whose dictionaries, unpack past the allowance."""
    chunks = [(group, chunk) for group in range(metadata.num_row_groups) for chunk in _chunks(metadata, group)]
    lengths = {column.path: column.length or 0 for column in map(metadata.schema.column, range(metadata.num_columns))}
    total = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * max(_CHARACTERS_A_VALUE, lengths[chunk.path_in_schema]))
        for _, chunk in chunks
    )
    allowance.check(total + metadata.num_rows * _CHARACTERS_A_ROW, metadata.num_rows)
    if allowance.file_bytes > MOST_BYTES_READ_AHEAD:
        return
    # The sizes above count a dictionary's text once, however many rows use it.
    shared = [
        (group, chunk) for group, chunk in chunks if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page
    ]
    if sum(chunk.num_values * chunk.total_uncompressed_size for _, chunk in shared) <= allowance.most_bytes:
        return
    paths = sorted({chunk.path_in_schema for _, chunk in shared})
    parquet = pq.ParquetFile(file, read_dictionary=paths, arrow_extensions_enabled=False)
    total = 0
    for group, chunk in shared:
        table = parquet.read_row_group(group, [chunk.path_in_schema], use_threads=False)
        total += sum(characters_in(array) for column in table.columns for array in column.chunks)
        allowance.check(total)


def parquet_rows_at_once(metadata: Any, group: int, allowance: Allowance, most: int) -> int:
    """So few rows that they fit the allowance even if each holds all of the row group's text."""
    size = sum(chunk.total_uncompressed_size for chunk in _chunks(metadata, group))
    return int(max(1, min(most, allowance.most_bytes / max(1, size))))


def _chunks(metadata: Any, group: int) -> list[Any]:
    return list(map(metadata.row_group(group).column, range(metadata.num_columns)))


def check_compressed_arrow(file: IO[bytes], allowance: Allowance, batch_count: float = math.inf) -> None:
    """Refuses batches that declare too much, which pyarrow would unpack whole. `file` is at its first message."""
    messages = pa.ipc.MessageReader.open_stream(file)
    total = 0
    batches = 0
    while batches < batch_count and (message := next(messages, None)) is not None:
        if message.type == "record batch":
            batches += 1
        if message.type in ("record batch", "dictionary"):
            size = _unpacked_bytes(message)
            if size is None:
                return
            total += size
            allowance.check(total)


def _unpacked_bytes(message: Any) -> int | None:
    """A compressed batch's size, or else None. The fields' numbers are those in Arrow's Message.fbs."""
    metadata = message.metadata.to_pybytes()

    def follow(place: int) -> int:
        return place + int(struct.unpack_from("<I", metadata, place)[0])

    def field(table: int, number: int) -> int | None:
        index = table - struct.unpack_from("<i", metadata, table)[0]
        if 4 + 2 * number >= struct.unpack_from("<H", metadata, index)[0]:
            return None
        offset = struct.unpack_from("<H", metadata, index + 4 + 2 * number)[0]
        return follow(table + offset) if offset else None

    batch = field(follow(0), 2)  # Message.header
    if batch is not None and message.type == "dictionary":
        batch = field(batch, 1)  # DictionaryBatch.data
    if batch is None or field(batch, 3) is None or (buffers := field(batch, 2)) is None:  # compression, buffers
        return None
    (count,) = struct.unpack_from("<I", metadata, buffers)
    spans = struct.iter_unpack("<qq", metadata[buffers + 4 : buffers + 4 + 16 * count])
    # Each buffer opens with its unpacked length, or with -1 if it was left as it is.
    return sum(max(length, struct.unpack_from("<q", message.body, start)[0]) for start, length in spans if length)


def read_arrow(file: IO[bytes], name: str, allowance: Allowance) -> Iterator[Record]:
    """The rows of a file that can seek."""
    number = 0
    try:
        if allowance.file_bytes <= MOST_BYTES_READ_AHEAD:
            trial = copy(allowance)
            for batch in _batches(file, allowance):
                trial.spend(characters_of_rows(batch), batch.num_rows)
        for batch in _batches(file, allowance):
            if len(set(batch.schema.names)) < batch.num_columns:
                raise SourceError(f"{name} has two columns of one name. Rename one.")
            allowance.spend(characters_of_rows(batch), batch.num_rows)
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
        check_parquet(file, parquet.metadata, allowance)
        for group in range(parquet.num_row_groups):
            rows = parquet_rows_at_once(parquet.metadata, group, allowance, _ROWS_AT_ONCE)
            yield from parquet.iter_batches(rows, row_groups=[group], use_threads=False)
    elif head == b"ARROW1":
        reader = pa.ipc.open_file(file)
        file.seek(_SIGNATURE_BYTES)
        check_compressed_arrow(file, allowance, reader.num_record_batches)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        check_compressed_arrow(file, allowance)
        file.seek(0)
        yield from pa.ipc.open_stream(file)


def _rows(batch: Any, restorers: dict[str, Restore]) -> Iterator[tuple[Row | BadRowError, int]]:
    """The batch's rows, each with its share of the bytes."""
    size = max(batch.nbytes, characters_of_rows(batch))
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
