"""Text with no chat template becomes token ids and labels: documents, prompts and completions."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.encoders.long_texts import WINDOW_CHARACTERS, id_blocks, token_ids
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.completion import PromptCompletion
from megatrain_cli.data.readers.spooled_text import Characters, SpooledText, quiet_spool
from megatrain_cli.data.tokenizer.load import end_at_eos

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Ids = NDArray[np.int32]

_CONTEXT_TOKENS = 64


def opening_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """The BOS, if the tokenizer adds one."""
    marked = tokenizer.encode("a")
    bare = tokenizer.encode("a", add_special_tokens=False)
    return list(marked[: marked.index(bare[0])])


class PairEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", *, train_prompt: bool) -> None:
        self._tokenizer = tokenizer
        self._train_prompt = train_prompt
        self._opening = np.array(opening_ids(tokenizer), dtype=np.int32)

    def encode(self, drafts: list[PromptCompletion]) -> list[list[Example]]:
        drafts = [PromptCompletion(prompt, end_at_eos(completion, self._tokenizer)) for prompt, completion in drafts]
        prompts = token_ids(self._tokenizer, [pair.prompt for pair in drafts])
        wholes = token_ids(self._tokenizer, [pair.prompt + pair.completion for pair in drafts])
        return [[self._example(*parts)] for parts in zip(drafts, prompts, wholes, strict=True)]

    def _example(self, pair: PromptCompletion, prompt: Ids, whole: Ids) -> Example:
        prompt, completion = self._divide(pair, prompt, whole)
        if not np.array_equal(prompt[: len(self._opening)], self._opening):
            prompt = np.concatenate([self._opening, prompt])
        eos = self._tokenizer.eos_token_id
        while len(completion) and completion[-1] == eos:
            completion = completion[:-1]
        input_ids = np.concatenate([prompt, completion, [eos]], dtype=np.int32)
        labels = input_ids.copy()
        if not self._train_prompt:
            labels[: len(prompt)] = UNTRAINED
        return Example(input_ids, labels)

    def _divide(self, pair: PromptCompletion, prompt: Ids, whole: Ids) -> tuple[Ids, Ids]:
        """Where it can, the prompt keeps the tokens that it has alone, since inference will give the model those."""
        shared = _shared_length(prompt, whole)
        if shared == len(prompt):
            return prompt, whole[shared:]
        (completion,) = token_ids(self._tokenizer, [pair.completion])
        if self._read_alike(np.concatenate([prompt, completion]), whole):
            return prompt, completion
        # This tokenizer puts a space before a text of its own. The token that spans the boundary is trained instead.
        return whole[:shared], whole[shared:]

    def _read_alike(self, one: Ids, other: Ids) -> bool:
        """Only the tokens around those that differ are decoded, since a row may have millions."""
        start = max(0, _shared_length(one, other) - _CONTEXT_TOKENS)
        tail = max(0, _shared_length(one[start:][::-1], other[start:][::-1]) - _CONTEXT_TOKENS)
        texts = [self._tokenizer.decode(ids[start : len(ids) - tail].tolist()) for ids in (one, other)]
        return texts[0] == texts[1]


def _shared_length(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


class DocumentEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._eos = np.int32(tokenizer.eos_token_id)

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        texts = [end_at_eos(text, self._tokenizer) for text in drafts if not isinstance(text, SpooledText)]
        rows = iter(token_ids(self._tokenizer, texts, add_special_tokens=True))
        closed = (
            self._spool_ids(text.whole) if isinstance(text, SpooledText) else np.append(next(rows), self._eos)
            for text in drafts
        )
        return [[self._example(ids)] for ids in closed]

    def _spool_ids(self, text: Characters) -> NDArray[np.int32]:
        """The text's ids and an EOS, mapped from a file."""
        tail = text[-WINDOW_CHARACTERS:]
        text = Characters(text.array[: len(text) - len(tail) + len(end_at_eos(tail, self._tokenizer))])
        spool = quiet_spool()
        for block in id_blocks(self._tokenizer, text, add_special_tokens=True):
            spool.add(block.tobytes())
        spool.add(self._eos.tobytes())
        return spool.finish(np.int32)

    def _example(self, ids: NDArray[np.int32]) -> Example:
        """`ids` end in an EOS. The text may spell out a BOS or an EOS that is added as well."""
        bos = self._tokenizer.bos_token_id
        if len(ids) > 2 and ids[:2].tolist() == [bos, bos]:
            ids = ids[1:]
        while len(ids) > 1 and ids[-2] == self._eos:
            ids = ids[:-1]
        return Example(ids, ids)
