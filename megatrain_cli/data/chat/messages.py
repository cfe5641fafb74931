"""A row's turns become a `Chat`: checked messages in the shape that chat templates are written for."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from megatrain_cli.data.chat import content_parts, loss_masks
from megatrain_cli.data.chat.content_parts import REASONING_PARTS, TEXT_PARTS, MaskedText, only_parts, read_text
from megatrain_cli.data.chat.loss_masks import LOSS_MASK_KEYS, LossMask, Span, covers, read_mark
from megatrain_cli.data.chat.thinking import REASONING_KEYS, REASONING_LIST_KEYS, Arguments, reasoning_of
from megatrain_cli.data.chat.tools import TOOL_KEYS, Call, Tool, as_json, as_list, link_results, read_calls, read_tools
from megatrain_cli.data.chat.turns import CALL_KEYS, CALLING_ROLES, Turn, one_message_each, read_turns
from megatrain_cli.data.records import BadRowError, Row, describe, is_filled, list_keys, require_text, shorten

Message = dict[str, Any]

ARGUMENTS_KEY = "chat_template_kwargs"

_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *CALLING_ROLES),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_READ_ANSWER_KEYS = ("role", "content", "name", "id", *REASONING_KEYS)


class Chat(NamedTuple):
    """What a chat template is given, and what the row says about training it."""

    messages: list[Message]
    tools: list[Tool]
    turns: list[Turn]  # each message before any template's changes, with its place in the row and its loss mask
    arguments: Arguments  # the row's own, for the template

    def before(self, index: int) -> "Chat":
        return self._replace(messages=self.messages[:index], turns=self.turns[:index])

    def only(self, indices: list[int]) -> "Chat":
        messages = [self.messages[index] for index in indices]
        return self._replace(messages=messages, turns=[self.turns[index] for index in indices])

    def changed(self, index: int, **changes: object) -> "Chat":
        """The chat, with these keys set in one message."""
        messages = list(self.messages)
        messages[index] = messages[index] | changes
        return self._replace(messages=messages)


def read_chat(row: Row, turns: list[Turn] | None = None, system_tool_keys: Collection[str] = ()) -> Chat:
    """The chat of `turns`, by default those of `messages`, with the row's system prompt, tools and arguments.

    Tools under `system_tool_keys` stay in a system message, for a template that reads them only there.
    """
    if turns is None:
        turns = read_turns(row["messages"], "messages")
    if row.get("documents"):  # other trainers act on it
        raise BadRowError("documents are not passed to the chat template. Put their text in a message.", "documents")
    turns = list(map(_checked, one_message_each(turns)))
    tools = _take_tools(row, turns, system_tool_keys)
    turns = [turn for turn in turns if not _is_empty_system_prompt(turn.message)]
    turns = _system_column(row, turns[0].message if turns else None) + _join_calls(turns)
    messages = [turn.message for turn in turns]
    link_results(messages)
    return Chat(messages, tools, turns, read_arguments(row))


def count_answers(turns: list[Turn]) -> int:
    """The number of answers that these turns make, once they are split and joined as for a chat."""
    joined = _join_calls(list(map(_checked, one_message_each(turns))))
    return sum(turn.role == "assistant" for turn in joined)


def read_arguments(row: Row) -> Arguments:
    """The row's arguments for the template. Tables give each row every argument, as null where it has none."""
    given = row.get(ARGUMENTS_KEY)
    objects = as_list(given, ARGUMENTS_KEY) if is_filled(given) else []
    if len(objects) > 1 or not all(isinstance(each, dict) for each in objects):
        raise BadRowError(f"expected an object, found {describe(given)}.", ARGUMENTS_KEY)
    arguments = json.loads(as_json(objects[0], ARGUMENTS_KEY)) if objects else {}
    return {name: value for name, value in arguments.items() if value is not None}


def _take_tools(row: Row, turns: list[Turn], system_tool_keys: Collection[str]) -> list[Tool]:
    """The row's tools and those in its messages, where most templates would pass over them."""
    tools = [tool for key in TOOL_KEYS for tool in read_tools(row.get(key), key)]
    has_answered = False
    for turn in turns:
        message = turn.message
        has_answered |= message["role"] == "assistant"
        for key in TOOL_KEYS:
            if message["role"] == "system" and key in system_tool_keys and message.get(key):
                continue
            field = f"{turn.field}.{key}"
            new = [tool for tool in read_tools(message.pop(key, None), field) if tool not in tools]
            if new and has_answered:
                raise BadRowError("tools cannot be added once the answers begin. Move them to `tools`.", field)
            tools += new
    return tools


def _is_empty_system_prompt(message: Message) -> bool:
    return message["role"] == "system" and not message["content"].strip() and not message.keys() & TOOL_KEYS


def _join_calls(turns: list[Turn]) -> list[Turn]:
    """Joins calls to the answer directly before them. As turns of their own, they would teach a stop before each."""
    joined: list[Turn] = []
    for turn in turns:
        if "tool_calls" not in turn.message or not joined or joined[-1].message["role"] != "assistant":
            joined.append(turn)
            continue
        first = joined.pop()
        answer = first.message
        message = turn.message
        texts = {
            key: "\n\n".join(text for text in (answer[key], message[key]) if text.strip())
            for key in ("content", *REASONING_KEYS)
            if isinstance(answer.get(key), str) and isinstance(message.get(key), str)
        }
        calls = answer.get("tool_calls", []) + message["tool_calls"]
        whole = answer | message | texts | {"tool_calls": calls}
        joined.append(first._replace(message=whole, mask=_joined_mask(first, turn)))
    return joined


def _joined_mask(first: Turn, calling: Turn) -> LossMask:
    first_is_left_out = first.mask.is_trained is False
    if not calling.mask.is_partial and first_is_left_out == (calling.mask.is_trained is False):
        return first.mask
    if first_is_left_out and not calling.mask.is_partial and "tool_calls" not in first.message:
        content = Span(0, len(first.message["content"]))
        reasoning = Span(0, len(reasoning_of(first.message)))
        return LossMask(None, (content,), (reasoning,))
    raise BadRowError("this call is one turn with the message before it. Give both the same mark.", calling.field)


def _system_column(row: Row, first: Message | None) -> list[Turn]:
    text = "" if row.get("system") is None else read_text(row["system"], "system").text
    if not text.strip():
        return []
    if first is None or first["role"] != "system":
        return [Turn.of_text("system", text, "system")]
    if first["content"].strip() != text.strip():
        raise BadRowError("the messages open with another system prompt. Keep one of the two.", "system")
    return []


def _checked(turn: Turn) -> Turn:
    """The turn, with its message in the shape that templates take, and with its loss mask."""
    given = turn.message
    if "role" not in given:
        raise BadRowError(f"missing. This message has {list_keys(given)}.", turn.role_field)
    if turn.role not in _ROLES:
        found = describe(given["role"])
        raise BadRowError(f"expected system, user, assistant or tool, found {found}.", turn.role_field)
    # Exported tables give every message every key, and templates test whether a key is there.
    taken = (*CALL_KEYS, *LOSS_MASK_KEYS)
    message = {key: value for key, value in given.items() if value not in (None, "") and key not in taken}
    message["role"] = _ROLES[turn.role]
    reasoning = MaskedText("")
    if message["role"] == "assistant":
        if isinstance(message.get("refusal"), str):
            _take_refusal(turn, message)
        reasoning = _take_reasoning(turn, message)
    if "toolCallId" in message:
        message.setdefault("tool_call_id", message.pop("toolCallId"))
    if calls := _take_calls(turn, message):
        message["tool_calls"] = calls
    content = _read_content(turn, message)
    message["content"] = content.text
    if message["role"] == "assistant" and not calls and not content.text.strip():
        _check_plainly_empty(turn, message)
    return turn._replace(message=message, mask=_message_mask(turn, content, reasoning, has_calls=bool(calls)))


def _take_calls(turn: Turn, message: Message) -> list[Call]:
    """The turn's calls, from under any key. A role such as `function_call` has its call for content, and loses that."""
    calls: list[Call] = []
    for key in filter(turn.message.get, CALL_KEYS):
        field = f"{turn.field}.{key}"
        more = read_calls(turn.message[key], field)
        # Logs repeat a call under an older key.
        calls += [call for call in more if call["function"] not in [known["function"] for known in calls]]
        for index, call in enumerate(as_list(turn.message[key], field)):
            if read_mark(call, f"{field}[{index}]") is False and read_mark(turn.message, turn.field) is not False:
                raise BadRowError("a call cannot be left untrained alone. Mark its whole message.", f"{field}[{index}]")
    if calls and message["role"] != "assistant":
        raise BadRowError(f"only the assistant calls tools, and this is a {message['role']} message.", turn.role_field)
    if turn.role in CALLING_ROLES and not calls:
        calls = read_calls(message.pop("content", None), turn.content_field)
        if not calls:
            raise BadRowError("expected a call, with its name and arguments, found none.", turn.content_field)
    return calls


def _read_content(turn: Turn, message: Message) -> MaskedText:
    if "tool_calls" in message:
        return read_text(message.get("content", ""), turn.content_field)
    if "content" not in turn.message and "content" not in message:
        raise BadRowError(f"missing. This message has {list_keys(turn.message)}.", turn.content_field)
    content = message.get("content", turn.message.get("content"))
    if content is None and message["role"] in ("system", "tool"):
        content = ""
    if message["role"] == "tool" and not isinstance(content, str) and not content_parts.holds_parts(content):
        content = as_json(content, turn.content_field)
    return read_text(content, turn.content_field)


def _take_reasoning(turn: Turn, answer: Message) -> MaskedText:
    """The answer's reasoning. Where that is in parts, under a key or in the content, it becomes text under a key."""
    kinds = (*TEXT_PARTS, *REASONING_PARTS)
    found = []
    for key in REASONING_KEYS:
        value = turn.message.get(key)
        if isinstance(value, str | list | dict):
            found.append(read_text([value] if isinstance(value, dict) else value, f"{turn.field}.{key}", kinds))
            # An empty text stays, for the templates that insist on the key.
            answer[key] = found[-1].text
    content = answer.get("content")
    if isinstance(content, list) and any(content_parts.kind_of(part) in REASONING_PARTS for part in content):
        in_content = read_text(only_parts(content, REASONING_PARTS, keep=True), turn.content_field, kinds)
        answer["content"] = only_parts(content, REASONING_PARTS, keep=False)
        if reasoning_of(answer).strip() not in ("", in_content.text.strip()):
            raise BadRowError("this answer has other reasoning under a key. Keep one of the two.", turn.content_field)
        answer["reasoning_content"] = in_content.text
        found.insert(0, in_content)
    for key in REASONING_LIST_KEYS:
        if isinstance(answer.get(key), list) and not reasoning_of(answer):
            # Encrypted reasoning, which may stand beside the text, is nothing that a model could learn.
            found.append(read_text(only_parts(answer[key], kinds, keep=True), f"{turn.field}.{key}", kinds))
            answer["reasoning_content"] = found[-1].text
    return max(found, key=lambda each: (bool(each.untrained), bool(each.text)), default=MaskedText(""))


def _message_mask(turn: Turn, content: MaskedText, reasoning: MaskedText, *, has_calls: bool) -> LossMask:
    """One mask, of those on the whole message, on its parts and on ranges of its characters."""
    whole = read_mark(turn.message, turn.field)
    if whole is False:
        return LossMask(False)
    content = _with_ranges(content, turn, loss_masks.CONTENT_RANGE_KEYS)
    reasoning = _with_ranges(reasoning, turn, loss_masks.REASONING_RANGE_KEYS)
    mask = LossMask(True if content.asks_to_train else whole, content.untrained, reasoning.untrained)
    if mask.is_partial and not has_calls and all(covers(each.untrained, each.text) for each in (content, reasoning)):
        return LossMask(False)
    return mask


def _with_ranges(text: MaskedText, turn: Turn, keys: tuple[str, ...]) -> MaskedText:
    for key in keys:
        if turn.message.get(key) not in (None, ""):
            untrained = loss_masks.read_ranges(turn.message[key], text.text, f"{turn.field}.{key}")
            text = MaskedText(text.text, (*text.untrained, *untrained), asks_to_train=True)
    return text


def _take_refusal(turn: Turn, answer: Message) -> None:
    refusal = require_text(answer.pop("refusal"), f"{turn.field}.refusal")
    if read_text(answer.get("content", ""), turn.content_field).text.strip() not in ("", refusal.strip()):
        raise BadRowError("this answer has other text under `content`. Keep one of the two.", f"{turn.field}.refusal")
    answer["content"] = refusal


def _check_plainly_empty(turn: Turn, answer: Message) -> None:
    """Refuses an empty answer if a key that is not read may hold the real one."""
    for key, value in answer.items():
        if key not in _READ_ANSWER_KEYS and isinstance(value, str | list | dict) and value:
            problem = f"empty, and `{shorten(key)}` is not read. Put the answer here or under `tool_calls`."
            raise BadRowError(f"{problem} Or remove that key.", turn.content_field)
