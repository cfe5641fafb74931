"""Rows of each layout become token ids and labels."""

import dataclasses
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from megatrain_cli.data.chat_encoder import ChatEncoder
from megatrain_cli.data.examples import Example
from megatrain_cli.data.layouts import as_chat, chat_field, read_text, read_tokens
from megatrain_cli.data.pair_encoder import PairEncoder
from megatrain_cli.data.prompts import as_exchange, as_pair, is_text
from megatrain_cli.data.rows import BadRowError, Row
from megatrain_cli.data.tokenizer import WHOLE_TEXT, end_at_eos, load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import Layout

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder(Protocol):
    def encode(self, drafts: list[Any]) -> list[list[Example]]:
        """The examples of each draft, at their full length."""


class Draft(NamedTuple):
    encoder: Encoder
    content: Any
    has_empty_answer: bool = False


@dataclasses.dataclass(frozen=True)
class Encoding:
    """All that it takes to turn a row into examples."""

    settings: DataSettings
    model_folder: Path
    vocab_size: int
    trust_remote_code: bool


class RowEncoder:
    """Two stages, so that a fault belongs to one row while the tokenizer still gets many at a time."""

    def __init__(self, encoding: Encoding, report: Callable[[Notice], None]) -> None:
        """A notice is reported with every row that it applies to."""
        self._settings, self._model_folder = encoding.settings, encoding.model_folder
        self._vocab_size, self._trust_remote_code = encoding.vocab_size, encoding.trust_remote_code
        self._report = report
        self._tokens = _TokensEncoder()
        self._chat_encoders: dict[str, ChatEncoder] = {}

    def prepare(self, layout: Layout, row: Row) -> Draft | None:
        """None if the row holds nothing to train. Raises BadRowError."""
        if layout == "tokens":
            return Draft(self._tokens, read_tokens(row, self._vocab_size))
        if layout == "text":
            documents, text = self._documents, read_text(row)
            return Draft(documents, text) if text.strip() else None
        if layout in ("messages", "sharegpt"):
            return self._prepare_chat(as_chat(row, layout), lambda field: chat_field(field, row, layout))
        if is_text(layout, row):
            makes_chats, notice = self._prompt_style
            self._report(notice)
            if not makes_chats:
                pair = as_pair(layout, row)
                return None if pair is None else Draft(self._pairs, pair)
            self._refuse_templated(row, "instruction" if layout == "alpaca" else "prompt")
        row = self._without_eos(row, "output" if layout == "alpaca" else "completion")
        if (exchange := as_exchange(layout, row)) is None:
            return None
        return self._prepare_chat(
            row | {"messages": exchange.messages},
            lambda field: _exchange_field(field, exchange.fields),
            last_answer_only=exchange.last_answer_only,
        )

    def encode(self, drafts: list[Draft]) -> list[list[Example]]:
        encoded = {
            encoder: iter(encoder.encode([draft.content for draft in drafts if draft.encoder is encoder]))
            for encoder in dict.fromkeys(draft.encoder for draft in drafts)
        }
        return [next(encoded[draft.encoder]) for draft in drafts]

    def _prepare_chat(
        self, chat: Row, own_field: Callable[[str], str], *, last_answer_only: bool = False
    ) -> Draft | None:
        settings = self._settings
        if last_answer_only and settings.train_on == "assistant":
            settings = dataclasses.replace(settings, train_on="last")
        if settings.train_on not in self._chat_encoders:
            self._chat_encoders[settings.train_on] = ChatEncoder(self._tokenizer, self._model_folder, settings)
        encoder = self._chat_encoders[settings.train_on]
        try:
            content = encoder.prepare(chat)
        except BadRowError as error:
            raise BadRowError(error.problem, error.field and own_field(error.field)) from error
        if content is None:
            return None
        for notice in encoder.notices:
            self._report(notice)
        return Draft(encoder, content, any(passage.has_empty_answer for passage in content))

    def _without_eos(self, row: Row, key: str) -> Row:
        """The template closes the answer itself."""
        if not isinstance(row.get(key), str) or not self._tokenizer.eos_token:
            return row
        return row | {key: end_at_eos(row[key], self._tokenizer).removesuffix(str(self._tokenizer.eos_token))}

    def _refuse_templated(self, row: Row, key: str) -> None:
        prompt = row.get(key)
        if (
            self._settings.prompt_style == "auto"
            and isinstance(prompt, str)
            and prompt.startswith(self._special_tokens)
        ):
            raise BadRowError(
                "this opens with a special token, so it seems to have been through a chat template already. Set "
                "data.prompt_style to plain to take it as it is, or to chat to apply the template even so.",
                key,
            )

    @functools.cached_property
    def _prompt_style(self) -> tuple[bool, Notice]:
        """Whether prompts make chats."""
        style = self._settings.prompt_style
        has_template = self._settings.chat_template is not None or bool(self._tokenizer.chat_template)
        if style == "chat" or (style == "auto" and has_template):
            return True, Notice("Prompts become user turns in the chat template (data.prompt_style).")
        why = "data.prompt_style" if style == "plain" else "the model has none"
        return False, Notice(f"Prompts are plain text, with no chat template ({why}).")

    @functools.cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        return load_tokenizer(self._model_folder, self._trust_remote_code)

    @functools.cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)

    @functools.cached_property
    def _documents(self) -> Encoder:
        return _TextEncoder(self._tokenizer_with_eos())

    @functools.cached_property
    def _pairs(self) -> Encoder:
        return PairEncoder(self._tokenizer_with_eos(), train_prompt=self._settings.train_on == "all")

    def _tokenizer_with_eos(self) -> "PreTrainedTokenizerBase":
        if self._tokenizer.eos_token_id is None:
            raise InputError(
                f"model.path: the tokenizer in {self._model_folder} has no EOS token to end a text with. "
                "Set eos_token in its tokenizer_config.json."
            )
        return self._tokenizer


def _exchange_field(field: str, origins: list[str]) -> str:
    found = re.match(r"messages(?:\[(\d+)\])?", field)
    if found is None:
        return field
    if found[1] is None or int(found[1]) >= len(origins):
        return " and ".join(dict.fromkeys(origin.partition("[")[0] for origin in origins))
    origin = origins[int(found[1])]
    return origin + field[found.end() :] if re.match(r"(prompt|completion)\[", origin) else origin


class _TokensEncoder:
    def encode(self, drafts: list[Example]) -> list[list[Example]]:
        return [[draft] for draft in drafts]


class _TextEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        texts = [end_at_eos(text, self._tokenizer) for text in drafts]
        return [[self._close(ids)] for ids in self._tokenizer(texts, **WHOLE_TEXT)["input_ids"]]

    def _close(self, ids: list[int]) -> Example:
        """The text may spell out a BOS or an EOS that the tokenizer adds as well."""
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        if ids[:2] == [bos, bos]:
            del ids[0]
        while ids and ids[-1] == eos:
            ids.pop()
        input_ids = np.array([*ids, eos], dtype=np.int32)
        return Example(input_ids, input_ids)
