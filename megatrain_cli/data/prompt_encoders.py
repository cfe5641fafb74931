"""A prompt alone becomes token ids, none of them trained."""

from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.answers import AnswerFinder
from megatrain_cli.data.chats import read_chat
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.pair_encoder import opening_ids
from megatrain_cli.data.rows import Row
from megatrain_cli.data.template import ChatTemplate
from megatrain_cli.data.tokenizer import WHOLE_TEXT
from megatrain_cli.recipe.schema import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatPromptEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", settings: DataSettings) -> None:
        self.template = template = ChatTemplate(tokenizer, settings.chat_template, settings.template_date)
        self._finders = {with_tools: AnswerFinder(template, with_tools=with_tools) for with_tools in (False, True)}

    def prepare(self, row: Row) -> tuple[str, str] | None:
        """What the template writes, and the last user turn's text. None where there are no messages."""
        chat = read_chat(row, self._finders[True].system_tool_keys)
        if not chat.messages:
            return None
        asked = [message["content"] for message in chat.messages if message["role"] == "user"]
        return self._finders[bool(chat.tools)].question(chat), asked[-1] if asked else ""

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        # The template has written the special tokens, BOS included.
        return _untrained(self.template.tokenizer(drafts, add_special_tokens=False, **WHOLE_TEXT)["input_ids"])


class PlainPromptEncoder:
    """As a plain prompt is trained: with one BOS if the tokenizer adds one, and never with its EOS."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer, self._opening = tokenizer, opening_ids(tokenizer)

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        rows, opening = self._tokenizer(drafts, add_special_tokens=False, **WHOLE_TEXT)["input_ids"], self._opening
        return _untrained([ids if ids[: len(opening)] == opening else opening + ids for ids in rows])


class RawPromptEncoder:
    """With whatever the tokenizer adds, as transformers is given a text to go on from."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        return _untrained(self._tokenizer(drafts, **WHOLE_TEXT)["input_ids"])


def _untrained(rows: list[list[int]]) -> list[list[Example]]:
    return [[Example(np.array(ids, dtype=np.int32), np.full(len(ids), UNTRAINED, dtype=np.int32))] for ids in rows]
