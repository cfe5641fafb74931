"""Finds one assistant turn, or answer, in a rendered chat: the text that the model must write.

Searching a chat for an answer goes wrong when the answer is empty, trimmed or repeated. So the template is asked twice:
for the prompt that inference would build, and for the chat that ends with the answer. The model is to write what the
second adds to the first, up to its first stop and with think blocks balanced. Whatever fails that check is refused.
"""

import json
import re
from typing import NamedTuple

from megatrain_cli.data.chat import thinking
from megatrain_cli.data.chat.loss_masks import Span
from megatrain_cli.data.chat.messages import Chat, Message, reasoning_of
from megatrain_cli.data.chat.template_probe import MARKER, OTHER_TEMPLATE, THOUGHT_MARKER, TemplateProbe, TurnEnding
from megatrain_cli.data.chat.thinking import END_THINK, REASONING_KEYS, THINK, Arguments
from megatrain_cli.data.chat.tools import with_function
from megatrain_cli.data.chat.turns import Turn
from megatrain_cli.data.records import BadRowError


class AssistantTurn(NamedTuple):
    """One answer as the template writes it, after the prompt that inference builds for it."""

    prompt: str
    text: str  # before the terminator
    ending: TurnEnding
    switch: Arguments | None = None  # which turned thinking on or off, if the answer needed that

    @property
    def chat_text(self) -> str:
        """The whole chat, through the answer's terminator."""
        return self.prompt + self.text + self.ending.terminator

    @property
    def span(self) -> Span:
        return Span(len(self.prompt), len(self.chat_text))


class TurnFinder:
    """Finds the last answer of a chat, under one set of template arguments."""

    def __init__(self, probe: TemplateProbe, stops: list[str]) -> None:
        """`stops` are the tokens at which the trained model's generation will end."""
        self.probe = probe
        self._stops = stops

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        return self.probe.render(chat.messages, chat.tools, as_prompt=as_prompt)

    def find(self, chat: Chat) -> AssistantTurn:
        """The last message of `chat`, as the template writes it."""
        closed = self.render(chat)
        ending = self._ending(chat)
        prompt = self._prompt(chat)
        if has_reasoning(chat.messages[-1]) and thinking.ends_with_closed_block(prompt):
            raise BadRowError(
                "the chat template's prompt switches thinking off, and this answer has reasoning. Switch thinking on "
                "in data.template_arguments, as with {enable_thinking: true}, if the template has a switch. Or remove "
                "the reasoning.",
                chat.turns[-1].field,
            )
        written = self._after_prompt(chat, prompt, closed)
        # "<think>\n" and "\n</think>" may share a token. That is then the prompt with thinking off, and never this one.
        if written is None or (thinking.starts_with_closer(written) and self.probe.share_a_token(prompt, written)):
            raise BadRowError(
                f"the chat template's prompt ends in {prompt[-30:]!r}, and it does not write this answer after that, "
                "so the model would learn from a prompt that it is never given. Set data.template_arguments so that "
                "the prompt fits the answer, or data.chat_template to another template.",
                chat.turns[-1].field,
            )
        answer = AssistantTurn(prompt, _before_ending(written, ending, chat), ending)
        self._verify(answer, chat, chat)
        return answer

    def find_in_open_block(self, chat: Chat) -> AssistantTurn | None:
        """The last message, where the prompt opens a think block that the template leaves out of the finished answer.

        The model must close that block all the same, after the answer's reasoning or at once. None if none is open.
        """
        prompt = self._prompt(chat)
        opener = thinking.open_tag(prompt)
        message = chat.messages[-1]
        may_be_open = bool(opener or self.probe.reasoning_opener) and not thinking.ends_with_closed_block(prompt)
        if len(chat.messages) == 1 or not may_be_open:
            return None
        ending = self._ending(chat)
        form = self.probe.reasoning_form
        if form is not None and not has_reasoning(message):
            marked = chat.changed(-1, **{form.key: THOUGHT_MARKER})
            written = self._after_prompt(marked, prompt, self.render(marked)) or ""
            before, found, after = written.partition(THOUGHT_MARKER)
            if found:
                self.render(chat)  # the template may insist on reasoning
                # Without its opening white space, which would join the prompt's in one token.
                answer = AssistantTurn(prompt, _before_ending((before + after).lstrip(), ending, chat), ending)
                self._verify(answer, chat, chat)
                return answer
        if opener is None:
            return None
        block, bare = _take_reasoning(message, thinking.closer_of(opener))
        bare_chat = chat._replace(messages=[*chat.messages[:-1], bare])
        header, rest = self._since_last_message(bare_chat)
        opening = next(filter(rest.startswith, [header, header[: header.rindex(opener)]]), None)
        if opening is None or not self.render(bare_chat).endswith(rest[len(opening) :]):
            return None
        said = thinking.without_first_empty_block(rest[len(opening) :])
        block = block if prompt.endswith(opener) else block.lstrip("\n")
        answer = AssistantTurn(prompt, block + _before_ending(said, ending, chat), ending)
        self._verify(answer, chat, bare_chat)
        return answer

    def _ending(self, chat: Chat) -> TurnEnding:
        ending = self.probe.ending(chat.messages[-1])
        if ending is None or ending.stop not in self._stops:
            raise BadRowError(
                "the chat template does not close this answer with a terminator, so the model would not learn to "
                "stop. Set data.chat_template to one that writes the same, such as {{ eos_token }}, after each answer.",
                chat.turns[-1].field,
            )
        return ending

    def _prompt(self, chat: Chat) -> str:
        """The text that the model is given for the last message."""
        if len(chat.messages) == 1:  # transformers renders no empty chat
            return self._split_at_marker(self.render(chat._replace(messages=[self.probe.marked_answer])), chat)[0]
        return self.render(chat.before(-1), as_prompt=True)

    def _after_prompt(self, chat: Chat, prompt: str, closed: str) -> str | None:
        """The answer and what the template writes after it. None if it cannot follow the prompt."""
        if closed.startswith(prompt):
            return closed[len(prompt) :]
        if len(chat.messages) == 1:
            return None
        header, rest = self._since_last_message(chat)
        reasons = has_reasoning(chat.messages[-1])
        # A prompt may open the reasoning, or switch it off with an empty block, in words that finished chats lack.
        if reasons:
            shorter = header.removesuffix(self.probe.reasoning_opener)
        else:
            shorter = thinking.without_last_empty_block(header)
        for opening in (header, shorter):
            written = rest[len(opening) :]
            if rest.startswith(opening) and closed.endswith(written):
                return written if reasons or opening == header else thinking.without_first_empty_block(written)
        return self._after_results(chat, prompt, closed)

    def _after_results(self, chat: Chat, prompt: str, closed: str) -> str | None:
        """An answer to results, where it is written as after a question, and its prompt ends as it does there."""
        roles = [message["role"] for message in chat.messages]
        if roles[-2] != "tool" or "user" not in roles:
            return None
        direct = chat.only([*range(roles.index("user") + 1), len(roles) - 1])
        direct_prompt = self._prompt(direct)
        written = self._after_prompt(direct, direct_prompt, self.render(direct))
        if written is None or not closed.endswith(written):
            return None
        history = closed.removesuffix(written)
        # Call, results and answer may make one turn, while the prompt opens another after the results.
        if prompt.startswith(history) and direct_prompt.endswith(prompt[len(history) :]):
            return written
        # Or a result is closed in another way once something follows it.
        header = direct_prompt.removeprefix(self.render(direct.before(-1)))
        return written if header and prompt.endswith(header) and history.endswith(header) else None

    def _since_last_message(self, chat: Chat) -> tuple[str, str]:
        """The prompt and the finished chat, from the end of the message before the answer. History may differ."""
        marked = chat.changed(-2, content=MARKER)
        prompt = self._prompt(marked)
        if MARKER not in prompt:
            self.check_context_is_shown(chat.before(-1), prompt, as_prompt=True)  # it names what is left out
        return self._split_at_marker(prompt, chat)[1], self._split_at_marker(self.render(marked), chat)[1]

    def _split_at_marker(self, text: str, chat: Chat) -> list[str]:
        parts = text.split(MARKER)
        if len(parts) != 2:
            raise BadRowError(
                "the start of this answer cannot be found for certain.", chat.turns[-1].field, OTHER_TEMPLATE
            )
        return parts

    def _verify(self, answer: AssistantTurn, chat: Chat, rendered: Chat) -> None:
        """Refuses an answer that breaks the rule above. `rendered` is `chat` as the template was given it."""
        message = chat.messages[-1]
        field = chat.turns[-1].field
        if "tool_calls" in message:
            self._check_calls_are_shown(rendered, answer.text)
        _check_nothing_lost(message, answer, chat.turns[-1])
        if fault := thinking.imbalance(answer.prompt, answer.text, self.probe.think_closers):
            raise BadRowError(
                f"in this answer as the chat template writes it, {fault}. Correct the answer's think tags, or set "
                "data.template_arguments or data.chat_template so that the prompt fits it.",
                field,
            )
        before_stop = answer.text + answer.ending.terminator.removesuffix(answer.ending.stop)
        if stop := next((stop for stop in self._stops if stop in before_stop), None):
            raise BadRowError(
                f"this answer, as the chat template writes it, holds {stop}, where generation would stop. Remove or "
                "reword that. If the template adds it, set data.chat_template to another.",
                field,
            )

    def check_context_is_shown(self, chat: Chat, text: str, *, as_prompt: bool) -> None:
        """Refuses a chat whose tools, calls, results or system prompt the template leaves out of `text`."""
        first, *others = chat.messages
        is_plain = all(message["role"] in ("user", "assistant") and "tool_calls" not in message for message in others)
        shows_first = first["role"] == "user" or (first["role"] == "system" and first["content"].strip() in text)
        if is_plain and shows_first and not chat.tools:  # an ordinary chat needs no further rendering
            return
        placeholders = _Placeholders()
        tools = [with_function(tool, name=placeholders.new("tools", "these tools")) for tool in chat.tools]
        messages = list(map(placeholders.put_in, chat.messages, chat.turns))
        placeholders.require_in(self.render(chat._replace(messages=messages, tools=tools), as_prompt=as_prompt))

    def _check_calls_are_shown(self, chat: Chat, answer: str) -> None:
        message = chat.messages[-1]
        turn = chat.turns[-1]
        placeholders = _Placeholders()
        marked = placeholders.put_in(message, turn)
        if message["content"].strip():
            marked["content"] = placeholders.new(turn.content_field, "text beside a call")
        placeholders.require_in(self.render(chat.changed(-1, **marked)))
        for index, call in enumerate(message["tool_calls"]):
            if call["function"]["name"] not in answer:
                raise _left_out("this call's name", f"{turn.field}.tool_calls[{index}]")


class _Placeholders:
    """Texts to put in place of parts of a chat. Unlike those, they are never escaped, and never there by chance."""

    def __init__(self) -> None:
        self._described: dict[str, tuple[str, str]] = {}

    def new(self, field: str, what: str) -> str:
        text = f"{MARKER}{len(self._described)}x"
        self._described[text] = what, field
        return text

    def put_in(self, message: Message, turn: Turn) -> Message:
        """The message, with a placeholder for a system prompt, for a result or for each call's arguments."""
        field = turn.field
        if message["role"] in ("system", "tool"):
            what = "this system prompt" if message["role"] == "system" else "this tool result"
            return message | {"content": self.new(field, what)}
        calls = [
            with_function(call, arguments=json.dumps({"key": self.new(f"{field}.tool_calls[{index}]", "this call")}))
            for index, call in enumerate(message.get("tool_calls", []))
        ]
        return message | {"tool_calls": calls} if calls else message

    def require_in(self, text: str) -> None:
        shown = set(re.findall(rf"{MARKER}\d+x", text))
        for placeholder, (what, field) in self._described.items():
            if placeholder not in shown:
                raise _left_out(what, field)


def has_reasoning(message: Message) -> bool:
    return END_THINK in message["content"] or bool(reasoning_of(message))


def _take_reasoning(message: Message, closer: str) -> tuple[str, Message]:
    """The think block, less its opening tag, and the message without it."""
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    thought, found, said = message["content"].lstrip().removeprefix(THINK).partition(END_THINK)
    if not found:
        return reasoning_of(message) + closer, bare
    return thought + closer + said.removesuffix(said.lstrip()), bare | {"content": said.lstrip()}


def _before_ending(written: str, ending: TurnEnding, chat: Chat) -> str:
    if not written.endswith(ending.written):
        raise BadRowError("the end of this answer cannot be found for certain.", chat.turns[-1].field, OTHER_TEMPLATE)
    return written.removesuffix(ending.written)


def _left_out(what: str, field: str) -> BadRowError:
    problem = f"the chat template leaves out {what}. Move that to a message that it writes."
    return BadRowError(problem, field, "Or set data.chat_template to another template.")


def _check_nothing_lost(message: Message, answer: AssistantTurn, turn: Turn) -> None:
    content = squeezed(message["content"])
    written = squeezed(answer.text)
    if content.startswith(THINK) and written.rpartition(content)[0].endswith(END_THINK):
        raise BadRowError(
            "the chat template closes a think block before this answer opens its own. Remove the reasoning, or set "
            "data.template_arguments or data.chat_template so that thinking is on.",
            turn.content_field,
        )
    if opener := thinking.open_tag(answer.prompt):
        content = content.removeprefix(THINK).replace(END_THINK, thinking.closer_of(opener), 1)
    if not (content in written if "tool_calls" in message else written.endswith(content)):
        raise BadRowError(
            "the chat template leaves out or rewrites part of this answer.", turn.content_field, OTHER_TEMPLATE
        )
    for key in REASONING_KEYS:
        reasoning = squeezed(message[key]) if isinstance(message.get(key), str) else ""
        # Counted, since the content may repeat it.
        if reasoning and written.count(reasoning) <= content.count(reasoning):
            raise BadRowError(
                "the chat template leaves out this reasoning. Remove it, or set data.chat_template to another. If the "
                f"template has no think blocks, you can also open the content with it, in {THINK}...{END_THINK}.",
                f"{turn.field}.{key}",
            )


def squeezed(text: str) -> str:
    """The text with no white space, which templates are free to trim and add."""
    return "".join(text.split())
