"""The account of the rows that were dropped, truncated or split."""

import os
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePath

from megatrain_cli.data.encoders.truncation import BAD, PARTLY_DROPPED, SPLIT, TRUNCATED, LengthLimits
from megatrain_cli.data.records import Place
from megatrain_cli.events import Notice
from megatrain_cli.quantities import counted

_LINES_NAMED = 10
_PROBLEMS_QUOTED = 3


@dataclass
class CountedRows:
    """A count of rows that remembers where the first few are."""

    count: int = 0
    first: list[Place] = field(default_factory=list)

    def add(self, place: Place) -> None:
        self.count += 1
        if len(self.first) < _LINES_NAMED:
            self.first.append(place)

    def describe(self, folder: str | None) -> str:
        """Where the first rows are. Files are named from `folder`, or not at all without one."""
        parts = []
        for (file, unit), places in groupby(sorted(self.first), lambda place: (place.file, place.unit)):
            numbers = [str(place.number) for place in places]
            name = "" if folder is None else f"{PurePath(file).relative_to(folder)}, "
            units = f"{unit}s" if len(numbers) > 1 else unit
            parts.append(f"{name}{units} {', '.join(numbers)}")
        more = f" and {self.count - len(self.first):,} more" if self.count > len(self.first) else ""
        return "; ".join(parts) + more


@dataclass
class RowCounts:
    """What became of a data set's rows. A row is counted once, however many examples it made."""

    files: set[str] = field(default_factory=set)
    read: int = 0
    pieces: int = 0  # of the documents that were split
    by_status: dict[str, CountedRows] = field(default_factory=dict)
    empty: CountedRows = field(default_factory=CountedRows)  # trained, with an empty answer
    problems: list[str] = field(default_factory=list)

    def count(self, place: Place, status: str | None, examples: int, has_empty_answer: bool) -> None:
        if status is not None:
            self.by_status.setdefault(status, CountedRows()).add(place)
        if status == SPLIT:
            self.pieces += examples
        if examples and has_empty_answer:
            self.empty.add(place)

    def skip(self, place: Place, problem: str) -> None:
        self.count(place, BAD, 0, False)
        if len(self.problems) < _PROBLEMS_QUOTED:
            self.problems.append(problem)

    def notices(self, limits: LengthLimits, *, of_pairs: bool) -> list[Notice]:
        folder = os.path.commonpath(list(self.files)) if len(self.files) > 1 else None

        def sentence(before: str, rows: CountedRows, after: str) -> str:
            return f"{before} {counted(rows.count, 'row')} {after}: {rows.describe(folder)}."

        dropped = {why: rows for why, rows in self.by_status.items() if why not in (SPLIT, TRUNCATED, PARTLY_DROPPED)}
        warnings = [sentence("Dropped", rows, why.format(limit=limits.name)) for why, rows in dropped.items()]
        warnings += self.problems
        if self.empty.count:
            warnings.append(sentence("An empty answer in", self.empty, empty_answer_effect(of_pairs=of_pairs)))
        limit = f"{limits.example:,} tokens ({limits.name})"
        if TRUNCATED in self.by_status:
            warnings.append(sentence("Truncated", self.by_status[TRUNCATED], f"to {limit}"))
        if PARTLY_DROPPED in self.by_status:
            warnings.append(sentence("Left out answers of", self.by_status[PARTLY_DROPPED], f"past {limit}"))
        notices = [Notice(text, warning=True) for text in warnings]
        if SPLIT in self.by_status:
            pieces = f"{self.pieces:,} pieces of at most {limits.piece:,} tokens (data.max_length)"
            notices.append(Notice(f"Split {counted(self.by_status[SPLIT].count, 'document')} into {pieces}."))
        return notices


def empty_answer_effect(*, of_pairs: bool) -> str:
    return "is scored by its terminator alone" if of_pairs else "teaches the model to say nothing"
