"""How a chat template opens and closes an answer, and takes calls and reasoning, learnt once from made-up chats."""

import json
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from megatrain_cli.data.chats import REASONING_KEYS, Message
from megatrain_cli.data.rows import BadRowError
from megatrain_cli.data.template import ChatTemplate
from megatrain_cli.data.tokenizer import has_tokenizer, load_tokenizer
from megatrain_cli.data.tool_use import TOOL_KEYS, Tool, with_function

MARKER = "Text7c1e94b05fGoesHere"
OTHER_TEMPLATE = "Set data.chat_template to a template that writes each turn once, as it is given."
THINK, END_THINK = "<think>", "</think>"

_SYSTEM: Message = {"role": "system", "content": "Rules"}
_QUESTION = {"role": "user", "content": "Question"}
_ANSWER = {"role": "assistant", "content": MARKER}
_RESULT = {"role": "tool", "content": "Result", "name": "look", "tool_call_id": "call00001"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOL = {"type": "function", "function": {"name": "look", "description": "Looks", "parameters": _PARAMETERS}}
_CALL = {
    "type": "function",
    "id": "call00001",
    "function": {"name": "look", "arguments": json.dumps({"key": MARKER})},
}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


class Ending(NamedTuple):
    """What follows an answer that is the last of its chat."""

    terminator: str
    trailer: str = ""  # untrained, such as a newline
    is_borrowed: bool = False  # the terminator opens the next turn, so the template leaves it out here

    @property
    def written(self) -> str:
        return self.trailer if self.is_borrowed else self.terminator + self.trailer


class _CallForm(NamedTuple):
    arguments_as_text: bool
    no_content: str | None

    def apply(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if not self.arguments_as_text:
            calls = [with_function(call, arguments=json.loads(call["function"]["arguments"])) for call in calls]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


class TemplateHabits:
    """Chats with tools and chats without have one each, since a model may have a template for each."""

    def __init__(self, template: ChatTemplate, *, with_tools: bool) -> None:
        self._template = template
        self._tools = [_TOOL] if with_tools else []
        tokenizer = template.tokenizer
        # Longest first, as the tokenizer matches them.
        self._added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self._special = [token for token in self._added if token in special]

    def adapt(self, messages: list[Message]) -> list[Message]:
        """With their calls as this template takes them."""
        return [self._call_form.apply(message) if "tool_calls" in message else message for message in messages]

    def place_reasoning(self, message: Message) -> Message:
        """Under the key that this template reads, if it reads one."""
        keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str)]
        content = message["content"].lstrip()
        has_block = content.startswith(THINK) and END_THINK in content
        if message["role"] != "assistant" or len(keys) + has_block != 1 or self._reasoning_form is None:
            return message
        own_key, writes_block = self._reasoning_form
        if keys:
            return {own_key if key == keys[0] else key: value for key, value in message.items()}
        # Left in the content, the block might follow an empty one of the template's. Other templates take it as text.
        thought, _, said = content.removeprefix(THINK).partition(END_THINK)
        return message | {own_key: thought.strip("\n"), "content": said.lstrip("\n")} if writes_block else message

    def without_terminator(self, message: Message) -> Message:
        """An answer may spell out the terminator that the template is about to add."""
        if message["role"] != "assistant":
            return message
        content = message["content"]
        while mark := next(filter(content.rstrip().endswith, self._closing_marks), None):
            content = content.rstrip().removesuffix(mark)
        return message | {"content": content}

    def ending(self, answer: Message) -> Ending | None:
        """None where nothing would teach the model to stop."""
        return self._call_ending if "tool_calls" in answer else self._text_ending

    def plain_terminator(self) -> str | None:
        """The terminator, if it has no token of its own at which generation could stop."""
        with suppress(BadRowError):
            if (ending := self._text_ending) and not any(map(ending.terminator.endswith, self._added)):
                return ending.terminator
        return None

    @cached_property
    def unprompted_header(self) -> str:
        """The assistant's header, in a template that ignores add_generation_prompt."""
        prompt, (before, _) = self._render(as_prompt=True), self._around_answer
        header = before[len(prompt) :]
        return header if before.startswith(prompt) and header.strip() and self._render().startswith(prompt) else ""

    @cached_property
    def system_tool_keys(self) -> list[str]:
        """Where in a system message the template reads tools, if it takes them nowhere else."""
        tools = [with_function(_TOOL, name=MARKER)]

        def writes(tools: list[Tool], keys: Message) -> bool:
            with suppress(BadRowError):
                return MARKER in self._template.render([_SYSTEM | keys, _QUESTION], tools, as_prompt=True)
            return False

        if writes(tools, {}):
            return []
        return [key for key in TOOL_KEYS if any(writes([], {key: form}) for form in (tools, json.dumps(tools)))]

    def _render(self, *turns: Message, as_prompt: bool = False) -> str:
        return self._template.render([*self._opening, *turns], self._tools, as_prompt=as_prompt)

    @cached_property
    def _opening(self) -> list[Message]:
        try:
            self._template.render([_QUESTION], self._tools)
        except BadRowError:
            return [_SYSTEM, _QUESTION]
        return [_QUESTION]

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        parts = self._render(_ANSWER).split(MARKER)
        if len(parts) != 2:
            raise BadRowError(f"the chat template writes an answer {len(parts) - 1} times. {OTHER_TEMPLATE}")
        return parts[0], parts[1]

    @cached_property
    def _text_ending(self) -> Ending | None:
        before, closing = self._around_answer
        following = self._render(_ANSWER, _QUESTION, as_prompt=True).rpartition(MARKER)[2]
        if not closing.strip():
            return self._borrowed_ending(closing, following)
        # An EOS in every turn closes it, whatever comes first. One that only ends the chat is a trailer.
        eos = self._template.tokenizer.eos_token
        in_every_turn = eos in closing and following.startswith(closing.partition(eos)[0] + eos) if eos else False
        found = [eos] if in_every_turn else self._added
        mark = min((token for token in found if token in closing), key=closing.index, default=closing.strip())
        if mark != eos and before.rstrip().endswith(mark):
            return None  # it closes nothing, and ends every chat by opening another answer
        end = closing.index(mark) + len(mark)
        return Ending(closing[:end], closing[end:])

    @cached_property
    def _closing_marks(self) -> list[str]:
        """The terminator, and the token that it ends in."""
        with suppress(BadRowError):
            if self._text_ending is not None:
                terminator = self._text_ending.terminator.strip()
                return [terminator, *filter(terminator.endswith, self._added)]
        return []

    @cached_property
    def _call_ending(self) -> Ending | None:
        usual = self._text_ending
        if usual is None:
            return None
        calling = self._call_form.apply(_CALLING)
        closing = self._render(calling).rpartition(MARKER)[2]
        if usual.is_borrowed:
            following = self._render(calling, _RESULT, as_prompt=True).rpartition(MARKER)[2]
            call = closing.rstrip()
            agree = following.startswith(call)
            return self._borrowed_ending(closing[len(call) :], following[len(call) :]) if agree else None
        if closing.endswith(usual.written):
            return usual
        mark = next((token for token in self._special if closing.rstrip().endswith(token)), None)
        if mark is None or self._stands_between_calls(mark):
            return None
        return Ending(mark, closing[len(closing.rstrip()) :])

    def _stands_between_calls(self, mark: str) -> bool:
        """Then it closes a call, and the turn goes on."""
        try:
            text = self._render(self._call_form.apply(_CALLING | {"tool_calls": [_CALL, _CALL]}))
        except BadRowError:
            return False
        return any(mark in between for between in text.split(MARKER)[1:-1])

    def _borrowed_ending(self, space: str, following: str) -> Ending | None:
        """The token that opens the next turn can stop this one, unless it opens answers too."""
        mark = next((token for token in self._special if following.lstrip().startswith(token)), None)
        header = self._around_answer[0].rpartition(_QUESTION["content"])[2]
        if mark is None or mark in header:
            return None
        return Ending(following[: following.index(mark) + len(mark)], space, is_borrowed=True)

    @cached_property
    def _reasoning_form(self) -> tuple[str, bool] | None:
        """The key that reasoning is read from, and whether it is written as a think block."""
        for key in REASONING_KEYS:
            with suppress(BadRowError):
                _, found, after = self._render(_ANSWER | {"content": "Answer", key: MARKER}).partition(MARKER)
                if found:
                    return key, after.lstrip().startswith(END_THINK)
        return None

    @cached_property
    def _call_form(self) -> _CallForm:
        complaints = []
        nones_of_its_own = self._render(as_prompt=True).count("None")
        for form in (_CallForm(as_text, nothing) for nothing in ("", None) for as_text in (False, True)):
            try:
                text = self._render(form.apply(_CALLING))
            except BadRowError as error:
                complaints.append(str(error.__cause__))
                continue
            # Python's notation for an object, or JSON text that was encoded a second time.
            garbled = f"{{'key': '{MARKER}'}}" in text or f'\\"{MARKER}\\"' in text
            if MARKER in text and not garbled and text.count("None") <= nones_of_its_own:
                return form
            complaints.append("it leaves them out or garbles them")
        raise BadRowError(
            f"the chat template cannot write tool calls ({complaints[0]}). Set data.chat_template to one that can.",
            "messages",
        )


def find_stop_ids(model_folder: Path, template_path: Path | None, trust_remote_code: bool = False) -> list[int]:
    """The special tokens that the template's answers and calls are trained to end in. None is the model's own."""
    if not has_tokenizer(model_folder):
        return []
    tokenizer = load_tokenizer(model_folder, trust_remote_code)
    template, ids = ChatTemplate(tokenizer, template_path), tokenizer.get_added_vocab()
    endings = []
    for with_tools in (False, True):
        habits = TemplateHabits(template, with_tools=with_tools)
        for answer in (_ANSWER, _CALLING):
            # Rows with a turn that the template cannot write are refused, so the model learns no ending for it.
            with suppress(BadRowError):
                endings.append(habits.ending(answer))
    terminators = [ending.terminator for ending in endings if ending is not None]
    marks = [max(filter(terminator.endswith, ids), key=len, default="") for terminator in terminators]
    return list(dict.fromkeys(ids[mark] for mark in marks if mark.strip()))
