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
from megatrain_cli.data.chat.messages import Chat, Message
from megatrain_cli.data.chat.template_probe import MARKER, OTHER_TEMPLATE, THOUGHT_MARKER, TemplateProbe, TurnEnding
from megatrain_cli.data.chat.thinking import END_THINK, REASONING_KEYS, THINK, Arguments, reasoning_of
from megatrain_cli.data.chat.tools import with_function
from megatrain_cli.data.chat.turns import Turn
from megatrain_cli.data.records import BadRowError

_MAKE_IT_FIT = "Correct the answer, or set data.template_arguments or data.chat_template to fit it."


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


class TurnFinder(NamedTuple):
    """Finds the last answer of a chat, under one set of template arguments."""

    probe: TemplateProbe
    stops: list[str]  # the tokens at which the trained model's generation will end

    def find(self, chat: Chat) -> AssistantTurn:
        """The last message of `chat`, as the template writes it."""
        closed = self.probe.render(chat)
        prompt = self._prompt(chat)
        if has_reasoning(chat.messages[-1]) and thinking.ends_with_closed_block(prompt):
            fix = "Switch thinking on in data.template_arguments, as with {enable_thinking: true}, or remove that."
            raise _refusal(chat, "the chat template's prompt has thinking off, and this answer has reasoning", fix)
        written = self._after_prompt(chat, prompt, closed)
        # "<think>\n" and "\n</think>" may share a token. That is then the prompt with thinking off, and never this one.
        if written is None or (thinking.starts_with_closer(written) and self.probe.share_a_token(prompt, written)):
            raise _refusal(chat, f"the chat template does not write this answer after its prompt's {prompt[-30:]!r}")
        return self._verified(chat, prompt, written)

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
        form = self.probe.reasoning_form
        if form is not None and not has_reasoning(message):
            marked = chat.changed(-1, **{form.key: THOUGHT_MARKER})
            written = self._after_prompt(marked, prompt, self.probe.render(marked)) or ""
            before, found, after = written.partition(THOUGHT_MARKER)
            if found:
                self.probe.render(chat)  # the template may insist on reasoning
                # Without its opening white space, which would join the prompt's in one token.
                return self._verified(chat, prompt, (before + after).lstrip())
        if opener is None:
            return None
        block, bare = _take_reasoning(message, thinking.closer_of(opener))
        bare_chat = chat._replace(messages=[*chat.messages[:-1], bare])
        header, rest = self._since_last_message(bare_chat)
        opening = next(filter(rest.startswith, [header, header[: header.rindex(opener)]]), None)
        if opening is None or not self.probe.render(bare_chat).endswith(rest[len(opening) :]):
            return None
        said = thinking.EMPTY_BLOCK_AT_START.sub("", rest[len(opening) :])
        block = block if prompt.endswith(opener) else block.lstrip("\n")
        return self._verified(chat, prompt, block + said, bare_chat)

    def _prompt(self, chat: Chat) -> str:
        """The text that the model is given for the last message."""
        if len(chat.messages) == 1:  # transformers renders no empty chat
            return _split_at_marker(self.probe.render(chat._replace(messages=[self.probe.marked_answer])), chat)[0]
        return self.probe.render(chat.before(-1), as_prompt=True)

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
            shorter = thinking.EMPTY_BLOCK_AT_END.sub("", header)
        for opening in (header, shorter):
            written = rest[len(opening) :]
            if rest.startswith(opening) and closed.endswith(written):
                return written if reasons or opening == header else thinking.EMPTY_BLOCK_AT_START.sub("", written)
        return self._after_results(chat, prompt, closed)

    def _after_results(self, chat: Chat, prompt: str, closed: str) -> str | None:
        """An answer to results, where it is written as after a question, and its prompt ends as it does there."""
        roles = [message["role"] for message in chat.messages]
        if roles[-2] != "tool" or "user" not in roles:
            return None
        direct = chat.only([*range(roles.index("user") + 1), len(roles) - 1])
        direct_prompt = self._prompt(direct)
        written = self._after_prompt(direct, direct_prompt, self.probe.render(direct))
        if written is None or not closed.endswith(written):
            return None
        history = closed.removesuffix(written)
        # Call, results and answer may make one turn, while the prompt opens another after the results.
        if prompt.startswith(history) and direct_prompt.endswith(prompt[len(history) :]):
            return written
        # Or a result is closed in another way once something follows it.
        header = direct_prompt.removeprefix(self.probe.render(direct.before(-1)))
        return written if header and prompt.endswith(header) and history.endswith(header) else None

    def _since_last_message(self, chat: Chat) -> tuple[str, str]:
        """The prompt and the finished chat, from the end of the message before the answer. History may differ."""
        marked = chat.changed(-2, content=MARKER)
        prompt = self._prompt(marked)
        if MARKER not in prompt:
            self.check_context_is_shown(chat.before(-1), prompt, as_prompt=True)  # it names what is left out
        return _split_at_marker(prompt, chat)[1], _split_at_marker(self.probe.render(marked), chat)[1]

    def _verified(self, chat: Chat, prompt: str, written: str, rendered: Chat | None = None) -> AssistantTurn:
        """The answer in `written`, unless it breaks the rule above. The template was given `rendered`, or `chat`."""
        ending = self.probe.ending(chat.messages[-1])
        if ending is None or ending.stop not in self.stops:
            fix = "Set data.chat_template to one that writes the same, such as {{ eos_token }}, after each answer."
            raise _refusal(chat, "the chat template does not close this answer with a terminator to stop at", fix)
        if not written.endswith(ending.written):
            raise _refusal(chat, "the end of this answer cannot be found for certain", OTHER_TEMPLATE)
        answer = AssistantTurn(prompt, written.removesuffix(ending.written), ending)
        if "tool_calls" in chat.messages[-1]:
            self._check_calls_are_shown(rendered or chat, answer.text)
        _check_nothing_lost(answer, chat)
        if fault := thinking.imbalance(answer.prompt, answer.text, self.probe.think_closers):
            raise _refusal(chat, f"in this answer as the chat template writes it, {fault}")
        before_stop = answer.text + answer.ending.terminator.removesuffix(answer.ending.stop)
        if stop := next((stop for stop in self.stops if stop in before_stop), None):
            problem = f"this answer, as the chat template writes it, holds {stop}, where generation would stop"
            raise _refusal(chat, problem)
        return answer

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
        placeholders.require_in(self.probe.render(chat._replace(messages=messages, tools=tools), as_prompt=as_prompt))

    def _check_calls_are_shown(self, chat: Chat, answer: str) -> None:
        message = chat.messages[-1]
        turn = chat.turns[-1]
        placeholders = _Placeholders()
        marked = placeholders.put_in(message, turn)
        if message["content"].strip():
            marked["content"] = placeholders.new(turn.content_field, "text beside a call")
        placeholders.require_in(self.probe.render(chat.changed(-1, **marked)))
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
        if message["role"] in ("system", "tool"):
            what = "this system prompt" if message["role"] == "system" else "this tool result"
            return message | {"content": self.new(turn.field, what)}
        calls = []
        for index, call in enumerate(message.get("tool_calls", [])):
            placeholder = self.new(f"{turn.field}.tool_calls[{index}]", "this call")
            calls.append(with_function(call, arguments=json.dumps({"key": placeholder})))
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


def _split_at_marker(text: str, chat: Chat) -> list[str]:
    if text.count(MARKER) != 1:
        raise _refusal(chat, "the start of this answer cannot be found for certain", OTHER_TEMPLATE)
    return text.split(MARKER)


def _refusal(chat: Chat, problem: str, fix: str = _MAKE_IT_FIT) -> BadRowError:
    """The error for the last answer of the chat."""
    return BadRowError(f"{problem}.", chat.turns[-1].field, fix)


def _left_out(what: str, field: str) -> BadRowError:
    problem = f"the chat template leaves out {what}. Move that to a message that it writes."
    return BadRowError(problem, field, "Or set data.chat_template to another template.")


def _check_nothing_lost(answer: AssistantTurn, chat: Chat) -> None:
    message = chat.messages[-1]
    content = squeezed(message["content"])
    written = squeezed(answer.text)
    if content.startswith(THINK) and written.rpartition(content)[0].endswith(END_THINK):
        raise _refusal(chat, "the chat template closes a think block before this answer opens its own")
    if opener := thinking.open_tag(answer.prompt):
        content = content.removeprefix(THINK).replace(END_THINK, thinking.closer_of(opener), 1)
    if not (content in written if "tool_calls" in message else written.endswith(content)):
        raise _refusal(chat, "the chat template leaves out or rewrites part of this answer", OTHER_TEMPLATE)
    for key in REASONING_KEYS:
        reasoning = squeezed(message[key]) if isinstance(message.get(key), str) else ""
        # Counted, since the content may repeat it.
        if reasoning and written.count(reasoning) <= content.count(reasoning):
            fix = f"Remove it, set data.chat_template to another, or open the content with it in {THINK}...{END_THINK}."
            raise BadRowError("the chat template leaves out this reasoning.", f"{chat.turns[-1].field}.{key}", fix)


def squeezed(text: str) -> str:
    """The text with no white space, which templates are free to trim and add."""
    return "".join(text.split())
