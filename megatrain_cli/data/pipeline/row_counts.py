"""The account of the rows that were dropped, cut or doubted."""

import os
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import PurePath

from megatrain_cli.data.encoders.truncation import BAD, SPLIT, THINNED, TRUNCATED, LengthLimits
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
        """Files are named from `folder`, or not at all without one."""
        parts = []
        for (file, unit), places in groupby(sorted(self.first), lambda place: (place.file, place.unit)):
            numbers = [str(place.number) for place in places]
            name = "" if folder is None else f"{PurePath(file).relative_to(folder)}, "
            parts.append(f"{name}{unit}{'s' * (len(numbers) > 1)} {', '.join(numbers)}")
        more = f" and {self.count - len(self.first):,} more" if self.count > len(self.first) else ""
        return "; ".join(parts) + more


@dataclass
class RowCounts:
    files: set[str] = field(default_factory=set)
    read: int = 0
    split: int = 0
    pieces: int = 0
    truncated: CountedRows = field(default_factory=CountedRows)
    thinned: CountedRows = field(default_factory=CountedRows)  # made several examples, of which some were dropped
    empty: CountedRows = field(default_factory=CountedRows)
    dropped: dict[str, CountedRows] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def count(self, place: Place, status: str | None, examples: int, has_empty_answer: bool) -> None:
        """A row is counted once, however many examples it made."""
        if status == SPLIT:
            self.split += 1
            self.pieces += examples
        elif status in (TRUNCATED, THINNED):
            (self.truncated if status == TRUNCATED else self.thinned).add(place)
        elif status is not None:
            self._drop(place, status)
        if examples and has_empty_answer:
            self.empty.add(place)

    def _drop(self, place: Place, reason: str) -> None:
        self.dropped.setdefault(reason, CountedRows()).add(place)

    def skip(self, place: Place, problem: str) -> None:
        self._drop(place, BAD)
        if len(self.problems) < _PROBLEMS_QUOTED:
            self.problems.append(problem)

    def _reasons(self, limits: LengthLimits) -> list[str]:
        drops = [
            f"Dropped {counted(places.count, 'row')} {why.format(limit=limits.name)}: {self._name(places)}."
            for why, places in self.dropped.items()
        ]
        return drops + self.problems

    def _name(self, places: CountedRows) -> str:
        return places.describe(os.path.commonpath(list(self.files)) if len(self.files) > 1 else None)

    def notices(self, limits: LengthLimits, *, of_pairs: bool) -> list[Notice]:
        notices = [Notice(reason, warning=True) for reason in self._reasons(limits)]
        if self.empty.count:
            rows = counted(self.empty.count, "row")
            effect = "is scored by its terminator alone" if of_pairs else "teaches the model to say nothing"
            text = f"An empty answer in {rows} {effect}: {self._name(self.empty)}."
            notices.append(Notice(text, warning=True))
        limit = f"{limits.example:,} tokens ({limits.name})"
        if self.truncated.count:
            rows = counted(self.truncated.count, "row")
            notices.append(Notice(f"Truncated {rows} to {limit}: {self._name(self.truncated)}.", warning=True))
        if self.thinned.count:
            rows = counted(self.thinned.count, "row")
            notices.append(
                Notice(f"Left out answers of {rows} past {limit}: {self._name(self.thinned)}.", warning=True)
            )
        if self.split:
            documents = counted(self.split, "document")
            pieces = f"{self.pieces:,} pieces of at most {limits.piece:,} tokens (data.max_length)"
            notices.append(Notice(f"Split {documents} into {pieces}."))
        return notices
