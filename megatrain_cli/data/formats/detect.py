"""Which format a row has, going by its keys."""

from megatrain_cli.data.formats.columns import ANSWER_KEYS, PROMPT_KEYS, Task, required_columns
from megatrain_cli.data.records import BadRowError, Row, is_filled, list_keys, require_text, shorten
from megatrain_cli.recipe.objective_specs import setting_for
from megatrain_cli.recipe.sources import RowFormat

_KEYS: dict[RowFormat, tuple[str, ...]] = {
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "prompt_completion": ("prompt", "completion"),
    "text": ("text",),
    "tokens": ("input_ids",),
}
_OTHER_KEYS: dict[RowFormat, tuple[str, ...]] = {"preference": ANSWER_KEYS, "prompt": ("prompt",)}
_PREFERENCE_KEYS = set(ANSWER_KEYS)


def detect_format(row: Row, renamed: dict[str, str], settled: RowFormat | None) -> RowFormat:
    """The format of a row to imitate. `renamed` is data.columns, and `settled` is that of the file's earlier rows."""
    keys = {key for key, value in row.items() if value is not None}
    asked_for = [name for name, needed in _KEYS.items() if any(key in renamed for key in needed)]
    found = [name for name in asked_for or _KEYS if keys.issuperset(_KEYS[name])]
    # A table gives every row every column, so blank ones say nothing about the format.
    found = [name for name in found if name == settled or any(is_filled(row[key]) for key in _KEYS[name])] or found
    if not asked_for and ("messages" in found or "tokens" in found):
        # Sets that were converted to these often keep the columns that they were made from.
        found = [name for name in found if name in ("messages", "text", "tokens")]
    elif not asked_for and found and keys >= _PREFERENCE_KEYS:
        raise BadRowError(f"{_describe_keys(row)}. To train on its other columns, set data.format to {found[0]}.")
    if not found and not keys >= _PREFERENCE_KEYS:
        # Reading the row as the format that it falls short of names the field at fault.
        if settled is not None and not row.keys().isdisjoint(_KEYS[settled]):
            return settled
        with_nulls = [name for name in asked_for or _KEYS if row.keys() >= set(_KEYS[name])]
        if len(with_nulls) == 1:
            return with_nulls[0]
    if not found:
        raise _fits_no_format(row, renamed, "examples")
    if len(found) == 2 and found[0] in ("alpaca", "prompt_completion") and found[1] == "text":
        # Alpaca sets add a `text` that spells out the other columns. Reading that would train the prompts too.
        answer = row[_KEYS[found[0]][1]]
        text = row["text"]
        if found[0] == settled or (isinstance(answer, str) and isinstance(text, str) and answer.strip() in text):
            return found[0]
    if len(found) > 1:
        raise BadRowError(
            f"this row fits more than one format: {' and '.join(found)}. "
            f"Set data.format to {' or '.join(found)} to read it as that."
        )
    return found[0]


def sole_format(row: Row, renamed: dict[str, str], task: Task) -> RowFormat:
    """The one format of a task that reads pairs or prompts, if the row has its keys."""
    if task == "pairs" and row.keys() >= _PREFERENCE_KEYS:
        return "preference"
    if task in ("prompts", "generate") and not row.keys().isdisjoint(PROMPT_KEYS):
        return "prompt"
    raise _fits_no_format(row, renamed, task)


def _fits_no_format(row: Row, renamed: dict[str, str], task: Task) -> BadRowError:
    missing = [theirs for ours, theirs in renamed.items() if ours not in row]
    asked = f", and data.columns asks for `{missing[0]}`" if missing else ""
    return BadRowError(f"{_describe_keys(row, task)}{asked}. {required_columns(task)}")


def main_keys(row_format: RowFormat) -> tuple[str, ...]:
    """The columns that a row of this format must have, with any answer last."""
    return _KEYS.get(row_format) or _OTHER_KEYS[row_format]


def count_format_keys(keys: set[str], task: Task = "examples") -> int:
    """How many of these make up a format. 0 if they fit none."""
    if task in ("prompts", "generate"):
        return 0 if keys.isdisjoint(PROMPT_KEYS) else len(keys)
    formats = [ANSWER_KEYS] if task == "pairs" else [*_KEYS.values(), ANSWER_KEYS]
    return max((len(needed) for needed in formats if keys.issuperset(needed)), default=0)


def main_field(row: Row, key: str, row_format: RowFormat) -> object:
    if key not in row:
        has = _describe_keys(row, "examples" if row_format in _KEYS else "generate")
        raise BadRowError(f"missing, and rows are read as {row_format} (data.format): {has}.", key)
    return row[key]


def text_field(row: Row, key: str, row_format: RowFormat) -> str:
    return require_text(main_field(row, key, row_format), key)


def _describe_keys(row: Row, task: Task = "examples") -> str:
    """The row's keys, and what they suggest: another objective, or rows that are nested in a list."""
    has = f"this row has {list_keys(row)}"
    if task in ("examples", "prompts") and all(row.get(key) is not None for key in ANSWER_KEYS):
        return f"{has}, the preference format, which needs {setting_for('pairs')}"
    is_prompt_alone = row.get("prompt") is not None and row.keys().isdisjoint(("completion", *ANSWER_KEYS))
    if task in ("examples", "pairs") and is_prompt_alone:
        return f"{has}: with no completion that is the prompt format, which needs {setting_for('prompts')}"
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and count_format_keys(set(value[0]), task):
            return f"{has}, and the rows seem to be inside `{shorten(key)}`. Save that list as the whole file"
    return has
