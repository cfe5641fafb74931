"""Tools, calls and results, brought to the shape that chat templates are written for."""

import json
from typing import Any

from megatrain_cli.data.records import BadRowError, describe, list_keys, require_text

Tool = dict[str, Any]
Call = dict[str, Any]

TOOL_KEYS = ("tools", "functions")

_KEYS_OF_A_CALL = ("type", "function", "name", "arguments", "id", "call_id", "index")
_ARGUMENT_NAMES = ("args", "input", "parameters", "params")
_EMPTY: tuple[object, ...] = (None, "", "{}", {})


def read_tools(value: object, field: str) -> list[Tool]:
    return [_read_tool(item, f"{field}[{index}]") for index, item in enumerate(as_list(value, field))]


def read_calls(value: object, field: str) -> list[Call]:
    """A message's calls. Their arguments are JSON text, which stays as the row has it for templates that take text."""
    return [_read_call(item, f"{field}[{index}]") for index, item in enumerate(as_list(value, field))]


def as_json(value: object, field: str) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise BadRowError(
            f"this holds a value that JSON has no form for ({error}). Store it as text, or the whole field as JSON "
            "text. Arrow turns text such as 2024-01-01 into a date unless it is given a schema.",
            field,
        ) from None


def with_function(entry: Tool | Call, **changes: object) -> Tool | Call:
    return entry | {"function": entry["function"] | changes}


def link_results(messages: list[dict[str, Any]]) -> None:
    """Gives each call an id, and each result its call's id and name: templates print these, or pair by them."""
    waiting: list[Call] = []
    calls: list[Call] = []
    links = []
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            calls += waiting
        elif message["role"] == "tool":
            index = next((index for index, call in enumerate(waiting) if _may_answer(message, call)), None)
            if index is not None:
                links.append((message, waiting.pop(index)))
    for result, call in links:
        if "tool_call_id" in result:
            call.setdefault("id", result["tool_call_id"])
    for number, call in enumerate(calls, 1):
        call.setdefault("id", f"call{number:05}")  # some templates insist on nine letters and digits
    for result, call in links:
        result.setdefault("tool_call_id", call["id"])
        result.setdefault("name", call["function"]["name"])


def _may_answer(result: dict[str, Any], call: Call) -> bool:
    if "tool_call_id" in result and "id" in call:
        return bool(result["tool_call_id"] == call["id"])
    return result.get("name") in (None, call["function"]["name"])


def _read_tool(item: object, field: str) -> Tool:
    _, function = _unwrap(item, field, ("description", "parameters"))
    if isinstance(function.get("parameters"), str):
        function["parameters"] = _parse(function["parameters"], f"{field}.parameters")
    as_json(function, field)  # some templates would print such a value in Python's notation
    return {"type": "function", "function": function}


def _read_call(item: object, field: str) -> Call:
    entry, function = _unwrap(item, field, ("arguments",))
    # To pass over `args` or `input` would train a call with no arguments.
    others = {
        key: value for key, value in (entry | function).items() if value is not None and key not in _KEYS_OF_A_CALL
    }
    if others and "arguments" not in function:
        raise BadRowError(f"missing. This call has {list_keys(others)}. Put them under this key.", f"{field}.arguments")
    if function.get("arguments") in _EMPTY and (key := next(filter(others.get, _ARGUMENT_NAMES), None)):
        raise BadRowError(f"empty, while `{key}` is not. Put the arguments under this key.", f"{field}.arguments")
    given = function.get("arguments", "")
    text = (given.strip() or "{}") if isinstance(given, str) else as_json(given, f"{field}.arguments")
    if not isinstance(parsed := _parse(text, f"{field}.arguments"), dict):
        raise BadRowError(f"expected an object, or one as JSON text, found {describe(parsed)}.", f"{field}.arguments")
    call = {"type": "function", "function": {"name": function["name"], "arguments": text}}
    return call | ({"id": entry["id"]} if entry.get("id") else {})


def _unwrap(item: object, field: str, outer_keys: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    """An entry and its function, which is under `function` or is the entry itself. `outer_keys` may stand beside it."""
    entry = _parse(item, field) if isinstance(item, str) else item
    inner = entry.get("function") or entry if isinstance(entry, dict) else entry
    if not isinstance(entry, dict) or not isinstance(inner, dict):
        raise BadRowError(f"expected an object with a function's name, found {describe(inner)}.", field)
    function = {key: value for key, value in inner.items() if value is not None and key != "type"}
    if not function.get("name"):
        raise BadRowError(f"missing. This entry has {list_keys(inner)}.", f"{field}.name")
    require_text(function["name"], f"{field}.name")
    outer = {key: entry[key] for key in outer_keys if entry.get(key) not in _EMPTY}
    for key, value in outer.items():
        if function.get(key) not in (*_EMPTY, value):
            raise BadRowError("this differs from the one inside `function`. Keep one of the two.", f"{field}.{key}")
    return entry, function | outer


def as_list(value: object, field: str) -> list[object]:
    """A list, one item or nothing, any of which may be JSON text, as a list."""
    if isinstance(value, str):
        value = _parse(value, field) if value.strip() else None
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def _parse(text: str, field: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadRowError(f"{describe(text)} is not valid JSON ({error}). Correct it.", field) from None
