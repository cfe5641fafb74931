"""A plain prompt and its completion become token ids and labels, with no chat template."""

from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.prompts import Pair
from megatrain_cli.data.tokenizer import WHOLE_TEXT, end_at_eos

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def opening_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The BOS, if the tokenizer adds one."""
    marked, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return list(marked[: marked.index(bare[0])])


class PairEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", *, train_prompt: bool) -> None:
        self._tokenizer, self._train_prompt = tokenizer, train_prompt
        self._opening = opening_ids(tokenizer)

    def encode(self, drafts: list[Pair]) -> list[list[Example]]:
        drafts = [Pair(prompt, end_at_eos(completion, self._tokenizer)) for prompt, completion in drafts]
        prompts = self._tokenize([pair.prompt for pair in drafts])
        wholes = self._tokenize([pair.prompt + pair.completion for pair in drafts])
        return [[self._example(*parts)] for parts in zip(drafts, prompts, wholes, strict=True)]

    def _example(self, pair: Pair, prompt: list[int], whole: list[int]) -> Example:
        prompt, completion = self._divide(pair, prompt, whole)
        if prompt[: len(self._opening)] != self._opening:
            prompt = self._opening + prompt
        eos = self._tokenizer.eos_token_id
        while completion and completion[-1] == eos:
            completion.pop()
        input_ids = np.array([*prompt, *completion, eos], dtype=np.int32)
        labels = input_ids.copy()
        if not self._train_prompt:
            labels[: len(prompt)] = UNTRAINED
        return Example(input_ids, labels)

    def _divide(self, pair: Pair, prompt: list[int], whole: list[int]) -> tuple[list[int], list[int]]:
        """Where it can, the prompt keeps the tokens that it has alone, since inference will give the model those."""
        if whole[: len(prompt)] == prompt:
            return prompt, whole[len(prompt) :]
        completion = self._tokenize([pair.completion])[0]
        if self._tokenizer.decode(prompt + completion) == self._tokenizer.decode(whole):
            return prompt, completion
        # This tokenizer puts a space before a text of its own. The token that spans the boundary is trained instead.
        shared = len(list(takewhile(lambda ids: ids[0] == ids[1], zip(prompt, whole, strict=False))))
        return whole[:shared], whole[shared:]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        ids: list[list[int]] = self._tokenizer(texts, add_special_tokens=False, **WHOLE_TEXT)["input_ids"]
        return ids
