"""Rows of each format become token ids and labels."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from megatrain_cli.core.capabilities import Reach
from megatrain_cli.data.chat.messages import ARGUMENTS_KEY, read_arguments
from megatrain_cli.data.chat.rendering import RenderedChat
from megatrain_cli.data.chat.turns import Turn, read_turns
from megatrain_cli.data.encoders.chat import ChatEncoder
from megatrain_cli.data.encoders.plain import PlainEncoder
from megatrain_cli.data.encoders.truncation import LengthLimits
from megatrain_cli.data.examples import Example
from megatrain_cli.data.formats import completion, preference
from megatrain_cli.data.formats.columns import ANSWER_KEYS, CHAT_KEYS, PROMPT_TASKS, Task
from megatrain_cli.data.formats.detect import main_field, main_keys, text_field
from megatrain_cli.data.formats.prompt import as_token_prompt, pack_row, prompt_key, prompt_turns
from megatrain_cli.data.formats.tokens import read_tokens
from megatrain_cli.data.readers.text_rows import SpooledText
from megatrain_cli.data.records import BadRowError, Row, is_filled
from megatrain_cli.data.tokenizer.load import Tokenizer, end_at_eos, load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import RowFormat


class PreparedRow(NamedTuple):
    """A checked row that only waits for the tokenizer."""

    encode: Callable[[list[Any]], list[Example]]  # for rows of token ids, `list` does all that is needed
    items: list[Any]  # what `encode` takes: one for each of the row's examples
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
    system: str | None = None  # that of `--system`, for each prompt that has none
    keeps_messages: bool = False  # a prompt's, for the rewards

    @property
    def limits(self) -> LengthLimits:
        return LengthLimits(self.settings, self.reach, self.new_tokens)


class RowEncoder:
    """Turns rows into examples, at their full length.

    It has two stages, `prepare` and `encode`, so that a fault belongs to one row while the tokenizer gets many at once.
    Giving it one row at a time takes about half as long again.
    """

    def __init__(self, config: EncoderConfig, report: Callable[[Notice], None]) -> None:
        self._config = config
        self._settings = config.settings
        self._task = config.task
        self._report = report  # gets a notice with every row that it applies to

    def prepare(self, row_format: RowFormat, row: Row) -> PreparedRow | None:
        """Checks a row and renders any chat. None if it holds nothing to train. Raises BadRowError."""
        if self._task in PROMPT_TASKS:
            return self._prepare_prompt(row_format, row)
        if row_format == "preference":
            return self._prepare_preference(row)
        if row_format == "tokens":
            return PreparedRow(list, [read_tokens(row, self._config.vocab_size)])
        if row_format == "text":
            encode = self._plain_with_eos.documents
            text = text_field(row, "text", row_format)
            return PreparedRow(encode, [text]) if isinstance(text, SpooledText) or text.strip() else None
        if row_format in ("messages", "sharegpt"):
            (key,) = main_keys(row_format)
            return self._prepare_chat(row, read_turns(main_field(row, key, row_format), key))
        return self._prepare_completion(row_format, row)

    def encode(self, rows: list[PreparedRow]) -> list[list[Example]]:
        """The examples of each row."""
        encoded = {
            encode: iter(encode([item for row in rows if row.encode == encode for item in row.items]))
            for encode in dict.fromkeys(row.encode for row in rows)
        }
        return [list(islice(encoded[row.encode], len(row.items))) for row in rows]

    def _prepare_completion(self, row_format: RowFormat, row: Row) -> PreparedRow | None:
        prompt_column, answer_column = main_keys(row_format)
        if row_format == "alpaca" or not any(isinstance(row.get(key), list) for key in ("prompt", "completion")):
            if not self._announce_prompt_style():
                pair = completion.as_plain(row_format, row)
                return None if pair is None else PreparedRow(self._plain_with_eos.completions, [pair])
            self._refuse_templated(row, prompt_column)
        turns, last_only = completion.as_conversation(row_format, self._without_eos(row, answer_column))
        return self._prepare_chat(row, turns, last_only=last_only) if turns else None

    def _prepare_preference(self, row: Row) -> PreparedRow:
        if preference.holds_tokens(row):
            return PreparedRow(list, preference.as_token_examples(row, self._config.vocab_size))
        if preference.holds_texts(row):
            key = preference.pair_prompt_key(row)
            if key is None:
                makes_chats = self._settings.prompt_style == "chat"
                how = "a user turn in the chat template" if makes_chats else "plain text, with no chat template"
                self._report(Notice(f"With no `prompt`, the text that opens both answers is the prompt, as {how}."))
            else:
                makes_chats = self._announce_prompt_style()
            if not makes_chats:
                pairs = preference.as_plain_pairs(row)
                has_empty_answer = not all(pair.completion.strip() for pair in pairs)
                return PreparedRow(self._plain_with_eos.completions, pairs, has_empty_answer)
            self._refuse_templated(row, key or "prompt")
        for side in ANSWER_KEYS:
            row = self._without_eos(row, side)
        chats = self._render_pair(row)
        if not _share_prompt(chats):
            # If only one answer has reasoning, the template's switch may have been set differently for each.
            chats = self._render_pair(row | {ARGUMENTS_KEY: self._chat.renderer.thinking_on | read_arguments(row)})
        if not _share_prompt(chats):
            raise BadRowError(
                "this differs from chosen before its last answer, and only last answers are compared. End both at "
                "the first answer in which they differ.",
                "rejected",
            )
        return PreparedRow(self._chat.encode, chats, any(rendered.has_empty_answer for rendered in chats))

    def _render_pair(self, row: Row) -> list[RenderedChat]:
        chats = []
        for key, turns in zip(ANSWER_KEYS, preference.as_conversations(row), strict=True):
            side = self._prepare_chat(row, turns, last_only=True)
            if side is None or any(rendered.untrained for rendered in side.items):
                raise BadRowError("this answer has a mark against training, and is scored whole. Remove it.", key)
            chats += side.items
        return chats

    def _prepare_prompt(self, row_format: RowFormat, row: Row) -> PreparedRow | None:
        key = prompt_key(row, row_format)
        is_trained = self._task == "prompts"
        if key == "input_ids":
            if self._config.system is not None:
                raise BadRowError("--system cannot be added to token ids. Leave it out.", key)
            example = as_token_prompt(row, self._config.vocab_size)
            return PreparedRow(list, [example], packed_row=pack_row("", row, row_format))
        turns = prompt_turns(row, key)
        if is_trained and not is_filled(row[key]):
            return None
        if isinstance(row[key], str):
            if not self._announce_prompt_style():
                completion.refuse_chat_columns(row, CHAT_KEYS)
                encode = self._plain.prompts if is_trained else self._plain.raw_prompts
                return PreparedRow(encode, [row[key]], packed_row=pack_row(row[key], row, row_format))
            if is_trained:
                self._refuse_templated(row, key)
        elif not is_trained and not self._makes_chats:
            why = "--raw skips" if self._settings.prompt_style == "plain" else "the model lacks"
            raise BadRowError(f"messages need the chat template, which {why}. Give the prompt as text.", key)
        chat_row = row
        if self._config.system is not None and not is_filled(row.get("system")) and not _opens_with_system(turns):
            chat_row = row | {"system": self._config.system}
        text, question = self._chat.prepare_prompt(chat_row, turns, key)
        self._announce_date()
        is_chat = not isinstance(row[key], str) or self._settings.prompt_style == "chat"
        kept = turns if is_chat and self._config.keeps_messages else []
        return PreparedRow(self._chat.encode_prompts, [text], packed_row=pack_row(question, row, row_format, kept))

    def _prepare_chat(self, row: Row, turns: list[Turn], *, last_only: bool = False) -> PreparedRow | None:
        chats = self._chat.prepare(row, turns, last_only=last_only)
        if not chats:
            return None
        self._announce_date()
        for notice in chats[0].notices:
            self._report(notice)
        return PreparedRow(self._chat.encode, chats, any(rendered.has_empty_answer for rendered in chats))

    def _without_eos(self, row: Row, key: str) -> Row:
        """The row, less an EOS at the end of this column's text. The template closes the answer itself."""
        if not isinstance(row.get(key), str) or not self._tokenizer.eos_token:
            return row
        return row | {key: end_at_eos(row[key], self._tokenizer).removesuffix(str(self._tokenizer.eos_token))}

    def _refuse_templated(self, row: Row, key: str) -> None:
        prompt = row.get(key)
        if self._settings.prompt_style == "auto" and isinstance(prompt, str) and prompt.startswith(self._special):
            raise BadRowError(
                "this opens with a special token, so it seems to have been through a chat template already. Set "
                "data.prompt_style to plain to take it as it is, or to chat to apply the template even so.",
                key,
            )

    def _announce_prompt_style(self) -> bool:
        """Tells the user what becomes of a prompt that is text, and returns whether it makes a chat."""
        if self._makes_chats:
            self._announce("Prompts become user turns in the chat template", "data.prompt_style")
        elif self._settings.prompt_style == "plain":
            self._announce("Prompts are plain text, with no chat template", "data.prompt_style")
        else:
            text = "Prompts are plain text, with no chat template (the model has none)."
            self._report(Notice(text, warning=self._task == "generate"))
        return self._makes_chats

    def _announce_date(self) -> None:
        if self._chat.template.reads("strftime_now"):
            self._announce(f"The chat template takes {self._chat.template.day} for today", "data.template_date")

    def _announce(self, text: str, recipe_key: str) -> None:
        self._report(Notice(f"{text}." if self._task == "generate" else f"{text} ({recipe_key})."))

    @cached_property
    def _makes_chats(self) -> bool:
        has_template = self._settings.chat_template is not None or bool(self._tokenizer.chat_template)
        return has_template if self._settings.prompt_style == "auto" else self._settings.prompt_style == "chat"

    # Each of these is made on first use, since rows of token ids need no tokenizer, and plain text no template.
    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._config.model_folder, self._config.trust_remote_code)

    @cached_property
    def _special(self) -> tuple[str, ...]:
        return tuple(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)

    @cached_property
    def _chat(self) -> ChatEncoder:
        return ChatEncoder(self._tokenizer, self._config.model_folder, self._settings)

    @cached_property
    def _plain(self) -> PlainEncoder:
        return PlainEncoder(self._tokenizer, train_prompt=self._settings.train_on == "all")

    @cached_property
    def _plain_with_eos(self) -> PlainEncoder:
        if self._tokenizer.eos_token_id is None:
            raise InputError(
                f"model.path: the tokenizer in {self._config.model_folder} has no EOS token to end a text with. "
                "Set eos_token in its tokenizer_config.json."
            )
        return self._plain


def _opens_with_system(turns: list[Turn]) -> bool:
    return bool(turns) and turns[0].role in ("system", "developer")


def _share_prompt(chats: list[RenderedChat]) -> bool:
    return len({rendered.text[: rendered.answers[0].start] for rendered in chats}) == 1
