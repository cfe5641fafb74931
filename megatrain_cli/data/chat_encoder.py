"""Chats become token ids and labels."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.answers import AnswerFinder, Passage, Span
from megatrain_cli.data.chats import read_chat
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.rows import Row
from megatrain_cli.data.template import ChatTemplate
from megatrain_cli.data.tokenizer import WHOLE_TEXT
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class ChatEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", model_folder: Path, settings: DataSettings) -> None:
        self._tokenizer = tokenizer
        self._template = template = ChatTemplate(self._tokenizer, settings.chat_template, settings.template_date)
        self._finders = {with_tools: AnswerFinder(template, with_tools=with_tools) for with_tools in (False, True)}
        self._train_on = settings.train_on
        self._added_ids = set(self._tokenizer.get_added_vocab().values())
        if self._train_on != "all" and not self._tokenizer.is_fast:
            raise InputError(
                f"model.path: the tokenizer in {model_folder} cannot tell which characters a token stands for, "
                "so the answers cannot be found. Add the model's tokenizer.json."
            )

    @cached_property
    def notices(self) -> list[Notice]:
        """What there is to say of the template."""
        notices = self._template.notices
        if (terminator := self._finders[False].plain_terminator) is not None:
            text = (
                f"The chat template ends an answer with {terminator!r}, which is no special token, so generation will "
                "not stop there by itself. Give it to your inference engine as a stop string, or set "
                "data.chat_template to a template that ends answers with {{ eos_token }}."
            )
            notices.append(Notice(text, warning=True))
        return notices

    def prepare(self, row: Row) -> list[Passage] | None:
        chat = read_chat(row, self._finders[True].system_tool_keys)
        finder = self._finders[bool(chat.tools)]
        if self._train_on == "all":
            return [finder.whole(chat)] if chat.messages else None
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        return finder.passages(chat, answers[-1:] if self._train_on == "last" else answers) or None

    def encode(self, drafts: list[list[Passage]]) -> list[list[Example]]:
        passages = [passage for draft in drafts for passage in draft]
        # The template has written the special tokens, BOS included.
        batch = self._tokenizer([passage.text for passage in passages], add_special_tokens=False, **WHOLE_TEXT)
        rows = [np.array(ids, dtype=np.int32) for ids in batch["input_ids"]]
        if self._train_on == "all":
            return [[Example(ids, ids)] for ids in rows]
        examples = [Example(ids, np.full_like(ids, UNTRAINED)) for ids in rows]
        for example, encoding, passage in zip(examples, batch.encodings, passages, strict=True):
            self._label_answers(example, encoding.offsets, passage.answers)
        in_order = iter(examples)
        return [[next(in_order) for _ in draft] for draft in drafts]

    def _label_answers(self, example: Example, offsets: list[tuple[int, int]], answers: list[Span]) -> None:
        """A token is trained if it holds any of an answer, as when a header's last space joins the first word."""
        starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
        for answer in answers:
            inside = np.flatnonzero((ends > answer.start) & (starts < answer.end))
            # A header's special token can swallow the white space that an answer opens with. It is still the header.
            if len(inside) and starts[inside[0]] < answer.start and example.input_ids[inside[0]] in self._added_ids:
                inside = inside[1:]
            example.labels[inside] = example.input_ids[inside]
