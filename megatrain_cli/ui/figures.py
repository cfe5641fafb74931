"""The words and numbers that the live view and the plain lines share."""

import math

from megatrain_cli.core.topology import Topology
from megatrain_cli.events import StepFinished, TrainingStarted
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.schema import ObjectiveSettings
from megatrain_cli.ui.text import single_line

NOTHING = "nothing"
_COUNT_UNITS = ((1e9, "B"), (1e6, "M"), (1e3, "K"))
_NEGLIGIBLE_WAIT = 0.02
_NEGLIGIBLE_CAUSE = 0.005


def format_number(value: float) -> str:
    """Two digits or more at any size: 10,923 and 5.1 and 0.08."""
    if abs(value) >= 1e9 or not math.isfinite(value):
        return f"{value:.3g}"
    if abs(value) >= 9.95:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 0.995 else f"{value:.2g}"


def format_loss(loss: float) -> str:
    return f"{loss:z.4f}" if loss == 0 or 0.001 <= abs(loss) < 1000 else f"{loss:.2e}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours:02}h {minutes:02}m"
    if hours:
        return f"{hours}h {minutes:02}m {seconds:02}s"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def share(part: float, whole: float) -> float:
    """`part / whole`, or 0 where that is not a number."""
    ratio = part / whole if whole > 0 else 0.0
    return ratio if math.isfinite(ratio) else 0.0


def format_memory(used: int, budget: int | None) -> str:
    if budget is None:
        return format_bytes(used)
    amount, unit = format_bytes(used).split()
    limit = format_bytes(budget)
    return f"{amount} of {limit}" if limit.endswith(f" {unit}") else f"{amount} {unit} of {limit}"


def format_transfer(gb_per_s: float, link_gb_per_s: float | None) -> str:
    if not link_gb_per_s:
        return f"{format_number(gb_per_s)} GB/s"
    return f"{format_number(gb_per_s)} of {format_number(link_gb_per_s)} GB/s ({share(gb_per_s, link_gb_per_s):.0%})"


def describe_setup(run: TrainingStarted) -> list[str]:
    """What is trained, and on what. The default objective and a single rank go without saying."""
    size, suffix = next((unit for unit in _COUNT_UNITS if run.parameters >= unit[0]), (1, ""))
    parts = [] if run.objective == ObjectiveSettings().name else [run.objective.upper()]
    parts += [f"{run.parameters / size:.3g}{suffix} parameters", single_line(f"{run.precision} on {run.device}")]
    if run.ranks > 1:
        parts.append(str(Topology(run.ranks // run.machines, run.machines)))
    return parts


def describe_update(step: StepFinished) -> list[str]:
    return [f"grad norm {step.grad_norm:.3g}", f"lr {step.lr:.2e}"]


def describe_speed(step: StepFinished) -> list[str]:
    return [
        f"{format_number(step.tokens_per_second)} tokens/s",
        f"{format_number(step.tflops)} TFLOPS",
        f"{format_number(step.seconds)} s/step",
    ]


def describe_waits(run: TrainingStarted, step: StepFinished) -> tuple[str, list[str]] | None:
    """Who waits, and each cause with its share of the step, largest first. None if that was not measured."""
    on_cpu = run.device == "cpu"
    if on_cpu and not step.wait_seconds:
        return None
    label = "CPU waits for" if on_cpu else "GPU waits for"
    shares = {cause: share(seconds, step.seconds) for cause, seconds in step.wait_seconds.items()}
    if sum(shares.values()) < _NEGLIGIBLE_WAIT:
        return label, [NOTHING]
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return label, [f"{single_line(cause)} {part:.0%}" for cause, part in ranked if part > _NEGLIGIBLE_CAUSE]
