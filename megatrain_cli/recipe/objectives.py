"""The settings that do not go with the recipe's objective."""

from collections.abc import Iterator
from typing import Any

from megatrain_cli.recipe.keys import KEYS
from megatrain_cli.recipe.sources import Format, as_sources
from megatrain_cli.recipe.tree import Mistake, Node

_READ_BY = {
    "beta": ("dpo", "grpo"),
    **dict.fromkeys(("rewards", "group_size", "max_new_tokens", "temperature"), ("grpo",)),
}
_FORMATS: dict[str, tuple[Format, ...]] = {
    "sft": ("messages", "sharegpt", "alpaca", "prompt_completion", "text", "tokens"),
    "dpo": ("preference",),
    "grpo": ("prompt", "tokens"),
}


def blank_and_unread(settings: dict[str, Node]) -> set[str]:
    """Keys that are null under an objective that does not read them, which asks for nothing."""
    if "objective.name" not in settings:
        return set()
    name = settings["objective.name"].value
    unread = (f"objective.{key}" for key, readers in _READ_BY.items() if name not in readers)
    return {key for key in unread if settings[key].value is None}


def objective_mistakes(values: dict[str, dict[str, Any]], settings: dict[str, Node]) -> list[Mistake]:
    # A value that could not be read is None or missing, and is listed as a mistake already.
    if (name := values["objective"].get("name")) is None:
        return []
    found = [*_of_objective(name, values["objective"]), *_of_data(name, values["data"])]
    return [Mistake(settings[key].place, text) for key, text in found]


def _of_objective(name: str, objective: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for own, readers in _READ_BY.items():
        key = f"objective.{own}"
        if name not in readers and objective.get(own) not in (None, KEYS[key].default):
            fix = f"Remove it, or set objective.name to {' or '.join(readers)}."
            yield key, f"{key} does nothing while objective.name is {name}. {fix}"
    if name == "dpo" and objective.get("beta") == 0:
        yield "objective.beta", "objective.beta must be above 0 for dpo, or nothing is learnt. The default is 0.1."
    if name == "grpo" and objective.get("rewards") == ():
        yield "objective.name", f"grpo needs a reward. Set objective.rewards to {KEYS['objective.rewards'].expected}."


def _of_data(name: str, data: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if name != "sft" and data.get("train_on") == "all":
        yield "data.train_on", f"data.train_on=all trains prompts, which objective.name={name} never does. Remove it."
    formats = [("data.format", data.get("format"))]
    for key in ("path", "eval_path"):
        formats += [(f"data.{key}", source.format) for source in as_sources(data.get(key) or ())]
    for key, given in dict.fromkeys(formats):
        if given not in (None, "auto", *_FORMATS[name]):
            suited = " or ".join(other for other, own in _FORMATS.items() if given in own)
            what = f"data.format is {given}" if key == "data.format" else f"{key} has the format {given}"
            fix = f"Set objective.name to {suited}, or the format to one of auto, {', '.join(_FORMATS[name])}."
            yield key, f"{what}, which objective.name={name} does not read. {fix}"
