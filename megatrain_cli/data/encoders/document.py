"""Documents become examples in which every token is trained."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.encoders.long_texts import WINDOW_CHARACTERS, id_blocks, token_ids
from megatrain_cli.data.examples import Example
from megatrain_cli.data.readers.spooled_text import Characters, SpooledText, quiet_spool
from megatrain_cli.data.tokenizer.load import end_at_eos

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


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
