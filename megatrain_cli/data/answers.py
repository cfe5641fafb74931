"""The texts that a chat is trained as, and where its answers are in them.

Searching a chat for an answer goes wrong when the answer is empty, trimmed or repeated. So the template is asked, twice
an answer: for the prompt that inference would build, and for the chat that ends with the answer. The model is to
write what the second adds to the first. Whatever does not line up is refused.
"""

import json
import re
from typing import NamedTuple

from megatrain_cli.data.chats import REASONING_KEYS, Chat, Message
from megatrain_cli.data.rows import BadRowError
from megatrain_cli.data.template import ChatTemplate
from megatrain_cli.data.template_habits import (
    END_THINK,
    MARKER,
    OTHER_TEMPLATE,
    THINK,
    Ending,
    TemplateHabits,
)
from megatrain_cli.data.tool_use import with_function

# Such as <think></think>, or <|channel>thought<channel|>.
_EMPTY_BLOCK = re.compile(r"<\|?(\w+)>\w*\s*<(/\1|\1\|)>\s*\Z")


class Span(NamedTuple):
    """Characters of a passage."""

    start: int
    end: int


class Passage(NamedTuple):
    """The text of one example."""

    text: str
    answers: list[Span]
    has_empty_answer: bool = False


class AnswerFinder:
    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        self._habits = TemplateHabits(template, with_tools=with_tools)

    @property
    def system_tool_keys(self) -> list[str]:
        return self._habits.system_tool_keys

    @property
    def plain_terminator(self) -> str | None:
        return self._habits.plain_terminator()

    def whole(self, chat: Chat) -> Passage:
        """The chat as the template writes it, closed even where the next turn would do that."""
        chat = self._tidied(chat)
        text = self._render(chat)
        self._check_context_is_shown(chat, text, as_prompt=False)
        last = chat.messages[-1]
        ending = self._habits.ending(last) if last["role"] == "assistant" else None
        if ending and ending.is_borrowed:
            text = text.removesuffix(ending.written) + ending.terminator
        return Passage(text, [], any(map(_is_empty_answer, chat.messages)))

    def question(self, chat: Chat) -> str:
        """The chat as the template writes it for the model to answer."""
        chat = self._tidied(chat)
        text = self._render(chat, as_prompt=True)
        self._check_context_is_shown(chat, text, as_prompt=True)
        return text

    def passages(self, chat: Chat, answers: list[int]) -> list[Passage]:
        """Answers share a passage for as long as each prompt goes on from the answer before."""
        chat = self._tidied(chat)
        passages: list[Passage] = []
        so_far: str | None = None
        has_empty_answer = any(_is_empty_answer(chat.messages[index]) for index in answers)
        for index in answers:
            turn = chat.before(index + 1)
            closed = self._render(turn)
            ending = self._ending(turn)
            prompt = self._prompt(turn)
            if index and index == answers[-1]:
                self._check_context_is_shown(chat.before(index), prompt, as_prompt=True)
            spans = passages.pop().answers if so_far is not None and prompt.startswith(so_far) else []
            so_far = prompt + self._answer(turn, prompt, closed, ending) + ending.terminator
            trailer = "" if ending.is_borrowed else ending.trailer
            passages.append(Passage(so_far + trailer, [*spans, Span(len(prompt), len(so_far))], has_empty_answer))
        return passages

    def _tidied(self, chat: Chat) -> Chat:
        messages = map(self._habits.without_terminator, chat.messages)
        return chat._replace(messages=[self._habits.place_reasoning(message) for message in messages])

    def _render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        return self._template.render(self._habits.adapt(chat.messages), chat.tools, as_prompt=as_prompt)

    def _ending(self, turn: Chat) -> Ending:
        ending = self._habits.ending(turn.messages[-1])
        if ending is None:
            raise BadRowError(
                "the chat template does not close this answer with a terminator, so the model would not learn to "
                "stop. Set data.chat_template to one that writes the same, such as {{ eos_token }}, after each answer.",
                turn.fields[-1],
            )
        return ending

    def _prompt(self, turn: Chat) -> str:
        """The text that the model is given for the last message."""
        if len(turn.messages) == 1:  # transformers renders no empty chat
            return self._before_answer(turn)
        return self._render(turn.before(-1), as_prompt=True) + self._habits.unprompted_header

    def _before_answer(self, turn: Chat) -> str:
        marked = turn._replace(messages=[*turn.messages[:-1], {"role": "assistant", "content": MARKER}])
        return self._split_at_marker(self._render(marked), turn)[0]

    def _answer(self, turn: Chat, prompt: str, closed: str, ending: Ending) -> str:
        """What the model writes after `prompt`, up to its terminator."""
        message, field = turn.messages[-1], turn.fields[-1]
        if closed.startswith(prompt):
            written = closed[len(prompt) :]
        else:
            written = self._after_another_prompt(turn, prompt, closed, ending)
        if not written.endswith(ending.written):
            raise BadRowError(f"the end of this answer cannot be found for certain. {OTHER_TEMPLATE}", field)
        answer = written.removesuffix(ending.written)
        if "tool_calls" in message:
            self._check_calls_are_shown(turn, answer)
        _check_nothing_lost(message, prompt, answer, field)
        return answer

    def _after_another_prompt(self, turn: Chat, prompt: str, closed: str, ending: Ending) -> str:
        """The answer and its ending, where a finished chat has other text before them than the prompt."""
        message = turn.messages[-1]
        reasons = END_THINK in message["content"] or any(message.get(key) for key in REASONING_KEYS)
        if len(turn.messages) > 1:
            # Whatever moves in the history, the header lies between the message before and the answer.
            marked = turn.changed(-2, content=MARKER)
            header = self._split_at_marker(self._prompt(marked), turn)[1]
            rest = self._split_at_marker(self._render(marked), turn)[1]
            # A prompt may switch thinking off with an empty block that finished chats lack.
            for opening in [header] if reasons else [header, _EMPTY_BLOCK.sub("", header)]:
                if rest.startswith(opening) and closed.endswith(rest[len(opening) :]):
                    return rest[len(opening) :]
        # A prompt may open a think block that the template cuts from every finished answer, even the last.
        content: str = message["content"].lstrip()
        if content.startswith(THINK) and END_THINK in content and "tool_calls" not in message:
            opened = prompt.removeprefix(self._before_answer(turn))
            if opened.strip() == THINK:
                thought = content.removeprefix(THINK)
                return (thought if opened.endswith(THINK) else thought.lstrip("\n")) + ending.written
        if not reasons and prompt.rstrip().endswith(THINK):
            raise BadRowError(
                f"the chat template's prompt opens {THINK}, and this answer has no reasoning to close it. Open the "
                f"answer with its reasoning between {THINK} and {END_THINK}, or with an empty such block. Or set "
                f"data.chat_template to a copy of the template whose prompt does not open {THINK}.",
                turn.fields[-1],
            )
        raise BadRowError(
            f"the chat template's prompt ends in {prompt[-30:]!r}, and it does not write this answer after that, so "
            "the model would learn from a prompt that it is never given. If that opens a think block, the answer needs "
            "reasoning; if it closes one, the answer can have none. Or set data.chat_template to another template.",
            turn.fields[-1],
        )

    def _split_at_marker(self, text: str, turn: Chat) -> list[str]:
        parts = text.split(MARKER)
        if len(parts) != 2:
            raise BadRowError(
                f"the start of this answer cannot be found for certain. {OTHER_TEMPLATE}", turn.fields[-1]
            )
        return parts

    def _check_context_is_shown(self, chat: Chat, text: str, *, as_prompt: bool) -> None:
        """Templates pass over what they were not written for. An ordinary chat needs no rendering to rule that out."""
        first, *others = chat.messages
        if (
            not chat.tools
            and all(m["role"] in ("user", "assistant") and "tool_calls" not in m for m in others)
            and (first["role"] == "user" or (first["role"] == "system" and first["content"].strip() in text))
        ):
            return
        marks = _Marks()
        tools = [with_function(tool, name=marks.new("tools", "these tools")) for tool in chat.tools]
        messages = [marks.put_in(message, field) for message, field in zip(chat.messages, chat.fields, strict=True)]
        marks.require_in(self._render(Chat(messages, tools, chat.fields), as_prompt=as_prompt))

    def _check_calls_are_shown(self, turn: Chat, answer: str) -> None:
        message, field, marks = turn.messages[-1], turn.fields[-1], _Marks()
        marked = marks.put_in(message, field)
        if message["content"].strip():
            marked["content"] = marks.new(f"{field}.content", "text beside a call")
        marks.require_in(self._render(turn.changed(-1, **marked)))
        for index, call in enumerate(message["tool_calls"]):
            if call["function"]["name"] not in answer:
                raise _left_out("this call's name", f"{field}.tool_calls[{index}]")


class _Marks:
    """Stand-ins for parts of a chat. Unlike the parts themselves, they are never escaped, and never there by chance."""

    def __init__(self) -> None:
        self._places: dict[str, tuple[str, str]] = {}

    def new(self, field: str, what: str) -> str:
        mark = f"{MARKER}{len(self._places)}x"
        self._places[mark] = what, field
        return mark

    def put_in(self, message: Message, field: str) -> Message:
        if message["role"] in ("system", "tool"):
            what = "this system prompt" if message["role"] == "system" else "this tool result"
            return message | {"content": self.new(field, what)}
        calls = [
            with_function(call, arguments=json.dumps({"key": self.new(f"{field}.tool_calls[{index}]", "this call")}))
            for index, call in enumerate(message.get("tool_calls", []))
        ]
        return message | {"tool_calls": calls} if calls else message

    def require_in(self, text: str) -> None:
        for mark, (what, field) in self._places.items():
            if mark not in text:
                raise _left_out(what, field)


def _is_empty_answer(message: Message) -> bool:
    return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message


def _left_out(what: str, field: str) -> BadRowError:
    return BadRowError(
        f"the chat template leaves out {what}. Move that to a message that it writes, or set data.chat_template "
        "to another template.",
        field,
    )


def _check_nothing_lost(message: Message, prompt: str, answer: str, field: str) -> None:
    content, written = _squeeze(message["content"]), _squeeze(answer)
    if content.startswith(THINK) and (_squeeze(prompt) + written).rpartition(content)[0].endswith(END_THINK):
        raise BadRowError(
            "the chat template closes a think block before this answer opens its own. Remove the answer's, or set "
            "data.chat_template to a template that has thinking on.",
            f"{field}.content",
        )
    if prompt.rstrip().endswith(THINK):
        content = content.removeprefix(THINK)
    if not (content in written if "tool_calls" in message else written.endswith(content)):
        raise BadRowError(
            f"the chat template leaves out or rewrites part of this answer. {OTHER_TEMPLATE}",
            f"{field}.content",
        )
    for key in REASONING_KEYS:
        reasoning = _squeeze(message[key]) if isinstance(message.get(key), str) else ""
        # Counted, since the content may repeat it.
        if reasoning and written.count(reasoning) <= content.count(reasoning):
            raise BadRowError(
                f"the chat template leaves out this reasoning. Remove it, or open the content with it, between {THINK} "
                f"and {END_THINK}.",
                f"{field}.{key}",
            )


def _squeeze(text: str) -> str:
    """Templates are free to trim and add white space."""
    return "".join(text.split())
