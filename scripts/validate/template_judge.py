"""Judges the targets of a chat against its template. It uses transformers alone, and none of megatrain's code.

The rule: after the very prompt that inference builds, the trained tokens are what the model must write, up to its
first stop and no further, with think blocks balanced.
"""

import json
import re
from collections.abc import Iterator
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

from transformers.utils.chat_template_utils import render_jinja_template

Message = dict[str, Any]

# What a user may pass at inference.
SWITCHES: list[dict[str, Any]] = [
    {},
    *({name: value} for name in ("enable_thinking", "thinking", "reasoning") for value in (True, False)),
    *({"thinking_mode": value} for value in ("enabled", "disabled", "thinking", "chat")),
    *({"reasoning_effort": value} for value in ("high", "none", "no_think")),
]
# Tags that come in pairs. Solar's <|think|> and Inkling's <|content_thinking|> head a message, and have no partner.
THINK_TAG = re.compile(r"<(?!\|)[^<>\s]*think[^<>\s]*>|<\|\w+_THINKING\|>|\[/?THINK\]|<\|channel>thought|<channel\|>")
PLACEHOLDER = "Placeholder"


class Target(NamedTuple):
    prompt: str
    trained: str


class Form(NamedTuple):
    """One of the ways to hand a chat to a template."""

    in_parts: bool
    arguments_as_text: bool
    no_content: str | None
    with_empty_reasoning: bool

    def apply(self, message: Message) -> Message:
        given = dict(message)
        if self.with_empty_reasoning and message["role"] == "assistant":
            given["reasoning_content"] = ""
        if "reasoning" in message:
            given |= dict.fromkeys(("reasoning_content", "thinking"), message["reasoning"])
        if "tool_calls" in message:
            given["content"] = message["content"] or self.no_content
            given["tool_calls"] = [self._call(call) for call in message["tool_calls"]]
        if self.in_parts:
            given["content"] = [{"type": "text", "text": message["content"]}]
        return given

    def _call(self, call: Message) -> Message:
        if not self.arguments_as_text:
            return call
        return call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}


FORMS = [Form(*choice) for choice in product((False, True), (False, True), ("", None), (False, True))]


class Judge:
    def __init__(self, tokenizer: Any, stops: list[str], today: Any) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._clock = SimpleNamespace(now=lambda: today)  # what `strftime_now` reads
        self._switches = [switch for switch in SWITCHES if all(name in tokenizer.chat_template for name in switch)]

    def can_write(self, messages: list[Message]) -> bool:
        """Whether the template writes every text of a chat that has no tools, in some form and with some switch."""
        texts = (self._render(messages, None, form, switch) or "" for form, switch in product(FORMS, self._switches))
        return any(all(message["content"] in text for message in messages) for text in texts)

    def stop_in_reasoning(self, messages: list[Message]) -> str | None:
        """A stop that stands between the last message's reasoning and its text."""
        last = messages[-1]
        for switch in self._switches:
            text = self._render(messages, None, FORMS[0], switch) or ""
            between = text.partition(last["reasoning"])[2].rpartition(last["content"])[0]
            if stop := next((stop for stop in self._stops if stop in between), None):
                return stop
        return None

    def fault(self, messages: list[Message], tools: list[Message] | None, targets: list[Target]) -> str | None:
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if len(answers) != len(targets):
            return f"{len(targets)} stretches are trained, for {len(answers)} answers"
        for index, target in zip(answers, targets, strict=True):
            if fault := self._fault_of_answer(messages[: index + 1], tools, target):
                return f"message {index} {fault}: {target.prompt[-60:]!r} then {target.trained!r}"
        return None

    def _fault_of_answer(self, turn: list[Message], tools: list[Message] | None, target: Target) -> str | None:
        stop = next(filter(target.trained.endswith, self._stops), None)
        if stop is None:
            return "does not end in a stop"
        body = target.trained.removesuffix(stop)
        if any(stop in body for stop in self._stops):
            return "goes on past a stop"
        if not re.search(".*".join(map(re.escape, _texts_of(turn[-1]))), body, re.DOTALL):
            return "lacks some of its text"
        header = target.prompt.rpartition(turn[-2]["content"])[2]
        if not _is_balanced(header, body):
            return "has unbalanced think tags"
        fault = "follows a prompt that inference does not build"
        for finished in self._finished_chats(turn, tools, target.prompt):
            fault = "is not what the template writes"
            since = _streamed_model(finished.rpartition(turn[-2]["content"])[2], turn[-1])
            before, found, _ = since.partition(_streamed_model(body, turn[-1]))
            if found and _streamed_model(header, turn[-1]).startswith(before):
                return None
        return fault

    def _finished_chats(self, turn: list[Message], tools: list[Message] | None, prompt: str) -> Iterator[str]:
        """The turn as the template writes it, in each form and with each switch that give this prompt."""
        for form, switch in product(FORMS, self._switches):
            if self._render(turn[:-1], tools, form, switch, as_prompt=True) == prompt:
                yield self._render(turn, tools, form, switch) or ""
                # A block that the prompt opens is closed as it would be after reasoning.
                yield self._render([*turn[:-1], {"reasoning": PLACEHOLDER} | turn[-1]], tools, form, switch) or ""

    def _render(
        self, messages: list[Message], tools: Any, form: Form, switch: dict[str, Any], *, as_prompt: bool = False
    ) -> str | None:
        # Unlike apply_chat_template, this keeps a null content, which some templates need beside a call.
        options = self._tokenizer.special_tokens_map | switch | {"add_generation_prompt": as_prompt}
        chats = [list(map(form.apply, messages))]
        try:
            with mock.patch("transformers.utils.chat_template_utils.datetime", self._clock):
                texts = render_jinja_template(chats, tools, chat_template=self._tokenizer.chat_template, **options)[0]
            return str(texts[0])
        except Exception:  # a template can raise anything
            return None


def _texts_of(answer: Message) -> list[str]:
    values = [value for call in answer.get("tool_calls", []) for value in call["function"]["arguments"].values()]
    return [answer.get("reasoning", ""), answer["content"], *values]


def _is_balanced(header: str, body: str) -> bool:
    """There is at most one block, and it closes. A prompt may skip thinking with a closing tag alone."""

    def shape(text: str) -> str:
        tags = THINK_TAG.findall(text)
        return "".join(")" if re.match(r"</|\[/|<\|END|<channel", tag) else "(" for tag in tags)

    return (shape(header), shape(body)) in {("", ""), ("", "()"), ("(", ")"), ("()", ""), (")", "")}


def _streamed_model(text: str, answer: Message) -> str:
    """The text without white space, think tags or reasoning, which are judged apart."""
    return "".join(THINK_TAG.sub("", text).replace(answer.get("reasoning", PLACEHOLDER), "").split())
