"""How large Parquet and Arrow data is once it is unpacked, found without unpacking it."""

import math
import struct
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from megatrain_cli.data.readers.compression import Allowance

# A file this small is measured whole before its first row, which costs little.
MOST_BYTES_READ_AHEAD = 2**24
# The least that a number or a null takes in JSON, with its comma.
_CHARACTERS_A_VALUE = 2
_CHARACTERS_A_ROW = 12  # its braces and a column's name
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_VIEW_TYPES = (pa.string_view(), pa.binary_view())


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
