"""The records of all sources in batches, with what the readers say and raise in its place among them.

Reading runs ahead of tokenising. This way, how far ahead changes neither the order of the messages nor the first error.
"""

from collections.abc import Iterator
from itertools import chain, groupby
from typing import NamedTuple

from megatrain_cli.data.formats.file_formats import FileFormats, prevailing_format
from megatrain_cli.data.pipeline.row_tokenizer import RowJob
from megatrain_cli.data.records import Record
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.errors import MegatrainError
from megatrain_cli.events import Event, Report
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import RowFormat

# The tokenizer's output takes some hundred bytes a token until it is flattened.
_BATCH_CHARACTERS = 2**18
_CHARACTERS_A_ROW = 64  # so that empty and broken rows fill a batch too
_ROWS_SAMPLED = 200
_CHARACTERS_SAMPLED = 2**24


class Pending(NamedTuple):
    """A file's layout is settled by a row that may not be tokenised yet, so `layout` rests on a guess of that."""

    record: Record
    layouts: FileFormats
    prevailing: RowFormat | None
    guess: RowFormat | None
    layout: RowFormat | None  # None where the row, going by the guess, is bad


Item = Pending | Event | MegatrainError


class Batch(NamedTuple):
    items: list[Item]
    jobs: list[RowJob]  # of each pending row that has a layout
    characters: int


def batches(sources: list[Source], settings: DataSettings, report: Report) -> Iterator[Batch]:
    """`report` is only for the FileFormats."""
    items: list[Item] = []
    jobs: list[RowJob] = []
    characters = 0
    try:
        for source in sources:
            layouts = FileFormats(source, settings, report)
            for _, of_file in groupby(source.records(items.append), lambda record: record.place.file):
                for pending in _pending(of_file, layouts, settings):
                    items.append(pending)
                    if pending.layout is not None and not isinstance(pending.record.row, BadRowError):
                        jobs.append((pending.layout, pending.record.row))
                    characters += pending.record.size + _CHARACTERS_A_ROW
                    if characters >= _BATCH_CHARACTERS:
                        yield Batch(items.copy(), jobs, characters)
                        items.clear()
                        jobs = []
                        characters = 0
    except MegatrainError as error:
        items.append(error)
    yield Batch(items, jobs, characters)


def _pending(of_file: Iterator[Record], layouts: FileFormats, settings: DataSettings) -> Iterator[Pending]:
    # Where a row of another layout is skipped and not refused, a stray first row would cost all the others.
    sample = _sample(of_file) if settings.bad_rows == "skip" else []
    guess = prevailing = prevailing_format([record.row for record in sample], layouts)
    for record in chain(sample, of_file):
        layout = None
        if not isinstance(record.row, BadRowError):
            try:
                layout = layouts.format_of(record.row, guess)
            except BadRowError:
                # The guess may be what is wrong, and would then leave the whole file to one process.
                yield Pending(record, layouts, prevailing, guess, None)
                guess = layouts.settled(record.place.file) or guess
                continue
        yield Pending(record, layouts, prevailing, guess, layout)
        guess = guess or layout


def _sample(records: Iterator[Record]) -> list[Record]:
    sample = []
    characters = 0
    for record in records:
        sample.append(record)
        characters += record.size
        if len(sample) == _ROWS_SAMPLED or characters >= _CHARACTERS_SAMPLED:
            break
    return sample
