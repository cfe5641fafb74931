"""How an objective's metrics are shown, in the live view, the plain lines and the report alike.

A metric's name decides, so a new objective needs nothing here. `NAME` is a headline, with a sparkline and a panel.
`eval_NAME` is the same on the held-out rows, `NAME/PART` is one part of it, and `NAME_seconds` a part of the step.
"""

from collections.abc import Iterable

from megatrain_cli.events import MetricsLine, StepFinished, TrainingStarted
from megatrain_cli.recipe.objective_specs import OBJECTIVES
from megatrain_cli.ui.figures import format_loss, format_number
from megatrain_cli.ui.text import single_line

EVAL = "eval_"
SECONDS = "_seconds"
SHARES = ("accuracy", "equal_groups", "cut_off")  # shown as percentages
_DETAILS = ("completion_tokens", "reward_std", "kl")  # shown among other figures, with no sparkline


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
