"""Think blocks as chat templates spell them, and the template arguments that switch thinking on and off."""

import re
from typing import Any

Arguments = dict[str, Any]

THINK = "<think>"
END_THINK = "</think>"
# Where a message may hold its reasoning, outside the content. The lists are as OpenRouter and LiteLLM log them.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
REASONING_LIST_KEYS = ("reasoning_details", "thinking_blocks")

SWITCHES_ON: tuple[Arguments, ...] = (
    {"enable_thinking": True},
    {"thinking": True},
    {"thinking_mode": "enabled"},
    {"thinking_mode": "thinking"},
    {"reasoning": True},
    {"reasoning_effort": "high"},
)
SWITCHES_OFF: tuple[Arguments, ...] = (
    {"enable_thinking": False},
    {"thinking": False},
    {"thinking_mode": "disabled"},
    {"thinking_mode": "chat"},
    {"reasoning": False},
    {"reasoning_effort": "none"},
    {"reasoning_effort": "no_think"},
)
SWITCH_NAMES = frozenset(name for switch in SWITCHES_ON for name in switch)

_NAME = r"(?:\w+[:|])?think(?:[:_]\w+)?"  # think, seed:think, ifm|think_fast
_CLOSERS = {
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}
_OPENER = "|".join([f"<{_NAME}>", *map(re.escape, _CLOSERS)])
_CLOSER = "|".join([f"</{_NAME}>", *map(re.escape, _CLOSERS.values())])
_TAG = re.compile(f"{_OPENER}|{_CLOSER}")
_OPENER_AT_END = re.compile(rf"({_OPENER})\s*\Z")
# Templates write "no thinking" as an empty block, or as its closing tag alone.
_EMPTY_BLOCK = rf"(?:(?:{_OPENER})\s*)?(?:{_CLOSER})"
EMPTY_BLOCK_AT_END = re.compile(rf"(?:{_EMPTY_BLOCK}|<\|?(\w+)>\w*\s*<(?:/\1|\1\|)>)\s*\Z")
EMPTY_BLOCK_AT_START = re.compile(rf"\A\s*{_EMPTY_BLOCK}\n*")
_LONGEST_HEADER = 200


def reasoning_of(message: dict[str, Any]) -> str:
    """The reasoning that is not in the content."""
    return next((message[key] for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key]), "")


def closer_of(tag: str) -> str:
    """The tag that closes a block. A closing tag is its own."""
    return tag if re.fullmatch(_CLOSER, tag) else _CLOSERS.get(tag, f"</{tag[1:]}")


def closers_in(text: str) -> set[str]:
    """The closing tag of each kind of block that the text mentions."""
    return set(map(closer_of, _TAG.findall(text)))


def starts_with_closer(text: str) -> bool:
    return re.match(rf"\s*(?:{_CLOSER})", text) is not None


def open_tag(prompt: str) -> str | None:
    """The tag of the block that the prompt ends by opening."""
    found = _OPENER_AT_END.search(prompt[-_LONGEST_HEADER:])
    return found[1] if found else None


def ends_with_closed_block(prompt: str) -> bool:
    return EMPTY_BLOCK_AT_END.search(prompt[-_LONGEST_HEADER:]) is not None


def imbalance(prompt: str, answer: str, closers: set[str]) -> str | None:
    """What is amiss with the think blocks of `answer`, written after `prompt`. Only those of `closers` count."""
    opener = open_tag(prompt)
    closed_at = 0 if ends_with_closed_block(prompt) else None
    for found in _TAG.finditer(answer):
        tag = found[0]
        if closer_of(tag) not in closers:
            continue
        if tag == closer_of(tag):
            if opener is None:
                return f"{tag} closes a block that is not open"
            opener = None
            closed_at = found.end()
        elif opener is not None:
            return f"{tag} opens a block inside another"
        elif closed_at is not None and not answer[closed_at : found.start()].strip():
            return f"{tag} opens a block right after one was closed"
        else:
            opener = tag
    return None if opener is None else f"{opener} is never closed"
