"""Checks that a row means what it would train: of its unread columns, and of an empty prompt."""

from collections.abc import Collection, Iterator

from megatrain_cli.data.chat.turns import Turn, peek_turn
from megatrain_cli.data.formats.columns import ANSWER_KEYS, CHAT_KEYS, PAIR_PROMPT_KEYS, fold_name, spells_messages
from megatrain_cli.data.formats.detect import main_keys
from megatrain_cli.data.formats.preference import holds_tokens, pair_prompt_key
from megatrain_cli.data.formats.prompt import other_columns, prompt_key
from megatrain_cli.data.records import BadRowError, Row, SuspectData, is_filled, shorten
from megatrain_cli.recipe.sources import RowFormat

_CHAT_COLUMNS = (*CHAT_KEYS, "chat_template_kwargs")
_OPTIONAL_KEYS: dict[RowFormat, tuple[str, ...]] = {
    "alpaca": (*_CHAT_COLUMNS, "input", "history"),
    "text": (),
    "tokens": ("labels", "attention_mask"),
}
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_ANSWERS = ("completion", "chosen", "rejected", "output", "response", "answer")
_LOSS_MASK_COLUMNS = ("loss_mask", "loss_weight", "loss_scale")
_AS_INPUT = "To put it in the prompt, read the rows as Alpaca's: name instruction, input and output in data.columns."
_SYSTEM_NAMES = ("system_prompt", "system_message")
_AS_SYSTEM = "To be the system prompt, it must be the row's only one, and text, and the chat template must take it."
_CONTEXT = dict.fromkeys(("instruction", "input", "context"), _AS_INPUT) | dict.fromkeys(_SYSTEM_NAMES, _AS_SYSTEM)
_INTO_PROMPT = "If the model needs it, move it into the prompt."
_OTHER_CONTEXT: dict[RowFormat, dict[str, str]] = {
    "preference": _CONTEXT | dict.fromkeys(("input", "context", *PAIR_PROMPT_KEYS), _INTO_PROMPT),
    "prompt": _CONTEXT | dict.fromkeys(("instruction", "input", "context", "history"), _INTO_PROMPT),
}


def unread_columns(row: Row, row_format: RowFormat) -> list[str]:
    if row_format == "prompt":
        return [key for key in other_columns(row, row_format) if key not in _CHAT_COLUMNS]
    read = (*main_keys(row_format), *_OPTIONAL_KEYS.get(row_format, _CHAT_COLUMNS))
    if row_format == "preference" and (prompt := pair_prompt_key(row)):
        read += (prompt, "input", "history") if prompt == "instruction" else (prompt,)
    return [key for key in row if key not in read]


def column_aliases(row: Row, row_format: RowFormat, ignored: Collection[str]) -> dict[str, str]:
    """Unread columns whose meaning is plain, each under the name of the column that it stands for."""
    aliases: dict[str, str] = {}
    for key, name, value in _filled_unread(row, row_format, ignored):
        if name in _SYSTEM_NAMES:
            ours = "system"
        elif name == "context" and "instruction" in row and "instruction" not in unread_columns(row, row_format):
            ours = "input"  # as in Dolly
        else:
            continue
        is_free = not is_filled(row.get(ours)) and not _is_tokenized(row, row_format)
        if is_free and isinstance(value, str) and not _is_in_prompt(value, row, row_format):
            aliases.setdefault(ours, key)
    return aliases


def refuse_unread(row: Row, row_format: RowFormat, ignored: Collection[str]) -> None:
    """Refuses a row that, without an unread column, would surely train something other than what was meant."""
    for key, name, value in _filled_unread(row, row_format, ignored):
        if problem := _changed_meaning(name, value, row, row_format):
            raise BadRowError(problem, key, "Or name the column in data.ignore_columns.")


def _changed_meaning(name: str, value: object, row: Row, row_format: RowFormat) -> str | None:
    """Why the row is wrong without this column, and what to do. None if it is not."""
    if name in _MEDIA:
        return "only text is trained, so the model would answer without this. Remove the column."
    if row_format == "prompt":  # its other columns are for the rewards
        return None
    if name == "history" and not _is_repeated(value, row, row_format):
        return "only Alpaca rows have their history read. Put these turns in a list of messages."
    if row_format != "preference" and _marks_answer_to_avoid(name, value, row, row_format):
        return "false marks a completion that the model should not learn. Remove the row."
    items = value if isinstance(value, list) else [value]
    if name in _LOSS_MASK_COLUMNS and any(_word(item) in ("0", "0.0", "false") for item in items):
        return "this marks text as untrained, and only marks on a message or a part are honoured. Move it there."
    if name in _ANSWERS and _ends_unanswered(row, row_format):
        return (
            "the messages do not end in an answer, and this column is not read. Add the answer to them, name both "
            "columns in data.columns as `prompt` and `completion`, or set objective.name for pairs or prompts alone "
            "(to distil, objective.rows=prompts)."
        )
    return None


def suspect_columns(
    row: Row, row_format: RowFormat, ignored: Collection[str], renamed: dict[str, str]
) -> Iterator[SuspectData]:
    """Columns that may be a mistake and may be ordinary. `renamed` is data.columns."""
    for key, name, value in _filled_unread(row, row_format, ignored):
        if found := _unread_problem(name, value, row, row_format):
            problem, fix = found
            theirs = shorten(renamed.get(key, key))
            advice = f"{fix} If the model is not to see it, add {theirs} to data.ignore_columns."
            yield SuspectData(f"`{theirs}` {problem}", kind="unread_columns", advice=advice)
    prompt = row.get("prompt")
    has_text_prompt = row_format == "preference" and isinstance(prompt, str) and is_filled(prompt)
    if has_text_prompt and all(isinstance(row.get(key), str) and row[key].startswith(prompt) for key in ANSWER_KEYS):
        theirs = shorten(renamed.get("prompt", "prompt"))
        problem = f"`{theirs}` opens both answers too, so the model sees it twice."
        advice = f"If they are whole texts, add {theirs} to data.ignore_columns."
        yield SuspectData(problem, kind="repeated_prompts", advice=advice)
    for key in main_keys(row_format):
        if isinstance(row.get(key), str) and spells_messages(row[key]):
            problem = f"`{shorten(renamed.get(key, key))}` holds messages as JSON, and is read as text."
            yield SuspectData(problem, kind="json_text", advice="For a chat, name it in data.columns.messages.")


def _unread_problem(name: str, value: object, row: Row, row_format: RowFormat) -> tuple[str, str] | None:
    """What is wrong with leaving the column unread, and how to have it read."""
    context = _OTHER_CONTEXT.get(row_format, _CONTEXT)
    if name == "label" and row_format not in _OTHER_CONTEXT:
        if _word(value) in ("0", "0.0", "-1", "-1.0") and _word(value) != _last_answer(row, row_format):
            fix = "To make such rows bad ones, name it in data.columns.kto_tag."
            return f"is {_word(value)}, which may be a class, or may mark an answer to avoid.", fix
    elif name in context:
        if not _is_tokenized(row, row_format) and not _is_in_prompt(value, row, row_format):
            return "is not read, so the model answers without it.", context[name]
    elif row_format == "prompt" and name in ("messages", "conversations"):
        last = peek_turn(value, -1)
        if last is not None and last.is_prompt and not _is_repeated(value, row, row_format):
            return "is not read beside `prompt`.", "If these turns are the prompt, add prompt to data.ignore_columns."
    return None


def _is_tokenized(row: Row, row_format: RowFormat) -> bool:
    return prompt_key(row, row_format) == "input_ids" if row_format == "prompt" else holds_tokens(row)


def _filled_unread(row: Row, row_format: RowFormat, ignored: Collection[str]) -> list[tuple[str, str, object]]:
    """Each unread column's key, folded name and value. `ignored` holds folded names."""
    keys = [] if row_format in ("text", "tokens") else unread_columns(row, row_format)
    filled = [(key, fold_name(key), row[key]) for key in keys if is_filled(row[key]) and row[key] not in ("[]", "null")]
    return [(key, name, value) for key, name, value in filled if name not in ignored]


def _marks_answer_to_avoid(name: str, value: object, row: Row, row_format: RowFormat) -> bool:
    """Whether the column rejects the answer. A `label` may be a class instead: if 0, or if the answer is "false"."""
    if name == "label" and _word(value) == "false":
        return "kto_tag" in map(fold_name, row) or _last_answer(row, row_format) != "false"
    return name == "kto_tag" and _word(value) in ("false", "0", "0.0", "-1", "-1.0")


def _last_answer(row: Row, row_format: RowFormat) -> str:
    answer = row.get(main_keys(row_format)[-1])
    last = peek_turn(answer, -1)
    return _word(answer if last is None else last.message.get("content"))


def _ends_unanswered(row: Row, row_format: RowFormat) -> bool:
    last = peek_turn(row.get(main_keys(row_format)[0]), -1) if row_format in ("messages", "sharegpt") else None
    return last is not None and (last.is_prompt or last.role in ("tool_response", "function_response"))


def _is_in_prompt(value: object, row: Row, row_format: RowFormat) -> bool:
    """Whether the model is given this text anyway. An answer that quotes it does not count."""
    if row_format not in _OTHER_CONTEXT:
        key = main_keys(row_format)[-1]
        row = row | {key: row[key][:-1] if isinstance(row.get(key), list) else None}
    if row_format == "preference" and isinstance(value, list):
        last = peek_turn(value, -1)
        if last is not None and "role" in last.message and not last.is_prompt:
            value = value[:-1]  # a set whose answers were sampled anew keeps the first answer in its `messages`
    return _is_repeated(value, row, row_format)


def _is_repeated(value: object, row: Row, row_format: RowFormat) -> bool:
    """Whether the columns that are read hold this text too. Converted sets often keep their old columns."""
    unread = unread_columns(row, row_format)
    read = list(map(str, values_in([item for key, item in row.items() if key not in unread])))
    return all(any(str(text).strip() in whole for whole in read) for text in values_in(value))


def values_in(value: object) -> Iterator[object]:
    """The texts and numbers at any depth, but for the names of roles."""
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in ("role", "from")]
    if isinstance(value, list):
        for item in value:
            yield from values_in(item)
    elif value is not None:
        yield value


def _word(value: object) -> str:
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""


def empty_prompt_key(row: Row, row_format: RowFormat) -> str | None:
    """The column of the row's prompt, if all that the user says in it is blank."""
    if row_format in ("text", "tokens"):
        return None
    if row_format == "prompt":
        key = prompt_key(row, row_format)
    elif row_format == "preference":
        key = pair_prompt_key(row) or "chosen"
    else:
        key = main_keys(row_format)[0]
    value = row.get(key)
    if key == "instruction":
        is_empty = not is_filled(value) and not is_filled(row.get("input"))
    elif isinstance(value, list):
        turns = [Turn.of(given, key) for given in value if isinstance(given, dict)]
        said = [turn.message.get("content") for turn in turns if turn.role in ("user", "human")]
        is_empty = bool(said) and all(map(_is_blank, said))
    else:
        is_empty = key == "prompt" and not is_filled(value)
    return key if is_empty else None


def _is_blank(content: object) -> bool:
    if isinstance(content, list):
        return all(isinstance(part, dict) and "text" in part and not is_filled(part["text"]) for part in content)
    return isinstance(content, str) and not content.strip()
