"""A chat template: where it comes from, and the text that it makes of a chat."""

from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError

from megatrain_cli.data.chats import Message
from megatrain_cli.data.files import open_text
from megatrain_cli.data.rows import BadRowError, require_text
from megatrain_cli.data.tool_use import Tool
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatTemplate:
    def __init__(
        self, tokenizer: "PreTrainedTokenizerBase", path: Path | None, day: date = DataSettings.template_date
    ) -> None:
        self.tokenizer = tokenizer
        if path is None:
            _require_own_template(tokenizer)
        # Given None, transformers chooses among the model's templates: some have a second one for tools.
        self._source = None if path is None else read_template(path)
        self._name = "the model's chat template" if path is None else f"data.chat_template: {path}"
        # Some templates print the date. With the clock's, a run could not be resumed after midnight.
        self.day = day
        self.prints_date = "strftime_now" in str(self._source or tokenizer.chat_template)

    @property
    def notices(self) -> list[Notice]:
        return [Notice(f"The chat template takes {self.day} for today (data.template_date).")] * self.prints_date

    def render(self, messages: list[Message], tools: list[Tool], *, as_prompt: bool = False) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=[*tools] or None,
                chat_template=self._source,
                tokenize=False,
                add_generation_prompt=as_prompt,
                strftime_now=self.day.strftime,
            )
        except TemplateSyntaxError as error:
            raise InputError(f"{self._name}, line {error.lineno}, is not valid Jinja: {error.message}") from error
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRowError(f"the chat template rejects this chat: {error}", "messages") from error
        return require_text(text, "messages")


def _require_own_template(tokenizer: "PreTrainedTokenizerBase") -> None:
    try:
        tokenizer.get_chat_template()
    except ValueError as error:
        raise InputError(
            "The data holds chats, and the model has no default chat template; base models seldom do. "
            "Set data.chat_template to a Jinja file, or use the model's instruct version."
        ) from error


def read_template(path: Path) -> str:
    with open_text(path, "data.chat_template") as file:
        source = file.read()
    try:
        source.encode()
    except UnicodeEncodeError:
        raise InputError(f"data.chat_template: {path} is not valid Unicode. Save it as UTF-8.") from None
    if "messages" not in source:
        raise InputError(f"data.chat_template: {path} never mentions `messages`. Give a file that holds Jinja.")
    return source
