"""Tokens for texts in which each prompt must end as it does at inference, where nothing follows it yet."""

from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.encoders.long_texts import Tokens, token_ids, tokens_with_offsets

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT_CHARACTERS = 48
# Some tokenizers put a space before a text's start. This character takes that space, and joins no word.
_GUARD = "\0"


def tokens_by_prompts(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], prompt_ends: list[list[int]]
) -> list[Tokens]:
    """Each text is tokenised whole, but for a cut wherever what follows a prompt would change its last tokens."""
    cuts = _cuts(tokenizer, texts, prompt_ends)
    openings = [text[: places[0]] if places else text for text, places in zip(texts, cuts, strict=True)]
    return [
        _continued(tokenizer, opening, text, places) if places else opening
        for opening, text, places in zip(tokens_with_offsets(tokenizer, openings), texts, cuts, strict=True)
    ]


def _cuts(tokenizer: "PreTrainedTokenizerBase", texts: list[str], prompt_ends: list[list[int]]) -> list[list[int]]:
    """For each text, the prompts' ends whose tokens change with what follows. The tokenizer gets all in two calls."""
    places = [(index, max(end - _CONTEXT_CHARACTERS, 0), end) for index, ends in enumerate(prompt_ends) for end in ends]
    alone = token_ids(tokenizer, [texts[index][start:end] for index, start, end in places])
    followed = token_ids(tokenizer, [texts[index][start : end + _CONTEXT_CHARACTERS] for index, start, end in places])
    cuts: list[list[int]] = [[] for _ in texts]
    for (index, _, end), ids, longer in zip(places, alone, followed, strict=True):
        if not np.array_equal(ids, longer[: len(ids)]):
            cuts[index].append(end)
    return cuts


def _continued(tokenizer: "PreTrainedTokenizerBase", opening: Tokens, text: str, cuts: list[int]) -> Tokens:
    """The tokens before the first cut, and then those of each stretch from one cut to the next."""
    stretches = [_GUARD + text[start:end] for start, end in zip(cuts, [*cuts[1:], len(text)], strict=True)]
    ids = [opening.ids]
    offsets = [opening.offsets]
    for start, tokens in zip(cuts, tokens_with_offsets(tokenizer, stretches), strict=True):
        is_text = tokens.offsets[:, 1] > len(_GUARD)
        ids.append(tokens.ids[is_text])
        offsets.append(tokens.offsets[is_text] + (start - len(_GUARD)))
    return Tokens(np.concatenate(ids), np.concatenate(offsets))
