"""Columns that a layout does not read, but that may change what a row means."""

from collections.abc import Iterator

from megatrain_cli.data.cells import spells_messages
from megatrain_cli.data.columns import fold_name
from megatrain_cli.data.layouts import main_keys, rename_turn
from megatrain_cli.data.preferences import pair_prompt_key
from megatrain_cli.data.prompt_rows import other_columns
from megatrain_cli.data.prompts import asks
from megatrain_cli.data.rows import BadRowError, Row, is_filled
from megatrain_cli.data.tasks import ANSWER_KEYS, CHAT_KEYS, PAIR_PROMPT_KEYS
from megatrain_cli.recipe.sources import Layout

_OPTIONAL_KEYS: dict[Layout, tuple[str, ...]] = {
    "alpaca": (*CHAT_KEYS, "input", "history"),
    "text": (),
    "tokens": ("labels", "attention_mask"),
}
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ANSWERS = ("completion", "chosen", "rejected", "output", "response", "answer")
_AS_INPUT = "To put it in the prompt, read the rows as Alpaca's: name instruction, input and output in data.columns."
_AS_SYSTEM = "To use it as the system prompt, name it in data.columns.system."
_CONTEXT = {"input": _AS_INPUT, "context": _AS_INPUT, "system_prompt": _AS_SYSTEM, "system_message": _AS_SYSTEM}
_INTO_PROMPT = "If the model needs it, move it into the prompt."
_OTHER_CONTEXT: dict[Layout, dict[str, str]] = {
    "preference": _CONTEXT | dict.fromkeys(("input", "context", *PAIR_PROMPT_KEYS), _INTO_PROMPT),
    "prompt": _CONTEXT | dict.fromkeys(("input", "context", "history"), _INTO_PROMPT),
}


def unread_columns(row: Row, layout: Layout) -> list[str]:
    if layout == "prompt":
        return [key for key in other_columns(row, layout) if key not in CHAT_KEYS]
    if layout == "preference":
        asked = pair_prompt_key(row)
        others = _OPTIONAL_KEYS["alpaca"] if asked == "instruction" else CHAT_KEYS
        return [key for key in row if key not in (asked, *ANSWER_KEYS, *others)]
    read = (*main_keys(layout), *_OPTIONAL_KEYS.get(layout, CHAT_KEYS))
    return [key for key in row if key not in read]


def refuse_unread(row: Row, layout: Layout) -> None:
    """Where passing over a column would surely train something other than what the row's author meant."""
    for key, name, value in _filled_beside_answer(row, layout):
        if name in _MEDIA:
            raise BadRowError("only text is trained, so the model would answer without this. Remove the column.", key)
        if layout == "prompt":  # its other columns are for the rewards
            continue
        if name == "history" and not _is_repeated(value, row, layout):
            raise BadRowError("only Alpaca rows have their history read. Put these turns in a list of messages.", key)
        if layout != "preference" and _marks_bad(name, value) and not _answers_false(row, layout):
            raise BadRowError(
                "false marks a completion that the model should not learn. Remove the row or the key.", key
            )
        if name in _ANSWERS and _ends_unanswered(row, layout):
            turns, objective = main_keys(layout)[0], "dpo" if name in ANSWER_KEYS else "grpo"
            raise BadRowError(
                "the messages do not end in an answer, and this column is not read. Add the answer to them, or name "
                f"both columns in data.columns, as in {{prompt: {turns}, completion: {key}}}. Or set "
                f"objective.name to {objective}.",
                key,
            )


def doubts(row: Row, layout: Layout) -> Iterator[tuple[str, str]]:
    """Columns that may be a mistake and may be ordinary, each with what to say of it."""
    context = _OTHER_CONTEXT.get(layout, _CONTEXT)
    for key, name, value in _filled_beside_answer(row, layout):
        if name == "label" and layout not in _OTHER_CONTEXT and _word(value) in ("0", "0.0", "-1"):
            yield key, f"is {_word(value)}. If that marks a bad answer, remove such rows: they are trained."
        elif name in context and not _is_repeated(value, row, layout):
            yield key, f"is not read, so the model answers without it. {context[name]}"
        elif layout == "prompt" and name in ("messages", "conversations") and _says_more(value, row):
            yield key, "is not read, since the row has `prompt`. If these turns are the prompt, remove that column."
    if layout == "preference" and _answers_repeat_prompt(row):
        yield "prompt", "opens both answers too, so the model sees it twice. If they are whole texts, remove it."
    for key in main_keys(layout):
        if isinstance(row.get(key), str) and spells_messages(row[key]):
            yield key, "holds messages as JSON, and is read as text. For a chat, name it in data.columns.messages."


def _says_more(turns: object, row: Row) -> bool:
    """Than the row's prompt, leaving aside an answer at their end."""
    last = rename_turn(turns[-1]) if isinstance(turns, list) else None
    return isinstance(last, dict) and asks(last) and not _is_repeated(turns, row, "prompt")


def _answers_repeat_prompt(row: Row) -> bool:
    prompt, *answers = (row.get(key) for key in ("prompt", *ANSWER_KEYS))
    is_text = isinstance(prompt, str) and is_filled(prompt)
    return is_text and all(isinstance(answer, str) and answer.startswith(str(prompt)) for answer in answers)


def _filled_beside_answer(row: Row, layout: Layout) -> list[tuple[str, str, object]]:
    keys = [] if layout in ("text", "tokens") else unread_columns(row, layout)
    return [(key, fold_name(key), row[key]) for key in keys if is_filled(row[key]) and row[key] not in ("[]", "null")]


def _marks_bad(name: str, value: object) -> bool:
    # Unpaired preference sets mark the answers that are to be avoided. A `label` of 0 may as well be a class.
    return _word(value) in {"label": ("false",), "kto_tag": ("false", "0", "0.0")}.get(name, ())


def _answers_false(row: Row, layout: Layout) -> bool:
    """Then a false label is the class that the answer spells out."""
    answer = row.get(main_keys(layout)[-1])
    if isinstance(answer, list) and answer and isinstance(last := rename_turn(answer[-1]), dict):
        answer = last.get("content")
    return "kto_tag" not in map(fold_name, row) and _word(answer) == "false"


def _ends_unanswered(row: Row, layout: Layout) -> bool:
    turns = row.get(main_keys(layout)[0]) if layout in ("messages", "sharegpt") else None
    last = rename_turn(turns[-1]) if isinstance(turns, list) and turns else None
    return isinstance(last, dict) and (asks(last) or _word(last.get("role")) in ("tool_response", "function_response"))


def _is_repeated(value: object, row: Row, layout: Layout) -> bool:
    """Sets that were converted often keep the columns that they were made from."""
    unread = unread_columns(row, layout)
    read = list(_texts([item for key, item in row.items() if key not in unread]))
    return all(any(text.strip() in whole for whole in read) for text in _texts(value))


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


def _word(value: object) -> str:
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""
