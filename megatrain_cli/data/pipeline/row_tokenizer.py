"""What becomes of a row. That depends on no other row, so any process can work it out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.encoders.rows import EncoderConfig, PreparedRow, RowEncoder
from megatrain_cli.data.encoders.truncation import (
    EMPTY_PROMPT,
    NOTHING_TO_TRAIN,
    Fitted,
    fit_examples,
    fit_pair,
    fit_prompt,
)
from megatrain_cli.data.examples import Example
from megatrain_cli.data.formats.checks import column_aliases, empty_prompt_key, refuse_unread
from megatrain_cli.data.formats.columns import PROMPT_TASKS, fold_name
from megatrain_cli.data.mapped import blocks
from megatrain_cli.data.readers.spooled_text import has_spooled_text, in_memory
from megatrain_cli.data.row_errors import BadRowError, Row, how_to_allow
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.sources import RowFormat

RowJob = tuple[RowFormat, Row]


class RowResult(NamedTuple):
    """The examples are bytes, end to end, which pass between processes far quicker than many small arrays."""

    notices: tuple[Notice, ...] = ()  # repeated with every row that they apply to
    problem: BadRowError | InputError | None = None
    fits_format: bool = False
    status: str | None = None  # why the row was dropped, or how it was cut
    has_empty_answer: bool = False
    lengths: tuple[int, ...] = ()
    input_ids: bytes = b""
    labels: bytes = b""
    mapped_ids: NDArray[np.int32] | None = None  # the rest of a spooled document, whose first piece is above
    packed_row: bytes | None = None  # of a prompt
    aliases: dict[str, str] | None = None  # the columns that were read under another name


class RowTokenizer:
    def __init__(self, config: EncoderConfig) -> None:
        self._settings = config.settings
        self._vocab_size = config.vocab_size
        self._task = config.task
        self._limits = config.limits
        self._ignored = frozenset(map(fold_name, config.settings.ignore_columns))
        self._notices: list[Notice] = []
        self._encoder = RowEncoder(config, self._notices.append)

    def run(self, jobs: list[RowJob]) -> list[RowResult]:
        """Ends early at a fault that is not the row's own, such as a missing tokenizer."""
        # Only a document can be tokenized from its spool.
        jobs = [
            (row_format, row if row_format == "text" or not has_spooled_text(row) else in_memory(row))
            for row_format, row in jobs
        ]
        outcomes: list[RowResult] = []
        drafts: dict[int, PreparedRow] = {}
        if_empty = EMPTY_PROMPT if self._task in PROMPT_TASKS else NOTHING_TO_TRAIN
        for row_format, row in jobs:
            self._notices.clear()
            try:
                refuse_unread(row, row_format, self._ignored)
                prepared, aliases = self._prepare(row_format, row, column_aliases(row, row_format, self._ignored))
                if prepared is not None:
                    drafts[len(outcomes)] = prepared
                outcomes.append(RowResult(tuple(self._notices), status=if_empty, aliases=aliases))
            except (BadRowError, InputError) as problem:
                outcomes.append(RowResult(tuple(self._notices), problem))
                if isinstance(problem, InputError):
                    break
        for (index, prepared), examples in zip(drafts.items(), self._encoder.encode([*drafts.values()]), strict=True):
            notices = outcomes[index].notices
            aliases = outcomes[index].aliases or {}
            row_format, row = jobs[index]
            try:
                status, kept = self._fit(row_format, examples)
                if kept:
                    self._refuse_empty(row_format, _with_aliases(row, aliases), prepared)
            except (BadRowError, InputError) as problem:
                outcomes[index] = RowResult(notices, problem, fits_format=True, aliases=aliases)
                continue
            mapped_ids = None
            if kept and has_spooled_text(row):
                mapped_ids = examples[0].input_ids[len(kept[0].input_ids) :]
            held = kept if mapped_ids is None else kept[:1]
            input_ids = b"".join(example.input_ids.data for example in held)
            # A document's labels are its ids, and a long one's are not held twice.
            is_document = row_format == "text" and self._task == "examples"
            labels = input_ids if is_document else b"".join(example.labels.data for example in held)
            outcomes[index] = RowResult(
                notices,
                fits_format=True,
                status=status,
                has_empty_answer=prepared.has_empty_answer,
                lengths=tuple(len(example.input_ids) for example in kept),
                input_ids=input_ids,
                labels=labels,
                mapped_ids=mapped_ids,
                packed_row=prepared.packed_row,
                aliases=aliases,
            )
        return outcomes

    def _prepare(
        self, row_format: RowFormat, row: Row, aliases: dict[str, str]
    ) -> tuple[PreparedRow | None, dict[str, str]]:
        """Also returns those of `aliases` that the row has a place for. The others stay unread columns."""
        try:
            return self._encoder.prepare(row_format, _with_aliases(row, aliases)), aliases
        except BadRowError as problem:
            if problem.field not in aliases:
                raise
            return self._prepare(row_format, row, {ours: key for ours, key in aliases.items() if ours != problem.field})

    def _refuse_empty(self, row_format: RowFormat, row: Row, prepared: PreparedRow) -> None:
        allowed = self._settings.allow
        if prepared.has_empty_answer and "empty_answers" not in allowed:
            effect = (
                "is scored by its terminator alone" if self._task == "pairs" else "teaches the model to say nothing"
            )
            raise BadRowError(f"an empty answer {effect}. Fill it in. {how_to_allow('empty_answers')}")
        if "empty_prompts" not in allowed and (key := empty_prompt_key(row, row_format)):
            raise BadRowError(
                "the prompt is empty, which teaches the model to answer nothing in particular. Fill it in, or name "
                f"the right column in data.columns. {how_to_allow('empty_prompts')}",
                key,
            )

    def _fit(self, row_format: RowFormat, examples_of_row: list[Example]) -> Fitted:
        highest = max((block.max() for example in examples_of_row for block in blocks(example.input_ids)), default=0)
        if highest >= self._vocab_size:
            raise BadRowError(
                f"the tokenizer gives the id {highest}, outside the model's vocabulary of {self._vocab_size}. "
                "Use the tokenizer that belongs to this model.",
                row_format,
            )
        if self._task == "generate" and not len(examples_of_row[0].input_ids):
            raise BadRowError("this prompt has no tokens, so the model has nothing to go on from. Give it some text.")
        if self._task in PROMPT_TASKS:
            status, kept = fit_prompt(examples_of_row[0], self._limits)
        elif row_format == "preference":
            status, kept = fit_pair(examples_of_row, self._limits)
        else:
            status, kept = fit_examples(examples_of_row, self._limits, is_document=row_format == "text")
        if kept:
            longest = max(len(example.input_ids) for example in kept)
            self._limits.refuse_past_reach(longest, is_document=row_format == "text")
        return status, kept


def _with_aliases(row: Row, aliases: dict[str, str]) -> Row:
    return row | {ours: row[key] for ours, key in aliases.items()}
