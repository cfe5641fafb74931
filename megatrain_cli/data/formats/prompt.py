"""Rows that hold a prompt for the model to answer, and columns for the rewards."""

import json
import re
from collections.abc import Sequence
from datetime import date, time

from megatrain_cli.data.chat.turns import Turn
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.columns import PROMPT_KEYS
from megatrain_cli.data.formats.completion import column_turns
from megatrain_cli.data.formats.tokens import read_tokens
from megatrain_cli.data.records import BadRowError, Row, is_filled, shorten
from megatrain_cli.recipe.objective_specs import setting_for
from megatrain_cli.recipe.sources import RowFormat


def prompt_key(row: Row, row_format: RowFormat) -> str:
    """The column that holds the prompt."""
    if row_format == "tokens":
        return "input_ids"
    filled = [key for key in PROMPT_KEYS if is_filled(row.get(key))]
    given = [key for key in PROMPT_KEYS if row.get(key) is not None]
    return next(iter(filled or given or [key for key in PROMPT_KEYS if key in row]), "prompt")


def other_columns(row: Row, row_format: RowFormat) -> list[str]:
    key = prompt_key(row, row_format)
    read = (key, "labels", "attention_mask") if key == "input_ids" else (key,)
    return [name for name in row if name not in read]


def has_numeric_answer(row: Row) -> bool:
    """Whether its `answer` is a number, alone or after GSM8K's `####`. That is for a reward, and not to imitate."""
    return bool(re.fullmatch(r"(?s)(.*####)?\s*-?[\d.,/]+\s*", str(row.get("answer"))))


def as_token_prompt(row: Row, vocab_size: int) -> Example:
    example = read_tokens(row, vocab_size)
    if row.get("labels") is not None and (example.labels != UNTRAINED).any():
        raise _answered("these mark an answer", "labels")
    if isinstance(row.get("attention_mask"), list) and 0 in row["attention_mask"]:
        raise BadRowError("the model would go on from the padding. Remove the padding and this key.", "attention_mask")
    return Example.untrained(example.input_ids)


def prompt_turns(row: Row, key: str) -> list[Turn]:
    turns = column_turns(row, key, "user", "prompt")
    if turns and not turns[-1].is_prompt and "role" in turns[-1].message:
        raise _answered("the messages end with an answer", turns[-1].field)
    return turns


def _answered(found: str, field: str) -> BadRowError:
    problem = f"{found}, and a prompt ends where the model is to go on. Remove the answer."
    return BadRowError(problem, field, f"Or set {setting_for('examples')}.")


def pack_row(prompt: str, row: Row, row_format: RowFormat, turns: Sequence[Turn] = ()) -> bytes:
    """The prompt, the other columns and any messages, as PackedRows holds them."""
    cells = []
    for name in sorted(other_columns(row, row_format)):  # a file's order of columns is no part of the fingerprint
        try:
            cells.append(f"{json.dumps(name)}: {json.dumps(row[name], default=_as_text)}")
        except (TypeError, ValueError) as error:
            raise BadRowError("this is neither text nor JSON. Remove the column.", shorten(name)) from error
    parts = [json.dumps(prompt), f"{{{', '.join(cells)}}}"]
    if turns:
        try:
            parts.append(json.dumps([turn.message for turn in turns], default=_as_text))
        except (TypeError, ValueError) as error:
            raise BadRowError(
                "these hold a value that is neither text nor JSON. Remove it.", prompt_key(row, row_format)
            ) from error
    return f"[{', '.join(parts)}]".encode()


def _as_text(value: object) -> str:
    """A value of one of the types that Parquet has and JSON lacks, as text."""
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
