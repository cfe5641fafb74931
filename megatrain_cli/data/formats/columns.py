"""The columns that each task reads, and a row's columns under those names, with JSON in their cells parsed."""

import json
import math
import re
from functools import lru_cache
from typing import Literal

from megatrain_cli.data.chat.tools import TOOL_KEYS
from megatrain_cli.data.readers.json_rows import parse_json
from megatrain_cli.data.records import BadRowError, Row, shorten
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.objective_specs import RowKind, setting_for
from megatrain_cli.recipe.sources import EXAMPLE_COLUMNS

# The kind of row that the objective trains on, or prompts that are only to be answered.
Task = Literal[RowKind, "generate"]

PROMPT_TASKS = ("prompts", "generate")
CHAT_KEYS = ("system", "tools", "functions")  # `functions` is the older name for `tools`
ANSWER_KEYS = ("chosen", "rejected")
# What people call the column that answers a prompt.
ANSWER_NAMES = ("completion", "answer", "response", "output", "reply", "solution", "target", "assistant", "a")
# Of each, the first that a row fills holds its prompt.
PAIR_PROMPT_KEYS = ("prompt", "messages", "conversations", "instruction")
PROMPT_KEYS = ("prompt", "messages", "conversations", "input_ids")

# Any other column keeps its name as it is spelt, which a reward function goes by.
KNOWN_COLUMNS: dict[Task, tuple[str, ...]] = {
    "examples": (*EXAMPLE_COLUMNS, "functions"),
    "pairs": (*PAIR_PROMPT_KEYS, *ANSWER_KEYS, *CHAT_KEYS, "input", "history"),
    "prompts": (*PROMPT_KEYS, *CHAT_KEYS, "answer"),
    "generate": (*PROMPT_KEYS, *CHAT_KEYS),
}
_LIST_COLUMNS = ("messages", "conversations", "history", "input_ids", "labels", "attention_mask")
_OPTIONAL_COLUMNS = (*_LIST_COLUMNS, *TOOL_KEYS, "system")
_ROLES = "system|developer|user|human|assistant|gpt|chatgpt|bot|model|ai|tool|observation|(function|tool)_call"
_OPENS_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({_ROLES})["']""", re.IGNORECASE)
_SPEECH_KEYS = ("content", "value", "tool_calls", "function_call")
_NAMES_SPEECH = re.compile(rf"""["']({"|".join(_SPEECH_KEYS)})["']\s*:""", re.IGNORECASE)


def required_columns(task: Task) -> str:
    """The sentences that tell the user which columns a row needs."""
    if task == "examples":
        return (
            "A row needs `messages`, `conversations`, `instruction` and `output`, `prompt` and `completion`, `text`, "
            "or `input_ids`. For other names, set data.columns, such as {prompt: problem, completion: solution}. For "
            f"pairs of answers, set {setting_for('pairs')}, and for prompts alone {setting_for('prompts')}."
        )
    if task == "pairs":
        return (
            f"With {setting_for(task)}, a row needs `chosen` and `rejected`. For other names, set "
            "data.columns, such as {prompt: question, chosen: good, rejected: bad}."
        )
    needs = "a row needs `prompt`, `messages` that end with the user's turn, or `input_ids`."
    if task == "generate":
        return f"To be answered, {needs}"
    return f"With {setting_for(task)}, {needs} For other names, set data.columns, such as {{prompt: problem}}."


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
                problem = f"both `{shorten(matches[0])}` and `{shorten(matches[1])}` could be meant."
                raise BadRowError(f"{problem} {advice}", ours)
            if matches:
                found[ours] = matches[0]
        return found | {key: key for key in keys if key not in self._known and key not in found.values()}


def fold_name(name: str) -> str:
    """The form in which column names are compared."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def parse_json_cells(row: Row, task: Task, *, is_table: bool) -> Row:
    """The row, with JSON text parsed in the columns that the task reads. A reward gets the others as they are."""
    known = KNOWN_COLUMNS[task] + (("labels", "attention_mask") if "input_ids" in row else ())
    cells = {key: value for key, value in row.items() if key in known}
    texts = {key: value.strip() for key, value in cells.items() if isinstance(value, str)}
    changes: Row = {key: None for key in TOOL_KEYS if texts.get(key) in ("[]", "null")}
    # pandas writes NaN for nothing.
    nans = {key for key, value in cells.items() if isinstance(value, float) and math.isnan(value)}
    changes |= {key: None for key in (*_OPTIONAL_COLUMNS, "input") if key in nans}
    if is_table:  # which has no other way to hold nothing
        changes |= {key: None for key in _OPTIONAL_COLUMNS if texts.get(key) == ""}
    for key in _LIST_COLUMNS:
        # `labels` is also a common name for a class, and `history` for prose.
        if texts.get(key, "").startswith("[") and (key != "labels" or "input_ids" in row):
            try:
                changes[key] = _parse(texts[key], key)
            except BadRowError:
                if key != "history":
                    raise
    for key in ("prompt", "completion", *ANSWER_KEYS):
        value = _parse(texts[key], key) if key in texts and spells_messages(texts[key]) else cells.get(key)
        if isinstance(value, list):
            changes[key] = value
        elif _is_message(value):
            changes[key] = [value]
    return row | changes


def spells_messages(text: str) -> bool:
    """Whether the text is JSON for chat messages. Other JSON, such as [{"role": "editor"}], is an ordinary answer."""
    if not (_OPENS_OBJECTS.match(text) and _NAMES_A_ROLE.search(text) and _NAMES_SPEECH.search(text)):
        return False
    try:
        value = parse_json(text)
    except (json.JSONDecodeError, BadRowError):
        # Messages as Python prints them, or cut off. Prose after the closing bracket makes it text.
        return text.lstrip().startswith("[") and not re.search(r"\}\s*\]\s*\w[^\]]*$", text)
    return any(map(_is_message, value if isinstance(value, list) else [value]))


def _is_message(value: object) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {str(key).lower(): item for key, item in value.items()}
    role = str(fields.get("role") or fields.get("from")).strip().lower()
    return bool(re.fullmatch(_ROLES, role)) and any(key in fields for key in _SPEECH_KEYS)


def _parse(cell: str, key: str) -> object:
    try:
        return parse_json(cell)
    except json.JSONDecodeError as error:
        raise BadRowError(
            f"this cell is not valid JSON ({error.msg.removesuffix(' at')}, at character {error.pos + 1}). "
            "Write lists with json.dumps, not as Python prints them.",
            key,
        ) from None
