"""Data with all its rows tokenised, and its form in the cache."""

from array import array
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.cache.entry import Entry
from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.examples import Examples, OriginFile, Origins, PackedRows, Summary
from megatrain_cli.events import Notice

_ARRAYS = ("input_ids", "labels", "offsets")


@dataclass(frozen=True)
class Tokenized:
    parts: list[Examples]  # all the examples, or those to train on and those held out
    examples_a_row: NDArray[np.int64]  # of each row that was not dropped
    rows_read: int
    said_while_reading: list[Notice]
    said_after_sum: list[Notice]
    rows_held_out: int = 0

    def as_entry(self) -> Entry:
        arrays: dict[str, NDArray[np.generic]] = {"examples_a_row": self.examples_a_row}
        for index, part in enumerate(self.parts):
            arrays |= {f"{index}.{name}": getattr(part, name) for name in _ARRAYS}
            arrays[f"{index}.distinct_ids"] = part.summary.distinct_ids
            if part.origins is not None:
                arrays[f"{index}.origins"] = part.origins.numbers
            if part.rows is not None:
                arrays |= {f"{index}.rows": part.rows.content, f"{index}.row_offsets": part.rows.offsets}
        facts = {
            "parts": [
                (part.summary.fingerprint, part.summary.trained_tokens, sorted(part.column_names))
                for part in self.parts
            ],
            "files": [part.origins and part.origins.files for part in self.parts],
            "rows_read": self.rows_read,
            "rows_held_out": self.rows_held_out,
            "said": [list(map(vars, notices)) for notices in (self.said_while_reading, self.said_after_sum)],
        }
        return Entry(arrays, facts)

    @classmethod
    def of_entry(cls, entry: Entry) -> Self:
        arrays, facts = entry
        parts = []
        for index, (fingerprint, trained_tokens, columns) in enumerate(facts["parts"]):
            input_ids, labels, offsets = (arrays[f"{index}.{name}"] for name in _ARRAYS)
            summary = Summary(fingerprint, trained_tokens, arrays[f"{index}.distinct_ids"], frozenset(columns))
            rows = None
            if f"{index}.rows" in arrays:
                rows = PackedRows(arrays[f"{index}.rows"], arrays[f"{index}.row_offsets"].copy())
            origins = None
            if f"{index}.origins" in arrays:
                origins = Origins([(name, unit) for name, unit in facts["files"][index]], arrays[f"{index}.origins"])
            parts.append(Examples(input_ids, labels, offsets.copy(), summary, rows, origins))
        while_reading, after_sum = ([Notice(**fields) for fields in notices] for notices in facts["said"])
        return cls(
            parts, arrays["examples_a_row"], facts["rows_read"], while_reading, after_sum, facts["rows_held_out"]
        )


class ExamplesWriter:
    def __init__(self, cache: TokenCache) -> None:
        self._input_ids = cache.spool()
        self._labels = cache.spool()
        self._lengths = array("q", [0])
        self._rows = cache.spool()
        self._row_offsets = array("q", [0])
        self._origins = cache.spool()

    def add(self, input_ids: bytes, labels: bytes, lengths: tuple[int, ...] | list[int]) -> None:
        self._input_ids.add(input_ids)
        self._labels.add(labels)
        self._lengths.extend(lengths)

    def add_origins(self, numbers: bytes) -> None:
        """Three numbers for each example, as `Origins` holds them."""
        self._origins.add(numbers)

    def add_row(self, place: bytes, rest: bytes) -> None:
        """One for each prompt."""
        self._rows.add(place + b"\0" + rest)
        self._row_offsets.append(self._row_offsets[-1] + len(place) + 1 + len(rest))

    def finish(self, files: list[OriginFile]) -> Examples:
        rows = None
        if len(self._row_offsets) > 1:
            rows = PackedRows(self._rows.finish(np.uint8), np.array(self._row_offsets, dtype=np.int64))
        offsets = np.cumsum(self._lengths, dtype=np.int64)
        input_ids = self._input_ids.finish(np.int32)
        labels = self._labels.finish(np.int32)
        return Examples(input_ids, labels, offsets, rows=rows, origins=Origins(files, self._origins.finish(np.int64)))

    def close(self) -> None:
        self._input_ids.close()
        self._labels.close()
        self._rows.close()
        self._origins.close()
