"""Rows that hold a prompt for the model to answer, and columns for the rewards."""

import json
from datetime import date, time

import numpy as np

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.columns import PROMPT_KEYS, Task, objectives_for
from megatrain_cli.data.formats.completion import Conversation, is_prompt_turn, read_turns
from megatrain_cli.data.formats.detect import read_tokens
from megatrain_cli.data.row_errors import BadRowError, Row, is_filled, shorten
from megatrain_cli.recipe.sources import RowFormat


def prompt_key(row: Row, row_format: RowFormat) -> str:
    if row_format == "tokens":
        return "input_ids"
    filled = [key for key in PROMPT_KEYS if is_filled(row.get(key))]
    given = [key for key in PROMPT_KEYS if row.get(key) is not None]
    return next(iter(filled or given or [key for key in PROMPT_KEYS if key in row]), "prompt")


def other_columns(row: Row, row_format: RowFormat) -> list[str]:
    key = prompt_key(row, row_format)
    own = (key, "labels", "attention_mask") if key == "input_ids" else (key,)
    return [name for name in row if name not in own]


def as_token_prompt(row: Row, vocab_size: int, task: Task) -> Example:
    example = read_tokens(row, vocab_size)
    if row.get("labels") is not None and (example.labels != UNTRAINED).any():
        raise BadRowError(_answered(task, "these mark an answer"), "labels")
    if isinstance(row.get("attention_mask"), list) and 0 in row["attention_mask"]:
        raise BadRowError("the model would go on from the padding. Remove the padding and this key.", "attention_mask")
    return Example(example.input_ids, np.full_like(example.input_ids, UNTRAINED))


def as_question(row: Row, key: str, task: Task) -> Conversation:
    turns, fields = read_turns(row, key, "user", "prompt")
    if turns and not is_prompt_turn(turns[-1]) and "role" in turns[-1]:
        raise BadRowError(_answered(task, "the messages end with an answer"), fields[-1])
    return Conversation(turns, fields)


def _answered(task: Task, found: str) -> str:
    if task == "generate":
        return f"{found}, and a prompt ends where the model is to go on. Remove the answer."
    return (
        f"{found}, and objective.name={objectives_for('prompts')} samples its own. Remove the answer, or set "
        f"objective.name to {objectives_for('examples')}."
    )


def pack_row(prompt: str, row: Row, row_format: RowFormat) -> bytes:
    """As PackedRows holds it. Sorted, so that the order of a file's columns is no part of the fingerprint."""
    cells = []
    for name in sorted(other_columns(row, row_format)):
        try:
            cells.append(f"{json.dumps(name)}: {json.dumps(row[name], default=_as_text)}")
        except (TypeError, ValueError) as error:
            raise BadRowError("this is neither text nor JSON. Remove the column.", shorten(name)) from error
    return f"[{json.dumps(prompt)}, {{{', '.join(cells)}}}]".encode()


def _as_text(value: object) -> str:
    """Parquet has more types than JSON."""
    if isinstance(value, bytes):
        return value.decode()
    return value.isoformat() if isinstance(value, date | time) else str(value)
