"""Examples as text, for people and for scripts."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np

from megatrain_cli.data.examples import UNTRAINED, Example, Examples
from megatrain_cli.quantities import counted

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_OPEN, _CLOSE = "⟦", "⟧"

# Text, and whether it stands for trained tokens.
Fragment = tuple[str, bool]


def json_lines(examples: Examples, count: int) -> Iterator[str]:
    for index in range(min(count, len(examples))):
        example = examples[index]
        yield json.dumps({"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()})


def preview(examples: Examples, count: int, tokenizer: "PreTrainedTokenizerBase | None") -> Iterator[Fragment]:
    """The first examples, as text or else as ids, and then the counts of them all."""
    if count:
        yield f"Trained tokens are {_OPEN}between these marks{_CLOSE}.\n\n", False
    for index in range(min(count, len(examples))):
        example = examples[index]
        trained = np.count_nonzero(example.labels[1:] != UNTRAINED)
        size = f"{counted(len(example.input_ids), 'token')}, {trained:,} trained"
        yield f"--- Example {index + 1:,} of {len(examples):,}: {size} ---\n", False
        yield from _fragments(example, tokenizer)
        yield "\n\n", False
    yield _counts(examples), False


def _fragments(example: Example, tokenizer: "PreTrainedTokenizerBase | None") -> Iterator[Fragment]:
    ids, labels = example.input_ids.tolist(), [UNTRAINED, *example.labels[1:].tolist()]
    # Ids say more than text would where the labels are other tokens, or the tokenizer does not know an id.
    if tokenizer is None or max(ids) >= len(tokenizer) or _relabelled(ids, labels):
        words = [
            str(id_) if label in (id_, UNTRAINED) else f"{id_}->{label}" for id_, label in zip(ids, labels, strict=True)
        ]
        runs = [(" ".join(words[start:end]), trained) for start, end, trained in _runs(labels)]
        gap = " "
    else:
        runs, gap = list(_decode_runs(ids, labels, tokenizer)), ""
    for position, (text, trained) in enumerate(runs):
        yield (gap if position else "") + (f"{_OPEN}{text}{_CLOSE}" if trained else text), trained


def _relabelled(ids: list[int], labels: list[int]) -> bool:
    return any(label not in (id_, UNTRAINED) for id_, label in zip(ids, labels, strict=True))


def _runs(labels: list[int]) -> Iterator[tuple[int, int, bool]]:
    start = 0
    for trained, run in groupby(label != UNTRAINED for label in labels):
        end = start + len(list(run))
        yield start, end, trained
        start = end


def _decode_runs(ids: list[int], labels: list[int], tokenizer: "PreTrainedTokenizerBase") -> Iterator[Fragment]:
    # Decoded from the example's start: alone, a run could lose its opening space or half of a character.
    done = 0
    for _, end, trained in _runs(labels):
        text = str(tokenizer.decode(ids[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False))
        if end < len(ids):
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
        yield text[done:], trained
        done = max(done, len(text))


def _counts(examples: Examples) -> str:
    lengths, tokens, trained = examples.lengths, len(examples.input_ids), examples.summary.trained_tokens
    return (
        f"Examples        {len(examples):,}\n"
        f"Tokens          {tokens:,}\n"
        f"Trained tokens  {trained:,} ({trained / tokens:.1%})\n"
        f"Lengths         shortest {lengths.min():,}, median {np.median(lengths):,.0f}, longest {lengths.max():,}\n"
    )
