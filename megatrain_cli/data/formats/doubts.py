"""Data that looks like a mistake. It stops the run, unless data.allow says that it is meant."""

from dataclasses import dataclass

from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.recipe.sources import Suspicion


@dataclass(frozen=True, kw_only=True)
class Doubt(Notice):
    """A notice that only a `judging` report should be given."""

    kind: Suspicion
    ways_out: str

    def refusal(self) -> str:
        if self.kind == "unread_columns":  # naming the one column is safer than allowing them all
            return f"{self.text} {self.ways_out}"
        return f"{self.text} {self.ways_out} {how_to_allow(self.kind)}"


def how_to_allow(kind: Suspicion) -> str:
    return f"If it is meant, add {kind} to data.allow."


def judging(report: Report, allowed: tuple[Suspicion, ...]) -> Report:
    """Wraps `report`, so that a doubt becomes a warning if it is allowed, and otherwise an error."""

    def judge(event: Event) -> None:
        if not isinstance(event, Doubt):
            report(event)
        elif event.kind in allowed:
            report(Notice(event.text, warning=True))
        else:
            raise InputError(event.refusal())

    return judge
