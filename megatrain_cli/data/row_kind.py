"""Whether the data's rows have answers or are prompts alone, for an objective that takes either."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Literal

from megatrain_cli.data.chat.turns import peek_turn
from megatrain_cli.data.formats.columns import ANSWER_NAMES, fold_name
from megatrain_cli.data.formats.detect import count_format_keys
from megatrain_cli.data.formats.prompt import has_numeric_answer
from megatrain_cli.data.records import BadRowError, Place, Row, is_filled, labelled, shorten
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.errors import InputError, MegatrainError
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.schema import KEYS, DataSettings, Recipe
from megatrain_cli.recipe.sources import as_sources
from megatrain_cli.recipe.validate import conflicts_with_rows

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
    values = {f"data.{name}": value for name, value in vars(recipe.data).items()} | {"objective.rows": kind}
    for _, conflict in conflicts_with_rows(objective.name, values):
        raise InputError(f"The first rows of data.path are {kind}. {conflict}")
    report(Notice(f"{_WHAT_IS_LEARNT[kind]} (objective.rows={kind})."))
    for name in ("max_new_tokens", "temperature"):
        if kind == "examples" and getattr(objective, name) != KEYS[f"objective.{name}"].default:
            report(Notice(f"objective.{name} does nothing, since the student samples nothing.", warning=True))
    return replace(recipe, objective=replace(objective, rows=kind))


def _find_kind(settings: DataSettings) -> Literal["examples", "prompts"]:
    """By most of the first source's first rows."""
    entries = as_sources(settings.path)
    first = Source(entries[0], settings, lambda _: None, "examples")
    if first.format not in ("auto", "prompt"):
        return "examples"
    as_prompts = [Source(entry, settings, lambda _: None, "prompts") for entry in entries]
    if first.format == "auto":
        # A table is read only if its header has the columns of the kind that is asked for.
        rows = _first_rows(first) or _first_rows(as_prompts[0])
        if 2 * sum(map(_is_prompt_alone, rows)) <= len(rows):
            return "examples"
    for source in as_prompts:
        if source.format == "auto":
            _refuse_answers(source)
    return "prompts"


def _rows_of(source: Source, most: int | None = None) -> Iterator[tuple[Place, Row]]:
    if not all(path.is_file() for path in source.files):
        raise InputError(
            f"{source.path} can be read only once, so its rows cannot be looked at first. Set objective.rows to "
            "examples or prompts."
        )
    with suppress(MegatrainError):  # tokenizing reports the data's faults, in their order
        for place, row, _ in islice(source.records(lambda _: None, is_sample=True), most):
            if not isinstance(row, BadRowError):
                yield place, row


def _first_rows(source: Source) -> list[Row]:
    return [row for _, row in _rows_of(source, _ROWS_SAMPLED)]


def _is_prompt_alone(row: Row) -> bool:
    last_turn = peek_turn(row.get("messages") or row.get("conversations"), -1)
    if last_turn is not None:
        return last_turn.is_prompt
    filled = {key for key, value in row.items() if is_filled(value)}
    return "prompt" in filled and not count_format_keys(filled)


def _refuse_answers(source: Source) -> None:
    """A prompt may have any other column, so the reader of prompts would pass over an answer without a word."""
    for place, row in _rows_of(source):
        for key, value in row.items():
            name = fold_name(key)
            if name in ("messages", "conversations"):  # where they are the prompt itself, that reader refuses them
                last_turn = peek_turn(value, -1)
                is_answer = is_filled(row.get("prompt")) and last_turn is not None and not last_turn.is_prompt
            else:
                is_answer = name in ANSWER_NAMES and not (key == "answer" and has_numeric_answer(row))
            if is_answer and is_filled(value) and name not in source.columns.ignored:
                raise InputError(
                    f"{place}: `{shorten(key)}` may be an answer, and the first rows of data.path read as prompts "
                    "alone. To have the student sample its own answers, set objective.rows=prompts. To train on those "
                    "given, every row needs one, in a column that data.columns.completion names."
                )
