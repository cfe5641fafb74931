"""What becomes of a row. That depends on no other row, so any process can work it out."""

from itertools import pairwise
from typing import NamedTuple

from megatrain_cli.data.encoders import Draft, Encoding, RowEncoder
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.rows import BadRowError, Row
from megatrain_cli.data.tally import CUT_TO_NOTHING, NOTHING_TO_TRAIN, SPLIT, THINNED, TOO_LONG, TRUNCATED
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


class RowTokeniser:
    def __init__(self, encoding: Encoding) -> None:
        self._settings, self._vocab_size = encoding.settings, encoding.vocab_size
        self._notices: list[Notice] = []
        self._encoder = RowEncoder(encoding, self._notices.append)

    def run(self, jobs: list[Job]) -> list[Outcome]:
        """Ends early at a fault that is not the row's own, such as a missing tokenizer."""
        outcomes: list[Outcome] = []
        drafts: dict[int, Draft] = {}
        for layout, row in jobs:
            self._notices.clear()
            try:
                refuse_unread(row, layout)
                if (draft := self._encoder.prepare(layout, row)) is not None:
                    drafts[len(outcomes)] = draft
                outcomes.append(Outcome(tuple(self._notices), fate=NOTHING_TO_TRAIN))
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
            outcomes[index] = Outcome(
                notices,
                fits_layout=True,
                fate=fate,
                has_empty_answer=draft.has_empty_answer,
                lengths=tuple(len(example.input_ids) for example in kept),
                input_ids=b"".join(example.input_ids.tobytes() for example in kept),
                labels=b"".join(example.labels.tobytes() for example in kept),
            )
        return outcomes

    def _fit(self, layout: Layout, examples_of_row: list[Example]) -> tuple[str | None, list[Example]]:
        """What is left of a row within max_length."""
        highest = max((example.input_ids.max(initial=0) for example in examples_of_row), default=0)
        if highest >= self._vocab_size:
            raise BadRowError(
                f"the tokenizer gives the id {highest}, outside the model's vocabulary of {self._vocab_size}. "
                "Use the tokenizer that belongs to this model.",
                layout,
            )
        limit, examples = self._settings.max_length, list(filter(_trains_something, examples_of_row))
        if not examples:
            return NOTHING_TO_TRAIN, []
        if all(len(example.input_ids) <= limit for example in examples):
            return None, examples
        if layout == "text":
            return SPLIT, [piece for example in examples for piece in _split(example, limit)]
        if self._settings.too_long == "drop":
            kept = [example for example in examples if len(example.input_ids) <= limit]
            return THINNED if kept else TOO_LONG, kept
        kept = list(filter(_trains_something, (_part(example, 0, limit) for example in examples)))
        return TRUNCATED if kept else CUT_TO_NOTHING, kept


def _trains_something(example: Example) -> bool:
    return bool((example.labels[1:] != UNTRAINED).any())


def _part(example: Example, start: int, end: int) -> Example:
    return Example(example.input_ids[start:end], example.labels[start:end])


def _split(document: Example, limit: int) -> list[Example]:
    length = len(document.input_ids)
    cuts = [*range(0, length, limit), length]
    if cuts[-1] - cuts[-2] == 1:
        # Alone in its piece, the EOS would have nothing to be predicted from.
        if limit < 3:
            raise InputError(f"data.max_length: {limit} is too short to split a document. Set it to 3 or more.")
        cuts[-2] -= 1
    return [_part(document, start, end) for start, end in pairwise(cuts)]
