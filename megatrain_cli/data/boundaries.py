"""Tokens for texts in which each prompt must end as it does at inference, where nothing follows it yet."""

from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.long_texts import Tokens, token_ids, tokens_with_offsets

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT_CHARACTERS = 48
# Some tokenizers put a space before a text's start. This character takes that space, and joins no word.
_GUARD = "\0"


def tokens_by_prompts(
    tokenizer: "PreTrainedTokenizerBase", texts: list[str], prompt_ends: list[list[int]]
) -> list[Tokens]:
    """Each text is tokenised whole, but for a cut wherever what follows a prompt would change its last tokens."""
    cuts = [_cuts(tokenizer, text, ends) for text, ends in zip(texts, prompt_ends, strict=True)]
    openings = [text[: places[0]] if places else text for text, places in zip(texts, cuts, strict=True)]
    return [
        _continued(tokenizer, opening, text, places) if places else opening
        for opening, text, places in zip(tokens_with_offsets(tokenizer, openings), texts, cuts, strict=True)
    ]


def _cuts(tokenizer: "PreTrainedTokenizerBase", text: str, prompt_ends: list[int]) -> list[int]:
    starts = [max(end - _CONTEXT_CHARACTERS, 0) for end in prompt_ends]
    places = list(zip(starts, prompt_ends, strict=True))
    alone = token_ids(tokenizer, [text[start:end] for start, end in places])
    followed = token_ids(tokenizer, [text[start : end + _CONTEXT_CHARACTERS] for start, end in places])
    return [
        end
        for end, ids, longer in zip(prompt_ends, alone, followed, strict=True)
        if not np.array_equal(ids, longer[: len(ids)])
    ]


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
