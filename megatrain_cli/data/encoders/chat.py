"""Chats become token ids and labels."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from megatrain_cli.data.chat.loss_masks import Span
from megatrain_cli.data.chat.messages import Chat, read_chat
from megatrain_cli.data.chat.rendering import ChatRenderer, RenderedChat
from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.chat.turns import Turn
from megatrain_cli.data.encoders.long_texts import Tokens, joined, token_ids, tokens_with_offsets
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.records import BadRowError, Row
from megatrain_cli.data.tokenizer.load import Tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import DataSettings

_CONTEXT = 48  # characters on either side of a prompt's end
# Some tokenizers put a space before a text's start. This character takes that space, and joins no word.
_GUARD = "\0"


class ChatEncoder:
    """Renders one row's chat at a time, and tokenizes many. The template writes the special tokens, BOS included."""

    def __init__(self, tokenizer: Tokenizer, model_folder: Path, settings: DataSettings) -> None:
        self._tokenizer = tokenizer
        self._model_folder = model_folder
        self.template = ChatTemplate(tokenizer, model_folder, settings)
        self.renderer = ChatRenderer(self.template)
        self._train_on = settings.train_on
        self._added_ids = set(tokenizer.get_added_vocab().values())

    def prepare(self, row: Row, turns: list[Turn] | None = None, *, last_only: bool = False) -> list[RenderedChat]:
        """A text for each example that the chat makes. `turns` are as for `read_chat`."""
        if self._train_on != "all" and not self._tokenizer.is_fast:
            raise InputError(
                f"model.path: the tokenizer in {self._model_folder} cannot tell which characters a token stands for, "
                "so the answers cannot be found. Add the model's tokenizer.json."
            )
        chat = read_chat(row, turns, self.renderer.system_tool_keys)
        self._check_loss_masks(chat)
        if self._train_on == "all":
            return [self.renderer.whole(chat)] if chat.messages else []
        answers = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if last_only or self._train_on == "last":
            answers = answers[-1:]
        trained = [index for index in answers if chat.turns[index].mask.is_trained is not False]
        return self.renderer.with_answers(chat, trained)

    def prepare_prompt(self, row: Row, turns: list[Turn], column: str) -> tuple[str, str]:
        """The chat as it is rendered for the model to answer, and the last user turn's text."""
        chat = read_chat(row, turns, self.renderer.system_tool_keys)
        if not chat.messages:
            raise BadRowError("there is no message to answer.", column)
        questions = [message["content"] for message in chat.messages if message["role"] == "user"]
        return self.renderer.prompt(chat), questions[-1] if questions else ""

    def _check_loss_masks(self, chat: Chat) -> None:
        for turn in chat.turns:
            mask = turn.mask
            if self._train_on == "all" and (mask.is_trained is False or mask.is_partial):
                problem = "this marks text as untrained, and data.train_on=all trains every token."
                raise BadRowError(f"{problem} Remove the mark, or set that to assistant.", turn.field)
            if self._train_on != "all" and mask.is_trained and turn.role != "assistant":
                problem = f"a mark such as `weight` asks to train a {turn.role} message, and only answers are trained."
                raise BadRowError(f"{problem} Remove it, or set data.train_on to all.", turn.field)

    def encode_prompts(self, texts: list[str]) -> list[Example]:
        return list(map(Example.untrained, token_ids(self._tokenizer, texts)))

    def encode(self, chats: list[RenderedChat]) -> list[Example]:
        if self._train_on == "all":
            return [Example(ids, ids) for ids in token_ids(self._tokenizer, [rendered.text for rendered in chats])]
        return list(map(self._labelled, _tokens_by_prompts(self._tokenizer, chats), chats))

    def _labelled(self, tokens: Tokens, rendered: RenderedChat) -> Example:
        """Applies the loss mask: spans of characters become labels."""
        ids, offsets = tokens
        starts, ends = np.ascontiguousarray(offsets.T, dtype=np.int64)  # or each search would convert them

        def tokens_of(span: Span) -> slice:
            return slice(ends.searchsorted(span.start, "right"), starts.searchsorted(span.end, "left"))

        labels = np.full_like(ids, UNTRAINED)
        for answer in rendered.answers:
            inside = tokens_of(answer)
            # A header's special token can swallow the white space that an answer opens with. It is still the header.
            if starts[inside.start] < answer.start and ids[inside.start] in self._added_ids:
                inside = slice(inside.start + 1, inside.stop)
            labels[inside] = ids[inside]
        for part in rendered.untrained:
            labels[tokens_of(part)] = UNTRAINED
        return Example(ids, labels)


def _tokens_by_prompts(tokenizer: Tokenizer, chats: list[RenderedChat]) -> Iterator[Tokens]:
    """Tokens in which each prompt ends as it does at inference, where nothing follows it yet.

    Each text is tokenized whole, but for a cut wherever what follows a prompt would change its last tokens.
    """
    cuts = _cuts(tokenizer, chats)
    openings = [chat.text[: ends[0]] for chat, ends in zip(chats, cuts, strict=True)]
    for opening, chat, ends in zip(tokens_with_offsets(tokenizer, openings), chats, cuts, strict=True):
        pieces = [opening]
        stretches = [_GUARD + chat.text[start:end] for start, end in pairwise(ends)]
        for start, (ids, offsets) in zip(ends, tokens_with_offsets(tokenizer, stretches), strict=False):
            is_text = offsets[:, 1] > len(_GUARD)
            pieces.append(Tokens(ids[is_text], offsets[is_text] + (start - len(_GUARD))))
        yield joined(pieces)


def _cuts(tokenizer: Tokenizer, chats: list[RenderedChat]) -> list[list[int]]:
    """For each text, the prompts' ends whose tokens change with what follows, and then the text's end."""
    ends = [(index, chat.text, answer.start) for index, chat in enumerate(chats) for answer in chat.answers]
    alone = token_ids(tokenizer, [text[max(end - _CONTEXT, 0) : end] for _, text, end in ends])
    followed = token_ids(tokenizer, [text[max(end - _CONTEXT, 0) : end + _CONTEXT] for _, text, end in ends])
    cuts = [[len(chat.text)] for chat in chats]
    for (index, _, end), ids, longer in zip(ends, alone, followed, strict=True):
        if not np.array_equal(ids, longer[: len(ids)]):
            cuts[index].insert(-1, end)
    return cuts
