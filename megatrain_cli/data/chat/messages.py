"""The checked content of a chat."""

import json
from collections.abc import Collection
from itertools import groupby
from typing import Any, NamedTuple

from megatrain_cli.data.chat.content_parts import (
    MEDIA_PARTS,
    REASONING_PARTS,
    TEXT_PARTS,
    MaskedText,
    kind_of,
    only_parts,
    read_text,
    split_turn,
)
from megatrain_cli.data.chat.loss_masks import (
    CONTENT_RANGE_KEYS,
    LOSS_MASK_KEYS,
    REASONING_RANGE_KEYS,
    SWIFT_KEYS,
    LossMask,
    Span,
    covers,
    read_loss_mask,
    read_ranges,
)
from megatrain_cli.data.chat.thinking import Arguments
from megatrain_cli.data.chat.tools import TOOL_KEYS, Call, Tool, as_json, as_list, link_results, read_calls, read_tools
from megatrain_cli.data.row_errors import BadRowError, Row, describe, is_filled, list_keys, require_text, shorten

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
ARGUMENTS_KEY = "chat_template_kwargs"

_CALLING_ROLES = ("function_call", "tool_call")
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_CALL_KEYS = ("tool_calls", "tool_call", "toolCalls", "toolCall", "function_call", "function_calls", "functionCall")
_READ_ANSWER_KEYS = ("role", "content", "name", "id", *REASONING_KEYS)

# Lists of reasoning, as OpenRouter and LiteLLM log them.
_REASONING_LIST_KEYS = ("reasoning_details", "thinking_blocks")
# When a turn is split into several messages, these keys stay with the first.
_OPENING_KEYS = (*_CALL_KEYS, *REASONING_KEYS, *_REASONING_LIST_KEYS, *REASONING_RANGE_KEYS)


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    fields: list[str]  # where the row holds each message
    masks: list[LossMask]  # of each message
    arguments: Arguments  # the row's own, for the template

    def before(self, index: int) -> "Chat":
        return self._replace(messages=self.messages[:index], fields=self.fields[:index], masks=self.masks[:index])

    def only(self, indices: list[int]) -> "Chat":
        return self._replace(
            messages=[self.messages[index] for index in indices],
            fields=[self.fields[index] for index in indices],
            masks=[self.masks[index] for index in indices],
        )

    def changed(self, index: int, **changes: object) -> "Chat":
        messages = list(self.messages)
        messages[index] = messages[index] | changes
        return self._replace(messages=messages)


class _Entry(NamedTuple):
    field: str
    message: Message
    mask: LossMask = LossMask()


def read_chat(row: Row, system_tool_keys: Collection[str] = ()) -> Chat:
    """Tools under `system_tool_keys` stay in a system message, for a template that reads them only there."""
    given = row["messages"]
    if not isinstance(given, list):
        raise BadRowError(f"expected a list of messages, found {describe(given)}.", "messages")
    if row.get("documents"):  # other trainers act on it
        raise BadRowError("documents are not passed to the chat template. Put their text in a message.", "documents")
    entries = [_read_entry(turn, field) for field, turn in split_turns(given)]
    tools = _take_tools(row, entries, system_tool_keys)
    entries = [entry for entry in entries if not _is_empty_system_prompt(entry.message)]
    entries = _system_column(row, entries[0].message if entries else None) + _join_calls(entries)
    messages = [entry.message for entry in entries]
    link_results(messages)
    fields = [entry.field for entry in entries]
    return Chat(messages, tools, fields, [entry.mask for entry in entries], read_arguments(row))


def read_arguments(row: Row) -> Arguments:
    """The row's arguments for the template. Tables give each row every argument, as null where it has none."""
    key = ARGUMENTS_KEY
    objects = as_list(row[key], key) if is_filled(row.get(key)) else []
    if len(objects) > 1 or not all(isinstance(each, dict) for each in objects):
        raise BadRowError(f"expected an object, found {describe(row[key])}.", key)
    arguments = json.loads(as_json(objects[0], key)) if objects else {}
    return {name: value for name, value in arguments.items() if value is not None}


def split_turns(turns: list[Any], key: str = "messages") -> list[tuple[str, Any]]:
    """The messages of a row's turns, each with its field. A turn may hold several, or be part of one."""
    pieces = [piece for index, turn in enumerate(turns) for piece in split_turn(turn, f"{key}[{index}]", _OPENING_KEYS)]
    messages = []
    for is_answer, group in groupby(pieces, lambda piece: _is_bare_answer(piece[1])):
        run: list[tuple[str, Any]] = list(group)
        if is_answer and len(run) > 1 and any(is_filled(turn.get(mask)) for _, turn in run for mask in SWIFT_KEYS):
            # ms-swift marks the parts of one answer by giving each a message.
            parts = [{"text": turn["content"], "train": read_loss_mask(turn, field).is_trained} for field, turn in run]
            run = [(run[0][0], {"role": "assistant", "content": parts})]
        messages += run
    return messages


def _is_bare_answer(turn: object) -> bool:
    """Whether it is an assistant's message with only text and marks."""
    if not isinstance(turn, dict) or turn.get("role") != "assistant" or not isinstance(turn.get("content"), str):
        return False
    return all(key in ("role", "content", *SWIFT_KEYS) for key, value in turn.items() if is_filled(value))


def makes_calls(given: Row) -> bool:
    """Of a message as the row has it."""
    return str(given.get("role")).strip().lower() in _CALLING_ROLES or any(
        given.get(key) and given[key] not in ("[]", "null") for key in _CALL_KEYS
    )


def _take_tools(row: Row, entries: list[_Entry], system_tool_keys: Collection[str]) -> list[Tool]:
    """The row's tools and those in its messages, where most templates would pass over them."""
    tools = [tool for key in TOOL_KEYS for tool in read_tools(row.get(key), key)]
    has_answered = False
    for field, message, _ in entries:
        has_answered |= message["role"] == "assistant"
        for key in TOOL_KEYS:
            if message["role"] == "system" and key in system_tool_keys and message.get(key):
                continue
            new = [tool for tool in read_tools(message.pop(key, None), f"{field}.{key}") if tool not in tools]
            if new and has_answered:
                raise BadRowError(
                    "tools cannot be added once the answers begin. Move them to `tools`.", f"{field}.{key}"
                )
            tools += new
    return tools


def _is_empty_system_prompt(message: Message) -> bool:
    return message["role"] == "system" and not message["content"].strip() and not message.keys() & TOOL_KEYS


def _join_calls(entries: list[_Entry]) -> list[_Entry]:
    """Calls belong to the answer directly before them. As turns of their own, they would teach a stop before each."""
    joined: list[_Entry] = []
    for entry in entries:
        if "tool_calls" not in entry.message or not joined or joined[-1].message["role"] != "assistant":
            joined.append(entry)
            continue
        first = joined.pop()
        answer = first.message
        message = entry.message
        texts = {
            key: "\n\n".join(m[key] for m in (answer, message) if m[key].strip())
            for key in ("content", *REASONING_KEYS)
            if isinstance(answer.get(key), str) and isinstance(message.get(key), str)
        }
        calls = answer.get("tool_calls", []) + message["tool_calls"]
        joined.append(_Entry(first.field, answer | message | texts | {"tool_calls": calls}, _joined_mask(first, entry)))
    return joined


def _joined_mask(first: _Entry, calling: _Entry) -> LossMask:
    first_is_left_out = first.mask.is_trained is False
    if not calling.mask.is_partial and first_is_left_out == (calling.mask.is_trained is False):
        return first.mask
    if first_is_left_out and not calling.mask.is_partial and "tool_calls" not in first.message:
        content = Span(0, len(first.message["content"]))
        reasoning = Span(0, len(reasoning_of(first.message)))
        return LossMask(None, (content,), (reasoning,), first.mask.field)
    raise BadRowError(
        "this call is one turn with the message before it, so their marks cannot both be honoured. Mark them alike.",
        calling.field,
    )


def reasoning_of(message: Message) -> str:
    """The reasoning that is not in the content."""
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def _system_column(row: Row, first: Message | None) -> list[_Entry]:
    text = "" if row.get("system") is None else read_text(row["system"], "system").text
    if not text.strip():
        return []
    if first is None or first["role"] != "system":
        return [_Entry("system", {"role": "system", "content": text})]
    if first["content"].strip() != text.strip():
        raise BadRowError("the messages open with another system prompt. Keep one of the two.", "system")
    return []


def _read_entry(given: object, field: str) -> _Entry:
    if not isinstance(given, dict):
        raise BadRowError(f"expected an object with role and content, found {describe(given)}.", field)
    if "role" not in given:
        raise BadRowError(f"missing. This message has {list_keys(given)}.", f"{field}.role")
    name = given["role"].strip().lower() if isinstance(given["role"], str) else ""
    if name not in _ROLES:
        raise BadRowError(
            f"expected system, user, assistant or tool, found {describe(given['role'])}.", f"{field}.role"
        )
    # Exported tables give every message every key, and templates test whether a key is there.
    message = {
        key: value
        for key, value in given.items()
        if value not in (None, "") and key not in (*_CALL_KEYS, *LOSS_MASK_KEYS)
    }
    role = message["role"] = _ROLES[name]
    reasoning = MaskedText("")
    if role == "assistant":
        if isinstance(message.get("refusal"), str):
            given = given | {"content": _refusal(message, field)}
            message["content"] = message.pop("refusal")
        reasoning = _take_reasoning(given, message, field)
    if "toolCallId" in message:
        message.setdefault("tool_call_id", message.pop("toolCallId"))
    calls = _read_all_calls(given, field)
    if calls and role != "assistant":
        raise BadRowError(f"only the assistant calls tools, and this is a {role} message.", f"{field}.role")
    if name in _CALLING_ROLES and not calls:
        calls = read_calls(message.pop("content", None), f"{field}.content")
        if not calls:
            raise BadRowError("expected a call, with its name and arguments, found none.", f"{field}.content")
    if calls:
        message["tool_calls"] = calls
    content = _read_content(given, message, field)
    message["content"] = content.text
    if role == "assistant" and not calls and not content.text.strip():
        _check_plainly_empty(message, field)
    return _Entry(field, message, _read_loss_masks(given, field, content, reasoning, has_calls=bool(calls)))


def _read_all_calls(given: Row, field: str) -> list[Call]:
    calls: list[Call] = []
    for key in filter(given.get, _CALL_KEYS):
        more = read_calls(given[key], f"{field}.{key}")
        # Logs repeat a call under an older key.
        calls += [call for call in more if call["function"] not in [known["function"] for known in calls]]
        for index, call in enumerate(as_list(given[key], f"{field}.{key}")):
            mask = read_loss_mask(call if isinstance(call, dict) else {}, f"{field}.{key}[{index}]")
            if mask.is_trained is False and read_loss_mask(given, field).is_trained is not False:
                raise BadRowError("a call cannot be left untrained alone. Mark its whole message.", mask.field)
    return calls


def _read_content(given: Row, message: Message, field: str) -> MaskedText:
    if "tool_calls" in message:
        return read_text(message.get("content", ""), f"{field}.content")
    if "content" not in given:
        raise BadRowError(f"missing. This message has {list_keys(given)}.", f"{field}.content")
    content = message.get("content", given["content"])
    if content is None and message["role"] in ("system", "tool"):
        content = ""
    if message["role"] == "tool" and not isinstance(content, str) and not _holds_parts(content):
        content = as_json(content, f"{field}.content")
    return read_text(content, f"{field}.content")


def _take_reasoning(given: Row, answer: Message, field: str) -> MaskedText:
    """The answer's reasoning. Where that is in parts, under a key or in the content, it becomes text under a key."""
    kinds = (*TEXT_PARTS, *REASONING_PARTS)
    found = []
    for key in REASONING_KEYS:
        value = given.get(key)
        if isinstance(value, str | list | dict):
            found.append(read_text([value] if isinstance(value, dict) else value, f"{field}.{key}", kinds))
            # An empty text stays, for the templates that insist on the key.
            answer[key] = found[-1].text
    content = answer.get("content")
    if isinstance(content, list) and any(kind_of(part) in REASONING_PARTS for part in content):
        in_content = read_text(only_parts(content, REASONING_PARTS, keep=True), f"{field}.content", kinds)
        answer["content"] = only_parts(content, REASONING_PARTS, keep=False)
        if reasoning_of(answer).strip() not in ("", in_content.text.strip()):
            raise BadRowError("this answer has other reasoning under a key. Keep one of the two.", f"{field}.content")
        answer["reasoning_content"] = in_content.text
        found.insert(0, in_content)
    for key in _REASONING_LIST_KEYS:
        if isinstance(answer.get(key), list) and not reasoning_of(answer):
            # Encrypted reasoning, which may stand beside the text, is nothing that a model could learn.
            found.append(read_text(only_parts(answer[key], kinds, keep=True), f"{field}.{key}", kinds))
            answer["reasoning_content"] = found[-1].text
    return max(found, key=lambda each: (bool(each.untrained), bool(each.text)), default=MaskedText(""))


def _read_loss_masks(
    given: Row, field: str, content: MaskedText, reasoning: MaskedText, *, has_calls: bool
) -> LossMask:
    whole = read_loss_mask(given, field)
    if whole.is_trained is False:
        return whole
    content = _with_ranges(content, given, CONTENT_RANGE_KEYS, field)
    reasoning = _with_ranges(reasoning, given, REASONING_RANGE_KEYS, field)
    asking = whole.field or content.trained_field
    if not content.untrained and not reasoning.untrained:
        return LossMask(True if asking else None, field=asking)
    where = content.untrained_field or reasoning.untrained_field
    if not has_calls and covers(content.untrained, content.text) and covers(reasoning.untrained, reasoning.text):
        return LossMask(False, field=where)
    return LossMask(True if asking else None, content.untrained, reasoning.untrained, where)


def _with_ranges(text: MaskedText, given: Row, keys: tuple[str, ...], field: str) -> MaskedText:
    for key in keys:
        if given.get(key) not in (None, ""):
            untrained = (*text.untrained, *read_ranges(given[key], text.text, f"{field}.{key}"))
            text = MaskedText(text.text, untrained, f"{field}.{key}", f"{field}.{key}")
    return text


def _refusal(answer: Message, field: str) -> str:
    refusal = require_text(answer["refusal"], f"{field}.refusal")
    if read_text(answer.get("content", ""), f"{field}.content").text.strip() not in ("", refusal.strip()):
        raise BadRowError("this answer has other text under `content`. Keep one of the two.", f"{field}.refusal")
    return refusal


def _check_plainly_empty(answer: Message, field: str) -> None:
    for key, value in answer.items():
        if key not in _READ_ANSWER_KEYS and isinstance(value, str | list | dict) and value:
            raise BadRowError(
                f"empty, and `{shorten(key)}` is not read, so the model would learn to say nothing. Put the answer "
                "here or under `tool_calls`, or remove that key.",
                f"{field}.content",
            )


def _holds_parts(result: object) -> bool:
    """A tool's result may be any JSON, lists included."""
    kinds = (*TEXT_PARTS, *MEDIA_PARTS)
    return isinstance(result, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in result)
