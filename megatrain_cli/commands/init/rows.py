"""What a data set's first rows are like: their columns, and the objective that they are for."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from megatrain_cli.data.chat.turns import peek_turn
from megatrain_cli.data.formats.columns import ANSWER_KEYS, ANSWER_NAMES, Columns, Task, fold_name
from megatrain_cli.data.formats.detect import count_format_keys
from megatrain_cli.data.formats.layouts import RenamedRow
from megatrain_cli.data.formats.prompt import has_numeric_answer
from megatrain_cli.data.records import BadRowError, Record, Row, is_filled, list_keys
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.objective_specs import RowKind
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import as_sources

_ROWS_SAMPLED = 50
# What people call the columns, by our names.
_USUAL_NAMES = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "request", "user", "human", "input", "q"),
    "completion": ANSWER_NAMES,
    "chosen": ("chosen", "chosen_response", "preferred", "accepted", "good"),
    "rejected": ("rejected", "rejected_response", "dispreferred", "bad"),
    "messages": ("conversation", "chat", "dialog", "dialogue"),
    "text": ("content", "document", "body"),
}
_CONTEXT_NAMES = ("context", "passage", "input")
# With these, the question alone is not the prompt.
_CHOICES = ("choices", "options", "option_a", "b")
_HOW_TO_NAME = "To name them, add them to the command, as in data.columns.prompt=NAME data.columns.completion=NAME."


class RowLayout(NamedTuple):
    kind: RowKind
    columns: dict[str, str]  # for data.columns
    found: list[str]  # as the file names them
    rows: list[Row]  # the first ones, with our names


class _OpenColumns(Columns):
    """Lets a table's header be found by the usual names too, and remembers what the first row's columns are called."""

    found: list[str] | None = None

    def our_names(self, theirs: str) -> list[str]:
        return super().our_names(theirs) or [ours for ours, names in _USUAL_NAMES.items() if fold_name(theirs) in names]

    def rename(self, row: Row) -> Row:
        self.found = self.found or list(row)
        return super().rename(row)


def read_records(settings: DataSettings, task: Task = "examples") -> tuple[_OpenColumns, Iterator[Record]]:
    """The records of the first source, whatever its columns."""
    source = Source(as_sources(settings.path)[0], settings, lambda _: None, task)
    columns = _OpenColumns(source.columns.renamed, task, settings.ignore_columns)
    source.columns = columns
    return columns, source.records(lambda _: None, is_sample=True)


def sample_rows(settings: DataSettings, task: Task = "examples") -> tuple[list[str], list[Row]]:
    """The file's names for its columns, and its first rows."""
    columns, records = read_records(settings, task)
    sampled = list(islice(records, _ROWS_SAMPLED))
    rows = [record.row for record in sampled if not isinstance(record.row, BadRowError)]
    if not rows:
        raise InputError(f"{sampled[0].place}: {sampled[0].row}")
    return columns.found or list(rows[0]), rows


def find_layout(settings: DataSettings, kind: RowKind | None) -> RowLayout:
    """How to read the rows. `kind` is that of the objective, if the user has chosen one."""
    failures = []
    # Rows with a rejected answer could pass for examples, and examples for prompts.
    kinds: tuple[RowKind, ...] = ("pairs", "examples", "prompts") if kind is None else (kind,)
    for tried in kinds:
        try:
            found, rows = sample_rows(settings, tried)
        except InputError as error:
            if tried == (kind or "examples"):
                failures.append(str(error))
            continue
        guessed = _columns_for(tried, rows, is_chosen=kind is not None)
        if guessed is not None:
            spelt = {fold_name(name): name for name in found}
            columns = {ours: spelt.get(fold_name(key), key) for ours, key in guessed.items() if ours != key}
            renamed = [row | {ours: row.get(key) for ours, key in guessed.items()} for row in rows]
            return RowLayout(tried, columns, found, renamed)
        failures.append(f"It is not plain what to learn from rows that have {list_keys(dict.fromkeys(found, ''))}.")
    about_columns = next((text for text in failures if "columns" in text or "not plain" in text), None)
    raise InputError(f"{about_columns}\n{_HOW_TO_NAME}" if about_columns else failures[0])


def _columns_for(kind: RowKind, rows: list[Row], *, is_chosen: bool) -> dict[str, str] | None:
    """The renames with which the rows are of this kind, or None if they are not."""
    row = rows[0]
    usual = {ours: [key for key in row if fold_name(key) in names] for ours, names in _USUAL_NAMES.items()}
    contexts = [key for key in row if fold_name(key) in _CONTEXT_NAMES and usual["prompt"] != [key]]
    prompts = ["prompt"] if "prompt" in row else [key for key in usual["prompt"] if key not in contexts]
    has_choices = any(fold_name(key) in _CHOICES for key in row)
    if kind == "pairs":
        sides = {side: [side] if side in row else usual[side] for side in ANSWER_KEYS}
        if any(len(keys) != 1 for keys in sides.values()):
            return None
        needs_prompt = len(prompts) == 1 and not count_format_keys(set(row), "prompts") and "instruction" not in row
        return {side: keys[0] for side, keys in sides.items()} | ({"prompt": prompts[0]} if needs_prompt else {})
    if kind == "prompts":
        if not is_chosen and usual["completion"] and not _are_prompts_alone(rows):
            return None
        if count_format_keys(set(row), kind):
            return {}
        return {"prompt": prompts[0]} if len(prompts) == 1 and (is_chosen or len(row) == 1 or "answer" in row) else None
    if not is_chosen and _are_prompts_alone(rows):
        return None
    is_question = isinstance(row.get("prompt"), str) and isinstance(row.get("completion"), str)
    if is_question and len(contexts) == 1 and str(row[contexts[0]]).strip() not in row["prompt"]:
        names = row.their_names if isinstance(row, RenamedRow) else {}
        question = names.get("prompt", "prompt")
        return {"instruction": question, "input": contexts[0], "output": names.get("completion", "completion")}
    if count_format_keys(set(row), kind):
        return {}
    if len(prompts) == 1 and len(usual["completion"]) == 1 and len(contexts) <= 1 and not has_choices:
        if contexts:
            return {"instruction": prompts[0], "input": contexts[0], "output": usual["completion"][0]}
        return {"prompt": prompts[0], "completion": usual["completion"][0]}
    for ours, expected in (("messages", list | str), ("text", str)):
        if len(usual[ours]) == 1 and not prompts and isinstance(row[usual[ours][0]], expected):
            return {ours: usual[ours][0]}
    return None


def _are_prompts_alone(rows: list[Row]) -> bool:
    """Whether they are chats that end unanswered, or have the `prompt` and numeric `answer` that rewards read."""
    last_turns = [peek_turn(row.get("messages") or row.get("conversations"), -1) for row in rows]
    if all(turn is not None and turn.is_prompt for turn in last_turns):
        return True
    return "prompt" in rows[0] and "completion" not in rows[0] and all(map(has_numeric_answer, rows))


def needs_chat_template(layout: RowLayout, objective: str) -> bool:
    """Whether the rows are chats, or questions that are best asked in one."""
    row = layout.rows[0]
    if "input_ids" in row:
        return False
    holds_messages = any(isinstance(row.get(key), list) for key in ("prompt", "completion", *ANSWER_KEYS))
    if holds_messages or any(is_filled(row.get(key)) for key in ("messages", "conversations", "system", "tools")):
        return True
    if objective != "sft" or not ({"instruction", "output"} <= row.keys() or {"prompt", "completion"} <= row.keys()):
        return False
    # A completion that opens with a space goes on from its prompt, and is no answer to it.
    return not all(str(row.get("completion")).startswith((" ", "\n")) for row in layout.rows)
