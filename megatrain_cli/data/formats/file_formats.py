"""The layout of each file of a source, and what the user is told of it."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.formats.detect import detect_layout, main_keys, sole_layout
from megatrain_cli.data.formats.doubts import judging
from megatrain_cli.data.formats.prompt import other_columns, prompt_key
from megatrain_cli.data.formats.unread_columns import doubts, unread_columns
from megatrain_cli.data.records import Place
from megatrain_cli.data.row_errors import BadRowError, Row, is_filled, shorten
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import Layout

# Rows may each have keys of their own.
_MOST_COLUMNS_NAMED = 40


class FileLayouts:
    """The first row of a file that can be trained settles the layout for that file."""

    def __init__(self, source: Source, settings: DataSettings, report: Report) -> None:
        self._format = source.format
        self._settings = settings
        self._report = judging(report, settings.allow)
        self._ignored = source.columns.ignored
        self.renamed = source.columns.renamed
        self._task = source.columns.task
        self._file: str | None = None
        self._layout: Layout | None = None
        self._named: set[str] = set()
        self._said_once: set[str] = set()

    def settled(self, file: str) -> Layout | None:
        return self._layout if file == self._file else None

    def layout_of(self, row: Row, settled: Layout | None) -> Layout:
        if self._task != "examples":
            return "tokens" if self._format == "tokens" else sole_layout(row, self.renamed, self._task)
        layout = detect_layout(row, self.renamed, settled) if self._format == "auto" else self._format
        if settled not in (None, layout):
            raise BadRowError(f"this is a {layout} row, among {settled} rows. Keep to one layout in a file.")
        return layout

    def accept(self, row: Row, place: Place, layout: Layout, meanings: dict[str, str]) -> None:
        """`meanings` are the row's columns that were read under another name, as `plain_meanings` gives them."""
        if meanings:
            others = {key: value for key, value in row.items() if key not in meanings.values()}
            row = (row if self._task == "prompts" else others) | {ours: row[key] for ours, key in meanings.items()}
        if layout != self._layout:
            self._named.clear()
            self._announce(layout, place.file, self._name_unread(row, layout))
        elif unread := self._name_unread(row, layout):
            self._report(Notice(f"{place}:{unread}"))
        self._file = place.file
        self._layout = layout
        found = [Notice(f"`{shorten(key)}` is read as `{ours}`.") for ours, key in meanings.items()]
        found += doubts(row, layout, self._ignored, self.renamed)
        if self._task == "generate" and not is_filled(row[key := prompt_key(row, layout)]):
            found.append(Notice(f"`{key}` is blank. Such rows are answered like the others.", warning=True))
        for notice in found:
            if notice.text not in self._said_once:
                self._said_once.add(notice.text)
                self._report(replace(notice, text=f"{place}: {notice.text}"))

    def _name_unread(self, row: Row, layout: Layout) -> str:
        for_rewards = self._task == "prompts"
        new = [key for key in (other_columns if for_rewards else unread_columns)(row, layout) if key not in self._named]
        shown = new[: _MOST_COLUMNS_NAMED - len(self._named)]
        self._named.update(shown)
        names = ", ".join(f"`{shorten(key if for_rewards else self.renamed.get(key, key))}`" for key in shown)
        what = "for the rewards" if for_rewards else "not read"
        return f" Columns {what}: {names}{' and more' * (len(new) > len(shown))}." if shown else ""

    def _announce(self, layout: Layout, file: str, unread: str) -> None:
        settings = self._settings
        self._report(Notice(f"Reading {Path(file).name} as `{layout}` rows.{unread}"))
        if layout in ("text", "tokens") and (settings.chat_template is not None or settings.train_on == "last"):
            unused = "data.chat_template" if settings.chat_template is not None else "data.train_on"
            self._report(Notice(f"{unused} applies to chats, and changes nothing here.", warning=True))


def prevailing_layout(rows: list[Row | BadRowError], layouts: FileLayouts) -> Layout | None:
    """Where the rows differ in layout, the one that more of them have than any other."""
    counts: Counter[Layout] = Counter()
    for row in rows:
        with suppress(BadRowError):
            if not isinstance(row, BadRowError):
                layout = layouts.layout_of(row, None)
                counts[layout] += is_filled(row.get(main_keys(layout)[-1]))
    commonest = counts.most_common(2)
    return commonest[0][0] if len(commonest) == 2 and commonest[0][1] > commonest[1][1] else None
