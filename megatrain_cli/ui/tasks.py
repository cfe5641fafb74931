"""Tasks outside the training steps, such as loading weights: how far they are and how fast they go."""

from megatrain_cli.events import Progress
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.ui.figures import format_duration, format_memory, share
from megatrain_cli.ui.text import single_line


class Task:
    def __init__(self, progress: Progress, now: float) -> None:
        self.name = single_line(progress.task)
        self.latest = progress
        self.started_at = now
        self._done_at_start = progress.done

    @property
    def finished(self) -> bool:
        return self.latest.done >= self.latest.total

    def describe(self, now: float) -> list[str]:
        """The figures of a task under way, the most telling first."""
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
        if self.latest.unit != "bytes":
            return f"{self.name}: {counted(self.latest.total, self.latest.unit[:-1])} in {took}"
        return f"{self.name}: {format_bytes(self.latest.total)} in {took} ({format_bytes(self._rate(now))}/s)"

    def _rate(self, now: float) -> float:
        return share(self.latest.done - self._done_at_start, now - self.started_at)


def track(tasks: dict[str, Task], progress: Progress, now: float) -> Task:
    """Bring `tasks`, the ones under way, up to date, and return the one that moved."""
    task = tasks.get(progress.task) or tasks.setdefault(progress.task, Task(progress, now))
    task.latest = progress
    if task.finished:
        del tasks[progress.task]
    return task
