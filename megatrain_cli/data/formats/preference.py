"""Preference rows: one prompt and two answers, as two chats, two plain pairs or two lists of tokens."""

import os
import re
from typing import Any

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.columns import ANSWER_KEYS, PAIR_PROMPT_KEYS
from megatrain_cli.data.formats.completion import (
    Conversation,
    PromptCompletion,
    alpaca_prompt,
    alpaca_turns,
    is_prompt_turn,
    read_turns,
    refuse_chat_columns,
)
from megatrain_cli.data.formats.detect import main_field, read_tokens, rename_turn
from megatrain_cli.data.row_errors import BadRowError, Row, is_filled, require_text

_NO_PROMPT = "Give one as `prompt`, or name its column in data.columns.prompt."
_LIKE_PROMPTS = ("question", "query", "input", "problem", "context")
# How Anthropic's HH transcripts open an answer.
_TRANSCRIPT_HEADER = "\n\nAssistant:"


def pair_prompt_key(row: Row) -> str | None:
    """None where the answers hold their prompt. Beside whole conversations, only a list can add to them."""
    if any(_is_conversation(row.get(key)) for key in ANSWER_KEYS):
        return "prompt" if isinstance(row.get("prompt"), list) and row["prompt"] else None
    return next((key for key in PAIR_PROMPT_KEYS if is_filled(row.get(key))), None)


def _is_conversation(value: object) -> bool:
    first = rename_turn(value[0]) if isinstance(value, list) and value else None
    return isinstance(first, dict) and is_prompt_turn(first)


def holds_tokens(row: Row) -> bool:
    return any(isinstance(row.get(key), dict) and "input_ids" in row[key] for key in ANSWER_KEYS)


def holds_texts(row: Row) -> bool:
    return not any(isinstance(row.get(key), list | dict) for key in (pair_prompt_key(row) or "", *ANSWER_KEYS))


def as_token_examples(row: Row, vocab_size: int) -> list[Example]:
    examples = []
    for key in ANSWER_KEYS:
        half = main_field(row, key, "preference")
        if not isinstance(half, dict) or half.get("input_ids") is None or half.get("labels") is None:
            raise BadRowError("expected `input_ids` and `labels`, with -100 for the prompt, in both answers.", key)
        try:
            examples.append(read_tokens(half, vocab_size))
        except BadRowError as error:
            raise BadRowError(error.problem, f"{key}.{error.field}") from error
    prompts = [each.input_ids[: (each.labels != UNTRAINED).argmax()] for each in examples if len(each.labels)]
    if all((each.labels != UNTRAINED).any() for each in examples) and prompts[0].tolist() != prompts[1].tolist():
        raise BadRowError("the tokens before the first label differ from chosen's. Give both one prompt.", "rejected")
    return examples


def as_plain_pairs(row: Row) -> list[PromptCompletion]:
    refuse_chat_columns(row)
    key = pair_prompt_key(row)
    answers = _answer_texts(row)
    if key is None:
        prompt = _shared_text(row, *answers)
        return [PromptCompletion(prompt, whole.removeprefix(prompt)) for whole in answers]
    prompt = alpaca_prompt(row) if key == "instruction" else require_text(row[key], key)
    return [PromptCompletion(prompt, answer) for answer in answers]


def _answer_texts(row: Row) -> list[str]:
    return [require_text(main_field(row, key, "preference"), key) for key in ANSWER_KEYS]


def _shared_text(row: Row, chosen: str, rejected: str) -> str:
    """Where exactly it ends hardly matters: what both answers then open with cancels in their difference."""
    for key, value in row.items():
        # Two answers alone often open alike, and would pass for whole texts.
        if key.lower() in (*PAIR_PROMPT_KEYS, *_LIKE_PROMPTS) and str(value).strip() not in ("None", "nan"):
            if not is_filled(value) and key in PAIR_PROMPT_KEYS:
                raise BadRowError("empty. Fill it in, or remove the column if both answers open with the prompt.", key)
            if str(value).strip() not in chosen:
                raise BadRowError(f"this is not read, and the row has no other prompt. {_NO_PROMPT}", key)
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  # these are no paths
    if _TRANSCRIPT_HEADER in shared:
        return shared[: shared.rindex(_TRANSCRIPT_HEADER) + len(_TRANSCRIPT_HEADER)]
    if any(whole[len(shared) :][:1].strip() for whole in (chosen, rejected)):
        # Back to the start of the word, which a tokenizer takes whole and with the space before it.
        shared = found[0] if (found := re.match(r"(?s).*\s", shared)) else shared
    if not shared.strip():
        raise BadRowError(f"the row has no prompt, and chosen and rejected do not open alike. {_NO_PROMPT}")
    return shared.rstrip(" ")


def as_conversations(row: Row) -> list[Conversation]:
    key = pair_prompt_key(row)
    if key is None and holds_texts(row):
        chosen, rejected = _answer_texts(row)
        prompt = _shared_text(row, chosen, rejected)
        answers = {key: row[key].removeprefix(prompt).lstrip() for key in ANSWER_KEYS}
        return as_conversations(row | answers | {"prompt": prompt})
    sides = [_answer_turns(row, key) for key in ANSWER_KEYS]
    if key is None:
        wholes = [(turns[:-1], fields[:-1]) for turns, fields in sides if _is_conversation(turns)]
        if not wholes:
            raise BadRowError(f"the row has answers and no prompt. {_NO_PROMPT}")
        return [Conversation(*side, True) if _is_conversation(side[0]) else _joined(wholes[0], side) for side in sides]
    asked = alpaca_turns(row) if key == "instruction" else read_turns(row, key, "user", "preference")
    if not is_prompt_turn(asked[0][-1]):
        raise BadRowError("a prompt cannot end with an answer. Move it into chosen and rejected.", asked[1][-1])
    return [Conversation(*side, True) if _opens_with(side[0], asked[0]) else _joined(asked, side) for side in sides]


def _answer_turns(row: Row, key: str) -> tuple[list[Any], list[str]]:
    turns, fields = read_turns(row, key, "assistant", "preference")
    if not turns or is_prompt_turn(turns[-1]):
        raise BadRowError("this must end with the assistant's answer.", fields[-1] if turns else key)
    return turns, fields


def _opens_with(turns: list[Row], asked: list[Row]) -> bool:
    """The conversation may add a system prompt of its own."""
    said, opening = ([turn.get("content") for turn in each] for each in (turns[:-1], asked))
    return _is_conversation(turns) and opening in (said[: len(opening)], said[1 : len(opening) + 1])


def _joined(asked: tuple[list[Any], list[str]], answer: tuple[list[Any], list[str]]) -> Conversation:
    is_only_rules = all(str(turn.get("role")).strip().lower() in ("system", "developer") for turn in asked[0])
    if _is_conversation(answer[0]) and not is_only_rules:
        raise BadRowError("this conversation does not open with the row's prompt. Keep one of the two.", answer[1][0])
    return Conversation(asked[0] + answer[0], asked[1] + answer[1], True)
