"""Chats become token ids and labels."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.chat.marks import Span
from megatrain_cli.data.chat.messages import Chat, read_chat
from megatrain_cli.data.chat.passages import ChatWriter, Passage
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.encoders.boundaries import tokens_by_prompts
from megatrain_cli.data.encoders.long_texts import token_ids
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.row_errors import BadRowError, Row
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", model_folder: Path, settings: DataSettings) -> None:
        self._tokenizer = tokenizer
        self.template = ChatTemplate.of_settings(tokenizer, model_folder, settings)
        self.writer = ChatWriter(self.template)
        self._train_on = settings.train_on
        self._added_ids = set(self._tokenizer.get_added_vocab().values())
        if self._train_on != "all" and not self._tokenizer.is_fast:
            raise InputError(
                f"model.path: the tokenizer in {model_folder} cannot tell which characters a token stands for, "
                "so the answers cannot be found. Add the model's tokenizer.json."
            )

    def prepare(self, row: Row) -> list[Passage] | None:
        chat = read_chat(row, self.writer.system_tool_keys)
        self._check_marks(chat)
        if self._train_on == "all":
            return [self.writer.whole(chat)] if chat.messages else None
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if self._train_on == "last":
            answers = answers[-1:]
        trained = [index for index in answers if chat.marks[index].is_trained is not False]
        return self.writer.passages(chat, trained) or None

    def _check_marks(self, chat: Chat) -> None:
        for message, mark in zip(chat.messages, chat.marks, strict=True):
            if self._train_on == "all" and (mark.is_trained is False or mark.has_parts):
                raise BadRowError(
                    "this marks text as untrained, and data.train_on=all trains every token. Set data.train_on to "
                    "assistant, or remove the mark.",
                    mark.field,
                )
            if self._train_on != "all" and mark.is_trained and message["role"] != "assistant":
                raise BadRowError(
                    f"this asks to train a {message['role']} message, and only answers are trained. Remove the mark, "
                    "or set data.train_on to all.",
                    mark.field,
                )

    def encode(self, drafts: list[list[Passage]]) -> list[list[Example]]:
        passages = [passage for draft in drafts for passage in draft]
        # The template has written the special tokens, BOS included.
        texts = [passage.text for passage in passages]
        if self._train_on == "all":
            return [[Example(ids, ids)] for ids in token_ids(self._tokenizer, texts)]
        prompt_ends = [[answer.start for answer in passage.answers] for passage in passages]
        encoded = zip(tokens_by_prompts(self._tokenizer, texts, prompt_ends), passages, strict=True)
        examples = (self._labelled(tokens.ids, tokens.offsets, passage) for tokens, passage in encoded)
        return [[next(examples) for _ in draft] for draft in drafts]

    def _labelled(self, ids: NDArray[np.int32], offsets: NDArray[np.int32], passage: Passage) -> Example:
        starts, ends = np.ascontiguousarray(offsets.T, dtype=np.int64)  # or each search would convert them

        def tokens_of(span: Span) -> slice:
            return slice(ends.searchsorted(span.start, "right"), starts.searchsorted(span.end, "left"))

        labels = np.full_like(ids, UNTRAINED)
        for answer in passage.answers:
            inside = tokens_of(answer)
            # A header's special token can swallow the white space that an answer opens with. It is still the header.
            if starts[inside.start] < answer.start and ids[inside.start] in self._added_ids:
                inside = slice(inside.start + 1, inside.stop)
            labels[inside] = ids[inside]
        for part in passage.untrained:
            labels[tokens_of(part)] = UNTRAINED
        return Example(ids, labels)
