"""The lines of the live view, laid out for a terminal's width."""

from rich.cells import cell_len
from rich.text import Text

from megatrain_cli.events import Progress, StepFinished, TrainingStarted
from megatrain_cli.ui import figures, results
from megatrain_cli.ui.drawing import Pen
from megatrain_cli.ui.progress import Task, Training
from megatrain_cli.ui.text import single_line

_LABEL_WIDTH = 15
_WIDEST = 140
_TWO_GAUGES_A_LINE_FROM = 120
# Room is kept for figures at their longest, so that the bars hold still as the figures change.
_GAUGE_FIGURES_WIDTH = 24
_TASK_FIGURES_WIDTH = 45
_HEADLINE_WIDTH = 6
_SHORTEST_BAR = 6


def task_lines(tasks: list[Task], now: float, width: int, pen: Pen) -> list[Text]:
    width = min(width, _WIDEST)
    lines = [Text(pen.shortened(task.name, width // 3)) for task in tasks]
    name_width = max((line.cell_len for line in lines), default=0) + 2
    bar_width = width - name_width - _TASK_FIGURES_WIDTH - 2
    for task, line in zip(tasks, lines, strict=True):
        line.align("left", name_width)
        if bar_width >= _SHORTEST_BAR:
            line.append(pen.bar(figures.share(task.latest.done, task.latest.total), bar_width) + "  ")
        line.append(pen.listed(task.describe(now), width - line.cell_len))
    return lines


def training_lines(training: Training, now: float, width: int, pen: Pen, *, running: bool) -> list[Text]:
    width = min(width, _WIDEST)
    run = training.run
    step = training.latest
    lines = [Text(), _title(run, width, pen), _steps(training, width, pen), _time(training, now, width, pen, running)]
    if running and run.objective == "grpo":
        lines.append(_sampling(training.sampling, width, pen))
    if step is None:
        return lines
    room = width - _LABEL_WIDTH
    lines += [_headline(training, field, value, room, pen) for field, value in results.headlines(step).items()]
    for field, value in training.evaluation.items():
        reading = f"{results.format_headline(field, value)} at step {training.evaluated_step:,}"
        lines.append(_row(f"Eval {results.name_of(field)}", Text(reading)))
    for label, parts in (
        ("Each reward", [pen.writable(part) for part in results.describe_each_reward(step)]),
        ("Completions", results.describe_completions(step)),
        ("Update", figures.describe_update(step) + results.describe_policy(step)),
        ("Speed", figures.describe_speed(step)),
        ("Step time", results.describe_phases(step)),
    ):
        if parts:
            lines.append(_row(label, pen.listed(parts, room)))
    lines += _gauges(run, step, width, pen)
    if waits := figures.describe_waits(run, step):
        label, causes = waits
        lines.append(_row(label, pen.listed(causes, room, "green" if causes == [figures.NOTHING] else "yellow")))
    return lines


def _row(label: str, content: Text) -> Text:
    return Text.assemble((label.ljust(_LABEL_WIDTH), "dim"), content)


def _title(run: TrainingStarted, width: int, pen: Pen) -> Text:
    setup = pen.listed([pen.writable(part) for part in figures.describe_setup(run)], width * 2 // 3)
    name = pen.shortened(single_line(run.model), width - setup.cell_len - len(pen.separator))
    return Text.assemble((name, "bold"), (pen.separator, "dim"), setup)


def _steps(training: Training, width: int, pen: Pen) -> Text:
    done = training.steps_done
    total = training.run.total_steps
    count = Text.assemble((f"{done:,}", "bold"), f" of {total:,} ({figures.format_percent_done(done, total)})")
    figures_width = max(_GAUGE_FIGURES_WIDTH, len(f"{total:,} of {total:,} (100%)"))
    return _gauge("Steps", figures.share(done, total), count, width, pen, figures_width, "green")


def _time(training: Training, now: float, width: int, pen: Pen, running: bool) -> Text:
    parts = [f"{figures.format_duration(now - training.started_at)} elapsed"]
    if running and training.steps_done < training.run.total_steps:
        left = training.seconds_left(now)
        if left is None:
            parts.append(f"step {training.steps_done + 1:,} is running")
        else:
            parts.append(f"{figures.format_duration(left)} left")
    room = width - _LABEL_WIDTH
    if cell_len(pen.separator.join(parts)) > room:
        parts[0] = parts[0].removesuffix(" elapsed")
    return _row("Time", pen.listed(parts, room))


def _sampling(progress: Progress | None, width: int, pen: Pen) -> Text:
    """Keeps its row between steps, so that the view holds still."""
    if progress is None:
        return _gauge("Sampling", 0, Text(), width, pen)
    done = progress.done
    total = progress.total
    figures_width = max(_GAUGE_FIGURES_WIDTH, len(f"{total:,} of {total:,} tokens"))
    reading = Text(f"{done:,} of {total:,} tokens")
    return _gauge("Sampling", figures.share(done, total), reading, width, pen, figures_width)


def _headline(training: Training, field: str, value: float, room: int, pen: Pen) -> Text:
    label = results.name_of(field).capitalize()
    latest = Text(results.format_headline(field, value), "bold")
    # A narrow terminal has no column of figures to line up with.
    figures_width = _GAUGE_FIGURES_WIDTH if room >= 2 * _GAUGE_FIGURES_WIDTH else max(latest.cell_len, _HEADLINE_WIDTH)
    points = training.trends[field].points(max(room - figures_width - 2, 1))
    if len(points) < 2:
        return _row(label, latest)
    line = Text.assemble(pen.sparkline(points), "  ", latest)
    origin = f" (from {results.format_headline(field, training.first_values[field])})"
    if line.cell_len + len(origin) <= room:
        line.append(origin)
    return _row(label, line)


def _gauges(run: TrainingStarted, step: StepFinished, width: int, pen: Pen) -> list[Text]:
    paired = width >= _TWO_GAUGES_A_LINE_FROM
    each = width // 2 if paired else width
    links = [
        _gauge(label, figures.share(rate, link or 0), Text(figures.format_transfer(rate, link)), each, pen)
        for label, rate, link in (
            ("PCIe up", step.h2d_gb_per_s, run.link_h2d_gb_per_s),
            ("PCIe down", step.d2h_gb_per_s, run.link_d2h_gb_per_s),
        )
        if rate is not None
    ]
    memories = [
        _gauge(label, figures.share(used, budget or 0), Text(figures.format_memory(used, budget)), each, pen)
        for label, used, budget in (
            ("GPU memory", step.device_peak_bytes, run.device_budget_bytes),
            ("Host memory", step.host_peak_bytes, run.host_budget_bytes),
        )
        if used is not None
    ]
    if not paired or len(links) != len(memories):
        return links + memories
    return [link + " " * (each - link.cell_len) + memory for link, memory in zip(links, memories, strict=True)]


def _gauge(
    label: str,
    fraction: float,
    reading: Text,
    width: int,
    pen: Pen,
    figures_width: int = _GAUGE_FIGURES_WIDTH,
    style: str = "cyan",
) -> Text:
    bar_width = width - _LABEL_WIDTH - figures_width - 2
    if bar_width < _SHORTEST_BAR:
        return _row(label, reading)
    return _row(label, Text.assemble(pen.bar(fraction, bar_width, "red" if fraction > 1 else style), "  ", reading))
