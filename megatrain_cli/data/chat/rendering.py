"""Renders a chat as the texts that are trained, and says where its assistant turns are in them."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import NamedTuple

from megatrain_cli.data.chat.assistant_turns import AssistantTurn, TurnFinder, has_reasoning
from megatrain_cli.data.chat.loss_masks import Span, locate_untrained
from megatrain_cli.data.chat.messages import ARGUMENTS_KEY, Chat, Message
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.template_probe import TemplateProbe
from megatrain_cli.data.chat.thinking import END_THINK, SWITCH_NAMES, SWITCHES_ON, THINK, Arguments, reasoning_of
from megatrain_cli.data.records import BadRowError
from megatrain_cli.events import Notice

# Up to here, rendering each answer after all its history costs no more than rendering them in pairs.
_FEW_ANSWERS = 6
_FINDERS_KEPT = 64
_NUMBER = re.compile(r"\d+")

# How a text goes on from one answer's terminator: the rest of the next prompt, and that answer with its terminator.
_Continuation = tuple[str, str]


class RenderedChat(NamedTuple):
    """The text of one example."""

    text: str
    answers: list[Span]  # the assistant turns that are trained
    has_empty_answer: bool = False
    untrained: tuple[Span, ...] = ()  # inside answers
    notices: tuple[Notice, ...] = ()


class _Stretch(NamedTuple):
    """Answers that share one text, since each prompt goes on from the answer before."""

    first: AssistantTurn
    last: AssistantTurn
    spans: dict[int, Span]  # of each answer in the last one's text, by the index of its message


class ChatRenderer:
    """Renders chats with one template: as a prompt, whole, or with their answers located."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._probes = {with_tools: TemplateProbe(template, with_tools=with_tools) for with_tools in (False, True)}
        self._finder_of = lru_cache(_FINDERS_KEPT)(self._make_finder)

    @property
    def system_tool_keys(self) -> list[str]:
        return self._probes[True].system_tool_keys

    @property
    def thinking_on(self) -> Arguments:
        """Arguments that keep thinking on for every answer. Empty where the recipe has set a switch."""
        if not SWITCH_NAMES.isdisjoint(self._template.arguments):
            return {}
        # With no switch that has an effect, thinking is on by default.
        return (self._probes[False].switches_on or SWITCHES_ON)[0]

    def prompt(self, chat: Chat) -> str:
        """The chat as the template writes it for the model to answer."""
        chat = self._normalized(chat)
        finder = self._finder(chat)
        text = finder.probe.render(chat, as_prompt=True)
        finder.check_context_is_shown(chat, text, as_prompt=True)
        return text

    def whole(self, chat: Chat) -> RenderedChat:
        """The chat as the template writes it, closed even where the next turn would do that."""
        chat = self._normalized(chat)
        last = chat.messages[-1]
        is_answered = last["role"] == "assistant"
        has_empty_answer = any(map(_is_empty_answer, chat.messages))
        finder = self._finder(chat)
        text = finder.probe.render(chat)
        thought = reasoning_of(last) or last["content"].rpartition(END_THINK)[0].replace(THINK, "")
        if is_answered and thought.strip() not in text:
            answer = self._locate(chat, len(chat.messages) - 1)
            self._finder(chat, answer.switch).check_context_is_shown(chat.before(-1), answer.prompt, as_prompt=True)
            return RenderedChat(answer.chat_text + answer.ending.trailer, [], has_empty_answer, (), _notices([answer]))
        finder.check_context_is_shown(chat, text, as_prompt=False)
        ending = finder.probe.ending(last) if is_answered else None
        if ending is not None and ending.stop not in ending.written:
            text = text.removesuffix(ending.written) + ending.terminator
        return RenderedChat(text, [], has_empty_answer)

    def with_answers(self, chat: Chat, answers: list[int]) -> list[RenderedChat]:
        """The texts that train the messages at `answers`. A new one starts wherever the template rewrites history."""
        chat = self._normalized(chat)
        located = [stretch for run in self._runs(chat, answers) for stretch in self._locate_run(chat, run)]
        stretches: list[_Stretch] = []
        for stretch in located:
            if stretches and stretch.first.prompt.startswith(stretches[-1].last.chat_text):
                stretches[-1].spans.update(stretch.spans)
                stretches[-1] = stretches[-1]._replace(last=stretch.last)
            else:
                stretches.append(stretch)
        if stretches and answers[-1]:
            last = stretches[-1].last
            finder = self._finder(chat, last.switch)
            finder.check_context_is_shown(chat.before(answers[-1]), last.prompt, as_prompt=True)
        has_empty_answer = any(_is_empty_answer(chat.messages[index]) for index in answers)
        notices = _notices([stretch.last for stretch in located])
        rendered = []
        for _, last, spans in stretches:
            text = last.chat_text + last.ending.trailer
            untrained = [part for index, span in spans.items() for part in self._untrained(chat, index, text, span)]
            rendered.append(RenderedChat(text, [*spans.values()], has_empty_answer, tuple(untrained), notices))
        return rendered

    def _normalized(self, chat: Chat) -> Chat:
        probe = self._finder(chat).probe
        return chat._replace(messages=list(map(probe.place_reasoning, map(probe.without_terminator, chat.messages))))

    def _untrained(self, chat: Chat, index: int, text: str, answer: Span) -> list[Span]:
        """Where `text` has the parts of one answer that its loss mask leaves out."""
        turn = chat.turns[index]
        if not turn.mask.is_partial:
            return []
        probe = self._finder(chat).probe
        message = probe.without_terminator(turn.message)
        ending = probe.ending(message)
        written = text[answer.start : answer.end].removesuffix(ending.terminator if ending else "")
        found = locate_untrained(turn.field, turn.mask, message, written)
        return [Span(answer.start + part.start, answer.start + part.end) for part in found]

    @cached_property
    def _stops(self) -> list[str]:
        endings = [ending for probe in self._probes.values() for ending in probe.endings]
        return list(dict.fromkeys([*self._probes[False].model_stops, *(ending.stop for ending in endings)]))

    def _finder(self, chat: Chat, switch: Arguments | None = None) -> TurnFinder:
        arguments = {name: value for name, value in chat.arguments.items() if self._template.reads(name)}
        return self._finder_of(bool(chat.tools), json.dumps(arguments | (switch or {})))

    def _make_finder(self, with_tools: bool, arguments_as_json: str) -> TurnFinder:
        arguments = json.loads(arguments_as_json)
        if not arguments:
            return TurnFinder(self._probes[with_tools], self._stops)
        if taken := next(filter(self._template.supplies, arguments), None):
            raise BadRowError("this is set by megatrain or transformers. Remove it.", f"{ARGUMENTS_KEY}.{taken}")
        probe = TemplateProbe(self._template.with_arguments(arguments), with_tools=with_tools)
        return TurnFinder(probe, self._stops)

    def _locate(self, chat: Chat, index: int) -> AssistantTurn:
        """One answer after its whole history, with thinking switched on or off if the template needs that for it."""
        chat = chat.before(index + 1)
        usual = self._finder(chat).probe
        switches: list[Arguments] = [{}]
        if SWITCH_NAMES.isdisjoint(self._template.arguments | chat.arguments):
            switches += usual.switches_on if has_reasoning(chat.messages[-1]) else usual.switches_off
        for switch in switches:
            try:
                return self._finder(chat, switch).find(chat)._replace(switch=switch)
            except BadRowError as error:
                problem = error  # with thinking as the answer needs it, the last is what is left to put right
        for switch in switches:
            if (answer := self._finder(chat, switch).find_in_open_block(chat)) is not None:
                return answer._replace(switch=switch)
        raise problem

    def _runs(self, chat: Chat, answers: list[int]) -> list[dict[int, _Continuation | None]]:
        """The answers in runs, within which each goes on from the one before by a known continuation.

        Rendering every answer after all its history would cost the square of the chat's length. So each is rendered
        after the answer before it alone, with the system prompt and the question that led to it.
        """
        if len(answers) <= _FEW_ANSWERS:
            return [{index: None} for index in answers]
        opening = [0] if chat.messages[0]["role"] == "system" else []
        question: list[int] = []
        runs: list[dict[int, _Continuation | None]] = [{answers[0]: None}]
        seen = 0
        for previous, index in pairwise(answers):
            asked = [earlier for earlier in range(seen, previous) if chat.messages[earlier]["role"] == "user"]
            question = asked[-1:] or question
            seen = previous
            window = chat.only([*opening, *question, *range(previous, index + 1)])
            continuation = self._continuation(window, len(opening + question))
            if continuation is None:
                runs.append({})
            runs[-1][index] = continuation
        return runs

    def _continuation(self, window: Chat, previous: int) -> _Continuation | None:
        """From the answer at `previous` to the last. None if the template rewrites the first, or rejects the window."""
        with suppress(BadRowError):
            before = self._locate(window, previous).chat_text
            answer = self._locate(window, len(window.messages) - 1)
            if answer.prompt.startswith(before):
                return answer.prompt[len(before) :], answer.text + answer.ending.terminator
        return None

    def _locate_run(self, chat: Chat, run: dict[int, _Continuation | None]) -> list[_Stretch]:
        """The run as one stretch, if its continuations add up to the template's text. Otherwise, one an answer."""
        first_index, *others = run
        first = self._locate(chat, first_index)
        if len(others) > 1:
            last = self._locate(chat, others[-1])
            spans = _follow(list(filter(None, run.values())), first.chat_text, last.chat_text)
            if spans is not None and spans[-1] == last.span:
                return [_Stretch(first, last, dict(zip(run, [first.span, *spans], strict=True)))]
        answers = {first_index: first} | {index: self._locate(chat, index) for index in others}
        return [_Stretch(answer, answer, {index: answer.span}) for index, answer in answers.items()]


def _notices(answers: list[AssistantTurn]) -> tuple[Notice, ...]:
    """What the user is told of how these answers were rendered, each thing once."""
    texts = []
    for _, _, ending, switch in answers:
        for name, value in (switch or {}).items():
            kind = "with" if switch in SWITCHES_ON else "without"
            texts.append(f"Answers {kind} reasoning get the template argument {name}: {json.dumps(value)}.")
        if ending.stop_is_added:
            texts.append(f"The chat template ends answers with no token to stop at, so {ending.stop} is added to each.")
    return tuple(map(Notice, dict.fromkeys(texts)))


def _follow(continuations: list[_Continuation], start: str, text: str) -> list[Span] | None:
    """The span of each continuation's answer in `text`, if they lead there from `start`."""
    if not text.startswith(start):
        return None
    ends = [len(start)]  # and then those of a prompt and of its answer, by turns
    for piece in chain.from_iterable(continuations):
        if text.startswith(piece, ends[-1]):
            ends.append(ends[-1] + len(piece))
            continue
        # Numbers may differ, since templates count turns and calls.
        with_any_numbers = _NUMBER.pattern.join(map(re.escape, _NUMBER.split(piece)))
        found = re.compile(with_any_numbers).match(text, ends[-1])
        if found is None:
            return None
        ends.append(found.end())
    return list(map(Span, ends[1::2], ends[2::2]))


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message
