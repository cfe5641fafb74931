"""The lines of the live view, laid out for a terminal's width."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from megatrain_cli.events import Progress, StepFinished, TrainingStarted
from megatrain_cli.ui import figures
from megatrain_cli.ui.progress import Task, Training
from megatrain_cli.ui.text import shortened, single_line

_LABEL_WIDTH = 15
_WIDEST = 140
_TWO_GAUGES_A_LINE_FROM = 120
# Room is kept for figures at their longest, so that the bars hold still as the figures change.
_GAUGE_FIGURES_WIDTH = 24
_TASK_FIGURES_WIDTH = 45
_HEADLINE_WIDTH = 6
_SHORTEST_BAR = 6
_SEPARATOR = " · "
_LEVELS = "▁▂▃▄▅▆▇█"
_AS_ASCII = str.maketrans(f"━─·…{_LEVELS}", "#-|~_.:-=+*#")


def task_lines(tasks: list[Task], now: float, width: int) -> list[Text]:
    width = min(width, _WIDEST)
    lines = [Text(shortened(task.name, width // 3)) for task in tasks]
    name_width = max((line.cell_len for line in lines), default=0) + 2
    bar_width = width - name_width - _TASK_FIGURES_WIDTH - 2
    for task, line in zip(tasks, lines, strict=True):
        line.align("left", name_width)
        if task.is_counted and bar_width >= _SHORTEST_BAR:
            line.append(_bar(figures.share(task.latest.done, task.latest.total), bar_width) + "  ")
        line.append(_listed(task.describe(now), width - line.cell_len))
    return lines


def training_lines(training: Training, now: float, width: int, *, running: bool) -> list[Text]:
    width = min(width, _WIDEST)
    run = training.run
    lines = [Text(), _title(run, width), _steps(training, width), _time(training, now, width, running)]
    if running and run.samples:
        lines.append(_sampling(training.sampling, width))
    room = width - _LABEL_WIDTH
    if (step := training.latest) is None:
        return lines + _evaluation(training, room)
    lines += [_headline(training, field, value, room) for field, value in figures.headlines(run, step).items()]
    lines += _evaluation(training, room)
    for label, parts in (
        *figures.describe_details(step).items(),
        ("Update", figures.describe_update(step) + figures.describe_policy(run, step)),
        ("Speed", figures.describe_speed(step)),
        ("Step time", figures.describe_phases(step)),
    ):
        if parts:
            lines.append(_row(label, _listed(parts, room)))
    lines += _gauges(run, step, width)
    if waits := figures.describe_waits(run, step):
        label, causes = waits
        lines.append(_row(label, _listed(causes, room, "green" if causes == [figures.NOTHING] else "yellow")))
    return lines


def _evaluation(training: Training, room: int) -> list[Text]:
    """The latest evaluation, with the best and the start beside its headline."""
    last = training.scores.last
    metrics = training.evaluation
    step = training.evaluated_step
    if last is not None and not metrics:  # it is from before this start's first step
        metrics = {last.headline: last.score}
        step = last.step
    lines = []
    for field, value in metrics.items():
        parts = [f"{figures.format_metric(field, value)} at {f'step {step:,}' if step else 'the start'}"]
        if last is not None and step and field == last.headline:
            parts += figures.describe_best_and_start(training.scores)
        lines.append(_row(f"Eval {figures.name_of(field)}", _listed(parts, room)))
    return lines


def _row(label: str, content: Text) -> Text:
    return Text.assemble((shortened(label, _LABEL_WIDTH - 1).ljust(_LABEL_WIDTH), "dim"), content)


def _title(run: TrainingStarted, width: int) -> Text:
    setup = _listed(figures.describe_setup(run), width * 2 // 3)
    name = shortened(single_line(run.model), width - setup.cell_len - len(_SEPARATOR))
    return Text.assemble((name, "bold"), (_SEPARATOR, "dim"), setup)


def _steps(training: Training, width: int) -> Text:
    done = training.steps_done
    total = training.run.total_steps
    percent = 100 * done // total if total else 100  # rounded down, so that 100% means finished
    count = Text.assemble((f"{done:,}", "bold"), f" of {total:,} ({percent}%)")
    return _gauge("Steps", figures.share(done, total), count, width, f"{total:,} of {total:,} (100%)", "green")


def _time(training: Training, now: float, width: int, running: bool) -> Text:
    parts = [f"{figures.format_duration(now - training.started_at)} elapsed"]
    if running and training.steps_done < training.run.total_steps:
        left = training.seconds_left(now)
        if left is None:
            parts.append(f"step {training.steps_done + 1:,} is running")
        else:
            parts.append(f"{figures.format_duration(left)} left")
    room = width - _LABEL_WIDTH
    if cell_len(_SEPARATOR.join(parts)) > room:
        parts[0] = parts[0].removesuffix(" elapsed")
    return _row("Time", _listed(parts, room))


def _sampling(progress: Progress | None, width: int) -> Text:
    """The bar of a step's sampling. It keeps its row between steps, so that the view holds still."""
    if progress is None:
        return _gauge("Sampling", 0, Text(), width)
    longest = f"{progress.total:,} of {progress.total:,} tokens"
    reading = Text(f"{progress.done:,} of {progress.total:,} tokens")
    return _gauge("Sampling", figures.share(progress.done, progress.total), reading, width, longest)


def _headline(training: Training, field: str, value: float, room: int) -> Text:
    label = figures.name_of(field).capitalize()
    latest = Text(figures.format_metric(field, value), "bold")
    # A narrow terminal has no column of figures to line up with.
    figures_width = _GAUGE_FIGURES_WIDTH if room >= 2 * _GAUGE_FIGURES_WIDTH else max(latest.cell_len, _HEADLINE_WIDTH)
    points = training.trend(field, max(room - figures_width - 2, 1))
    if len(points) < 2:
        return _row(label, latest)
    line = Text.assemble(_sparkline(points), "  ", latest)
    origin = f" (from {figures.format_metric(field, training.history[field][0])})"
    if line.cell_len + len(origin) <= room:
        line.append(origin)
    return _row(label, line)


def _gauges(run: TrainingStarted, step: StepFinished, width: int) -> list[Text]:
    paired = width >= _TWO_GAUGES_A_LINE_FROM
    column_width = width // 2 if paired else width
    links = [
        _gauge(label, figures.share(rate, link or 0), Text(figures.format_transfer(rate, link)), column_width)
        for label, rate, link in (
            ("PCIe up", step.h2d_gb_per_s, run.link_h2d_gb_per_s),
            ("PCIe down", step.d2h_gb_per_s, run.link_d2h_gb_per_s),
        )
        if rate is not None
    ]
    memories = [
        _gauge(label, figures.share(used, budget or 0), Text(figures.format_memory(used, budget)), column_width)
        for label, used, budget in (
            ("GPU memory", step.device_peak_bytes, run.device_budget_bytes),
            ("Host memory", step.host_peak_bytes, run.host_budget_bytes),
        )
        if used is not None
    ]
    if not paired or len(links) != len(memories):
        return links + memories
    return [link + " " * (column_width - link.cell_len) + memory for link, memory in zip(links, memories, strict=True)]


def _gauge(label: str, fraction: float, reading: Text, width: int, longest: str = "", style: str = "cyan") -> Text:
    """A row with a bar, which leaves room for the reading at its `longest`."""
    bar_width = width - _LABEL_WIDTH - max(_GAUGE_FIGURES_WIDTH, len(longest)) - 2
    if bar_width < _SHORTEST_BAR:
        return _row(label, reading)
    return _row(label, Text.assemble(_bar(fraction, bar_width, "red" if fraction > 1 else style), "  ", reading))


def _bar(fraction: float, width: int, style: str = "cyan") -> Text:
    cells = min(width, max(round(fraction * width), 1)) if fraction > 0 else 0
    return Text.assemble(("━" * cells, style), ("─" * (width - cells), "dim"))


def _sparkline(values: Sequence[float]) -> Text:
    low = min(values)
    high = max(values)
    top = len(_LEVELS) - 1
    heights = (round((value - low) / (high - low) * top) if high > low else top // 2 for value in values)
    return Text("".join(_LEVELS[height] for height in heights), "cyan")


def _listed(parts: Sequence[str], width: int, style: str = "") -> Text:
    """As many of the parts as fit, whole: half a number would mislead."""
    shown = list(parts)
    while len(shown) > 1 and cell_len(_SEPARATOR.join(shown)) > width:
        shown.pop()
    return Text(_SEPARATOR, "dim").join(Text(part, style) for part in shown)


def block(lines: list[Text], encoding: str) -> Text:
    """The lines as one text that never wraps, with a stand-in for each character that the encoding lacks."""
    text = Text("\n", no_wrap=True, overflow="crop").join(lines)
    if not encoding.startswith("utf"):
        text.plain = text.plain.translate(_AS_ASCII).encode(encoding, "replace").decode(encoding)
    return text
