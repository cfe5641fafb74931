"""Tokenized examples, end to end in flat arrays."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.mapped import blocks, take
from megatrain_cli.data.records import Place

UNTRAINED = -100  # the label of a token that is masked out of the loss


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


@dataclass(frozen=True)
class PackedRows:
    """Prompt rows end to end. Row i spans `offsets[i]:offsets[i + 1]`: its prompt and its columns, as JSON."""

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
    column_names: frozenset[str] = frozenset()  # those that any prompt's row has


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

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @cached_property
    def summary(self) -> Summary:
        return self.cached_summary or self._summarize()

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
        start = 0
        for labels in blocks(self.labels):
            digest.update(labels.data)
            low, high = np.searchsorted(self.offsets, [start, start + len(labels)])
            is_trained = labels != UNTRAINED
            is_trained[self.offsets[low:high] - start] = False
            trained += int(np.count_nonzero(is_trained))
            start += len(labels)
        digest.update(self.offsets.data)
        names: set[str] = set()
        if self.rows is not None:
            for index in range(len(self)):
                digest.update(self.rows[index])
                names.update(json.loads(self.rows[index])[1])
        return Summary(digest.hexdigest(), trained, seen, frozenset(names))
