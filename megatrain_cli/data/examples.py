"""Tokenized examples, end to end in flat arrays. The arrays live in files, and leave memory once they are read."""

import hashlib
import json
import mmap
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.records import Place

BLOCK_ITEMS = 2**21

_BUFFER_BYTES = 2**23
# Touching one page may map all that share its page table.
_MAPPED_TOGETHER = 2**21

Item = TypeVar("Item", bound=np.generic)
UNTRAINED = -100  # the label of a token that is masked out of the loss


def map_file(file: IO[bytes]) -> NDArray[np.uint8]:
    """The file's bytes, which stay valid after it is closed, replaced or deleted."""
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=np.uint8)


def take(array: NDArray[Item], start: int, stop: int) -> NDArray[Item]:
    """A slice of the array. If that is mapped, the slice is a copy, and its pages are given back.

    Mapped pages count as the process's memory, so an epoch would otherwise outgrow the plan by the size of the data.
    """
    part = array[start:stop]
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapping = getattr(root.base, "obj", None)
    if not isinstance(mapping, mmap.mmap) or not len(part):
        return part
    copy = part.copy()
    origin = root.ctypes.data
    address = part.ctypes.data
    first = max(origin, address - address % _MAPPED_TOGETHER)
    end = address + part.nbytes
    mapping.madvise(mmap.MADV_DONTNEED, first - origin, end + -end % _MAPPED_TOGETHER - first)
    return copy


def blocks(array: NDArray[Item]) -> Iterator[NDArray[Item]]:
    return (take(array, start, start + BLOCK_ITEMS) for start in range(0, len(array), BLOCK_ITEMS))


class Spool:
    """Bytes that pile up in a nameless file in `folder`, or in memory from when that fails."""

    def __init__(self, folder: Path | None, failed: Callable[[OSError], None]) -> None:
        self._folder = folder
        self._failed = failed
        self._file: IO[bytes] | None = None
        self._buffer = bytearray()

    def add(self, content: bytes) -> None:
        for start in range(0, len(content), _BUFFER_BYTES):  # so that a long document is not held twice
            self._buffer += content[start : start + _BUFFER_BYTES]
            if self._folder is not None and len(self._buffer) >= _BUFFER_BYTES:
                self._flush()

    def finish(self, dtype: type[Item]) -> NDArray[Item]:
        if self._file is not None:
            self._flush()
            with self._file as file:
                if not self._buffer:
                    return map_file(file).view(dtype)
                if file.tell():  # the part that there was room for
                    self._buffer[:0] = map_file(file).data
        return np.frombuffer(self._buffer, dtype=dtype)

    def _flush(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            while self._buffer:
                written = self._file.write(self._buffer)
                del self._buffer[:written]
        except OSError as error:
            self._failed(error)
            self._folder = None


@dataclass(frozen=True)
class Example:
    """One sequence. Its `labels` are unshifted: each is predicted from the tokens before it, so the first never is."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]

    @staticmethod
    def untrained(input_ids: NDArray[np.int32]) -> "Example":
        return Example(input_ids, np.full_like(input_ids, UNTRAINED))


class PromptRow(NamedTuple):
    """What a reward is told of a prompt."""

    place: str  # such as "rows.jsonl, line 7"
    prompt: str  # of messages, the last user turn's text. Empty for a row of token ids
    columns: dict[str, Any]  # the row's others, under the names of data.columns
    messages: list[dict[str, Any]] | None = None  # a chat's, which are kept only if a reward is in TRL's style


@dataclass(frozen=True)
class PackedRows:
    """Prompt rows end to end. Row i spans `offsets[i]:offsets[i + 1]`: a `PromptRow`'s parts, as JSON."""

    content: NDArray[np.uint8]
    offsets: NDArray[np.int64]

    def __getitem__(self, index: int) -> bytes:
        return take(self.content, self.offsets[index], self.offsets[index + 1]).tobytes()


# A file's name, and what its rows are numbered by.
OriginFile = tuple[str, Literal["line", "row"]]


@dataclass(frozen=True)
class Origins:
    """The row that each example was made of, as three numbers: its index in `files`, its number, and any line or 0."""

    files: list[OriginFile]
    numbers: NDArray[np.int64]

    def between(self, low: int, high: int) -> NDArray[np.int64]:
        return take(self.numbers, 3 * low, 3 * high).reshape(-1, 3)

    def __getitem__(self, index: int) -> Place:
        file, number, line = self.between(index, index + 1)[0].tolist()
        name, unit = self.files[file]
        return Place(name, number, unit, line or None)


class Summary(NamedTuple):
    """What takes a pass over every token to learn."""

    fingerprint: str  # SHA-256 of input_ids, labels, offsets, and any prompts and their columns. Run folders record it
    trained_tokens: int
    distinct_ids: NDArray[np.int64]  # of input_ids, in order
    hashes: NDArray[np.uint64]  # of each example's tokens, whatever its labels
    column_names: frozenset[str] = frozenset()  # those that any prompt's row has
    trained_by_source: tuple[int, ...] = ()


@dataclass(frozen=True)
class Examples:
    """A data set's examples. Example i spans `offsets[i]:offsets[i + 1]`.

    Each has at least one trained token, except that a prompt has none. Pair i is examples 2i (chosen) and 2i + 1.

    `input_ids` and `labels` may be read-only maps of a file that is larger than memory. Go by `summary` or an index.
    """

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    offsets: NDArray[np.int64]
    cached_summary: Summary | None = None
    rows: PackedRows | None = None  # of prompts
    origins: Origins | None = None
    source_sizes: tuple[int, ...] = ()  # how many examples each entry of data.path gave. They lie in that order

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @cached_property
    def summary(self) -> Summary:
        return self.cached_summary or self._summarize()

    @property
    def hashes(self) -> NDArray[np.uint64]:
        return self.summary.hashes

    def _hash_each(self) -> NDArray[np.uint64]:
        hashes = np.empty(len(self), dtype=np.uint64)
        for low, high in self.blocks():
            offsets = self.offsets[low : high + 1]
            tokens = take(self.input_ids, offsets[0], offsets[-1]).data
            spans = pairwise((offsets - offsets[0]).tolist())
            hashes[low:high] = [xxhash.xxh3_64_intdigest(tokens[start:stop]) for start, stop in spans]
        return hashes

    def blocks(self) -> list[tuple[int, int]]:
        """Ranges of examples whose tokens take little memory."""
        cuts = np.searchsorted(self.offsets, np.arange(0, self.offsets[-1], BLOCK_ITEMS))
        return list(pairwise([*cuts.tolist(), len(self)]))

    def source_spans(self) -> list[tuple[int, int]]:
        """The range of each source's examples."""
        return list(pairwise(accumulate(self.source_sizes, initial=0)))

    def place(self, index: int) -> str:
        """Where the example's row stands, such as "rows.jsonl, line 7"."""
        return f"example {index + 1:,}" if self.origins is None else str(self.origins[index])

    def prompt_row(self, index: int) -> PromptRow:
        assert self.rows is not None, "only prompts keep their rows"
        return PromptRow(self.place(index), *json.loads(self.rows[index]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start = self.offsets[index]
        stop = self.offsets[index + 1]
        return Example(take(self.input_ids, start, stop), take(self.labels, start, stop))

    def _summarize(self) -> Summary:
        digest = hashlib.sha256()
        seen = np.zeros(0, dtype=np.int64)
        for ids in blocks(self.input_ids):
            digest.update(ids.data)
            seen = np.union1d(seen, np.flatnonzero(np.bincount(ids)))
        trained = 0
        sources = [self.offsets[[low, high]] for low, high in self.source_spans()]
        by_source = [0] * len(sources)
        start = 0
        for labels in blocks(self.labels):
            digest.update(labels.data)
            low, high = np.searchsorted(self.offsets, [start, start + len(labels)])
            is_trained = labels != UNTRAINED
            is_trained[self.offsets[low:high] - start] = False
            trained += int(np.count_nonzero(is_trained))
            for source, span in enumerate(sources):
                first, last = np.maximum(span - start, 0)
                by_source[source] += int(np.count_nonzero(is_trained[first:last]))
            start += len(labels)
        digest.update(self.offsets.data)
        names: set[str] = set()
        if self.rows is not None:
            for index in range(len(self)):
                digest.update(self.rows[index])
                names.update(json.loads(self.rows[index])[1])
        return Summary(digest.hexdigest(), trained, seen, self._hash_each(), frozenset(names), tuple(by_source))
