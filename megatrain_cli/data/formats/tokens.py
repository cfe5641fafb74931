"""Rows that are token ids already."""

import re

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.formats.columns import fold_name
from megatrain_cli.data.formats.detect import main_field
from megatrain_cli.data.records import BadRowError, Row, describe, is_filled

_TOKEN_MASK = re.compile(r"(loss|labels?|completion|assistant|response|train)_masks?")


def read_tokens(row: Row, vocab_size: int) -> Example:
    input_ids = _read_ids(main_field(row, "input_ids", "tokens"), "input_ids", vocab_size)
    if row.get("labels") is None:
        for key, value in row.items():
            if _is_token_mask(fold_name(key), value):
                raise BadRowError("only `labels` says what is trained. Give those, with -100 where nothing is.", key)
        labels = input_ids
    else:
        labels = _read_ids(row["labels"], "labels", vocab_size)
    if len(labels) != len(input_ids):
        raise BadRowError(
            f"its length is {len(labels)} and that of input_ids is {len(input_ids)}. "
            "Give one label a token, unshifted, with -100 where nothing is trained.",
            "labels",
        )
    if row.get("attention_mask") is not None and not _hides_only_padding(row["attention_mask"], labels):
        problem = "only padding at the end, labelled -100, can be masked. Remove the padding and this key."
        raise BadRowError(problem, "attention_mask")
    return Example(input_ids, labels)


def _is_token_mask(name: str, value: object) -> bool:
    if name == "label":  # a lone value is a class
        return isinstance(value, list) or (isinstance(value, str) and value.lstrip().startswith("["))
    return bool(_TOKEN_MASK.fullmatch(name)) and is_filled(value)


def _read_ids(values: object, field: str, vocab_size: int) -> NDArray[np.int32]:
    if not isinstance(values, list):
        raise BadRowError(f"expected a list of token ids, found {describe(values)}.", field)
    for index, value in enumerate(values):
        if type(value) is not int:  # isinstance would let true and false through
            raise BadRowError(f"expected a whole number, found {describe(value)}.", f"{field}[{index}]")
        if not 0 <= value < vocab_size and (value != UNTRAINED or field != "labels"):
            raise BadRowError(
                f"{describe(value)} is outside the model's vocabulary, which is 0 to {vocab_size - 1}. "
                "Make the ids with this model's tokenizer.",
                f"{field}[{index}]",
            )
    return np.array(values, dtype=np.int32)


def _hides_only_padding(mask: object, labels: NDArray[np.int32]) -> bool:
    """Whether the mask hides no more than an untrained tail. Every token is attended to, whatever it says."""
    length = mask.count(1) if isinstance(mask, list) else 0
    return mask == [1] * length + [0] * (len(labels) - length) and bool((labels[length:] == UNTRAINED).all())
