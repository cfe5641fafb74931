"""A prompt alone becomes token ids, none of them trained."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.chat.messages import read_chat
from megatrain_cli.data.chat.rendering import ChatRenderer
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.encoders.long_texts import token_ids
from megatrain_cli.data.encoders.plain import opening_ids
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.row_errors import Row
from megatrain_cli.recipe.schema import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatPromptEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", model_folder: Path, settings: DataSettings) -> None:
        self.template = ChatTemplate.of_settings(tokenizer, model_folder, settings)
        self._renderer = ChatRenderer(self.template)

    def prepare(self, row: Row) -> tuple[str, str] | None:
        """What the template writes, and the last user turn's text. None where there are no messages."""
        chat = read_chat(row, self._renderer.system_tool_keys)
        if not chat.messages:
            return None
        asked = [message["content"] for message in chat.messages if message["role"] == "user"]
        return self._renderer.question(chat), asked[-1] if asked else ""

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        # The template has written the special tokens, BOS included.
        return _untrained(token_ids(self.template.tokenizer, drafts))


class PlainPromptEncoder:
    """As a plain prompt is trained: with one BOS if the tokenizer adds one, and never with its EOS."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._opening = opening_ids(tokenizer)

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        opening = np.array(self._opening, dtype=np.int32)
        rows = token_ids(self._tokenizer, drafts)
        return _untrained(
            [ids if np.array_equal(ids[: len(opening)], opening) else np.r_[opening, ids] for ids in rows]
        )


class RawPromptEncoder:
    """With whatever the tokenizer adds, as transformers is given a text to go on from."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        return _untrained(token_ids(self._tokenizer, drafts, add_special_tokens=True))


def _untrained(rows: list[NDArray[np.int32]]) -> list[list[Example]]:
    return [[Example(ids, np.full_like(ids, UNTRAINED))] for ids in rows]
