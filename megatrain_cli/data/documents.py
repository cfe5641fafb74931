"""Documents become examples in which every token is trained."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import Example
from megatrain_cli.data.long_texts import token_ids
from megatrain_cli.data.tokenizer import end_at_eos

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class DocumentEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer

    def encode(self, drafts: list[str]) -> list[list[Example]]:
        texts = [end_at_eos(text, self._tokenizer) for text in drafts]
        return [[self._close(ids)] for ids in token_ids(self._tokenizer, texts, add_special_tokens=True)]

    def _close(self, ids: NDArray[np.int32]) -> Example:
        """The text may spell out a BOS or an EOS that the tokenizer adds as well."""
        bos, eos = self._tokenizer.bos_token_id, self._tokenizer.eos_token_id
        if ids[:2].tolist() == [bos, bos]:
            ids = ids[1:]
        end = len(ids)
        while end and ids[end - 1] == eos:
            end -= 1
        input_ids = np.append(ids[:end], np.int32(eos))
        return Example(input_ids, input_ids)
