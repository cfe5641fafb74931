"""Lists that a row holds as JSON text, as a table must and other files may."""

import json
import math
import re

from megatrain_cli.data.chat.tools import TOOL_KEYS
from megatrain_cli.data.formats.columns import ANSWER_KEYS, KNOWN_COLUMNS, Task
from megatrain_cli.data.readers.json_rows import parse_json
from megatrain_cli.data.row_errors import BadRowError, Row

_LIST_COLUMNS = ("messages", "conversations", "history", "input_ids", "labels", "attention_mask")
_OPTIONAL_COLUMNS = (*_LIST_COLUMNS, *TOOL_KEYS, "system")
_ROLES = "system|developer|user|human|assistant|gpt|chatgpt|bot|model|ai|tool|observation|(function|tool)_call"
_OPENS_OBJECTS = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_NAMES_A_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({_ROLES})["']""", re.IGNORECASE)
_SPEECH_KEYS = ("content", "value", "tool_calls", "function_call")
_NAMES_SPEECH = re.compile(rf"""["']({"|".join(_SPEECH_KEYS)})["']\s*:""", re.IGNORECASE)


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
