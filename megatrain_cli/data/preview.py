"""Examples as text, for people and for scripts."""

import json
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from megatrain_cli.data.examples import UNTRAINED, Example, Examples
from megatrain_cli.data.formats.columns import ANSWER_KEYS
from megatrain_cli.data.records import shorten
from megatrain_cli.data.tokenizer.load import Tokenizer
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.objective_specs import RowKind

_OPEN = "⟦"
_CLOSE = "⟧"

# Text, and whether it stands for trained tokens.
Fragment = tuple[str, bool]


def json_lines(examples: Examples, count: int, rows: RowKind = "examples") -> Iterator[str]:
    def as_row(index: int) -> dict[str, list[int]]:
        example = examples[index]
        return {"input_ids": example.input_ids.tolist(), "labels": example.labels.tolist()}

    if rows == "pairs":
        for pair in range(min(count, len(examples) // 2)):
            yield json.dumps({"chosen": as_row(2 * pair), "rejected": as_row(2 * pair + 1)})
    else:
        yield from (json.dumps(as_row(index)) for index in range(min(count, len(examples))))


def preview(
    examples: Examples, count: int, tokenizer: "Tokenizer | None", rows: RowKind = "examples"
) -> Iterator[Fragment]:
    """The first examples, pairs or prompts, as text or else as ids, and then the counts of them all."""
    if count and rows != "prompts":
        yield f"Trained tokens are {_OPEN}between these marks{_CLOSE}.\n\n", False
    for index in range(min(2 * count if rows == "pairs" else count, len(examples))):
        yield f"--- {_title(examples, index, rows)} ---\n", False
        yield from _fragments(examples[index], tokenizer)
        if rows == "prompts" and (columns := examples.prompt_row(index).columns):
            cells = [f"{shorten(key)}={shorten(json.dumps(cell, ensure_ascii=False))}" for key, cell in columns.items()]
            yield f"\n--- For the rewards: {', '.join(cells)} ---", False
        yield "\n\n", False
    yield _counts(examples, rows), False


def _title(examples: Examples, index: int, rows: RowKind) -> str:
    example = examples[index]
    tokens = counted(len(example.input_ids), "token")
    if rows == "prompts":
        return f"Prompt {index + 1:,} of {len(examples):,} ({examples.prompt_row(index).place}): {tokens}"
    size = f"{tokens}, {np.count_nonzero(example.labels[1:] != UNTRAINED):,} trained"
    if rows == "pairs":
        return f"Pair {index // 2 + 1:,} of {len(examples) // 2:,}, {ANSWER_KEYS[index % 2]}: {size}"
    return f"Example {index + 1:,} of {len(examples):,}: {size}"


def _fragments(example: Example, tokenizer: "Tokenizer | None") -> Iterator[Fragment]:
    """Each run of trained or of untrained tokens."""
    ids = example.input_ids.tolist()
    labels = [UNTRAINED, *example.labels[1:].tolist()]
    words = [
        str(id_) if label in (id_, UNTRAINED) else f"{id_}->{label}" for id_, label in zip(ids, labels, strict=True)
    ]
    # Ids say more than text would where the labels are other tokens, or the tokenizer does not know an id.
    if tokenizer is not None and (max(ids) >= len(tokenizer) or any("->" in word for word in words)):
        tokenizer = None
    start = 0
    characters_shown = 0
    for trained, run in groupby(label != UNTRAINED for label in labels):
        end = start + len(list(run))
        if tokenizer is None:
            text = " ".join(words[start:end])
        else:
            # Decoded from the example's start: alone, a run could lose its opening space or half of a character.
            text = str(tokenizer.decode(ids[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False))
            if end < len(ids):
                text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            text = text[characters_shown:]
            characters_shown += len(text)
        gap = " " if start and tokenizer is None else ""
        yield gap + (f"{_OPEN}{text}{_CLOSE}" if trained else text), trained
        start = end


def _counts(examples: Examples, rows: RowKind) -> str:
    lengths = examples.lengths
    tokens = len(examples.input_ids)
    trained = examples.summary.trained_tokens
    count = len(examples) // 2 if rows == "pairs" else len(examples)
    counts = {rows.capitalize(): f"{count:,}", "Tokens": f"{tokens:,}"}
    if rows != "prompts":
        counts["Trained tokens"] = f"{trained:,} ({trained / tokens:.1%})"
    counts["Lengths"] = f"shortest {lengths.min():,}, median {np.median(lengths):,.0f}, longest {lengths.max():,}"
    if rows == "pairs":  # where one side is mostly the longer, the model may learn little but length
        counts["Chosen longer"] = f"{np.mean(lengths[::2] > lengths[1::2]):.1%} of pairs"
    if rows == "prompts":
        counts["Columns"] = ", ".join(map(shorten, sorted(examples.summary.column_names))) or "none"
    return "".join(f"{name:<16}{value}\n" for name, value in counts.items())
