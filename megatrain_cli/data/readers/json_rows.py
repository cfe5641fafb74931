"""Rows from JSON: an object a line, an array of objects, or objects spread over several lines each."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from megatrain_cli.data.readers.text_decoding import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BlankLines,
    bounded_lines,
    find_undecoded,
)
from megatrain_cli.data.records import BadRowError, Place, Record, Row, describe, shorten
from megatrain_cli.errors import InputError

_ONE_A_LINE = "JSONL has one object a line; other files are known by their suffix, such as .csv, .tsv or .txt."
_CUT_OFF = "the JSON is cut off: the file ends before its brackets close. Copy or export it again."
_CHUNK_CHARACTERS = 2**18
# A value that is cut this near its end, as in `-Infinit` or half an escape, fails where that part begins.
_LONGEST_WORD = 16
_NOT_SPACE = re.compile(r"[^\s\ufeff]")


def read_json_lines(file: TextIO, name: str) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file, name), start=1):
        if len(line) > MAX_ROW_CHARACTERS:
            yield Record(Place(name, number), BadRowError(TOO_LARGE), len(line))
        # Files that were joined with `cat` each bring their byte-order mark.
        elif line := line.lstrip("\ufeff").strip():
            yield _record(Place(name, number), line)


def read_json_values(file: TextIO, name: str) -> Iterator[Record]:
    """The rows of arrays and of indented objects. Broken syntax ends the file: nothing tells where a row begins."""
    scanner = _Scanner(file, name)
    count = 0
    while character := scanner.peek():
        if character != "[":
            yield _record(Place(name, scanner.line), scanner.take_value())
            continue
        scanner.advance(1)
        while scanner.peek() != "]":
            count += 1
            yield _record(Place(name, count, "row", scanner.line), scanner.take_value())
            if (character := scanner.peek()) == ",":
                scanner.advance(1)
            elif character != "]":
                raise scanner.fault(f"a comma or ] must follow row {count}." if character else _CUT_OFF)
        scanner.advance(1)


def parse_json(text: str) -> Any:
    """The value of a JSON text. Raises JSONDecodeError for bad syntax, and BadRowError for what a row may not hold."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError:
        raise
    except RecursionError:
        raise BadRowError(TOO_DEEP) from None
    except ValueError:
        raise BadRowError("this JSON holds a number of thousands of digits. Put it in quotes.") from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise BadRowError(TOO_DEEP)
    return value


def _record(place: Place, text: str) -> Record:
    if (position := find_undecoded(text)) is not None:
        before = text[max(0, position - 20) : position]
        where = f"the text after {before!r}" if "\n" in text else f"column {position + 1}"
        return Record(place, BadRowError(f"{where} is not valid Unicode. Save the file as UTF-8."))
    try:
        row = parse_json(text)
    except json.JSONDecodeError as error:
        return Record(place, BadRowError(_explain(error, text)))
    except BadRowError as problem:
        return Record(place, problem)
    if not isinstance(row, dict):
        advice = "Give each row as {...}, with named fields."
        return Record(place, BadRowError(f"expected a JSON object, found {describe(row)}. {advice}"))
    return Record(place, row, len(text))


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [item for item in level if isinstance(item, dict | list)]):
            return False
        level = [item for held in containers for item in (held.values() if isinstance(held, dict) else held)]
    return True


def _explain(error: json.JSONDecodeError, line: str) -> str:
    if not line.startswith("{"):
        return f"{describe(line)} is not a JSON object. {_ONE_A_LINE}"
    if error.pos >= len(line) or error.msg.startswith("Unterminated"):
        return "the JSON is cut off. A row must be whole on one line, with \\n for a line break inside text."
    return f"not valid JSON at column {error.colno} {_cause(error)}"


def _cause(error: json.JSONDecodeError) -> str:
    near = shorten(error.doc[error.pos : error.pos + 100].partition("\n")[0])
    return f"({error.msg.removesuffix(' at')}), from here: {near}"


class _Scanner:
    """Takes one value's text at a time from a file of any size.

    json.load would hold the whole file. ijson refuses the NaN that pandas writes, and has no limit on a row.
    """

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._text = ""
        self._position = 0
        self.line = 1
        self._blanks = BlankLines(name)

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it. Empty at the end of the file."""
        while True:
            found = _NOT_SPACE.search(self._text, self._position)
            spaces = (found.start() if found else len(self._text)) - self._position
            self.advance(spaces)
            # Each look counts as a line, so that empty arrays without end are refused too.
            self._blanks.passed_over(1, spaces, self.line)
            if found or not self._read_more():
                return self._text[self._position : self._position + 1]

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._position, self._position + count)
        self._position += count

    def take_value(self) -> str:
        length = self._measure_value()
        if length > MAX_ROW_CHARACTERS:
            raise self.fault(TOO_LARGE)
        text = self._text[self._position : self._position + length]
        self.advance(length)
        self._blanks.saw_content()
        return text

    def fault(self, problem: str) -> InputError:
        return InputError(f"{Place(self._name, self.line)}: {problem}")

    def _measure_value(self) -> int:
        while True:
            try:
                end = _SYNTAX.raw_decode(self._text, self._position)[1]
                # A number at the edge of what has been read may go on.
                if end + _LONGEST_WORD < len(self._text) or not self._read_more():
                    return end - self._position
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated") or error.pos >= len(self._text)
                if (is_open or error.pos + _LONGEST_WORD >= len(self._text)) and self._read_more():
                    continue
                self.advance(error.pos - self._position)
                raise self.fault(_CUT_OFF if is_open else f"not valid JSON {_cause(error)}") from None
            except RecursionError:
                raise self.fault(TOO_DEEP) from None

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MAX_ROW_CHARACTERS + _LONGEST_WORD:
            raise self.fault(TOO_LARGE)
        # Doubling keeps the time for a large value in proportion to its size.
        if more := self._file.read(max(_CHUNK_CHARACTERS, held)):
            self._text = self._text[self._position :] + more
            self._position = 0
        return bool(more)


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    # json would keep the last value and lose the others.
    row = dict(pairs)
    if len(row) < len(pairs):
        repeated = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise BadRowError("given twice in one object. Keep one.", shorten(repeated))
    return row


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
_SYNTAX = json.JSONDecoder(parse_int=str)  # finds where a value ends, whatever is wrong inside it
