"""The display for a terminal: lines that scroll away, above an area that is redrawn."""

import sys
import threading
from collections.abc import Callable

from rich.console import Console
from rich.live import Live
from rich.text import Text

from megatrain_cli.events import Event, Notice, Progress, StepFinished, TrainingEnded, TrainingStarted
from megatrain_cli.ui.drawing import block
from megatrain_cli.ui.progress import Task, Training, track
from megatrain_cli.ui.text import printable
from megatrain_cli.ui.view import task_lines, training_lines

_WORTH_SHOWING_SECONDS = 1.0


class LiveDisplay:
    """The live view. `report` only takes note and `draw` writes, so a stalled terminal does not stall training."""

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
                case StepFinished() if self._training:
                    self._training.record(event, now)
                    if event.skipped:
                        self._unprinted.append(Text(f"Step {event.step:,} is skipped."))
                case TrainingEnded() if self._training:
                    last_view = [*self._training_lines(now, running=False), Text()]
                    self._unprinted.append(block(last_view, self._console.encoding))
                    self._training = None

    def draw(self) -> None:
        with self._lock:
            now = self._clock()
            unprinted = self._unprinted
            self._unprinted = []
            area = self._task_lines(now) + self._training_lines(now, running=True)
        self._show(unprinted, area)

    def close(self) -> None:
        """Leaves whatever was under way on the screen, as ordinary lines."""
        with self._lock:
            self.report(TrainingEnded())
            unprinted = self._unprinted
            self._unprinted = []
            if unfinished := self._task_lines(self._clock()):
                unprinted.append(block(unfinished, self._console.encoding))
        self._show(unprinted, [])

    def _task_lines(self, now: float) -> list[Text]:
        # A copy, because a signal handler may add a task meanwhile.
        tasks = [task for task in list(self._tasks.values()) if now - task.started_at >= _WORTH_SHOWING_SECONDS]
        return task_lines(tasks, now, self._console.width)

    def _training_lines(self, now: float, *, running: bool) -> list[Text]:
        if self._training is None:
            return []
        return training_lines(self._training, now, self._console.width, running=running)

    def _show(self, unprinted: list[Text], area: list[Text]) -> None:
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
