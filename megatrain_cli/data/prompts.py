"""Alpaca and prompt-completion rows: as chats, or as a plain prompt and its completion."""

from itertools import pairwise
from typing import Any, NamedTuple

from megatrain_cli.data.chats import makes_calls
from megatrain_cli.data.layouts import main_field, rename_turn
from megatrain_cli.data.rows import BadRowError, Row, describe, require_text
from megatrain_cli.recipe.sources import Layout

_ASKING_ROLES = ("system", "developer", "user", "human", "tool", "observation", "function", "ipython")

# The prompts of Stanford Alpaca, which models tuned on such rows are asked with.
_ALPACA = "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
_ALPACA_INPUT = ", paired with an input that provides further context"


class Pair(NamedTuple):
    prompt: str
    completion: str


class Exchange(NamedTuple):
    """`fields` names the column that each message came from."""

    messages: list[Any]
    fields: list[str]
    last_answer_only: bool = False


def is_text(layout: Layout, row: Row) -> bool:
    return layout == "alpaca" or not any(isinstance(row.get(key), list) for key in ("prompt", "completion"))


def as_pair(layout: Layout, row: Row) -> Pair | None:
    """None where there is no answer."""
    for key in ("system", "tools", "functions", "history"):
        if row.get(key):
            raise BadRowError("a plain prompt has no place for this. Set data.chat_template, or remove it.", key)
    if layout == "alpaca":
        instruction, context, answer = _alpaca_texts(row)
        parts = [_ALPACA.format(_ALPACA_INPUT if context else ""), f"### Instruction:\n{instruction}"]
        prompt = "\n\n".join([*parts, *([f"### Input:\n{context}"] if context else []), "### Response:\n"])
    else:
        prompt, answer = _text(row, "prompt", layout), _text(row, "completion", layout)
    return Pair(prompt, answer) if answer.strip() else None


def as_exchange(layout: Layout, row: Row) -> Exchange | None:
    """None where there is no answer."""
    return _alpaca_exchange(row) if layout == "alpaca" else _completion_exchange(row)


def _alpaca_exchange(row: Row) -> Exchange | None:
    instruction, context, answer = _alpaca_texts(row)
    history = row.get("history") or []
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise BadRowError("expected a list of [question, answer] pairs.", "history")
    fields = [f"history[{index}][{side}]" for index in range(len(history)) for side in (0, 1)]
    texts = list(map(require_text, (text for pair in history for text in pair), fields))
    texts += ["\n\n".join(filter(None, [instruction, context])), answer]
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return Exchange(messages, [*fields, "instruction", "output"]) if answer.strip() else None


def _alpaca_texts(row: Row) -> tuple[str, str, str]:
    context = "" if row.get("input") is None else require_text(row["input"], "input")
    return _text(row, "instruction", "alpaca"), context if context.strip() else "", _text(row, "output", "alpaca")


def _completion_exchange(row: Row) -> Exchange | None:
    prompt, prompt_fields = _turns(row, "prompt", "user")
    completion, completion_fields = _turns(row, "completion", "assistant")
    if not completion or (isinstance(row["completion"], str) and not row["completion"].strip()):
        return None
    if asks(completion[-1]):
        raise BadRowError("a completion must end with the assistant's answer.", completion_fields[-1])
    has_earlier_answers = not all(map(asks, prompt))
    if has_earlier_answers and not asks(prompt[-1]):
        raise BadRowError("a prompt cannot end with an answer. Move it into the completion.", prompt_fields[-1])
    if has_earlier_answers and _count_answers(completion) > 1:
        raise BadRowError(
            "after a prompt that holds answers, a completion can hold only one. Give each answer a row of its own.",
            "completion",
        )
    return Exchange(prompt + completion, prompt_fields + completion_fields, has_earlier_answers)


def _count_answers(messages: list[Row]) -> int:
    """Calls belong to the answer directly before them."""
    joined = sum(not asks(before) and not asks(after) and makes_calls(after) for before, after in pairwise(messages))
    return sum(not asks(message) for message in messages) - joined


def _turns(row: Row, key: str, role: str) -> tuple[list[Any], list[str]]:
    value = main_field(row, key, "prompt_completion")
    if not isinstance(value, list):
        return [{"role": role, "content": require_text(value, key)}], [key]
    messages, fields = list(map(rename_turn, value)), [f"{key}[{index}]" for index in range(len(value))]
    for message, field in zip(messages, fields, strict=True):
        if not isinstance(message, dict):
            raise BadRowError(f"expected an object with role and content, found {describe(message)}.", field)
    return messages, fields


def asks(message: Row) -> bool:
    return str(message.get("role")).strip().lower() in _ASKING_ROLES


def _text(row: Row, key: str, layout: Layout) -> str:
    return require_text(main_field(row, key, layout), key)
