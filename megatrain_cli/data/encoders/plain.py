"""Text with no chat template becomes token ids and labels: documents, prompts and completions."""

from functools import cached_property

import numpy as np

from megatrain_cli.data.encoders.long_texts import WINDOW_CHARACTERS, Ids, added_ids, id_blocks, token_ids
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.completion import PromptCompletion
from megatrain_cli.data.readers.text_rows import Characters, SpooledText, quiet_spool
from megatrain_cli.data.tokenizer.load import Tokenizer, end_at_eos

_CONTEXT_TOKENS = 64


class PlainEncoder:
    """Encodes each kind of plain text, a batch at a time. Documents and completions need a tokenizer with an EOS."""

    def __init__(self, tokenizer: Tokenizer, *, train_prompt: bool) -> None:
        self._tokenizer = tokenizer
        self._train_prompt = train_prompt
        self._eos = tokenizer.eos_token_id

    def documents(self, texts: list[str]) -> list[Example]:
        """Examples in which every token is trained, each with one EOS and at most one BOS."""
        in_memory = [end_at_eos(text, self._tokenizer) for text in texts if not isinstance(text, SpooledText)]
        rows = iter(token_ids(self._tokenizer, in_memory, add_special_tokens=True))
        examples = []
        for text in texts:
            if isinstance(text, SpooledText):
                ids = self._spool_ids(text.whole)
            else:
                ids = np.append(next(rows), np.int32(self._eos))
            # The text may spell out a BOS or an EOS that is added as well.
            if len(ids) > 2 and ids[0] == ids[1] == self._tokenizer.bos_token_id:
                ids = ids[1:]
            while len(ids) > 1 and ids[-2] == self._eos:
                ids = ids[:-1]
            examples.append(Example(ids, ids))
        return examples

    def prompts(self, texts: list[str]) -> list[Example]:
        """Prompts as they are trained: with one BOS if the tokenizer adds one, and never with its EOS."""
        return [Example.untrained(self._with_bos(ids)) for ids in token_ids(self._tokenizer, texts)]

    def raw_prompts(self, texts: list[str]) -> list[Example]:
        """Prompts with whatever the tokenizer adds, as transformers is given a text to go on from."""
        return list(map(Example.untrained, token_ids(self._tokenizer, texts, add_special_tokens=True)))

    def completions(self, pairs: list[PromptCompletion]) -> list[Example]:
        pairs = [PromptCompletion(prompt, end_at_eos(completion, self._tokenizer)) for prompt, completion in pairs]
        prompts = token_ids(self._tokenizer, [pair.prompt for pair in pairs])
        wholes = token_ids(self._tokenizer, [pair.prompt + pair.completion for pair in pairs])
        return list(map(self._completion, pairs, prompts, wholes))

    @cached_property
    def _bos(self) -> Ids:
        return added_ids(self._tokenizer)[0]

    def _with_bos(self, ids: Ids) -> Ids:
        return ids if np.array_equal(ids[: len(self._bos)], self._bos) else np.concatenate([self._bos, ids])

    def _spool_ids(self, text: Characters) -> Ids:
        """The ids of a document that is too long for memory, and an EOS, mapped from a file."""
        tail = text[-WINDOW_CHARACTERS:]
        text = Characters(text.array[: len(text) - len(tail) + len(end_at_eos(tail, self._tokenizer))])
        spool = quiet_spool()
        for block in id_blocks(self._tokenizer, text, add_special_tokens=True):
            spool.add(block.tobytes())
        spool.add(np.int32(self._eos).tobytes())
        return spool.finish(np.int32)

    def _completion(self, pair: PromptCompletion, prompt: Ids, whole: Ids) -> Example:
        prompt, completion = self._divide(pair, prompt, whole)
        prompt = self._with_bos(prompt)
        while len(completion) and completion[-1] == self._eos:
            completion = completion[:-1]
        input_ids = np.concatenate([prompt, completion, [self._eos]], dtype=np.int32)
        labels = input_ids.copy()
        if not self._train_prompt:
            labels[: len(prompt)] = UNTRAINED
        return Example(input_ids, labels)

    def _divide(self, pair: PromptCompletion, prompt: Ids, whole: Ids) -> tuple[Ids, Ids]:
        """The ids of both. Where it can, the prompt keeps those that it has alone, which inference will give it."""
        shared = _shared_length(prompt, whole)
        if shared == len(prompt):
            return prompt, whole[shared:]
        (completion,) = token_ids(self._tokenizer, [pair.completion])
        if self._read_alike(np.concatenate([prompt, completion]), whole):
            return prompt, completion
        # This tokenizer puts a space before a text of its own. The token that spans the boundary is trained instead.
        return whole[:shared], whole[shared:]

    def _read_alike(self, one: Ids, other: Ids) -> bool:
        """Whether both decode to one text. Only the tokens near a difference are decoded: a row may have millions."""
        start = max(0, _shared_length(one, other) - _CONTEXT_TOKENS)
        tail = max(0, _shared_length(one[start:][::-1], other[start:][::-1]) - _CONTEXT_TOKENS)
        texts = [self._tokenizer.decode(ids[start : len(ids) - tail].tolist()) for ids in (one, other)]
        return texts[0] == texts[1]


def _shared_length(one: Ids, other: Ids) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
