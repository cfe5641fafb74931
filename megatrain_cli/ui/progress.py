"""What the display remembers of the training, and of tasks outside it, such as loading weights."""

import math
from array import array
from collections import defaultdict, deque
from statistics import fmean

import numpy as np

from megatrain_cli.events import Progress, StepFinished, TrainingStarted
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.scoreboard import Scoreboard
from megatrain_cli.ui.figures import evaluated, format_duration, format_memory, headlines, share
from megatrain_cli.ui.text import single_line

_RECENT_STEPS = 50


class Task:
    """A task under way: how far it is, and how fast it goes."""

    def __init__(self, progress: Progress, now: float) -> None:
        self.name = single_line(progress.task)
        self.latest = progress
        self.started_at = now
        self.mentioned_at = now  # in a log
        self._done_at_start = progress.done

    @property
    def finished(self) -> bool:
        return self.latest.done >= self.latest.total

    @property
    def is_counted(self) -> bool:
        return self.latest.unit != "time"

    def describe(self, now: float) -> list[str]:
        """The figures of a task under way, the most telling first."""
        if not self.is_counted:
            return [f"{format_duration(now - self.started_at)} so far"]
        done = self.latest.done
        total = self.latest.total
        in_bytes = self.latest.unit == "bytes"
        figures = [format_memory(done, total) if in_bytes else f"{done:,} of {counted(total, self.latest.unit[:-1])}"]
        rate = self._rate(now)
        if rate > 0:
            if in_bytes:
                figures.append(f"{format_bytes(rate)}/s")
            figures.append(f"{format_duration((total - done) / rate)} left")
        return figures

    def summary(self, now: float) -> str:
        took = format_duration(now - self.started_at)
        if not self.is_counted:
            return f"{self.name}: {took}"
        if self.latest.unit != "bytes":
            return f"{self.name}: {counted(self.latest.total, self.latest.unit[:-1])} in {took}"
        return f"{self.name}: {format_bytes(self.latest.total)} in {took} ({format_bytes(self._rate(now))}/s)"

    def _rate(self, now: float) -> float:
        return share(self.latest.done - self._done_at_start, now - self.started_at)


def track(tasks: dict[str, Task], progress: Progress, now: float) -> Task:
    """Brings `tasks`, the ones under way, up to date, and returns the one that moved."""
    task = tasks.get(progress.task) or tasks.setdefault(progress.task, Task(progress, now))
    task.latest = progress
    if task.finished:
        del tasks[progress.task]
    return task


class Training:
    """The steps so far: the latest figures, each headline's history, and the pace."""

    def __init__(self, run: TrainingStarted, now: float) -> None:
        self.run = run
        self.steps_done = run.steps_done
        self.latest: StepFinished | None = None  # that was not skipped
        self.history: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))
        self.evaluation: dict[str, float] = {}
        self.evaluated_step = 0
        self.scores = Scoreboard()
        self.sampling: Progress | None = None  # within the step under way
        self.started_at = now
        self._latest_at = now
        self._recent_seconds: deque[float] = deque(maxlen=math.ceil(_RECENT_STEPS / run.round_steps) * run.round_steps)

    def record(self, step: StepFinished, now: float) -> None:
        self.steps_done = step.step
        self._latest_at = now
        if evaluation := evaluated(self.run, step):
            self.evaluation = evaluation
            self.evaluated_step = step.step
        if step.skipped:
            return
        # The first step, after a resume too, includes compiling and says little about the rest.
        if self.latest is not None and math.isfinite(step.seconds):
            self._recent_seconds.append(step.seconds)
        for field, value in headlines(self.run, step).items():
            if math.isfinite(value):
                self.history[field].append(value)
        self.sampling = None
        self.latest = step

    def trend(self, field: str, most_points: int) -> list[float]:
        """A headline over the whole run, as the means of equal stretches."""
        values = np.array(self.history[field])
        stretches = np.array_split(values, min(most_points, len(values))) if len(values) else []
        return [float(stretch.mean()) for stretch in stretches]

    def seconds_left(self, now: float) -> float | None:
        if not self._recent_seconds:
            return None
        pace = fmean(self._recent_seconds)
        # A step that overruns does not shorten the ones after it.
        spent_on_this_step = min(now - self._latest_at, pace)
        return max(0.0, (self.run.total_steps - self.steps_done) * pace - spent_on_this_step)
