"""Checks, encodes and truncates rows. A row's result depends on no other row, so any process can work it out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.encoders import truncation
from megatrain_cli.data.encoders.rows import EncoderConfig, PreparedRow, RowEncoder
from megatrain_cli.data.examples import Example, blocks
from megatrain_cli.data.formats.checks import column_aliases, empty_prompt_key, refuse_unread
from megatrain_cli.data.formats.columns import PROMPT_TASKS, fold_name
from megatrain_cli.data.pipeline.row_counts import empty_answer_effect
from megatrain_cli.data.readers.text_rows import has_spooled_text, in_memory
from megatrain_cli.data.records import BadRowError, Row, how_to_allow
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.sources import RowFormat

RowJob = tuple[RowFormat, Row]


class RowResult(NamedTuple):
    """What became of a row. Its examples are bytes, end to end, which pass between processes quicker than arrays."""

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


class _WaitingRow(NamedTuple):
    """A row that has passed its checks, and waits for the tokenizer."""

    row_format: RowFormat
    row: Row  # with its aliases applied
    prepared: PreparedRow
    result: RowResult  # so far


class RowTokenizer:
    """Gives a result for each row of a batch. A row's fault is part of its result, and is not raised."""

    def __init__(self, config: EncoderConfig) -> None:
        self._config = config
        self._task = config.task
        self._limits = config.limits
        self._ignored = frozenset(map(fold_name, config.settings.ignore_columns))
        self._notices: list[Notice] = []
        self._encoder = RowEncoder(config, self._notices.append)

    def run(self, jobs: list[RowJob]) -> list[RowResult]:
        """The results, in order. They end early at a fault that is not the row's own, such as a missing tokenizer."""
        rows: list[_WaitingRow | RowResult] = []
        for row_format, row in jobs:
            self._notices.clear()
            # Only a document can be tokenized from its spool.
            row = in_memory(row) if row_format != "text" and has_spooled_text(row) else row
            try:
                refuse_unread(row, row_format, self._ignored)
                rows.append(self._prepare(row_format, row, column_aliases(row, row_format, self._ignored)))
            except BadRowError as error:
                problem = BadRowError(error.problem_without_advice, error.field) if self._task == "generate" else error
                rows.append(RowResult(tuple(self._notices), problem))
            except InputError as error:
                rows.append(RowResult(tuple(self._notices), error))
                break
        encoded = iter(self._encoder.encode([row.prepared for row in rows if isinstance(row, _WaitingRow)]))
        return [self._finish(row, next(encoded)) if isinstance(row, _WaitingRow) else row for row in rows]

    def _prepare(self, row_format: RowFormat, given: Row, aliases: dict[str, str]) -> _WaitingRow | RowResult:
        """Prepares a row with those of `aliases` that it has a place for. The others stay unread columns."""
        row = given | {ours: given[key] for ours, key in aliases.items()}
        try:
            prepared = self._encoder.prepare(row_format, row)
        except BadRowError as error:
            if error.field not in aliases:
                raise
            return self._prepare(row_format, given, {ours: key for ours, key in aliases.items() if ours != error.field})
        result = RowResult(tuple(self._notices), aliases=aliases)
        if prepared is None:
            status = truncation.EMPTY_PROMPT if self._task in PROMPT_TASKS else truncation.NOTHING_TO_TRAIN
            return result._replace(status=status)
        return _WaitingRow(row_format, row, prepared, result._replace(fits_format=True))

    def _finish(self, waiting: _WaitingRow, examples: list[Example]) -> RowResult:
        row_format, row, prepared, result = waiting
        try:
            status, kept = self._fit(row_format, examples)
            if kept:
                self._refuse_empty(row_format, row, prepared)
        except (BadRowError, InputError) as error:
            return result._replace(problem=error)
        mapped_ids = examples[0].input_ids[len(kept[0].input_ids) :] if kept and has_spooled_text(row) else None
        held = kept if mapped_ids is None else kept[:1]
        input_ids = b"".join(example.input_ids.data for example in held)
        # A document's labels are its ids, and a long one's are not held twice.
        is_document = row_format == "text" and self._task == "examples"
        return result._replace(
            status=status,
            has_empty_answer=prepared.has_empty_answer,
            lengths=tuple(len(example.input_ids) for example in kept),
            input_ids=input_ids,
            labels=input_ids if is_document else b"".join(example.labels.data for example in held),
            mapped_ids=mapped_ids,
            packed_row=prepared.packed_row,
        )

    def _refuse_empty(self, row_format: RowFormat, row: Row, prepared: PreparedRow) -> None:
        allowed = self._config.settings.allow
        if prepared.has_empty_answer and "empty_answers" not in allowed:
            effect = empty_answer_effect(of_pairs=self._task == "pairs")
            raise BadRowError(f"an empty answer {effect}. Fill it in. {how_to_allow('empty_answers')}")
        if "empty_prompts" not in allowed and (key := empty_prompt_key(row, row_format)):
            raise BadRowError(
                "the prompt is empty, which teaches the model to answer nothing in particular. Fill it in, or name "
                f"the right column in data.columns. {how_to_allow('empty_prompts')}",
                key,
            )

    def _fit(self, row_format: RowFormat, examples: list[Example]) -> truncation.Fitted:
        """Applies the limits of the model's vocabulary and of length."""
        highest = max((block.max() for example in examples for block in blocks(example.input_ids)), default=0)
        if highest >= self._config.vocab_size:
            raise BadRowError(
                f"the tokenizer gives the id {highest}, outside the model's vocabulary of {self._config.vocab_size}. "
                "Use the tokenizer that belongs to this model.",
                row_format,
            )
        if self._task == "generate" and not len(examples[0].input_ids):
            raise BadRowError("this prompt has no tokens, so the model has nothing to go on from. Give it some text.")
        if self._task in PROMPT_TASKS:
            status, kept = truncation.fit_prompt(examples[0], self._limits)
        elif row_format == "preference":
            status, kept = truncation.fit_pair(examples, self._limits)
        else:
            status, kept = truncation.fit_examples(examples, self._limits, is_document=row_format == "text")
        if kept:
            self._limits.refuse_past_reach(max(len(example.input_ids) for example in kept))
        return status, kept
