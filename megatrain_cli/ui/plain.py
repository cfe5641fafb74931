"""The display for a log file or a pipe: whole lines, with no escapes."""

import threading
from collections.abc import Callable
from itertools import chain
from typing import TextIO

from megatrain_cli.events import Event, Notice, Progress, StepFinished, TrainingEnded, TrainingStarted
from megatrain_cli.quantities import counted
from megatrain_cli.ui import figures, results
from megatrain_cli.ui.progress import Task, Training, track
from megatrain_cli.ui.text import printable, single_line

_PROGRESS_EVERY_SECONDS = 10.0
_WORTH_A_SUMMARY_SECONDS = 3.0


class PlainDisplay:
    """Writes a line for each step and notice, and now and then for a long task."""

    def __init__(self, stream: TextIO, clock: Callable[[], float]) -> None:
        self._stream = stream
        self._clock = clock
        # Re-entrant, because a signal handler may report while its thread is already doing so.
        self._lock = threading.RLock()
        self._tasks: dict[str, Task] = {}
        self._mentioned_at: dict[str, float] = {}
        self._training: Training | None = None

    def report(self, event: Event) -> None:
        with self._lock:
            line = self._line(event, self._clock())
            if line is not None and not self._stream.closed:  # a reward may close it
                print(f"{line}\n", end="", file=self._stream, flush=True)

    def _line(self, event: Event, now: float) -> str | None:
        match event:
            case Notice():
                return f"{'warning: ' if event.warning else ''}{printable(event.text)}"
            case Progress(unit="tokens") if self._training:
                return None  # every step samples, and its own line says for how long
            case Progress():
                return self._progress_line(track(self._tasks, event, now), now)
            case TrainingStarted():
                self._training = Training(event, now)
                return _opening_line(event)
            case StepFinished() if self._training:
                self._training.record(event, now)
                return _step_line(self._training.run, event, self._training.seconds_left(now))
            case TrainingEnded() if self._training:
                training = self._training
                self._training = None
                steps = counted(training.steps_done - training.run.steps_done, "step")
                return f"Trained {steps} in {figures.format_duration(now - training.started_at)}"
        return None

    def _progress_line(self, task: Task, now: float) -> str | None:
        if task.finished:
            self._mentioned_at.pop(task.name, None)
            return task.summary(now) if now - task.started_at >= _WORTH_A_SUMMARY_SECONDS else None
        if now - self._mentioned_at.get(task.name, task.started_at) < _PROGRESS_EVERY_SECONDS:
            return None
        self._mentioned_at[task.name] = now
        return f"{task.name}: {', '.join(task.describe(now))}"


def _opening_line(run: TrainingStarted) -> str:
    parts = [*figures.describe_setup(run), counted(run.total_steps, "step")]
    if run.steps_done:
        parts.append(f"resuming after step {run.steps_done:,}")
    return f"Training {single_line(run.model)}: {', '.join(parts)}"


def _step_line(run: TrainingStarted, step: StepFinished, seconds_left: float | None) -> str:
    number = f"step {step.step}/{run.total_steps}"
    evaluation = results.describe_metrics(results.evaluated(run, step), "eval ")
    if step.skipped:
        return " | ".join([number, "skipped", *evaluation])
    parts = [
        number,
        *results.describe_metrics(results.headlines(run, step)),
        *evaluation,
        *chain.from_iterable(results.describe_details(step).values()),
        *results.describe_policy(run, step),
        *figures.describe_update(step),
        *figures.describe_speed(step),
        *results.describe_phases(step),
    ]
    if step.h2d_gb_per_s is not None:
        parts.append(f"PCIe up {figures.format_transfer(step.h2d_gb_per_s, run.link_h2d_gb_per_s)}")
    if step.d2h_gb_per_s is not None:
        parts.append(f"PCIe down {figures.format_transfer(step.d2h_gb_per_s, run.link_d2h_gb_per_s)}")
    if step.device_peak_bytes is not None:
        parts.append(f"GPU {figures.format_memory(step.device_peak_bytes, run.device_budget_bytes)}")
    parts.append(f"host {figures.format_memory(step.host_peak_bytes, run.host_budget_bytes)}")
    if waits := figures.describe_waits(run, step):
        label, causes = waits
        parts.append(f"{label} {', '.join(causes)}")
    if seconds_left:
        parts.append(f"{figures.format_duration(seconds_left)} left")
    return " | ".join(parts)
