"""What becomes of a row. That depends on no other row, so any process can work it out."""

from typing import NamedTuple

from megatrain_cli.data.encoders import Draft, Encoding, RowEncoder
from megatrain_cli.data.examples import Example
from megatrain_cli.data.fitting import Fitted, fit_examples, fit_pair, fit_prompt
from megatrain_cli.data.rows import BadRowError, Row
from megatrain_cli.data.tally import EMPTY_PROMPT, NOTHING_TO_TRAIN
from megatrain_cli.data.tasks import PROMPT_TASKS
from megatrain_cli.data.unread import refuse_unread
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
    packed_row: bytes | None = None  # of a prompt


class RowTokeniser:
    def __init__(self, encoding: Encoding) -> None:
        self._settings, self._vocab_size, self._task = encoding.settings, encoding.vocab_size, encoding.task
        self._limits = encoding.limits
        self._notices: list[Notice] = []
        self._encoder = RowEncoder(encoding, self._notices.append)

    def run(self, jobs: list[Job]) -> list[Outcome]:
        """Ends early at a fault that is not the row's own, such as a missing tokenizer."""
        outcomes: list[Outcome] = []
        drafts: dict[int, Draft] = {}
        if_empty = EMPTY_PROMPT if self._task in PROMPT_TASKS else NOTHING_TO_TRAIN
        for layout, row in jobs:
            self._notices.clear()
            try:
                refuse_unread(row, layout)
                if (draft := self._encoder.prepare(layout, row)) is not None:
                    drafts[len(outcomes)] = draft
                outcomes.append(Outcome(tuple(self._notices), fate=if_empty))
            except (BadRowError, InputError) as problem:
                outcomes.append(Outcome(tuple(self._notices), problem))
                if isinstance(problem, InputError):
                    break
        for (index, draft), examples in zip(drafts.items(), self._encoder.encode([*drafts.values()]), strict=True):
            notices = outcomes[index].notices
            try:
                fate, kept = self._fit(jobs[index][0], examples)
            except (BadRowError, InputError) as problem:
                outcomes[index] = Outcome(notices, problem, fits_layout=True)
                continue
            input_ids = b"".join(example.input_ids.data for example in kept)
            # A document's labels are its ids, and a long one's are not held twice.
            is_document = jobs[index][0] == "text" and self._task == "sft"
            labels = input_ids if is_document else b"".join(example.labels.data for example in kept)
            outcomes[index] = Outcome(
                notices,
                fits_layout=True,
                fate=fate,
                has_empty_answer=draft.has_empty_answer,
                lengths=tuple(len(example.input_ids) for example in kept),
                input_ids=input_ids,
                labels=labels,
                packed_row=draft.packed_row,
            )
        return outcomes

    def _fit(self, layout: Layout, examples_of_row: list[Example]) -> Fitted:
        highest = max((example.input_ids.max(initial=0) for example in examples_of_row), default=0)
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
