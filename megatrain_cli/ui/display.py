"""Shows a command's events on standard error: as a live view on a terminal, and as plain lines anywhere else."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from megatrain_cli.events import Event, Notice, Progress, Report, Scored, StepFinished, TrainingEnded, TrainingStarted
from megatrain_cli.quantities import counted
from megatrain_cli.ui import figures
from megatrain_cli.ui.progress import Task, Training, track
from megatrain_cli.ui.text import printable, single_line
from megatrain_cli.ui.view import block, task_lines, training_lines

# Drawing holds the GIL, which the thread that drives the GPU needs.
_REFRESH_SECONDS = 0.5
_REMINDER_SECONDS = 1.0
_WORTH_A_REMINDER_SECONDS = 5.0
_WORTH_SHOWING_SECONDS = 1.0
_PROGRESS_EVERY_SECONDS = 10.0
_WORTH_A_SUMMARY_SECONDS = 3.0


@contextmanager
def open_display() -> Iterator[Report]:
    """Yields a `Report` that any thread may call: a live view on a terminal, plain lines anywhere else."""
    if not sys.stderr.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        plain = PlainDisplay(sys.stderr, time.monotonic)
        with _repeating(plain.remind, _REMINDER_SECONDS, lambda: None):
            yield plain.report
        return

    console = Console(
        file=sys.stderr, force_terminal=True, force_interactive=True, markup=False, emoji=False, highlight=False
    )
    display = LiveDisplay(console, time.monotonic)
    with _repeating(display.draw, _REFRESH_SECONDS, display.close):
        yield display.report


@contextmanager
def _repeating(action: Callable[[], None], seconds: float, at_the_end: Callable[[], None]) -> Iterator[None]:
    """Does both in a thread of its own."""
    closing = threading.Event()

    def repeat() -> None:
        try:
            while not closing.wait(seconds):
                action()
        finally:
            at_the_end()

    thread = threading.Thread(target=repeat, name="display", daemon=True)
    thread.start()
    try:
        yield
    finally:
        closing.set()
        thread.join()


class LiveDisplay:
    """The display for a terminal: lines that scroll away, above an area that is redrawn.

    `report` only takes note and `draw` writes, so a stalled terminal does not stall training.
    """

    def __init__(self, console: Console, clock: Callable[[], float]) -> None:
        self._console = console
        self._clock = clock
        # Re-entrant, because a signal handler may report while its thread is already doing so.
        self._lock = threading.RLock()
        self._unprinted: list[Text] = []
        self._tasks: dict[str, Task] = {}
        self._training: Training | None = None
        self._live: Live | None = None
        self._on_screen: list[Text] = []

    def report(self, event: Event) -> None:
        with self._lock:
            now = self._clock()
            match event:
                case Notice():
                    label = ("warning: " if event.warning else "", "bold yellow")
                    self._unprinted.append(Text.assemble(label, printable(event.text)))
                case Progress(unit="tokens") if self._training:
                    self._training.sampling = event
                case Progress():
                    task = track(self._tasks, event, now)
                    if task.finished and now - task.started_at >= _WORTH_SHOWING_SECONDS:
                        self._unprinted.append(Text(task.summary(now)))
                case TrainingStarted():
                    self._training = Training(event, now)
                case Scored() if self._training:
                    self._training.scores = event.scores
                case StepFinished() if self._training:
                    self._training.record(event, now)
                    if event.skipped:
                        self._unprinted.append(Text(f"Step {event.step:,} is skipped."))
                case TrainingEnded() if self._training:
                    last_view = [*training_lines(self._training, now, self._console.width, running=False), Text()]
                    self._unprinted.append(block(last_view, self._console.encoding))
                    self._training = None

    def close(self) -> None:
        """Leaves whatever was under way on the screen, as ordinary lines."""
        with self._lock:
            self.report(TrainingEnded())
            if unfinished := self._task_lines(self._clock()):
                self._unprinted.append(block(unfinished, self._console.encoding))
            self._tasks.clear()
        self.draw()

    def _task_lines(self, now: float) -> list[Text]:
        # A copy, because a signal handler may add a task meanwhile.
        tasks = [task for task in list(self._tasks.values()) if now - task.started_at >= _WORTH_SHOWING_SECONDS]
        return task_lines(tasks, now, self._console.width)

    def draw(self) -> None:
        with self._lock:
            now = self._clock()
            unprinted = self._unprinted
            self._unprinted = []
            area = self._task_lines(now)
            if self._training:
                area += training_lines(self._training, now, self._console.width, running=True)
        if self._console.file.closed or (not unprinted and area == self._on_screen):  # a reward may close it
            return
        self._on_screen = area
        # Inside the block the console gathers its output into one write, which does not flicker.
        with self._console:
            # With nothing to redraw the terminal is given back, so that a library's own progress bar works.
            if self._live and not area:
                self._live.stop()
                self._live = None
            if unprinted:
                self._console.print(*unprinted, sep="\n", soft_wrap=True)
            if area:
                self._live = self._live or self._start_live()
                self._live.update(block(area, self._console.encoding), refresh=True)

    def _start_live(self) -> Live:
        # Stray prints are moved above the area, but output that is bound for a file or a pipe has to get there.
        on_terminal = not sys.stdout.closed and sys.stdout.isatty()
        live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=on_terminal)
        live.start()
        # A process that is killed outright, as for lack of memory, could not bring a hidden cursor back.
        self._console.show_cursor(True)
        return live


class PlainDisplay:
    """The display for a log file or a pipe: a line for each step and notice, and now and then for a long task."""

    def __init__(self, stream: TextIO, clock: Callable[[], float]) -> None:
        self._stream = stream
        self._clock = clock
        # Re-entrant, because a signal handler may report while its thread is already doing so.
        self._lock = threading.RLock()
        self._tasks: dict[str, Task] = {}
        self._training: Training | None = None

    def report(self, event: Event) -> None:
        with self._lock:
            self._print(self._line(event, self._clock()))

    def remind(self) -> None:
        """Mentions the tasks that have nothing to count, and so send no events while they last."""
        with self._lock:
            now = self._clock()
            for task in self._tasks.values():
                if not task.is_counted:
                    is_new = task.mentioned_at == task.started_at
                    silent_seconds = _WORTH_A_REMINDER_SECONDS if is_new else _PROGRESS_EVERY_SECONDS
                    self._print(_progress_line(task, now, silent_seconds))

    def _print(self, line: str | None) -> None:
        if line is not None and not self._stream.closed:  # a reward may close it
            print(f"{line}\n", end="", file=self._stream, flush=True)

    def _line(self, event: Event, now: float) -> str | None:
        match event:
            case Notice():
                return f"{'warning: ' if event.warning else ''}{printable(event.text)}"
            case Progress(unit="tokens") if self._training:
                return None  # every step samples, and its own line says for how long
            case Progress():
                return _progress_line(track(self._tasks, event, now), now, _PROGRESS_EVERY_SECONDS)
            case TrainingStarted():
                self._training = Training(event, now)
                return _opening_line(event)
            case Scored() if self._training:
                self._training.scores = event.scores
            case StepFinished() if self._training:
                self._training.record(event, now)
                return _step_line(self._training, event, self._training.seconds_left(now))
            case TrainingEnded() if self._training:
                training = self._training
                self._training = None
                steps = counted(training.steps_done - training.run.steps_done, "step")
                return f"Trained {steps} in {figures.format_duration(now - training.started_at)}"
        return None


def _progress_line(task: Task, now: float, silent_seconds: float) -> str | None:
    if task.finished:
        return task.summary(now) if now - task.started_at >= _WORTH_A_SUMMARY_SECONDS else None
    if now - task.mentioned_at < silent_seconds:
        return None
    task.mentioned_at = now
    return f"{task.name}: {', '.join(task.describe(now))}"


def _opening_line(run: TrainingStarted) -> str:
    parts = [*figures.describe_setup(run), counted(run.total_steps, "step")]
    if run.steps_done:
        parts.append(f"resuming after step {run.steps_done:,}")
    return f"Training {single_line(run.model)}: {', '.join(parts)}"


def _step_line(training: Training, step: StepFinished, seconds_left: float | None) -> str:
    run = training.run
    number = f"step {step.step}/{run.total_steps}"
    evaluation = figures.describe_metrics(figures.evaluated(run, step), "eval ")
    if evaluation:
        evaluation += figures.describe_best_and_start(training.scores)
    if step.skipped:
        return " | ".join([number, "skipped", *evaluation])
    parts = [
        number,
        *figures.describe_metrics(figures.headlines(run, step)),
        *evaluation,
        *chain.from_iterable(figures.describe_details(step).values()),
        *figures.describe_policy(run, step),
        *figures.describe_update(step),
        *figures.describe_speed(step),
        *figures.describe_phases(step),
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
