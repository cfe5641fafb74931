"""Which format a row has, and the checked content of each format."""

import re

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.columns import (
    ANSWER_KEYS,
    PROMPT_KEYS,
    PROMPT_TASKS,
    Task,
    fold_name,
    objectives_for,
    required_columns,
)
from megatrain_cli.data.row_errors import BadRowError, Row, describe, is_filled, list_keys, require_text, shorten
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
_SHAREGPT_NAMES = {"from": "role", "value": "content"}
_TOKEN_MASK = re.compile(r"(loss|labels?|completion|assistant|response|train)_masks?")


def detect_format(row: Row, renamed: dict[str, str], settled: RowFormat | None) -> RowFormat:
    """For SFT. `renamed` is data.columns, and `settled` is the format of the file's earlier rows."""
    keys = _filled_keys(row)
    found = [row_format for row_format, needed in _KEYS.items() if keys.issuperset(needed)]
    asked_for = [row_format for row_format, needed in _KEYS.items() if any(key in renamed for key in needed)]
    found = [row_format for row_format in found if row_format in (asked_for or _KEYS)]
    # A table gives every row every column, so blank ones say nothing about the format.
    found = [
        row_format
        for row_format in found
        if row_format == settled or any(is_filled(row[key]) for key in _KEYS[row_format])
    ] or found
    if not asked_for and ("messages" in found or "tokens" in found):
        # Sets that were converted to these often keep the columns that they were made from.
        found = [row_format for row_format in found if row_format in ("messages", "text", "tokens")]
    elif not asked_for and found and keys >= _PREFERENCE_KEYS:
        raise BadRowError(f"{_describe_keys(row)}. To train on its other columns, set data.format to {found[0]}.")
    if not found and not keys >= _PREFERENCE_KEYS:
        # Reading the row as the format that it falls short of names the field at fault.
        if settled is not None and not row.keys().isdisjoint(_KEYS[settled]):
            return settled
        with_nulls = [row_format for row_format in asked_for or _KEYS if row.keys() >= set(_KEYS[row_format])]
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
            f"this row fits more than one layout: {' and '.join(found)}. "
            f"Set data.format to {' or '.join(found)} to read it as that."
        )
    return found[0]


def sole_format(row: Row, renamed: dict[str, str], task: Task) -> RowFormat:
    """Every task but SFT has one format, in several forms."""
    if task == "pairs" and row.keys() >= _PREFERENCE_KEYS:
        return "preference"
    if task in PROMPT_TASKS and not row.keys().isdisjoint(PROMPT_KEYS):
        return "prompt"
    raise _fits_no_format(row, renamed, task)


def _fits_no_format(row: Row, renamed: dict[str, str], task: Task) -> BadRowError:
    missing = [theirs for ours, theirs in renamed.items() if ours not in row]
    asked = f", and data.columns asks for `{missing[0]}`" if missing else ""
    return BadRowError(f"{_describe_keys(row, task)}{asked}. {required_columns(task)}")


def main_keys(row_format: RowFormat) -> tuple[str, ...]:
    return _KEYS.get(row_format) or _OTHER_KEYS[row_format]


def count_format_keys(keys: set[str], task: Task = "examples") -> int:
    """How many of these make up a format. 0 if they fit none."""
    if task in PROMPT_TASKS:
        return 0 if keys.isdisjoint(PROMPT_KEYS) else len(keys)
    formats = [ANSWER_KEYS] if task == "pairs" else [*_KEYS.values(), ANSWER_KEYS]
    return max((len(needed) for needed in formats if keys.issuperset(needed)), default=0)


def read_text(row: Row) -> str:
    return require_text(main_field(row, "text", "text"), "text")


def as_chat(row: Row, row_format: RowFormat = "messages") -> Row:
    """The row, with its turns under `messages`."""
    turns = main_field(row, _KEYS[row_format][0], row_format)
    return row | {"messages": list(map(rename_turn, turns)) if isinstance(turns, list) else turns}


def rename_turn(turn: object) -> object:
    if not isinstance(turn, dict) or "from" not in turn or turn.get("role") is not None:
        return turn
    others = {key: value for key, value in turn.items() if key not in _SHAREGPT_NAMES}
    return others | {ours: turn[theirs] for theirs, ours in _SHAREGPT_NAMES.items() if theirs in turn}


def chat_field(field: str, row: Row, row_format: RowFormat) -> str:
    """What `row` calls a field of `as_chat(row)`."""
    key = _KEYS[row_format][0]
    if found := re.match(r"messages\[(\d+)\]\.(role|content)\b", field):
        index = int(found[1])
        if any(rename_turn(turn) is not turn for turn in row[key][index : index + 1]):
            return f"{key}[{index}].{'from' if found[2] == 'role' else 'value'}{field[found.end() :]}"
    return re.sub(r"^messages\b", key, field)


def read_tokens(row: Row, vocab_size: int) -> Example:
    input_ids = _read_ids(main_field(row, "input_ids", "tokens"), "input_ids", vocab_size)
    if row.get("labels") is None:
        for key, value in row.items():
            if _is_token_mask(fold_name(key), value):
                raise BadRowError("only `labels` says what is trained. Give those, with -100 where nothing is.", key)
        labels = input_ids
    else:
        labels = _read_ids(row["labels"], "labels", vocab_size)
    if len(labels) != len(input_ids):
        raise BadRowError(
            f"its length is {len(labels)} and that of input_ids is {len(input_ids)}. "
            "Give one label a token, unshifted, with -100 where nothing is trained.",
            "labels",
        )
    _check_attention_mask(row.get("attention_mask"), labels)
    return Example(input_ids, labels)


def _is_token_mask(name: str, value: object) -> bool:
    if name == "label":  # a lone value is a class
        return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
    return bool(_TOKEN_MASK.fullmatch(name)) and is_filled(value)


def _read_ids(values: object, field: str, vocab_size: int) -> NDArray[np.int32]:
    if not isinstance(values, list):
        raise BadRowError(f"expected a list of token ids, found {describe(values)}.", field)
    for index, value in enumerate(values):
        if type(value) is not int:  # isinstance would let true and false through
            raise BadRowError(f"expected a whole number, found {describe(value)}.", f"{field}[{index}]")
        if not 0 <= value < vocab_size and (value != UNTRAINED or field != "labels"):
            raise BadRowError(
                f"{describe(value)} is outside the model's vocabulary, which is 0 to {vocab_size - 1}. "
                "Make the ids with this model's tokenizer.",
                f"{field}[{index}]",
            )
    return np.array(values, dtype=np.int32)


def _check_attention_mask(mask: object, labels: NDArray[np.int32]) -> None:
    """Every token is attended to. That is the same as the mask only if it hides nothing but an untrained tail."""
    if mask is None:
        return
    if isinstance(mask, list):
        kept = mask.count(1)
        if mask == [1] * kept + [0] * (len(labels) - kept) and (labels[kept:] == UNTRAINED).all():
            return
    raise BadRowError(
        "only padding at the end, labelled -100, can be masked. Remove the padding and this key.", "attention_mask"
    )


def main_field(row: Row, key: str, row_format: RowFormat) -> object:
    if key not in row:
        has = _describe_keys(row, "examples" if row_format in _KEYS else "generate")
        raise BadRowError(f"missing, and rows are read as {row_format} (data.format): {has}.", key)
    return row[key]


def _filled_keys(row: Row) -> set[str]:
    return {key for key, value in row.items() if value is not None}


def _describe_keys(row: Row, task: Task = "examples") -> str:
    keys = _filled_keys(row)
    has = f"this row has {list_keys(row)}"
    if task in ("examples", "prompts") and keys >= _PREFERENCE_KEYS:
        return f"{has}, the preference layout, which needs objective.name={objectives_for('pairs')}"
    if task in ("examples", "pairs") and "prompt" in keys and row.keys().isdisjoint(("completion", *ANSWER_KEYS)):
        objective = objectives_for("prompts")
        return f"{has}: with no completion that is the prompt layout, which needs objective.name={objective}"
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and count_format_keys(set(value[0]), task):
            return f"{has}, and the rows seem to be inside `{shorten(key)}`. Save that list as the whole file"
    return has
