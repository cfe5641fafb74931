"""How large Parquet and Arrow data is once it is unpacked, found without unpacking it."""

from copy import copy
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
    return sum(map(characters_in, batch.columns))


def check_parquet(file: IO[bytes], metadata: Any, allowance: Allowance) -> None:
    """Refuses a file whose declared sizes, or whose dictionaries, unpack past the allowance."""
    chunks = [(group, chunk) for group in range(metadata.num_row_groups) for chunk in _chunks(metadata, group)]
    lengths = {column.path: column.length or 0 for column in map(metadata.schema.column, range(metadata.num_columns))}
    total = sum(
        max(chunk.total_uncompressed_size, chunk.num_values * max(_CHARACTERS_A_VALUE, lengths[chunk.path_in_schema]))
        for _, chunk in chunks
    )
    copy(allowance).spend(total, metadata.num_rows)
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
