"""The account of a file's rows: read = trained + dropped."""

from dataclasses import dataclass, field

from megatrain_cli.events import Notice
from megatrain_cli.quantities import counted

_LINES_NAMED = 10
_PROBLEMS_QUOTED = 3

BAD = "skipped as bad (data.bad_rows)"
NOTHING_TO_TRAIN = "with nothing to train"
TOO_LONG = "longer than data.max_length"
CUT_TO_NOTHING = "with nothing to train within data.max_length"


@dataclass
class Lines:
    """A count of rows that remembers where the first few are."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, line: int) -> None:
        self.count += 1
        if len(self.first) < _LINES_NAMED:
            self.first.append(line)

    def __str__(self) -> str:
        more = f" and {self.count - len(self.first):,} more" if self.count > len(self.first) else ""
        return f"{'line' if self.count == 1 else 'lines'} {', '.join(map(str, sorted(self.first)))}{more}"


@dataclass
class Tally:
    read: int = 0
    trained: int = 0
    split: int = 0
    pieces: int = 0
    truncated: Lines = field(default_factory=Lines)
    dropped: dict[str, Lines] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def drop(self, line: int, reason: str) -> None:
        self.dropped.setdefault(reason, Lines()).add(line)

    def skip(self, line: int, problem: str) -> None:
        self.drop(line, BAD)
        if len(self.problems) < _PROBLEMS_QUOTED:
            self.problems.append(problem)

    def reasons(self) -> list[str]:
        drops = [f"Dropped {counted(lines.count, 'row')} {why}: {lines}." for why, lines in self.dropped.items()]
        return drops + self.problems

    def notices(self, max_length: int) -> list[Notice]:
        dropped = sum(lines.count for lines in self.dropped.values())
        notices = [Notice(f"{counted(self.read, 'row')} read = {self.trained:,} trained + {dropped:,} dropped.")]
        notices += [Notice(reason, warning=True) for reason in self.reasons()]
        limit = f"{max_length:,} tokens (data.max_length)"
        if self.truncated.count:
            rows = counted(self.truncated.count, "row")
            notices.append(Notice(f"Truncated {rows} to {limit}: {self.truncated}.", warning=True))
        if self.split:
            documents = counted(self.split, "document")
            notices.append(Notice(f"Split {documents} into {self.pieces:,} pieces of at most {limit}."))
        return notices
