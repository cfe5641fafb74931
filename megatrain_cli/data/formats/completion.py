"""Alpaca and prompt-completion rows: as chats, or as a plain prompt and its completion."""

from typing import NamedTuple

from megatrain_cli.data.chat.messages import count_answers
from megatrain_cli.data.chat.turns import Turn, read_turns
from megatrain_cli.data.formats.columns import CHAT_KEYS
from megatrain_cli.data.formats.detect import main_field, text_field
from megatrain_cli.data.records import BadRowError, Row, require_text
from megatrain_cli.recipe.sources import RowFormat

# The prompts of Stanford Alpaca, which models tuned on such rows are asked with.
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ALPACA_INPUT = ", paired with an input that provides further context"


class PromptCompletion(NamedTuple):
    """A prompt and its completion as plain text, with no chat template."""

    prompt: str
    completion: str


def as_plain(row_format: RowFormat, row: Row) -> PromptCompletion | None:
    """The row for a model with no chat template. None where there is no answer."""
    refuse_chat_columns(row)
    prompt = alpaca_prompt(row) if row_format == "alpaca" else text_field(row, "prompt", row_format)
    answer = text_field(row, "output" if row_format == "alpaca" else "completion", row_format)
    return PromptCompletion(prompt, answer) if answer.strip() else None


def refuse_chat_columns(row: Row, keys: tuple[str, ...] = (*CHAT_KEYS, "history")) -> None:
    for key in keys:
        if row.get(key):
            raise BadRowError("a plain prompt has no place for this. Remove it.", key, "Or set data.chat_template.")


def alpaca_prompt(row: Row) -> str:
    instruction, context = _alpaca_texts(row)
    parts = [_ALPACA.format(_ALPACA_INPUT if context else ""), f"### Instruction:\n{instruction}"]
    if context:
        parts.append(f"### Input:\n{context}")
    return "\n\n".join([*parts, "### Response:\n"])


def alpaca_turns(row: Row) -> list[Turn]:
    """The turns before an Alpaca row's answer."""
    question = "\n\n".join(filter(None, _alpaca_texts(row)))
    history = row.get("history") or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise BadRowError("expected a list of [question, answer] pairs.", "history")
    turns = []
    for index, pair in enumerate(history):
        for side, role in enumerate(("user", "assistant")):
            field = f"history[{index}][{side}]"
            turns.append(Turn.of_text(role, require_text(pair[side], field), field))
    return [*turns, Turn.of_text("user", question, "instruction")]


def _alpaca_texts(row: Row) -> tuple[str, str]:
    context = "" if row.get("input") is None else require_text(row["input"], "input")
    return text_field(row, "instruction", "alpaca"), context if context.strip() else ""


def as_conversation(row_format: RowFormat, row: Row) -> tuple[list[Turn], bool]:
    """The row's turns, or none if it has no answer, and whether its prompt holds answers, which are not trained."""
    if row_format == "alpaca":
        prompt = alpaca_turns(row)
        answer = text_field(row, "output", "alpaca")
        turns = [*prompt, Turn.of_text("assistant", answer, "output")] if answer.strip() else []
        return turns, False
    prompt = column_turns(row, "prompt", "user", row_format)
    completion = column_turns(row, "completion", "assistant", row_format)
    if not completion or (isinstance(row["completion"], str) and not row["completion"].strip()):
        return [], False
    if completion[-1].is_prompt:
        raise BadRowError("a completion must end with the assistant's answer.", completion[-1].field)
    has_earlier_answers = not all(turn.is_prompt for turn in prompt)
    if has_earlier_answers and not prompt[-1].is_prompt:
        raise BadRowError("a prompt cannot end with an answer. Move it into the completion.", prompt[-1].field)
    if has_earlier_answers and count_answers(completion) > 1:
        raise BadRowError("after a prompt with answers, a completion can hold only one. Give each a row.", "completion")
    return prompt + completion, has_earlier_answers


def column_turns(row: Row, key: str, role: str, row_format: RowFormat) -> list[Turn]:
    """The turns in a column. Text is one turn of `role`."""
    value = main_field(row, key, row_format)
    if isinstance(value, dict) and row_format == "preference":
        return [Turn.of(value, key)]
    if isinstance(value, list) or key in ("messages", "conversations"):
        return read_turns(value, key)
    return [Turn.of_text(role, require_text(value, key), key)]
