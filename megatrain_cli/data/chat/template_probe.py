"""How a chat template opens and closes an answer, and takes calls and reasoning, learnt once from made-up chats."""

import json
import os
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from megatrain_cli.data.chat import thinking
from megatrain_cli.data.chat.messages import Chat, Message
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.thinking import END_THINK, REASONING_KEYS, SWITCHES_OFF, SWITCHES_ON, THINK, Arguments
from megatrain_cli.data.chat.tools import TOOL_KEYS, Tool, with_function
from megatrain_cli.data.records import BadRowError

# Texts that no template or row holds, so that they can be found in what a template writes.
MARKER = "Text7c1e94b05fGoesHere"
THOUGHT_MARKER = "Thought52d8a3c6eGoesHere"
OTHER_TEMPLATE = "Set data.chat_template to a template that writes each turn once, as it is given."

_SYSTEM: Message = {"role": "system", "content": "Rules"}
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": MARKER}
_RESULT = {"role": "tool", "content": "Result", "name": "look", "tool_call_id": "call00001"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _PARAMETERS}}
_CALL = {"type": "function", "id": "call00001", "function": {"name": "look", "arguments": json.dumps({"key": MARKER})}}
_REASONED_ANSWER = _ANSWER | dict.fromkeys(REASONING_KEYS, THOUGHT_MARKER)


class TurnEnding(NamedTuple):
    """What follows an answer that is the last of its chat."""

    terminator: str  # trained, and it ends in `stop`
    stop: str  # the token at which generation ends
    written: str  # what the template writes there, which may lack the terminator or go on past it
    trailer: str = ""  # left untrained after the terminator, such as a newline
    stop_is_added: bool = False  # the template writes none in any turn


class ReasoningForm(NamedTuple):
    """How a template takes an answer's reasoning."""

    key: str
    is_block: bool  # written between think tags


class _CallForm(NamedTuple):
    """How a template takes a message with tool calls."""

    arguments_as_text: bool
    no_content: str | None

    def apply(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if not self.arguments_as_text:
            calls = [with_function(call, arguments=json.loads(call["function"]["arguments"])) for call in calls]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


class TemplateProbe:
    """What a template does, learnt by rendering made-up chats.

    Chats with tools and chats without have a probe each, since a model may have a template for each.
    """

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        self._eos = template.tokenizer.eos_token
        self._tools = [_TOOL] if with_tools else []
        # Longest first, as the tokenizer matches them.
        tokens = sorted(template.tokenizer.added_tokens_decoder.values(), key=lambda token: -len(token.content))
        self._added = [token.content for token in tokens if token.content.strip()]
        self._special = [token.content for token in tokens if token.content.strip() and token.special]

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """The template's text, with calls and content given in the form that it takes."""
        messages = [self._call_form.apply(each) if "tool_calls" in each else each for each in chat.messages]
        return self._template.render(self._shaped(messages), chat.tools, as_prompt=as_prompt)

    def place_reasoning(self, message: Message) -> Message:
        """The message, with its reasoning under the key that this template reads, if it reads one."""
        if message["role"] != "assistant":
            return message
        given = [key for key in REASONING_KEYS if isinstance(message.get(key), str)]
        thoughts = {message[key] for key in given if message[key]}
        bare = {key: value for key, value in message.items() if key not in given}
        content = message["content"].lstrip()
        has_block = content.startswith(THINK) and END_THINK in content
        form = self.reasoning_form
        if not thoughts and not has_block:
            # Templates test whether the key is there, so an empty one is given only where they insist on it.
            return bare | {form.key: ""} if form and self._needs_reasoning else bare
        if form is None or len(thoughts) > 1 or (thoughts and has_block):
            return message
        if thoughts:
            return bare | {form.key: thoughts.pop()}
        # Left in the content, the block might follow an empty one of the template's. Other templates take it as text.
        thought, _, said = content.removeprefix(THINK).partition(END_THINK)
        return bare | {form.key: thought.strip("\n"), "content": said.lstrip("\n")} if form.is_block else bare

    def without_terminator(self, message: Message) -> Message:
        """The message, less any terminator that it spells out. The template is about to add one."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        while closing := next(filter(content.rstrip().endswith, self._closing_texts), None):
            content = content.rstrip().removesuffix(closing)
        return message | {"content": content}

    def ending(self, answer: Message) -> TurnEnding | None:
        """What follows this answer. None where nothing would teach the model to stop."""
        return self._call_ending if "tool_calls" in answer else self._text_ending

    @cached_property
    def endings(self) -> list[TurnEnding]:
        """The endings of text and of calls, as far as the template can write those."""
        endings = []
        with suppress(BadRowError):
            endings.append(self._text_ending)
            endings.append(self._call_ending)
        return [ending for ending in endings if ending is not None]

    @cached_property
    def model_stops(self) -> list[str]:
        """The model's stop tokens, less those that close reasoning. The EOS stays, since engines stop at it."""
        return [stop for stop in self._template.model_stops if stop == self._eos or not self._ends_reasoning(stop)]

    @cached_property
    def switches_on(self) -> list[Arguments]:
        return self._with_effect(SWITCHES_ON)

    @cached_property
    def switches_off(self) -> list[Arguments]:
        return self._with_effect(SWITCHES_OFF)

    @cached_property
    def marked_answer(self) -> Message:
        """The plainest answer that the template takes, with MARKER for its text."""
        return _ANSWER | dict.fromkeys(REASONING_KEYS, "Thought") if self._needs_reasoning else _ANSWER

    @cached_property
    def think_closers(self) -> set[str]:
        """The closing tags of the think blocks that this template knows. Other tags are text to it."""
        return thinking.closers_in("".join([self._template.text, *self._reasoned_chats]))

    @cached_property
    def reasoning_opener(self) -> str:
        """What the prompt has before the reasoning, and a finished chat lacks."""
        prompt = self._try(as_prompt=True)
        before, found, _ = self._try(_REASONED_ANSWER).partition(THOUGHT_MARKER)
        return prompt[len(before) :] if found and prompt.startswith(before) else ""

    def share_a_token(self, prompt: str, answer: str) -> bool:
        """Whether the white space that ends the prompt and that which opens the answer join in one token."""
        before = prompt[len(prompt.rstrip()) :]
        after = answer[: len(answer) - len(answer.lstrip())]
        if not before or not after:
            return False
        alone, joined = self._template.tokenizer([before, before + after], add_special_tokens=False)["input_ids"]
        return bool(joined[: len(alone)] != alone)

    def header(self, switch: Arguments) -> str | None:
        """How the prompt ends, after the question. None if the template rejects it."""
        prompt = self._try(switch=switch, as_prompt=True)
        return prompt.rpartition(_QUESTION["content"])[2] if prompt else None

    @cached_property
    def system_tool_keys(self) -> list[str]:
        """Where in a system message the template reads tools, if it takes them nowhere else."""
        tools = [with_function(_TOOL, name=MARKER)]

        def writes(tools: list[Tool], keys: Message) -> bool:
            return MARKER in self._template.try_render(self._shaped([_SYSTEM | keys, _QUESTION]), tools, as_prompt=True)

        if writes(tools, {}):
            return []
        return [key for key in TOOL_KEYS if any(writes([], {key: form}) for form in (tools, json.dumps(tools)))]

    def _render(self, *turns: Message, as_prompt: bool = False) -> str:
        """The text of a question and then `turns`."""
        return self._template.render(self._shaped([*self._opening, *turns]), self._tools, as_prompt=as_prompt)

    def _try(self, *turns: Message, switch: Arguments | None = None, as_prompt: bool = False) -> str:
        """As `_render`, but empty where the template rejects the chat."""
        template = self._template.with_arguments(switch or {})
        return template.try_render(self._shaped([*self._opening, *turns]), self._tools, as_prompt=as_prompt)

    def _shaped(self, messages: list[Message]) -> list[Message]:
        return _in_parts(messages) if self._takes_parts else messages

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template writes content only from a list of parts, as those of some vision models do."""
        chat = [_QUESTION | {"content": MARKER}, _ANSWER]
        if self._template.try_render(chat, self._tools).count(MARKER) >= len(chat):
            return False
        return self._template.try_render(_in_parts(chat), self._tools).count(MARKER) >= len(chat)

    @cached_property
    def _opening(self) -> list[Message]:
        try:
            self._template.render(self._shaped([_QUESTION]), self._tools)
        except BadRowError:
            return [_SYSTEM, _QUESTION]
        return [_QUESTION]

    @cached_property
    def _needs_reasoning(self) -> bool:
        return not self._try(_ANSWER) and bool(self._try(_REASONED_ANSWER))

    def _texts_with(self, switch: Arguments) -> tuple[str, str]:
        """A chat with reasoning, and its prompt."""
        return self._try(_REASONED_ANSWER, switch=switch), self._try(switch=switch, as_prompt=True)

    def _with_effect(self, switches: tuple[Arguments, ...]) -> list[Arguments]:
        """The switches that change what the template writes, each in a way of its own."""
        by_effect: dict[tuple[str, str], Arguments] = {self._texts_with({}): {}, ("", ""): {}}
        for switch in switches:
            if all(map(self._template.reads, switch)):
                by_effect.setdefault(self._texts_with(switch), switch)
        return [switch for switch in by_effect.values() if switch]

    @cached_property
    def _reasoned_chats(self) -> list[str]:
        """The texts of `_texts_with`, by default and with thinking switched on."""
        return [text for switch in ({}, *self.switches_on) for text in self._texts_with(switch)]

    @cached_property
    def reasoning_form(self) -> ReasoningForm | None:
        for switch in ({}, *self.switches_on):
            for key in REASONING_KEYS:
                _, found, after = self._try(_ANSWER | {key: THOUGHT_MARKER}, switch=switch).partition(THOUGHT_MARKER)
                if found:
                    return ReasoningForm(key, thinking.starts_with_closer(after))
        return None

    def _ends_reasoning(self, token: str) -> bool:
        """Whether the token stands between reasoning and its answer. To stop there would cut the answer off."""
        between = (text.partition(THOUGHT_MARKER)[2].rpartition(MARKER)[0] for text in self._reasoned_chats)
        return token in self.think_closers or any(token in text for text in between)

    @cached_property
    def _stops(self) -> list[str]:
        """The tokens that end a turn wherever they stand, with the tokenizer's EOS first."""
        if not self._eos or self._ends_reasoning(self._eos):
            return self.model_stops
        return [self._eos, *self.model_stops]

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """What the template writes before and after an answer's text."""
        parts = self._render(self.marked_answer).split(MARKER)
        if len(parts) != 2:
            raise BadRowError(f"the chat template writes an answer {len(parts) - 1} times.", None, OTHER_TEMPLATE)
        if _QUESTION["content"] not in parts[0]:
            raise BadRowError("the chat template leaves out the question.", None, OTHER_TEMPLATE)
        return parts[0], parts[1]

    @cached_property
    def _text_ending(self) -> TurnEnding | None:
        before, closing = self._around_answer
        following = self._render(self.marked_answer, _QUESTION, as_prompt=True).rpartition(MARKER)[2]
        # A stop in every turn closes it, whatever comes first. One that only ends the chat is a trailer.
        in_every_turn = os.path.commonprefix([closing, following])  # noqa: RUF071  # these are no paths
        stop = _first_in(in_every_turn, self._stops)
        if stop is None:
            others = [token for token in self._added if token in closing and not self._ends_reasoning(token)]
            stop = _first_in(closing, [*others, *self._stops])
        if stop is None:
            borrowed = None if closing.strip() else self._borrowed_ending(closing, following)
            return borrowed or self._with_stop_added(closing.rstrip(), closing)
        if stop not in self._stops and before.rstrip().endswith(stop):
            return self._with_stop_added("", closing)  # it closes nothing, and ends every chat by opening an answer
        return _ending_at(stop, closing)

    def _with_stop_added(self, closer: str, written: str) -> TurnEnding | None:
        stop = next((stop for stop in self._stops if not self._ends_reasoning(stop)), None)
        return None if stop is None else TurnEnding(closer + stop, stop, written, stop_is_added=True)

    @cached_property
    def _closing_texts(self) -> list[str]:
        """The terminator, and its parts before and from the stop."""
        with suppress(BadRowError):
            if (ending := self._text_ending) is not None:
                closer = ending.terminator.removesuffix(ending.stop) if ending.stop_is_added else ""
                return [text.strip() for text in (ending.terminator, ending.stop, closer) if text.strip()]
        return []

    def _calling(self, form: _CallForm, count: int = 1) -> Message:
        """An answer that only makes calls."""
        return form.apply(self.marked_answer | {"content": "", "tool_calls": [_CALL] * count})

    @cached_property
    def _call_ending(self) -> TurnEnding | None:
        """Tries, in turn: the ending of text, any known stop, the next turn's opening, and a special token."""
        usual = self._text_ending
        if usual is None:
            return None
        calling = self._calling(self._call_form)
        closing = self._render(calling).rpartition(MARKER)[2]
        call = closing.rstrip()
        space = closing[len(call) :]
        if usual.stop in usual.written and closing.endswith(usual.written):
            return usual
        if stop := _first_in(closing, [stop for stop in (usual.stop, *self._stops) if stop.strip()]):
            return _ending_at(stop, closing[closing.index(stop) :])
        if not usual.written.strip():
            following = self._render(calling, _RESULT, as_prompt=True).rpartition(MARKER)[2]
            if following.startswith(call) and (borrowed := self._borrowed_ending(space, following[len(call) :])):
                return borrowed
            if not usual.stop_is_added and usual.terminator in following.partition(_RESULT["content"])[0]:
                return usual._replace(written=space)
        if usual.stop_is_added and closing.endswith(usual.written):
            return usual
        # What ends every chat, such as a header, is no part of the call. Its first token may close the turn.
        if usual.trailer.strip() and closing.endswith(usual.trailer):
            stop = _first_in(usual.trailer, self._special)
        else:
            stop = next(filter(call.endswith, self._special), None)
        # A token that closes each of two calls does not end the turn.
        between_calls = self._try(self._calling(self._call_form, 2)).split(MARKER)[1:-1]
        if stop is None or any(stop in text for text in between_calls) or self._ends_reasoning(stop):
            return None
        return _ending_at(stop, closing[closing.rindex(stop) :])

    def _borrowed_ending(self, space: str, following: str) -> TurnEnding | None:
        """An ending at the token that opens the next turn, unless that opens answers too."""
        stop = next(filter(following.lstrip().startswith, self._special), None)
        header = self._around_answer[0].rpartition(_QUESTION["content"])[2]
        if stop is None or stop in header or self._ends_reasoning(stop):
            return None
        return TurnEnding(following[: following.index(stop) + len(stop)], stop, space)

    @cached_property
    def _call_form(self) -> _CallForm:
        complaints = []
        usual_nones = self._render(as_prompt=True).count("None")
        for form in (_CallForm(as_text, nothing) for nothing in ("", None) for as_text in (False, True)):
            try:
                text = self._render(self._calling(form))
            except BadRowError as error:
                complaints.append(str(error.__cause__))
                continue
            # Python's notation for an object, or JSON text that was encoded a second time.
            garbled = f"{{'key': '{MARKER}'}}" in text or f'\\"{MARKER}\\"' in text
            if MARKER in text and not garbled and text.count("None") <= usual_nones:
                return form
            complaints.append("it leaves them out or garbles them")
        problem = f"the chat template cannot write tool calls ({complaints[0]})."
        raise BadRowError(problem, recipe_advice="Set data.chat_template to one that can.")


def _in_parts(messages: list[Message]) -> list[Message]:
    return [message | {"content": [{"type": "text", "text": message["content"] or ""}]} for message in messages]


def _ending_at(stop: str, written: str) -> TurnEnding:
    end = written.index(stop) + len(stop)
    return TurnEnding(written[:end], stop, written, written[end:])


def _first_in(text: str, tokens: list[str]) -> str | None:
    return min((token for token in tokens if token in text), key=text.index, default=None)


def find_stop_ids(template: ChatTemplate) -> list[int]:
    """The ids of the tokens that answers and calls are trained to end in."""
    probes = [TemplateProbe(template, with_tools=with_tools) for with_tools in (False, True)]
    ids = template.tokenizer.get_added_vocab()
    return list(dict.fromkeys(ids[ending.stop] for probe in probes for ending in probe.endings))
