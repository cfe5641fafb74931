"""What the working code tells the display and the logs. All text is plain: it may quote the user's own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Literal

from megatrain_cli.scoreboard import INITIAL, NEW_HELD_OUT, Scoreboard

# A line of metrics.jsonl. Its fields are those of `StepFinished`, and whichever the objective adds.
MetricsLine = dict[str, float | dict[str, float] | None]


@dataclass(frozen=True)
class Notice:
    """A line for the user."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Progress:
    """How far a task outside the training steps has come. It is over when `done` reaches `total`.

    A task whose unit is `time` has nothing to count, and shows only how long it has taken.
    """

    task: str
    done: int
    total: int
    unit: Literal["bytes", "rows", "steps", "parts", "pairs", "tokens", "kernels", "layers", "time"] = "bytes"


@dataclass(frozen=True)
class TrainingStarted:
    """The first step is about to begin. The budgets and the link's rates are what its figures are shown against."""

    model: str
    device: str
    precision: str
    parameters: int
    total_steps: int
    steps_done: int
    device_budget_bytes: int | None
    host_budget_bytes: int
    link_h2d_gb_per_s: float | None
    link_d2h_gb_per_s: float | None
    objective: str  # a key of OBJECTIVES
    ranks: int = 1
    machines: int = 1
    round_steps: int = 1  # the first of so many steps samples for them all
    samples: bool = False


@dataclass(frozen=True)
class StepFinished:
    """One line of metrics.jsonl. What was not measured is None."""

    step: int
    loss: float
    grad_norm: float
    lr: float
    tokens: int
    trained_tokens: int
    seconds: float
    tokens_per_second: float
    tflops: float
    h2d_gb_per_s: float | None
    d2h_gb_per_s: float | None
    link_utilization: float | None
    device_peak_bytes: int | None
    host_peak_bytes: int
    # The part of `seconds` in which the device stood idle, by cause: optimizer, upload, download, data, ranks.
    wait_seconds: dict[str, float]
    eval_loss: float | None = None
    # What the objective adds, such as DPO's `accuracy` or GRPO's `reward`. ui/figures.py says how names are shown.
    results: dict[str, float] = field(default_factory=dict)
    skipped: bool = False  # by train.skip_steps. Then `loss` and `grad_norm` are NaN here, and null in the file
    initial: dict[str, float] = field(default_factory=dict)  # in the first step: the evaluation before it
    new_held_out: bool = False  # a resume has just changed those rows

    def fields(self) -> MetricsLine:
        """The step's line. Only a step with an evaluation has `eval_loss`, and each result is a field of its own."""
        line = {name: value for name, value in asdict(self).items() if value is not None or name != "eval_loss"}
        del line["results"], line["skipped"], line["initial"], line[NEW_HELD_OUT]
        if self.new_held_out:
            line[NEW_HELD_OUT] = True
        line |= {f"{INITIAL}{name}": value for name, value in self.initial.items()}
        if self.skipped:
            line |= {"loss": None, "grad_norm": None, "skipped": True}
        return {**line, **self.results}


@dataclass(frozen=True)
class Scored:
    """The evaluations so far. It follows TrainingStarted, and comes before each StepFinished that has a new one."""

    scores: Scoreboard


@dataclass(frozen=True)
class TrainingEnded:
    """The last step is done. Saving and export may follow."""


Event = Notice | Progress | TrainingStarted | Scored | StepFinished | TrainingEnded
Report = Callable[[Event], None]


def counter(report: Report, task: str, total: int) -> Callable[[int], None]:
    """Starts a task, and returns a function that takes each further number of bytes done."""
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report(Progress(task, done, total))

    advance(0)
    return advance


@contextmanager
def timed(report: Report, task: str) -> Iterator[None]:
    """Shows a task whose length is not known, for as long as it lasts."""
    report(Progress(task, 0, 1, "time"))
    try:
        yield
    finally:
        report(Progress(task, 1, 1, "time"))
