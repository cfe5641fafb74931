"""The format of each file of a source, and what the user is told of it."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.formats.checks import suspect_columns, unread_columns
from megatrain_cli.data.formats.detect import detect_format, main_keys, sole_format
from megatrain_cli.data.formats.prompt import other_columns, prompt_key
from megatrain_cli.data.records import BadRowError, Place, Row, is_filled, shorten
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.sources import RowFormat

# Rows may each have keys of their own.
_MOST_COLUMNS_NAMED = 40


class FileFormats:
    """Tracks the format of a source's current file, which its first row that can be trained settles."""

    def __init__(self, source: Source, report: Report) -> None:
        self._source = source
        self._report = report
        self.renamed = source.columns.renamed
        self._task = source.columns.task
        self._file: str | None = None
        self._settled: RowFormat | None = None
        self._named: set[str] = set()
        self._said_once: set[str] = set()

    def settled(self, file: str) -> RowFormat | None:
        return self._settled if file == self._file else None

    def format_of(self, row: Row, settled: RowFormat | None) -> RowFormat:
        if self._task != "examples":
            return "tokens" if self._source.format == "tokens" else sole_format(row, self.renamed, self._task)
        row_format = detect_format(row, self.renamed, settled) if self._source.format == "auto" else self._source.format
        if settled not in (None, row_format):
            raise BadRowError(f"this is a {row_format} row, among {settled} rows. Keep to one format in a file.")
        return row_format

    def accept(self, row: Row, place: Place, row_format: RowFormat, aliases: dict[str, str]) -> None:
        """Notes that a row fits its format, and reports on its columns. `aliases` are as from `column_aliases`."""
        if aliases:
            others = {key: value for key, value in row.items() if key not in aliases.values()}
            row = (row if self._task == "prompts" else others) | {ours: row[key] for ours, key in aliases.items()}
        if row_format != self._settled:
            self._named.clear()
            unread = self._name_unread(row, row_format)
            self._report(Notice(f"Reading {Path(place.file).name} as `{row_format}` rows.{unread}"))
            has_template = self._source.settings.chat_template is not None
            if row_format in ("text", "tokens") and (has_template or self._source.settings.train_on == "last"):
                unused = "data.chat_template" if has_template else "data.train_on"
                self._report(Notice(f"{unused} applies to chats, and changes nothing here.", warning=True))
        elif unread := self._name_unread(row, row_format):
            self._report(Notice(f"{place}:{unread}"))
        self._file = place.file
        self._settled = row_format
        found = [Notice(f"`{shorten(key)}` is read as `{ours}`.") for ours, key in aliases.items()]
        found += suspect_columns(row, row_format, self._source.columns.ignored, self.renamed)
        if self._task == "generate" and not is_filled(row[prompt_key(row, row_format)]):
            key = prompt_key(row, row_format)
            found.append(Notice(f"`{key}` is blank. Such rows are answered like the others.", warning=True))
        for notice in found:
            if notice.text not in self._said_once:
                self._said_once.add(notice.text)
                self._report(replace(notice, text=f"{place}: {notice.text}"))

    def _name_unread(self, row: Row, row_format: RowFormat) -> str:
        for_rewards = self._task == "prompts"
        unread = other_columns(row, row_format) if for_rewards else unread_columns(row, row_format)
        new = [key for key in unread if key not in self._named]
        shown = new[: _MOST_COLUMNS_NAMED - len(self._named)]
        self._named.update(shown)
        names = ", ".join(f"`{shorten(key if for_rewards else self.renamed.get(key, key))}`" for key in shown)
        what = "for the rewards" if for_rewards else "not read"
        more = " and more" if len(new) > len(shown) else ""
        return f" Columns {what}: {names}{more}." if shown else ""


def prevailing_format(rows: list[Row | BadRowError], formats: FileFormats) -> RowFormat | None:
    """Where the rows differ in format, the one that more of them have than any other."""
    counts: Counter[RowFormat] = Counter()
    for row in rows:
        with suppress(BadRowError):
            if not isinstance(row, BadRowError):
                row_format = formats.format_of(row, None)
                counts[row_format] += 1 if is_filled(row.get(main_keys(row_format)[-1])) else 0
    commonest = counts.most_common(2)
    return commonest[0][0] if len(commonest) == 2 and commonest[0][1] > commonest[1][1] else None
