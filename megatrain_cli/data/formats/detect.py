"""Which format a row has, going by its keys, and which each file of a source has."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.formats.checks import suspect_columns, unread_columns
from megatrain_cli.data.formats.columns import ANSWER_KEYS, PROMPT_KEYS, Task, objectives_for, required_columns
from megatrain_cli.data.formats.prompt import other_columns, prompt_key
from megatrain_cli.data.records import (
    BadRowError,
    Place,
    Row,
    is_filled,
    list_keys,
    refusing_suspect_data,
    require_text,
    shorten,
)
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import RowFormat

_KEYS: dict[RowFormat, tuple[str, ...]] = {
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "prompt_completion": ("prompt", "completion"),
    "text": ("text",),
    "tokens": ("input_ids",),
}
_OTHER_KEYS: dict[RowFormat, tuple[str, ...]] = {"preference": ANSWER_KEYS, "prompt": ("prompt",)}
_PREFERENCE_KEYS = set(ANSWER_KEYS)
# Rows may each have keys of their own.
_MOST_COLUMNS_NAMED = 40


def detect_format(row: Row, renamed: dict[str, str], settled: RowFormat | None) -> RowFormat:
    """The format of a row to imitate. `renamed` is data.columns, and `settled` is that of the file's earlier rows."""
    keys = _filled_keys(row)
    asked_for = [name for name, needed in _KEYS.items() if any(key in renamed for key in needed)]
    found = [name for name in asked_for or _KEYS if keys.issuperset(_KEYS[name])]
    # A table gives every row every column, so blank ones say nothing about the format.
    found = [name for name in found if name == settled or any(is_filled(row[key]) for key in _KEYS[name])] or found
    if not asked_for and ("messages" in found or "tokens" in found):
        # Sets that were converted to these often keep the columns that they were made from.
        found = [name for name in found if name in ("messages", "text", "tokens")]
    elif not asked_for and found and keys >= _PREFERENCE_KEYS:
        raise BadRowError(f"{_describe_keys(row)}. To train on its other columns, set data.format to {found[0]}.")
    if not found and not keys >= _PREFERENCE_KEYS:
        # Reading the row as the format that it falls short of names the field at fault.
        if settled is not None and not row.keys().isdisjoint(_KEYS[settled]):
            return settled
        with_nulls = [name for name in asked_for or _KEYS if row.keys() >= set(_KEYS[name])]
        if len(with_nulls) == 1:
            return with_nulls[0]
    if not found:
        raise _fits_no_format(row, renamed, "examples")
    if len(found) == 2 and found[0] in ("alpaca", "prompt_completion") and found[1] == "text":
        # Alpaca sets add a `text` that spells out the other columns. Reading that would train the prompts too.
        answer = row[_KEYS[found[0]][1]]
        text = row["text"]
        if found[0] == settled or (isinstance(answer, str) and isinstance(text, str) and answer.strip() in text):
            return found[0]
    if len(found) > 1:
        raise BadRowError(
            f"this row fits more than one format: {' and '.join(found)}. "
            f"Set data.format to {' or '.join(found)} to read it as that."
        )
    return found[0]


def sole_format(row: Row, renamed: dict[str, str], task: Task) -> RowFormat:
    """The one format of a task that reads pairs or prompts, if the row has its keys."""
    if task == "pairs" and row.keys() >= _PREFERENCE_KEYS:
        return "preference"
    if task in ("prompts", "generate") and not row.keys().isdisjoint(PROMPT_KEYS):
        return "prompt"
    raise _fits_no_format(row, renamed, task)


def _fits_no_format(row: Row, renamed: dict[str, str], task: Task) -> BadRowError:
    missing = [theirs for ours, theirs in renamed.items() if ours not in row]
    asked = f", and data.columns asks for `{missing[0]}`" if missing else ""
    return BadRowError(f"{_describe_keys(row, task)}{asked}. {required_columns(task)}")


def main_keys(row_format: RowFormat) -> tuple[str, ...]:
    """The columns that a row of this format must have, with any answer last."""
    return _KEYS.get(row_format) or _OTHER_KEYS[row_format]


def count_format_keys(keys: set[str], task: Task = "examples") -> int:
    """How many of these make up a format. 0 if they fit none."""
    if task in ("prompts", "generate"):
        return 0 if keys.isdisjoint(PROMPT_KEYS) else len(keys)
    formats = [ANSWER_KEYS] if task == "pairs" else [*_KEYS.values(), ANSWER_KEYS]
    return max((len(needed) for needed in formats if keys.issuperset(needed)), default=0)


def main_field(row: Row, key: str, row_format: RowFormat) -> object:
    if key not in row:
        has = _describe_keys(row, "examples" if row_format in _KEYS else "generate")
        raise BadRowError(f"missing, and rows are read as {row_format} (data.format): {has}.", key)
    return row[key]


def text_field(row: Row, key: str, row_format: RowFormat) -> str:
    return require_text(main_field(row, key, row_format), key)


def _filled_keys(row: Row) -> set[str]:
    return {key for key, value in row.items() if value is not None}


def _describe_keys(row: Row, task: Task = "examples") -> str:
    """The row's keys, and what they suggest: another objective, or rows that are nested in a list."""
    keys = _filled_keys(row)
    has = f"this row has {list_keys(row)}"
    if task in ("examples", "prompts") and keys >= _PREFERENCE_KEYS:
        return f"{has}, the preference format, which needs objective.name={objectives_for('pairs')}"
    if task in ("examples", "pairs") and "prompt" in keys and row.keys().isdisjoint(("completion", *ANSWER_KEYS)):
        objective = objectives_for("prompts")
        return f"{has}: with no completion that is the prompt format, which needs objective.name={objective}"
    for key, value in row.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and count_format_keys(set(value[0]), task):
            return f"{has}, and the rows seem to be inside `{shorten(key)}`. Save that list as the whole file"
    return has


class FileFormats:
    """Tracks the format of a source's current file, which its first row that can be trained settles."""

    def __init__(self, source: Source, settings: DataSettings, report: Report) -> None:
        self._format = source.format
        self._settings = settings
        self._report = refusing_suspect_data(report, settings.allow)
        self._ignored = source.columns.ignored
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
            return "tokens" if self._format == "tokens" else sole_format(row, self.renamed, self._task)
        row_format = detect_format(row, self.renamed, settled) if self._format == "auto" else self._format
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
            self._announce(row_format, place.file, self._name_unread(row, row_format))
        elif unread := self._name_unread(row, row_format):
            self._report(Notice(f"{place}:{unread}"))
        self._file = place.file
        self._settled = row_format
        found = [Notice(f"`{shorten(key)}` is read as `{ours}`.") for ours, key in aliases.items()]
        found += suspect_columns(row, row_format, self._ignored, self.renamed)
        if self._task == "generate" and not is_filled(row[key := prompt_key(row, row_format)]):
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

    def _announce(self, row_format: RowFormat, file: str, unread: str) -> None:
        settings = self._settings
        self._report(Notice(f"Reading {Path(file).name} as `{row_format}` rows.{unread}"))
        if row_format in ("text", "tokens") and (settings.chat_template is not None or settings.train_on == "last"):
            unused = "data.chat_template" if settings.chat_template is not None else "data.train_on"
            self._report(Notice(f"{unused} applies to chats, and changes nothing here.", warning=True))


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
