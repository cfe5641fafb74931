"""What a step achieved, in the terms of its objective, for the live view and the plain lines alike."""

from collections.abc import Callable

from megatrain_cli.events import StepFinished
from megatrain_cli.ui.figures import format_loss, format_number
from megatrain_cli.ui.text import single_line

EACH_REWARD = "reward/"


def _format_score(value: float) -> str:
    return f"{value:z.3f}" if abs(value) < 1000 else f"{value:.2e}"


def _format_share(value: float) -> str:
    return f"{value:.0%}"


# The figures that a user follows from step to step, in the order in which they are shown.
_HEADLINES: dict[str, tuple[str, Callable[[float], str]]] = {
    "reward": ("reward", _format_score),
    "equal_groups": ("equal groups", _format_share),
    "cut_off": ("cut off", _format_share),
    "loss": ("loss", format_loss),
    "accuracy": ("accuracy", _format_share),
    "margin": ("margin", _format_score),
}


def is_rewarded(step: StepFinished) -> bool:
    """Such a step's loss stays near zero however well the run goes, and its eval_loss is only minus a reward."""
    return "reward" in step.results


def headlines(step: StepFinished) -> dict[str, float]:
    values = step.results if is_rewarded(step) else step.results | {"loss": step.loss}
    return {field: values[field] for field in _HEADLINES if field in values}


def evaluated(step: StepFinished) -> dict[str, float]:
    """The headlines on the held-out rows. Empty on a step with no evaluation."""
    values = dict(step.results)
    if step.eval_loss is not None and "eval_reward" not in values:
        values["eval_loss"] = step.eval_loss
    return {field: values[f"eval_{field}"] for field in _HEADLINES if f"eval_{field}" in values}


def name_of(field: str) -> str:
    return _HEADLINES[field][0]


def format_headline(field: str, value: float) -> str:
    return _HEADLINES[field][1](value)


def describe_headlines(values: dict[str, float], prefix: str = "") -> list[str]:
    return [f"{prefix}{name_of(field)} {format_headline(field, value)}" for field, value in values.items()]


def describe_each_reward(step: StepFinished) -> list[str]:
    return [
        f"{single_line(field.removeprefix(EACH_REWARD))} {_format_score(value)}"
        for field, value in step.results.items()
        if field.startswith(EACH_REWARD)
    ]


def describe_completions(step: StepFinished) -> list[str]:
    parts = []
    if "completion_tokens" in step.results:
        parts.append(f"mean length {format_number(step.results['completion_tokens'])} tokens")
    if "reward_std" in step.results:
        parts.append(f"reward std {_format_score(step.results['reward_std'])}")
    return parts


def describe_policy(step: StepFinished) -> list[str]:
    """The loss, where it is no headline, and how far the model has moved from its start."""
    parts = [f"loss {format_loss(step.loss)}"] if is_rewarded(step) else []
    if "kl" in step.results:
        parts.append(f"KL {format_loss(step.results['kl'])}")
    return parts


def describe_phases(step: StepFinished) -> list[str]:
    return [
        f"{phase} {format_number(step.results[f'{phase}_seconds'])} s"
        for phase in ("sampling", "scoring", "update")
        if f"{phase}_seconds" in step.results
    ]
