"""Whether the data's rows have answers or are prompts alone, for an objective that takes either."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Literal

from megatrain_cli.data.chat.turns import peek_turn
from megatrain_cli.data.formats.detect import count_format_keys
from megatrain_cli.data.records import BadRowError, Row, is_filled, labelled
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.errors import InputError, MegatrainError
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.schema import KEYS, DataSettings, Recipe
from megatrain_cli.recipe.sources import as_sources

_ROWS_SAMPLED = 50
_WHAT_IS_LEARNT = {
    "examples": "The rows have answers, so the loss is KL(teacher ‖ student) on their trained tokens",
    "prompts": "The rows are prompts, so the student samples, and the loss is KL(student ‖ teacher) on its completions",
}


def with_row_kind(recipe: Recipe, report: Report) -> Recipe:
    """The recipe, with objective.rows settled where the objective reads it."""
    objective = recipe.objective
    if "rows" not in objective.spec.keys:
        return recipe
    with labelled("data.path"):
        kind = _find_kind(recipe.data) if objective.rows == "auto" else objective.rows
    if kind == "prompts" and recipe.data.train_on == "all":
        raise InputError("data.train_on=all trains prompts, which the student only answers here. Remove it.")
    report(Notice(f"{_WHAT_IS_LEARNT[kind]} (objective.rows={kind})."))
    for name in ("max_new_tokens", "temperature"):
        if kind == "examples" and getattr(objective, name) != KEYS[f"objective.{name}"].default:
            report(Notice(f"objective.{name} does nothing, since the student samples nothing.", warning=True))
    return replace(recipe, objective=replace(objective, rows=kind))


def _find_kind(settings: DataSettings) -> Literal["examples", "prompts"]:
    """By most of the first source's first rows. A row of the other kind is refused as it is read."""
    entry = as_sources(settings.path)[0]
    source = Source(entry, settings, lambda _: None, "examples")
    if source.format != "auto":
        return "prompts" if source.format == "prompt" else "examples"
    if not all(path.is_file() for path in source.files):
        raise InputError(
            f"{source.path} can be read only once, so its rows cannot be looked at first. Set objective.rows to "
            "examples or prompts."
        )
    # A table is read only if its header has the columns of the kind that is asked for.
    rows = _first_rows(source) or _first_rows(Source(entry, settings, lambda _: None, "prompts"))
    return "prompts" if 2 * sum(map(_is_prompt_alone, rows)) > len(rows) else "examples"


def _first_rows(source: Source) -> list[Row]:
    rows = []
    with suppress(MegatrainError):  # tokenizing reports the data's faults, in their order
        for record in islice(source.records(lambda _: None, is_sample=True), _ROWS_SAMPLED):
            if not isinstance(record.row, BadRowError):
                rows.append(record.row)
    return rows


def _is_prompt_alone(row: Row) -> bool:
    last_turn = peek_turn(row.get("messages") or row.get("conversations"), -1)
    if last_turn is not None:
        return last_turn.is_prompt
    filled = {key for key, value in row.items() if is_filled(value)}
    return "prompt" in filled and not count_format_keys(filled)
