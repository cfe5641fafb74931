"""Documents become examples in which every token is trained."""

from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.examples import Example
from megatrain_cli.data.tokenizer import WHOLE_TEXT, end_at_eos

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DocumentEncoder:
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
