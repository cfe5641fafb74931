"""Rows of each format become token ids and labels."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from megatrain_cli.core.context_length import Reach
from megatrain_cli.data.chat.messages import ARGUMENTS_KEY, read_arguments
from megatrain_cli.data.encoders.chat import ChatEncoder
from megatrain_cli.data.encoders.plain import DocumentEncoder, PairEncoder
from megatrain_cli.data.encoders.prompt import ChatPromptEncoder, PlainPromptEncoder, RawPromptEncoder
from megatrain_cli.data.encoders.truncation import LengthLimits
from megatrain_cli.data.examples import Example
from megatrain_cli.data.formats.columns import ANSWER_KEYS, CHAT_KEYS, PROMPT_TASKS, Task
from megatrain_cli.data.formats.completion import Conversation, as_conversation, as_pair, is_text, refuse_chat_columns
from megatrain_cli.data.formats.detect import as_chat, chat_field, read_text, read_tokens
from megatrain_cli.data.formats.preference import (
    as_conversations,
    as_plain_pairs,
    as_token_examples,
    holds_texts,
    holds_tokens,
    pair_prompt_key,
)
from megatrain_cli.data.formats.prompt import as_question, as_token_prompt, pack_row, prompt_key
from megatrain_cli.data.readers.spooled_text import SpooledText
from megatrain_cli.data.row_errors import BadRowError, Row, is_filled
from megatrain_cli.data.tokenizer.load import end_at_eos, load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import RowFormat

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Encoder(Protocol):
    def encode(self, drafts: list[Any]) -> list[list[Example]]:
        """The examples of each draft, at their full length."""


class PreparedRow(NamedTuple):
    encoder: Encoder
    content: Any
    has_empty_answer: bool = False
    packed_row: bytes | None = None  # of a prompt


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """All that it takes to turn a row into examples."""

    settings: DataSettings
    model_folder: Path
    vocab_size: int
    trust_remote_code: bool
    task: Task = "examples"
    reach: Reach = dataclasses.field(default_factory=Reach)
    new_tokens: int = 0  # those that are sampled after a prompt

    @property
    def limits(self) -> LengthLimits:
        return LengthLimits.of(self.settings, self.reach, self.new_tokens)


class RowEncoder:
    """Two stages, so that a fault belongs to one row while the tokenizer still gets many at a time."""

    def __init__(self, config: EncoderConfig, report: Callable[[Notice], None]) -> None:
        """A notice is reported with every row that it applies to."""
        self._settings = config.settings
        self._model_folder = config.model_folder
        self._vocab_size = config.vocab_size
        self._trust_remote_code = config.trust_remote_code
        self._task = config.task
        self._report = report
        self._tokens = _TokensEncoder()
        self._chat_encoders: dict[str, ChatEncoder] = {}

    def prepare(self, row_format: RowFormat, row: Row) -> PreparedRow | None:
        """None if the row holds nothing to train. Raises BadRowError."""
        if self._task in PROMPT_TASKS:
            return self._prepare_prompt(row_format, row)
        if row_format == "preference":
            return self._prepare_preference(row)
        if row_format == "tokens":
            return PreparedRow(self._tokens, read_tokens(row, self._vocab_size))
        if row_format == "text":
            documents = self._documents
            text = read_text(row)
            return PreparedRow(documents, text) if isinstance(text, SpooledText) or text.strip() else None
        if row_format in ("messages", "sharegpt"):
            return self._prepare_chat(as_chat(row, row_format), lambda field: chat_field(field, row, row_format))
        if is_text(row_format, row):
            makes_chats, notice = self._prompt_style
            self._report(notice)
            if not makes_chats:
                pair = as_pair(row_format, row)
                return None if pair is None else PreparedRow(self._pairs, pair)
            self._refuse_templated(row, "instruction" if row_format == "alpaca" else "prompt")
        row = self._without_eos(row, "output" if row_format == "alpaca" else "completion")
        if (exchange := as_conversation(row_format, row)) is None:
            return None
        return self._prepare_exchange(row, exchange)

    def encode(self, drafts: list[PreparedRow]) -> list[list[Example]]:
        encoded = {
            encoder: iter(encoder.encode([prepared.content for prepared in drafts if prepared.encoder == encoder]))
            for encoder in dict.fromkeys(prepared.encoder for prepared in drafts)
        }
        return [next(encoded[prepared.encoder]) for prepared in drafts]

    def _prepare_preference(self, row: Row) -> PreparedRow:
        if holds_tokens(row):
            return PreparedRow(_BothAnswers(self._tokens), as_token_examples(row, self._vocab_size))
        if holds_texts(row):
            makes_chats, notice = self._prompt_style
            key = pair_prompt_key(row)
            if key is None:
                makes_chats = self._settings.prompt_style == "chat"
                how = "a user turn in the chat template" if makes_chats else "plain text, with no chat template"
                notice = Notice(f"With no `prompt`, the text that opens both answers is the prompt, as {how}.")
            self._report(notice)
            if not makes_chats:
                pairs = as_plain_pairs(row)
                return PreparedRow(_BothAnswers(self._pairs), pairs, not all(pair.completion.strip() for pair in pairs))
            self._refuse_templated(row, key or "prompt")
        row = self._without_eos(self._without_eos(row, "chosen"), "rejected")
        chosen, rejected = self._prepare_both_answers(row)
        if not _share_prompt(chosen, rejected):
            # If only one answer has reasoning, the template's switch may have been set differently for each.
            arguments = self._chat_encoder(last_answer_only=True).renderer.thinking_on | read_arguments(row)
            chosen, rejected = self._prepare_both_answers(row | {ARGUMENTS_KEY: arguments})
        if not _share_prompt(chosen, rejected):
            raise BadRowError(
                "this differs from chosen before its last answer, and only last answers are compared. End both at "
                "the first answer in which they differ.",
                "rejected",
            )
        has_empty_answer = chosen.has_empty_answer or rejected.has_empty_answer
        return PreparedRow(_BothAnswers(chosen.encoder), [chosen.content, rejected.content], has_empty_answer)

    def _prepare_both_answers(self, row: Row) -> list[PreparedRow]:
        drafts = []
        for key, exchange in zip(ANSWER_KEYS, as_conversations(row), strict=True):
            prepared = self._prepare_exchange(row, exchange)
            if prepared is None or any(rendered.untrained for rendered in prepared.content):
                raise BadRowError(
                    "this answer has a mark against training, and a pair is scored whole. Remove it.", key
                )
            drafts.append(prepared)
        return drafts

    def _prepare_prompt(self, row_format: RowFormat, row: Row) -> PreparedRow | None:
        key = prompt_key(row, row_format)
        is_trained = self._task == "prompts"
        if key == "input_ids":
            example = as_token_prompt(row, self._vocab_size, self._task)
            return PreparedRow(self._tokens, example, packed_row=pack_row("", row, row_format))
        question = as_question(row, key, self._task)
        if is_trained and not is_filled(row[key]):
            return None
        if isinstance(row[key], str):
            makes_chats, notice = self._prompt_style
            self._report(notice)
            if not makes_chats:
                refuse_chat_columns(row, CHAT_KEYS)
                return PreparedRow(self._plain_prompts, row[key], packed_row=pack_row(row[key], row, row_format))
            if is_trained:
                self._refuse_templated(row, key)
        elif not is_trained and not self._prompt_style[0]:
            why = "--raw skips" if self._settings.prompt_style == "plain" else "the model lacks"
            raise BadRowError(f"messages need the chat template, which {why}. Give the prompt as text.", key)
        encoder = self._chat_prompts
        with _naming_fields(lambda field: _exchange_field(field, question.fields)):
            prepared = encoder.prepare(row | {"messages": question.messages})
        if prepared is None:
            raise BadRowError("there is no message to answer.", key)
        for notice in encoder.template.notices:
            self._report(notice)
        return PreparedRow(encoder, prepared[0], packed_row=pack_row(prepared[1], row, row_format))

    def _prepare_exchange(self, row: Row, exchange: Conversation) -> PreparedRow | None:
        return self._prepare_chat(
            row | {"messages": exchange.messages},
            lambda field: _exchange_field(field, exchange.fields),
            last_answer_only=exchange.last_answer_only,
        )

    def _prepare_chat(
        self, chat: Row, own_field: Callable[[str], str], *, last_answer_only: bool = False
    ) -> PreparedRow | None:
        encoder = self._chat_encoder(last_answer_only=last_answer_only)
        with _naming_fields(own_field):
            content = encoder.prepare(chat)
        if content is None:
            return None
        for notice in (*encoder.template.notices, *content[0].notices):
            self._report(notice)
        return PreparedRow(encoder, content, any(rendered.has_empty_answer for rendered in content))

    def _chat_encoder(self, *, last_answer_only: bool) -> ChatEncoder:
        settings = self._settings
        if last_answer_only and settings.train_on == "assistant":
            settings = dataclasses.replace(settings, train_on="last")
        if settings.train_on not in self._chat_encoders:
            self._chat_encoders[settings.train_on] = ChatEncoder(self._tokenizer, self._model_folder, settings)
        return self._chat_encoders[settings.train_on]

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
        is_unasked = self._task == "generate" and style == "auto"
        return False, Notice(f"Prompts are plain text, with no chat template ({why}).", warning=is_unasked)

    @functools.cached_property
    def _tokenizer(self) -> "PreTrainedTokenizerBase":
        return load_tokenizer(self._model_folder, self._trust_remote_code)

    @functools.cached_property
    def _special_tokens(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)

    @functools.cached_property
    def _documents(self) -> Encoder:
        return DocumentEncoder(self._tokenizer_with_eos())

    @functools.cached_property
    def _pairs(self) -> Encoder:
        return PairEncoder(self._tokenizer_with_eos(), train_prompt=self._settings.train_on == "all")

    @functools.cached_property
    def _chat_prompts(self) -> ChatPromptEncoder:
        return ChatPromptEncoder(self._tokenizer, self._model_folder, self._settings)

    @functools.cached_property
    def _plain_prompts(self) -> Encoder:
        return PlainPromptEncoder(self._tokenizer) if self._task == "prompts" else RawPromptEncoder(self._tokenizer)

    def _tokenizer_with_eos(self) -> "PreTrainedTokenizerBase":
        if self._tokenizer.eos_token_id is None:
            raise InputError(
                f"model.path: the tokenizer in {self._model_folder} has no EOS token to end a text with. "
                "Set eos_token in its tokenizer_config.json."
            )
        return self._tokenizer


def _share_prompt(chosen: PreparedRow, rejected: PreparedRow) -> bool:
    return len({rendered.text[: rendered.answers[0].start] for rendered in chosen.content + rejected.content}) == 1


@contextmanager
def _naming_fields(own_field: Callable[[str], str]) -> Iterator[None]:
    try:
        yield
    except BadRowError as error:
        raise BadRowError(error.problem, error.field and own_field(error.field)) from error


def _exchange_field(field: str, origins: list[str]) -> str:
    found = re.match(r"messages(?:\[(\d+)\])?", field)
    if found is None:
        return field
    if found[1] is None or int(found[1]) >= len(origins):
        return " and ".join(dict.fromkeys(origin.partition("[")[0] for origin in origins))
    origin = origins[int(found[1])]
    return origin + field[found.end() :] if re.fullmatch(r"\w+\[\d+\]", origin) else origin


@dataclasses.dataclass(frozen=True)
class _BothAnswers:
    """Equal for the same encoder, so that pairs too are tokenized many at a time."""

    of_one: Encoder

    def encode(self, drafts: list[list[Any]]) -> list[list[Example]]:
        halves = self.of_one.encode([half for prepared in drafts for half in prepared])
        return [chosen + rejected for chosen, rejected in zip(halves[::2], halves[1::2], strict=True)]


class _TokensEncoder:
    def encode(self, drafts: list[Example]) -> list[list[Example]]:
        return [[prepared] for prepared in drafts]
