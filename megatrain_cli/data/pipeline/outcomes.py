"""What becomes of a row. That depends on no other row, so any process can work it out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.encoders.base import Draft, Encoding, RowEncoder
from megatrain_cli.data.encoders.truncate import Fitted, fit_examples, fit_pair, fit_prompt
from megatrain_cli.data.examples import Example
from megatrain_cli.data.formats.columns import fold_name
from megatrain_cli.data.formats.doubts import how_to_allow
from megatrain_cli.data.formats.empty_prompts import empty_prompt_key
from megatrain_cli.data.formats.tasks import PROMPT_TASKS
from megatrain_cli.data.formats.unread_columns import plain_meanings, refuse_unread
from megatrain_cli.data.mapped import blocks
from megatrain_cli.data.pipeline.report import EMPTY_PROMPT, NOTHING_TO_TRAIN
from megatrain_cli.data.readers.spooled_text import has_spooled_text, in_memory
from megatrain_cli.data.row_errors import BadRowError, Row
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.sources import Layout

Job = tuple[Layout, Row]


class Outcome(NamedTuple):
    """The examples are bytes, end to end, which pass between processes far quicker than many small arrays."""

    notices: tuple[Notice, ...] = ()  # repeated with every row that they apply to
    problem: BadRowError | InputError | None = None
    fits_layout: bool = False
    fate: str | None = None  # why the row was dropped, or how it was cut
    has_empty_answer: bool = False
    lengths: tuple[int, ...] = ()
    input_ids: bytes = b""
    labels: bytes = b""
    mapped_ids: NDArray[np.int32] | None = None  # the rest of a spooled document, whose first piece is above
    packed_row: bytes | None = None  # of a prompt
    meanings: dict[str, str] | None = None  # the columns that were read under another name


class RowTokenizer:
    def __init__(self, encoding: Encoding) -> None:
        self._settings = encoding.settings
        self._vocab_size = encoding.vocab_size
        self._task = encoding.task
        self._limits = encoding.limits
        self._ignored = frozenset(map(fold_name, encoding.settings.ignore_columns))
        self._notices: list[Notice] = []
        self._encoder = RowEncoder(encoding, self._notices.append)

    def run(self, jobs: list[Job]) -> list[Outcome]:
        """Ends early at a fault that is not the row's own, such as a missing tokenizer."""
        # Only a document can be tokenised from its spool.
        jobs = [
            (layout, row if layout == "text" or not has_spooled_text(row) else in_memory(row)) for layout, row in jobs
        ]
        outcomes: list[Outcome] = []
        drafts: dict[int, Draft] = {}
        if_empty = EMPTY_PROMPT if self._task in PROMPT_TASKS else NOTHING_TO_TRAIN
        for layout, row in jobs:
            self._notices.clear()
            try:
                refuse_unread(row, layout, self._ignored)
                draft, meanings = self._prepare(layout, row, plain_meanings(row, layout, self._ignored))
                if draft is not None:
                    drafts[len(outcomes)] = draft
                outcomes.append(Outcome(tuple(self._notices), fate=if_empty, meanings=meanings))
            except (BadRowError, InputError) as problem:
                outcomes.append(Outcome(tuple(self._notices), problem))
                if isinstance(problem, InputError):
                    break
        for (index, draft), examples in zip(drafts.items(), self._encoder.encode([*drafts.values()]), strict=True):
            notices = outcomes[index].notices
            meanings = outcomes[index].meanings or {}
            layout, row = jobs[index]
            try:
                fate, kept = self._fit(layout, examples)
                if kept:
                    self._refuse_empty(layout, _with_meanings(row, meanings), draft)
            except (BadRowError, InputError) as problem:
                outcomes[index] = Outcome(notices, problem, fits_layout=True, meanings=meanings)
                continue
            mapped_ids = None
            if kept and has_spooled_text(row):
                mapped_ids = examples[0].input_ids[len(kept[0].input_ids) :]
            held = kept if mapped_ids is None else kept[:1]
            input_ids = b"".join(example.input_ids.data for example in held)
            # A document's labels are its ids, and a long one's are not held twice.
            is_document = layout == "text" and self._task == "examples"
            labels = input_ids if is_document else b"".join(example.labels.data for example in held)
            outcomes[index] = Outcome(
                notices,
                fits_layout=True,
                fate=fate,
                has_empty_answer=draft.has_empty_answer,
                lengths=tuple(len(example.input_ids) for example in kept),
                input_ids=input_ids,
                labels=labels,
                mapped_ids=mapped_ids,
                packed_row=draft.packed_row,
                meanings=meanings,
            )
        return outcomes

    def _prepare(self, layout: Layout, row: Row, meanings: dict[str, str]) -> tuple[Draft | None, dict[str, str]]:
        """Also returns those of `meanings` that the row has a place for. The others stay unread columns."""
        try:
            return self._encoder.prepare(layout, _with_meanings(row, meanings)), meanings
        except BadRowError as problem:
            if problem.field not in meanings:
                raise
            return self._prepare(layout, row, {ours: key for ours, key in meanings.items() if ours != problem.field})

    def _refuse_empty(self, layout: Layout, row: Row, draft: Draft) -> None:
        allowed = self._settings.allow
        if draft.has_empty_answer and "empty_answers" not in allowed:
            effect = (
                "is scored by its terminator alone" if self._task == "pairs" else "teaches the model to say nothing"
            )
            raise BadRowError(f"an empty answer {effect}. Fill it in. {how_to_allow('empty_answers')}")
        if "empty_prompts" not in allowed and (key := empty_prompt_key(row, layout)):
            raise BadRowError(
                "the prompt is empty, which teaches the model to answer nothing in particular. Fill it in, or name "
                f"the right column in data.columns. {how_to_allow('empty_prompts')}",
                key,
            )

    def _fit(self, layout: Layout, examples_of_row: list[Example]) -> Fitted:
        highest = max((block.max() for example in examples_of_row for block in blocks(example.input_ids)), default=0)
        if highest >= self._vocab_size:
            raise BadRowError(
                f"the tokenizer gives the id {highest}, outside the model's vocabulary of {self._vocab_size}. "
                "Use the tokenizer that belongs to this model.",
                layout,
            )
        if self._task == "generate" and not len(examples_of_row[0].input_ids):
            raise BadRowError("this prompt has no tokens, so the model has nothing to go on from. Give it some text.")
        if self._task in PROMPT_TASKS:
            fate, kept = fit_prompt(examples_of_row[0], self._limits)
        elif layout == "preference":
            fate, kept = fit_pair(examples_of_row, self._limits)
        else:
            fate, kept = fit_examples(examples_of_row, self._limits, is_document=layout == "text")
        if kept:
            longest = max(len(example.input_ids) for example in kept)
            self._limits.refuse_past_reach(longest, is_document=layout == "text")
        return fate, kept


def _with_meanings(row: Row, meanings: dict[str, str]) -> Row:
    return row | {ours: row[key] for ours, key in meanings.items()}
