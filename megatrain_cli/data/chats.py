"""The checked content of a chat."""

from collections.abc import Collection
from typing import Any, NamedTuple

from megatrain_cli.data.rows import BadRowError, Row, describe, list_keys, require_text, shorten
from megatrain_cli.data.tool_use import TOOL_KEYS, Call, Tool, as_json, link_results, read_calls, read_tools

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_CALLING_ROLES = ("function_call", "tool_call")
_ROLE_NAMES = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLING_ROLES),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {name: role for role, names in _ROLE_NAMES.items() for name in names}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url")
_CALL_KEYS = ("tool_calls", "tool_call", "toolCalls", "toolCall", "function_call", "function_calls", "functionCall")
_READ_ANSWER_KEYS = ("role", "content", "name", "id", *REASONING_KEYS)

# Other tools act on these keys. To pass over one would train something other than what the row's author meant.
_UNREAD_CHAT_KEYS = {
    "documents": "documents are not passed to the chat template. Put their text in a message.",
    "chat_template_kwargs": "arguments are not passed to the chat template. Set them inside data.chat_template.",
}
# Each with the value that leaves an answer as it is.
_MESSAGE_MASK_KEYS = {"weight": 1, "train": 1, "training": 1, "loss": 1, "loss_mask": 1, "mask": 0}


class Chat(NamedTuple):
    messages: list[Message]
    tools: list[Tool]
    fields: list[str]  # where the row holds each message

    def before(self, index: int) -> "Chat":
        return Chat(self.messages[:index], self.tools, self.fields[:index])

    def changed(self, index: int, **changes: object) -> "Chat":
        messages = list(self.messages)
        messages[index] = messages[index] | changes
        return self._replace(messages=messages)


def read_chat(row: Row, system_tool_keys: Collection[str] = ()) -> Chat:
    """Tools under `system_tool_keys` stay in a system message, for a template that reads them only there."""
    given = row["messages"]
    if not isinstance(given, list):
        raise BadRowError(f"expected a list of messages, found {describe(given)}.", "messages")
    for key, problem in _UNREAD_CHAT_KEYS.items():
        if row.get(key):
            raise BadRowError(problem, key)
    read = {f"messages[{index}]": _read_message(message, f"messages[{index}]") for index, message in enumerate(given)}
    tools = _take_tools(row, read, system_tool_keys)
    by_field = {
        field: m for field, m in read.items() if m["role"] != "system" or m["content"].strip() or m.keys() & TOOL_KEYS
    }
    by_field = _system_column(row, next(iter(by_field.values()), None)) | _join_calls(by_field)
    messages = list(by_field.values())
    link_results(messages)
    return Chat(messages, tools, list(by_field))


def makes_calls(given: Row) -> bool:
    """Of a message as the row has it."""
    return str(given.get("role")).strip().lower() in _CALLING_ROLES or any(
        given.get(key) and given[key] not in ("[]", "null") for key in _CALL_KEYS
    )


def _take_tools(row: Row, by_field: dict[str, Message], system_tool_keys: Collection[str]) -> list[Tool]:
    """The row's tools and those in its messages, where most templates would pass over them."""
    tools = [tool for key in TOOL_KEYS for tool in read_tools(row.get(key), key)]
    has_answered = False
    for field, message in by_field.items():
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


def _join_calls(by_field: dict[str, Message]) -> dict[str, Message]:
    """Calls belong to the answer directly before them. As turns of their own, they would teach a stop before each."""
    joined: list[tuple[str, Message]] = []
    for field, message in by_field.items():
        if "tool_calls" in message and joined and joined[-1][1]["role"] == "assistant":
            field, answer = joined.pop()
            texts = {
                key: "\n\n".join(m[key] for m in (answer, message) if m[key].strip())
                for key in ("content", *REASONING_KEYS)
                if isinstance(answer.get(key), str) and isinstance(message.get(key), str)
            }
            message = answer | message | texts | {"tool_calls": answer.get("tool_calls", []) + message["tool_calls"]}
        joined.append((field, message))
    return dict(joined)


def _system_column(row: Row, first: Message | None) -> dict[str, Message]:
    text = "" if row.get("system") is None else _read_text(row["system"], "system")
    if not text.strip():
        return {}
    if first is None or first["role"] != "system":
        return {"system": {"role": "system", "content": text}}
    if first["content"].strip() != text.strip():
        raise BadRowError("the messages open with another system prompt. Keep one of the two.", "system")
    return {}


def _read_message(given: object, field: str) -> Message:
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
    message = {key: value for key, value in given.items() if value not in (None, "") and key not in _CALL_KEYS}
    role = message["role"] = _ROLES[name]
    if role == "assistant":
        _check_answer_keys(message, field)
        if isinstance(message.get("refusal"), str):
            given = given | {"content": _refusal(message, field)}
            message["content"] = message.pop("refusal")
    if "toolCallId" in message:
        message.setdefault("tool_call_id", message.pop("toolCallId"))

    calls: list[Call] = []
    for key in filter(given.get, _CALL_KEYS):
        more = read_calls(given[key], f"{field}.{key}")
        # Logs repeat a call under an older key.
        calls += [call for call in more if call["function"] not in [known["function"] for known in calls]]
    if calls and role != "assistant":
        raise BadRowError(f"only the assistant calls tools, and this is a {role} message.", f"{field}.role")
    if name in _CALLING_ROLES and not calls:
        calls = read_calls(message.pop("content", None), f"{field}.content")
        if not calls:
            raise BadRowError("expected a call, with its name and arguments, found none.", f"{field}.content")
    if calls:
        return message | {"content": _read_text(message.get("content", ""), f"{field}.content"), "tool_calls": calls}

    if "content" not in given:
        raise BadRowError(f"missing. This message has {list_keys(given)}.", f"{field}.content")
    content = "" if given["content"] is None and role in ("system", "tool") else given["content"]
    if role == "tool" and not isinstance(content, str) and not _holds_parts(content):
        content = as_json(content, f"{field}.content")
    message["content"] = _read_text(content, f"{field}.content")
    if role == "assistant" and not message["content"].strip():
        _check_plainly_empty(message, field)
    return message


def _refusal(answer: Message, field: str) -> str:
    refusal = require_text(answer["refusal"], f"{field}.refusal")
    if _read_text(answer.get("content", ""), f"{field}.content").strip() not in ("", refusal.strip()):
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


def _check_answer_keys(answer: Message, field: str) -> None:
    for key, neutral in _MESSAGE_MASK_KEYS.items():
        if answer.get(key, neutral) != neutral:
            raise BadRowError(
                "answers cannot be weighted or left out one by one. Remove the key; data.train_on chooses answers.",
                f"{field}.{key}",
            )
    if answer.get("tool_responses"):
        raise BadRowError(
            "results inside an answer would be trained. Give each as a `tool` message.", f"{field}.tool_responses"
        )


def _holds_parts(result: object) -> bool:
    """A tool's result may be any JSON, lists included."""
    kinds = (*_TEXT_PARTS, *_MEDIA_PARTS)
    return isinstance(result, list) and any(isinstance(part, dict) and part.get("type") in kinds for part in result)


def _read_text(content: object, field: str) -> str:
    if isinstance(content, list):
        return "".join(_read_part(part, f"{field}[{index}]") for index, part in enumerate(content))
    return require_text(content, field)


def _read_part(part: object, field: str) -> str:
    if not isinstance(part, dict):
        return require_text(part, field)
    kind = part.get("type") or next((key for key in _MEDIA_PARTS if part.get(key)), "text")
    if kind not in _TEXT_PARTS:
        raise BadRowError(f"only text is trained, and this part is {describe(kind)}. Remove it.", field)
    return require_text(part.get("text"), f"{field}.text")
