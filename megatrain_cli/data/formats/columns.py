"""The columns that each task reads, and a row's columns under those names."""

import re
from functools import lru_cache
from typing import Literal

from megatrain_cli.data.row_errors import BadRowError, Row, shorten
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.objective_specs import OBJECTIVES, RowKind

# The kind of row that the objective trains on, or prompts that are only to be answered.
Task = Literal[RowKind, "generate"]

PROMPT_TASKS = ("prompts", "generate")
CHAT_KEYS = ("system", "tools", "functions")  # `functions` is the older name for `tools`
ANSWER_KEYS = ("chosen", "rejected")
# Of each, the first that a row fills holds its prompt.
PAIR_PROMPT_KEYS = ("prompt", "messages", "conversations", "instruction")
PROMPT_KEYS = ("prompt", "messages", "conversations", "input_ids")

# Any other column keeps its name as it is spelt, which a reward function goes by.
KNOWN_COLUMNS: dict[Task, tuple[str, ...]] = {
    "examples": (
        *("messages", "conversations", "system", "tools", "instruction", "input", "output", "history"),
        *("prompt", "completion", "text", "input_ids", "labels", "attention_mask", "functions"),
    ),
    "pairs": (*PAIR_PROMPT_KEYS, *ANSWER_KEYS, *CHAT_KEYS, "input", "history"),
    "prompts": (*PROMPT_KEYS, *CHAT_KEYS, "answer"),
    "generate": (*PROMPT_KEYS, *CHAT_KEYS),
}


def objectives_for(rows: RowKind) -> str:
    """The names of the objectives that train on this kind of row, for a message."""
    return " or ".join(name for name, spec in OBJECTIVES.items() if spec.rows == rows)


def required_columns(task: Task) -> str:
    """The sentences that tell the user which columns a row needs."""
    if task == "examples":
        return (
            "A row needs `messages`, `conversations`, `instruction` and `output`, `prompt` and `completion`, `text`, "
            "or `input_ids`. For other names, set data.columns, such as {prompt: question, completion: answer}. For "
            "pairs of answers or prompts alone, set objective.name."
        )
    if task == "pairs":
        return (
            f"With objective.name={objectives_for(task)}, a row needs `chosen` and `rejected`. For other names, set "
            "data.columns, such as {prompt: question, chosen: good, rejected: bad}."
        )
    needs = "a row needs `prompt`, `messages` that end with the user's turn, or `input_ids`."
    if task == "generate":
        return f"To be answered, {needs}"
    return (
        f"With objective.name={objectives_for(task)}, {needs} For other names, set data.columns, such as "
        "{prompt: question}."
    )


class Columns:
    """Gives a row's columns our names, by data.columns (`renamed`) and data.ignore_columns.

    Names match whatever their case, and the space around them. An exact match comes first.
    """

    def __init__(self, renamed: dict[str, str], task: Task = "examples", ignored: tuple[str, ...] = ()) -> None:
        self.renamed = renamed
        self.task = task
        self.ignored = frozenset(map(fold_name, ignored))
        self.ignored_and_seen: set[str] = set()
        # The rewards still get an ignored column, unless the prompt would be made of it.
        self._hidden = self.ignored & {*PROMPT_KEYS, *CHAT_KEYS} if task == "prompts" else self.ignored
        self._known = (*KNOWN_COLUMNS[task], *renamed)
        # A column that has been given a meaning no longer has that of its own name.
        taken = set(map(fold_name, renamed.values()))
        if both := taken & self.ignored:
            raise InputError(f"data.columns and data.ignore_columns both name `{shorten(min(both))}`. Keep one.")
        self._wanted = {name: name for name in self._known if name not in taken | self._hidden} | renamed
        self._cached_match = lru_cache(1000)(self._match)  # most rows have the keys of the row before

    def our_names(self, theirs: str) -> list[str]:
        return [ours for ours, wanted in self._wanted.items() if fold_name(wanted) == fold_name(theirs)]

    def rename(self, row: Row) -> Row:
        return {ours: row[theirs] for ours, theirs in self._cached_match(tuple(row)).items()}

    def _match(self, keys: tuple[str, ...]) -> dict[str, str]:
        self.ignored_and_seen |= self.ignored.intersection(map(fold_name, keys))
        keys = tuple(key for key in keys if fold_name(key) not in self._hidden)
        alike: dict[str, list[str]] = {}
        for key in keys:
            alike.setdefault(fold_name(key), []).append(key)
        found = {}
        for ours, wanted in self._wanted.items():
            matches = [wanted] if wanted in keys else alike.get(fold_name(wanted), [])
            if len(matches) > 1:
                advice = "Remove one." if self.task == "generate" else f"Choose one with data.columns.{ours}."
                raise BadRowError(
                    f"both `{shorten(matches[0])}` and `{shorten(matches[1])}` could be meant. {advice}", ours
                )
            if matches:
                found[ours] = matches[0]
        return found | {key: key for key in keys if key not in self._known and key not in found.values()}


def fold_name(name: str) -> str:
    """The form in which column names are compared."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())
