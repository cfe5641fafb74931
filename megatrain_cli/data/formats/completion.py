"""Alpaca and prompt-completion rows: as chats, or as a plain prompt and its completion."""

from itertools import pairwise
from typing import Any, NamedTuple

from megatrain_cli.data.chat.messages import makes_calls, split_turns
from megatrain_cli.data.formats.columns import CHAT_KEYS
from megatrain_cli.data.formats.detect import main_field, rename_turn
from megatrain_cli.data.row_errors import BadRowError, Row, describe, require_text
from megatrain_cli.recipe.sources import RowFormat

_PROMPT_ROLES = ("system", "developer", "user", "human", "tool", "observation", "function", "ipython")

# The prompts of Stanford Alpaca, which models tuned on such rows are asked with.
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ALPACA_INPUT = ", paired with an input that provides further context"


class PromptCompletion(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    """`fields` names the column that each message came from."""

    messages: list[Any]
    fields: list[str]
    last_answer_only: bool = False


def is_text(row_format: RowFormat, row: Row) -> bool:
    return row_format == "alpaca" or not any(isinstance(row.get(key), list) for key in ("prompt", "completion"))


def as_pair(row_format: RowFormat, row: Row) -> PromptCompletion | None:
    """None where there is no answer."""
    refuse_chat_columns(row)
    if row_format == "alpaca":
        prompt = alpaca_prompt(row)
        answer = _text(row, "output", row_format)
    else:
        prompt = _text(row, "prompt", row_format)
        answer = _text(row, "completion", row_format)
    return PromptCompletion(prompt, answer) if answer.strip() else None


def refuse_chat_columns(row: Row, keys: tuple[str, ...] = (*CHAT_KEYS, "history")) -> None:
    for key in keys:
        if row.get(key):
            raise BadRowError("a plain prompt has no place for this. Remove it, or set data.chat_template.", key)


def alpaca_prompt(row: Row) -> str:
    instruction, context = _alpaca_texts(row)
    parts = [_ALPACA.format(_ALPACA_INPUT if context else ""), f"### Instruction:\n{instruction}"]
    return "\n\n".join([*parts, *([f"### Input:\n{context}"] if context else []), "### Response:\n"])


def as_conversation(row_format: RowFormat, row: Row) -> Conversation | None:
    """None where there is no answer."""
    return _alpaca_conversation(row) if row_format == "alpaca" else _completion_conversation(row)


def _alpaca_conversation(row: Row) -> Conversation | None:
    (messages, fields) = alpaca_turns(row)
    answer = _text(row, "output", "alpaca")
    if not answer.strip():
        return None
    return Conversation([*messages, {"role": "assistant", "content": answer}], [*fields, "output"])


def alpaca_turns(row: Row) -> tuple[list[Any], list[str]]:
    """Those before the answer, and the field of each."""
    instruction, context = _alpaca_texts(row)
    history = row.get("history") or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise BadRowError("expected a list of [question, answer] pairs.", "history")
    fields = [f"history[{index}][{side}]" for index in range(len(history)) for side in (0, 1)]
    texts = list(map(require_text, (text for pair in history for text in pair), fields))
    texts.append("\n\n".join(filter(None, [instruction, context])))
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return messages, [*fields, "instruction"]


def _alpaca_texts(row: Row) -> tuple[str, str]:
    context = "" if row.get("input") is None else require_text(row["input"], "input")
    return _text(row, "instruction", "alpaca"), context if context.strip() else ""


def _completion_conversation(row: Row) -> Conversation | None:
    prompt, prompt_fields = read_turns(row, "prompt", "user", "prompt_completion")
    completion, completion_fields = read_turns(row, "completion", "assistant", "prompt_completion")
    if not completion or (isinstance(row["completion"], str) and not row["completion"].strip()):
        return None
    if is_prompt_turn(completion[-1]):
        raise BadRowError("a completion must end with the assistant's answer.", completion_fields[-1])
    has_earlier_answers = not all(map(is_prompt_turn, prompt))
    if has_earlier_answers and not is_prompt_turn(prompt[-1]):
        raise BadRowError("a prompt cannot end with an answer. Move it into the completion.", prompt_fields[-1])
    if has_earlier_answers and _count_answers(completion) > 1:
        raise BadRowError(
            "after a prompt that holds answers, a completion can hold only one. Give each answer a row of its own.",
            "completion",
        )
    return Conversation(prompt + completion, prompt_fields + completion_fields, has_earlier_answers)


def _count_answers(messages: list[Row]) -> int:
    """Calls belong to the answer directly before them."""
    messages = [message for _, message in split_turns(messages, "completion")]
    joined = sum(
        not is_prompt_turn(before) and not is_prompt_turn(after) and makes_calls(after)
        for before, after in pairwise(messages)
    )
    return sum(not is_prompt_turn(message) for message in messages) - joined


def read_turns(row: Row, key: str, role: str, row_format: RowFormat) -> tuple[list[Any], list[str]]:
    """The messages of a column, and the field of each. Text is one turn of `role`."""
    value = main_field(row, key, row_format)
    if isinstance(value, dict) and row_format == "preference":
        return [rename_turn(value)], [key]
    if not isinstance(value, list):
        if key in ("messages", "conversations"):
            raise BadRowError(f"expected a list of messages, found {describe(value)}.", key)
        return [{"role": role, "content": require_text(value, key)}], [key]
    messages = list(map(rename_turn, value))
    fields = [f"{key}[{index}]" for index in range(len(value))]
    for message, field in zip(messages, fields, strict=True):
        if not isinstance(message, dict):
            raise BadRowError(f"expected an object with role and content, found {describe(message)}.", field)
    return messages, fields


def is_prompt_turn(message: Row) -> bool:
    return str(message.get("role")).strip().lower() in _PROMPT_ROLES


def _text(row: Row, key: str, row_format: RowFormat) -> str:
    return require_text(main_field(row, key, row_format), key)
