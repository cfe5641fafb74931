"""The texts that a chat is trained as, and where its answers are in them."""

import json
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

from megatrain_cli.data.chat.assistant_turns import AssistantTurn, LostReasoningError, TurnFinder, has_reasoning
from megatrain_cli.data.chat.loss_masks import Span, locate_untrained
from megatrain_cli.data.chat.messages import ARGUMENTS_KEY, Chat, Message, reasoning_of
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.template_probe import TemplateProbe
from megatrain_cli.data.chat.thinking import END_THINK, SWITCH_NAMES, SWITCHES_ON, THINK, Arguments
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.events import Notice

# Up to here, rendering each answer after all its history costs no more than rendering them in pairs.
_FEW_ANSWERS = 6
_FINDERS_KEPT = 64
_NUMBER = re.compile(r"\d+")


class RenderedChat(NamedTuple):
    """The text of one example."""

    text: str
    answers: list[Span]
    has_empty_answer: bool = False
    untrained: tuple[Span, ...] = ()  # inside answers
    notices: tuple[Notice, ...] = ()


class _LocatedTurn(NamedTuple):
    answer: AssistantTurn
    finder: TurnFinder
    notices: tuple[Notice, ...]

    @property
    def text(self) -> str:
        """The chat, through the answer's terminator."""
        return self.answer.prompt + self.answer.text + self.answer.ending.terminator

    @property
    def span(self) -> Span:
        return Span(len(self.answer.prompt), len(self.text))


class _Continuation(NamedTuple):
    """How a text goes on from one answer's terminator."""

    prompt: str
    answer: str  # through its terminator


class ChatRenderer:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._probe = {with_tools: TemplateProbe(template, with_tools=with_tools) for with_tools in (False, True)}
        self._finder_of = lru_cache(_FINDERS_KEPT)(self._make_finder)

    @property
    def system_tool_keys(self) -> list[str]:
        return self._probe[True].system_tool_keys

    @property
    def thinking_on(self) -> Arguments:
        """Arguments that keep thinking on for every answer. Empty where the recipe has set a switch."""
        if not SWITCH_NAMES.isdisjoint(self._template.arguments):
            return {}
        # With no switch that has an effect, thinking is on by default.
        return (self._probe[False].switches_on or SWITCHES_ON)[0]

    def question(self, chat: Chat) -> str:
        """The chat as the template writes it for the model to answer."""
        chat = self._normalized(chat)
        finder = self._finder(chat)
        text = finder.render(chat, as_prompt=True)
        finder.check_context_is_shown(chat, text, as_prompt=True)
        return text

    def whole(self, chat: Chat) -> RenderedChat:
        """The chat as the template writes it, closed even where the next turn would do that."""
        chat = self._normalized(chat)
        last = chat.messages[-1]
        is_answered = last["role"] == "assistant"
        has_empty_answer = any(map(_is_empty_answer, chat.messages))
        finder = self._finder(chat)
        text = finder.render(chat)
        thought = reasoning_of(last) or last["content"].rpartition(END_THINK)[0].replace(THINK, "")
        if is_answered and thought.strip() not in text:
            located = self._locate(chat, len(chat.messages) - 1)
            located.finder.check_context_is_shown(chat.before(-1), located.answer.prompt, as_prompt=True)
            return RenderedChat(located.text + located.answer.ending.trailer, [], has_empty_answer, (), located.notices)
        finder.check_context_is_shown(chat, text, as_prompt=False)
        ending = finder.probe.ending(last) if is_answered else None
        if ending is not None and ending.stop not in ending.written:
            text = text.removesuffix(ending.written) + ending.terminator
        return RenderedChat(text, [], has_empty_answer)

    def rendered_chats(self, given: Chat, answers: list[int]) -> list[RenderedChat]:
        """Answers share a passage for as long as each prompt goes on from the answer before."""
        chat = self._normalized(given)
        groups: list[
            tuple[_LocatedTurn, dict[int, Span]]
        ] = []  # the last answer of each passage, and the span of every one
        notices: dict[Notice, None] = {}
        for run in self._runs(chat, answers):
            for first, last, spans in self._locate_run(chat, run):
                if groups and first.answer.prompt.startswith(groups[-1][0].text):
                    earlier = groups.pop()[1]
                    earlier.update(spans)
                    groups.append((last, earlier))
                else:
                    groups.append((last, spans))
                notices |= dict.fromkeys(last.notices)
        if groups and answers[-1]:
            last = groups[-1][0]
            last.finder.check_context_is_shown(chat.before(answers[-1]), last.answer.prompt, as_prompt=True)
        has_empty_answer = any(_is_empty_answer(chat.messages[index]) for index in answers)
        rendered_chats = []
        for last, spans in groups:
            text = last.text + last.answer.ending.trailer
            untrained = [part for index, span in spans.items() for part in self._untrained(given, index, text, span)]
            rendered_chats.append(
                RenderedChat(text, [*spans.values()], has_empty_answer, tuple(untrained), tuple(notices))
            )
        return rendered_chats

    def _normalized(self, chat: Chat) -> Chat:
        probe = self._finder(chat).probe
        return chat._replace(messages=[probe.place_reasoning(probe.without_terminator(m)) for m in chat.messages])

    def _untrained(self, chat: Chat, index: int, text: str, answer: Span) -> list[Span]:
        mask = chat.masks[index]
        if not mask.is_partial:
            return []
        probe = self._finder(chat).probe
        message = probe.without_terminator(chat.messages[index])
        ending = probe.ending(message)
        written = text[answer.start : answer.end].removesuffix(ending.terminator if ending else "")
        found = locate_untrained(
            mask, reasoning_of(message), message["content"], written, has_calls="tool_calls" in message
        )
        return [Span(answer.start + part.start, answer.start + part.end) for part in found]

    @cached_property
    def _stops(self) -> list[str]:
        endings = [ending for probe in self._probe.values() for ending in probe.endings]
        return list(dict.fromkeys([*self._probe[False].model_stops, *(ending.stop for ending in endings)]))

    def _finder(self, chat: Chat, switch: Arguments | None = None) -> TurnFinder:
        arguments = {name: value for name, value in chat.arguments.items() if self._template.reads(name)}
        return self._finder_of(bool(chat.tools), json.dumps(arguments | (switch or {})))

    def _make_finder(self, with_tools: bool, arguments_as_json: str) -> TurnFinder:
        arguments = json.loads(arguments_as_json)
        if not arguments:
            return TurnFinder(self._probe[with_tools], self._stops)
        if taken := next(filter(self._template.supplies, arguments), None):
            raise BadRowError("this is set by megatrain or transformers. Remove it.", f"{ARGUMENTS_KEY}.{taken}")
        probe = TemplateProbe(self._template.with_arguments(arguments), with_tools=with_tools)
        return TurnFinder(probe, self._stops)

    def _locate(self, chat: Chat, index: int) -> _LocatedTurn:
        """One answer after its whole history, with thinking switched on or off if the template needs that for it."""
        turn = chat.before(index + 1)
        usual = self._finder(chat)
        try:
            return _located(usual.find(turn), usual, {})
        except BadRowError as error:
            problem = error
        switches: list[Arguments] = []
        if SWITCH_NAMES.isdisjoint(self._template.arguments | chat.arguments):
            switches = usual.probe.switches_on if has_reasoning(turn.messages[-1]) else usual.probe.switches_off
        for switch in switches:
            finder = self._finder(chat, switch)
            try:
                return _located(finder.find(turn), finder, switch)
            except BadRowError as error:
                problem = error  # with thinking as the answer needs it, this is what is left to put right
        for switch in ({}, *switches):
            finder = self._finder(chat, switch)
            if (answer := finder.find_in_open_block(turn)) is not None:
                return _located(answer, finder, switch)
        if isinstance(problem, LostReasoningError) and usual.takes_reasoning_as_text(turn):
            advice = f"Or open the content with it, between {THINK} and {END_THINK}."
            raise BadRowError(f"{problem.problem} {advice}", problem.field)
        raise problem

    def _runs(self, chat: Chat, answers: list[int]) -> list[dict[int, _Continuation | None]]:
        """The answers in stretches, within which each goes on from the one before by a known step.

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
            asked = [place for place in range(seen, previous) if chat.messages[place]["role"] == "user"]
            question = asked[-1:] or question
            seen = previous
            step = self._continuation(
                chat.only([*opening, *question, *range(previous, index + 1)]), len(opening + question)
            )
            if step is None:
                runs.append({})
            runs[-1][index] = step
        return runs

    def _continuation(self, window: Chat, previous: int) -> _Continuation | None:
        """From the answer at `previous` to the last. None if the template rewrites the first, or rejects the window."""
        with suppress(BadRowError):
            before = self._locate(window, previous).text
            located = self._locate(window, len(window.messages) - 1)
            if located.answer.prompt.startswith(before):
                return _Continuation(located.answer.prompt[len(before) :], located.text[located.span.start :])
        return None

    def _locate_run(
        self, chat: Chat, run: dict[int, _Continuation | None]
    ) -> list[tuple[_LocatedTurn, _LocatedTurn, dict[int, Span]]]:
        """The first and last answer and all the spans of the run, if its steps add up. Otherwise, of each answer."""
        first_index, *others = run
        first = self._locate(chat, first_index)
        if len(others) > 1:
            last = self._locate(chat, others[-1])
            spans = _follow([step for step in run.values() if step is not None], first.text, last.text)
            if spans is not None and spans[-1] == last.span:
                return [(first, last, dict(zip(run, [first.span, *spans], strict=True)))]
        each = {first_index: first} | {index: self._locate(chat, index) for index in others}
        return [(located, located, {index: located.span}) for index, located in each.items()]


def _located(answer: AssistantTurn, finder: TurnFinder, switch: Arguments) -> _LocatedTurn:
    notices = []
    for name, value in switch.items():
        kind = "with" if switch in SWITCHES_ON else "without"
        notices.append(Notice(f"Answers {kind} reasoning get the template argument {name}: {json.dumps(value)}."))
    if answer.ending.stop_is_added:
        stop = answer.ending.stop
        notices.append(Notice(f"The chat template ends answers with no token to stop at, so {stop} is added to each."))
    return _LocatedTurn(answer, finder, tuple(notices))


def _follow(steps: list[_Continuation], start: str, text: str) -> list[Span] | None:
    """The span of each step's answer in `text`, if the steps lead there from `start`."""
    if not text.startswith(start):
        return None
    spans = [Span(0, len(start))]
    for step in steps:
        answer_start = _end_of(step.prompt, text, spans[-1].end)
        answer_end = None if answer_start is None else _end_of(step.answer, text, answer_start)
        if answer_start is None or answer_end is None:
            return None
        spans.append(Span(answer_start, answer_end))
    return spans[1:]


def _end_of(piece: str, text: str, position: int) -> int | None:
    """Where `piece` ends, if `text` has it at `position`. Numbers may differ, since templates count turns and calls."""
    if text.startswith(piece, position):
        return position + len(piece)
    for count, words in enumerate(_NUMBER.split(piece)):
        if count:
            number = _NUMBER.match(text, position)
            if number is None:
                return None
            position = number.end()
        if not text.startswith(words, position):
            return None
        position += len(words)
    return position


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message
