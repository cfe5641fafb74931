"""From sources to examples. Whichever process tokenised a row, it is judged and counted here, in file order."""

import os
import re
from array import array
from collections import deque
from collections.abc import Callable
from contextlib import closing

import numpy as np

from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.examples import OriginFile
from megatrain_cli.data.formats.columns import fold_name
from megatrain_cli.data.mapped import blocks
from megatrain_cli.data.pipeline.batches import Batch, Pending, batches
from megatrain_cli.data.pipeline.row_counts import RowCounts
from megatrain_cli.data.pipeline.row_tokenizer import RowResult, RowTokenizer
from megatrain_cli.data.pipeline.tokenized import ExamplesWriter, Tokenized
from megatrain_cli.data.pipeline.workers import Workers
from megatrain_cli.data.records import Place
from megatrain_cli.data.row_errors import BadRowError, RefusedRowError, refusing_suspect_data, shorten
from megatrain_cli.data.sources.copied_files import FileOpenings
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.errors import InputError, MegatrainError
from megatrain_cli.events import Event, Notice, Report

# Huge rows are tokenised one or two at a time, since each takes several times its size.
_MOST_CHARACTERS_AHEAD = 2**23


def tokenise(sources: list[Source], encoding: EncoderConfig, cache: TokenCache, report: Report) -> Tokenized:
    with closing(Workers(encoding)) as workers, closing(ExamplesWriter(cache)) as writer:
        collector = _Collector(encoding, workers.here, writer, _shared_folder(sources), report)
        waiting: deque[tuple[Batch, Callable[[], list[RowResult]]]] = deque()
        for batch in batches(sources, encoding.settings, collector.say):
            waiting.append((batch, workers.submit(batch.jobs, batch.characters)))
            while (
                len(waiting) > workers.batches_ahead
                or sum(ahead.characters for ahead, _ in waiting) > _MOST_CHARACTERS_AHEAD
            ):
                collector.add(*waiting.popleft())
        while waiting:
            collector.add(*waiting.popleft())
        if unseen := _ignored_and_unseen(sources, encoding):
            collector.say(Notice(f"No row has `{shorten(unseen[0])}` (data.ignore_columns).", warning=True))
        return collector.finish()


def _ignored_and_unseen(sources: list[Source], encoding: EncoderConfig) -> list[str]:
    seen = {name for source in sources for name in source.columns.ignored_and_seen}
    return [name for name in encoding.settings.ignore_columns if fold_name(name) not in seen]


def _shared_folder(sources: list[Source]) -> str:
    """With its last slash. Rows are placed from there."""
    folders = [file.absolute().parent for source in sources for file in source.files]
    return os.path.commonpath(folders).removesuffix("/") + "/"


class _Collector:
    def __init__(
        self, encoding: EncoderConfig, here: RowTokenizer, writer: ExamplesWriter, folder: str, report: Report
    ) -> None:
        self._settings = encoding.settings
        self._here = here
        self._writer = writer
        self._report = report
        self._task = encoding.task
        self._folder = folder
        self._limits = encoding.limits
        self._files: dict[OriginFile, int] = {}
        self._tally = RowCounts()
        self._openings = FileOpenings()
        self._examples_a_row = array("q")
        self._said: list[Notice] = []
        self._said_of_rows: set[Notice] = set()

    def say(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._said.append(event)
        self._report(event)

    def add(self, batch: Batch, wait: Callable[[], list[RowResult]]) -> None:
        outcomes = iter(wait())
        for item in batch.items:
            if isinstance(item, Pending):
                self._add_row(item, None if item.layout is None else next(outcomes, None))
            elif isinstance(item, MegatrainError):
                raise item
            else:
                self.say(item)

    def finish(self) -> Tokenized:
        for doubt in self._openings.doubts():
            refusing_suspect_data(self.say, self._settings.allow)(doubt)
        examples_a_row = np.array(self._examples_a_row, dtype=np.int64)
        remarks = self._tally.notices(self._limits, of_pairs=self._task == "pairs")
        examples = self._writer.finish(list(self._files))
        return Tokenized([examples], examples_a_row, self._tally.read, self._said, remarks)

    def _add_row(self, pending: Pending, outcome: RowResult | None) -> None:
        (place, row, _) = pending.record
        layouts = pending.layouts
        layout = pending.layout
        self._tally.read += 1
        self._tally.files.add(place.file)
        if isinstance(row, BadRowError):
            self._reject(place, row)
            return
        settled = layouts.settled(place.file) or pending.prevailing
        if layout is None or settled != pending.guess:
            try:
                layout = layouts.format_of(row, settled)
            except BadRowError as problem:
                self._reject(place, _in_their_names(problem, layouts.renamed))
                return
        if outcome is None or layout != pending.layout:
            (outcome,) = self._here.run([(layout, row)])
        for notice in outcome.notices:
            if notice not in self._said_of_rows:
                self._said_of_rows.add(notice)
                self.say(notice)
        if outcome.fits_format:
            layouts.accept(row, place, layout, outcome.aliases or {})
        if isinstance(outcome.problem, BadRowError):
            self._reject(place, _in_their_names(outcome.problem, layouts.renamed))
        elif outcome.problem is not None:
            raise outcome.problem
        else:
            self._tally.count(place, outcome.status, len(outcome.lengths), outcome.has_empty_answer)
            if outcome.lengths:
                first_example = outcome.input_ids[: 4 * outcome.lengths[0]]
                self._openings.note(layouts, place.file, first_example)  # each source has its own layouts
                self._writer.add(outcome.input_ids, outcome.labels, outcome.lengths)
                if outcome.mapped_ids is not None:
                    for block in map(bytes, blocks(outcome.mapped_ids)):
                        self._writer.add(block, block, ())
                self._writer.add_origins(self._origin(place) * len(outcome.lengths))
                self._examples_a_row.append(len(outcome.lengths))
                if outcome.packed_row is not None:
                    self._writer.add_row(os.fsencode(str(place).removeprefix(self._folder)), outcome.packed_row)

    def _origin(self, place: Place) -> bytes:
        file = self._files.setdefault((place.file.removeprefix(self._folder), place.unit), len(self._files))
        return array("q", [file, place.number, place.line or 0]).tobytes()

    def _reject(self, place: Place, problem: BadRowError) -> None:
        message = f"{place}: {problem}"
        if isinstance(problem, RefusedRowError):
            raise InputError(message) from problem
        if self._settings.bad_rows == "error":
            raise InputError(f"{message}\nTo leave out such rows instead, set data.bad_rows=skip.") from problem
        self._tally.skip(place, message)


def _in_their_names(problem: BadRowError, renamed: dict[str, str]) -> BadRowError:
    if problem.field is None:
        return problem
    return type(problem)(problem.problem, re.sub(r"^\w+", lambda ours: renamed.get(ours[0], ours[0]), problem.field))
