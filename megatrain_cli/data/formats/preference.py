"""Preference rows: one prompt and two answers, as two chats, two plain pairs or two lists of tokens."""

import os
import re

from megatrain_cli.data.chat.turns import Turn, peek_turn
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats import completion
from megatrain_cli.data.formats.columns import ANSWER_KEYS, PAIR_PROMPT_KEYS
from megatrain_cli.data.formats.completion import PromptCompletion, column_turns
from megatrain_cli.data.formats.detect import main_field, text_field
from megatrain_cli.data.formats.tokens import read_tokens
from megatrain_cli.data.records import BadRowError, Row, is_filled, require_text

_NO_PROMPT = "Give one as `prompt`, or name its column in data.columns.prompt."
_LIKE_PROMPTS = ("question", "query", "input", "problem", "context")
# How Anthropic's HH transcripts open an answer.
_TRANSCRIPT_HEADER = "\n\nAssistant:"


def pair_prompt_key(row: Row) -> str | None:
    """The column that holds the prompt. None where the answers hold it."""
    openings = [peek_turn(row.get(key), 0) for key in ANSWER_KEYS]
    if any(turn is not None and turn.is_prompt for turn in openings):
        # Beside whole conversations, only a list can add to them.
        return "prompt" if isinstance(row.get("prompt"), list) and row["prompt"] else None
    return next((key for key in PAIR_PROMPT_KEYS if is_filled(row.get(key))), None)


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
    completion.refuse_chat_columns(row)
    key = pair_prompt_key(row)
    answers = [text_field(row, side, "preference") for side in ANSWER_KEYS]
    if key is None:
        prompt = _shared_text(row, *answers)
        return [PromptCompletion(prompt, whole.removeprefix(prompt)) for whole in answers]
    prompt = completion.alpaca_prompt(row) if key == "instruction" else require_text(row[key], key)
    return [PromptCompletion(prompt, answer) for answer in answers]


def _shared_text(row: Row, chosen: str, rejected: str) -> str:
    """The prompt of two whole texts: their shared opening.

    Where exactly it ends hardly matters: what both answers then open with cancels in their difference.
    """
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
        found = re.match(r"(?s).*\s", shared)
        shared = found[0] if found else shared
    if not shared.strip():
        raise BadRowError(f"the row has no prompt, and chosen and rejected do not open alike. {_NO_PROMPT}")
    return shared.rstrip(" ")


def as_conversations(row: Row) -> list[list[Turn]]:
    """The turns of the chosen chat and of the rejected one, each with the prompt."""
    key = pair_prompt_key(row)
    if key is None and holds_texts(row):
        shared = _shared_text(row, *(text_field(row, side, "preference") for side in ANSWER_KEYS))
        answers = {side: row[side].removeprefix(shared).lstrip() for side in ANSWER_KEYS}
        return as_conversations(row | answers | {"prompt": shared})
    sides = []
    for column in ANSWER_KEYS:
        turns = column_turns(row, column, "assistant", "preference")
        if not turns or turns[-1].is_prompt:
            raise BadRowError("this must end with the assistant's answer.", turns[-1].field if turns else column)
        sides.append(turns)
    if key is None:
        prompts = [side[:-1] for side in sides if side[0].is_prompt]
        if not prompts:
            raise BadRowError(f"the row has answers and no prompt. {_NO_PROMPT}")
        return [side if side[0].is_prompt else prompts[0] + side for side in sides]
    prompt = completion.alpaca_turns(row) if key == "instruction" else column_turns(row, key, "user", "preference")
    if not prompt[-1].is_prompt:
        raise BadRowError("a prompt cannot end with an answer. Move it into chosen and rejected.", prompt[-1].field)
    return [_with_prompt(side, prompt) for side in sides]


def _with_prompt(side: list[Turn], prompt: list[Turn]) -> list[Turn]:
    """One side of a pair, after the row's prompt unless it opens with that already."""
    if side[0].is_prompt:
        history = [turn.message.get("content") for turn in side[:-1]]
        opening = [turn.message.get("content") for turn in prompt]
        # The conversation may add a system prompt of its own.
        if opening in (history[: len(opening)], history[1 : len(opening) + 1]):
            return side
        if any(turn.role not in ("system", "developer") for turn in prompt):
            raise BadRowError("this does not open with the row's prompt. Keep one of the two.", side[0].field)
    return prompt + side
