"""The words and numbers that the live view, the plain lines and the report share, an objective's metrics among them.

A metric's name decides, so a new objective needs nothing here. `NAME` is a headline, with a sparkline and a panel.
`eval_NAME` is the same on the held-out rows, `NAME/PART` is one part of it, and `NAME_seconds` a part of the step.
"""

import math
from collections.abc import Iterable

from megatrain_cli.core.topology import Topology
from megatrain_cli.events import MetricsLine, StepFinished, TrainingStarted
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.objective_specs import OBJECTIVES
from megatrain_cli.recipe.schema import ObjectiveSettings
from megatrain_cli.scoreboard import EVAL, Scoreboard
from megatrain_cli.ui.text import single_line

NOTHING = "nothing"
_COUNT_UNITS = ((1e9, "B"), (1e6, "M"), (1e3, "K"))
_NEGLIGIBLE_WAIT = 0.02
_NEGLIGIBLE_CAUSE = 0.005
SECONDS = "_seconds"
SHARES = ("accuracy", "equal_groups", "cut_off", "clipped", "unscored")  # shown as percentages
_DETAILS = ("completion_tokens", "reward_std", "kl")  # shown among other figures, with no sparkline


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


def scalars_of(line: MetricsLine) -> dict[str, float]:
    """The numbers in a line of metrics.jsonl. Waits become `wait_seconds/optimizer` and so on, and true becomes 1."""
    scalars: dict[str, float] = {}
    for field, value in line.items():
        if isinstance(value, dict):
            scalars |= {f"{field}/{part}": number for part, number in value.items()}
        elif isinstance(value, int | float):
            scalars[field] = int(value) if isinstance(value, bool) else value
    return scalars


def _is_headline(field: str) -> bool:
    return not (field in _DETAILS or field.startswith(EVAL) or field.endswith(SECONDS) or "/" in field)


def _leads_with_loss(run: TrainingStarted) -> bool:
    """If not, the loss stays near zero however well the run goes, and eval_loss is only minus the headline."""
    return OBJECTIVES[run.objective].headline == "loss"


def headlines(run: TrainingStarted, step: StepFinished) -> dict[str, float]:
    """The figures that a user follows from step to step: the loss if it leads, then the objective's in its order."""
    loss = {"loss": step.loss} if _leads_with_loss(run) else {}
    return loss | {field: value for field, value in step.results.items() if _is_headline(field)}


def evaluated(run: TrainingStarted, step: StepFinished) -> dict[str, float]:
    """The figures on the held-out rows, without their prefix. Empty on a step with no evaluation."""
    loss = {"loss": step.eval_loss} if step.eval_loss is not None and _leads_with_loss(run) else {}
    return loss | {field.removeprefix(EVAL): value for field, value in step.results.items() if field.startswith(EVAL)}


def name_of(field: str) -> str:
    return field.replace("_", " ")


def format_metric(field: str, value: float) -> str:
    if field in SHARES:
        return f"{value:.0%}"
    if field in ("loss", "kl"):
        return format_loss(value)
    return f"{value:z.3f}" if abs(value) < 1000 else f"{value:.2e}"


def describe_metrics(values: dict[str, float], prefix: str = "") -> list[str]:
    return [f"{prefix}{name_of(field)} {format_metric(field, value)}" for field, value in values.items()]


def describe_best_and_start(scores: Scoreboard) -> list[str]:
    """What the latest evaluation is to be read against."""
    parts = []
    if (best := scores.best) is not None:
        when = f"step {best.step:,}" if best.step else "the start"
        parts.append(f"best {format_metric(best.headline, best.score)} at {when}")
    if (start := scores.start) is not None and start != best:
        parts.append(f"start {format_metric(start.headline, start.score)}")
    return parts


def describe_details(step: StepFinished) -> dict[str, list[str]]:
    """By a row's label: the parts of each metric that has some, and what the completions were like."""
    rows: dict[str, list[str]] = {}
    for field, value in step.results.items():
        whole, slash, part = field.partition("/")
        if slash:
            rows.setdefault(f"Each {name_of(whole)}", []).append(f"{single_line(part)} {format_metric(whole, value)}")
    rows["Completions"] = []
    if "completion_tokens" in step.results:
        rows["Completions"].append(f"mean length {format_number(step.results['completion_tokens'])} tokens")
    if "reward_std" in step.results:
        rows["Completions"] += describe_metrics({"reward_std": step.results["reward_std"]})
    return rows


def describe_policy(run: TrainingStarted, step: StepFinished) -> list[str]:
    """The loss, where it is no headline, and how far the model has moved from its start."""
    parts = [] if _leads_with_loss(run) else [f"loss {format_loss(step.loss)}"]
    if "kl" in step.results:
        parts.append(f"KL {format_loss(step.results['kl'])}")
    return parts


def phases_among(fields: Iterable[str]) -> list[str]:
    """Those that are parts of the step's time, in alphabetical order."""
    return sorted(field for field in fields if field.endswith(SECONDS) and "/" not in field)


def describe_phases(step: StepFinished) -> list[str]:
    seconds = {field.removesuffix(SECONDS): step.results[field] for field in phases_among(step.results)}
    return [f"{name_of(phase)} {format_number(value)} s" for phase, value in seconds.items()]
