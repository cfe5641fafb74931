"""A sampled completion, in the forms that the rewards read."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.generation.stopping import StopTokens

_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENS_REASONING = re.compile(
    rf"(?:<{_NAME}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|channel>thought)\s*\Z"
)
_CLOSES_REASONING = re.compile(
    rf"</{_NAME}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final<\|message\|>"
)
_PROMPT_END_TOKENS = 32  # enough for the longest opening tag, at a token a byte


@dataclass(frozen=True)
class CompletionText:
    """One completion, as text."""

    text: str  # without special tokens, as a user's function gets it
    whole_turn: str  # with special tokens, after the tag with which the prompt has opened the reasoning, if any
    answer: str  # what follows the reasoning, without special tokens
    is_cut_off: bool


Groups = Sequence[Sequence[CompletionText]]  # each row's completions


def read_completion(prompt: NDArray[np.int32], tokens: Sequence[int], vocabulary: StopTokens) -> CompletionText:
    is_cut_off = tokens[-1] not in vocabulary.stop_ids
    written = tokens if is_cut_off else tokens[:-1]
    with_special = vocabulary.decode(written, keep_special=True)
    prompt_end = vocabulary.decode(prompt[-_PROMPT_END_TOKENS:].tolist(), keep_special=True)
    opening = _OPENS_REASONING.search(prompt_end)
    answer = after_reasoning(with_special)
    for token in sorted(vocabulary.special_tokens.keys() & set(written)):
        # A space, or the digits on either side of the token would become one number.
        answer = answer.replace(vocabulary.special_tokens[token], " ")
    return CompletionText(
        text=vocabulary.decode(written, keep_special=False),
        whole_turn=opening[0] + with_special if opening else with_special,
        answer=answer,
        is_cut_off=is_cut_off,
    )


def after_reasoning(text: str) -> str:
    """What follows the last tag that closes reasoning. With no such tag, it is the whole text."""
    return _CLOSES_REASONING.split(text)[-1]
