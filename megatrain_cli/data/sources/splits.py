"""Which split a file belongs to, as far as its name tells, and which files seem to be alternatives."""

import os
import re
from collections.abc import Hashable, Iterator
from pathlib import PurePosixPath

import xxhash

from megatrain_cli.data.readers.file_kinds import kind_by_name, without_compression
from megatrain_cli.data.records import SourceError
from megatrain_cli.data.row_errors import SuspectData
from megatrain_cli.events import Report

# The split of an entry of data.eval_path that names none. No recipe can hold this text.
FOR_EVALUATION = "\0evaluation"
_CHOOSE_FILES = "Give the files to read as a list, or as a glob that matches no others."

_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "tests?|testing|evals?|evaluation",
    "holdout": "h[oe]ld[-_ ]?out",
}
_TRAIN = _SPLIT_WORDS["train"]
_HELD_OUT = "|".join(words for split, words in _SPLIT_WORDS.items() if split != "train")
_SHARD_NUMBER = re.compile(r"[-_. ]*(\d+-of-\d+(-[0-9a-f]+)?|\d+)")
# What a copy in another format may add to a name: a folder for the format, or the number of a shard.
_FORMAT_MARKS = re.compile(r"(?<![^/])(jsonl?|csv|tsv|parquet|arrow)/|-\d+-of-\d+(-[0-9a-f]+)?$", re.IGNORECASE)
_NAMES_SHOWN = 5
_ROWS_COMPARED = 10


def of_split(names: list[str], split: str | None, where: str) -> list[str]:
    """Those of these relative paths that belong to the split. Test rows are never trained by default."""
    if split == FOR_EVALUATION:
        return for_evaluation(names) or names
    # A folder that holds all the files, as in an archive of `test-run/`, says nothing about any one of them.
    shared = "" if split else _shared_folder(names)
    train = _named(names, _TRAIN, shared)
    held_out = _named(names, _HELD_OUT, shared)
    if split not in (None, "train"):
        if chosen := _named(names, _SPLIT_WORDS.get(split, re.escape(split))):
            return [name for name in chosen if name not in train] or chosen
        raise SourceError(f"no file of {where} is named for the split `{split}`. It holds {some(names)}.")
    if not held_out or (split is None and len(names) == 1):
        return train if split and train else names
    if train and set(train).isdisjoint(held_out) and (split or len(train) + len(held_out) == len(names)):
        return train
    raise SourceError(
        f"{where} holds {some(held_out)}, which by name is not for training, and it is not clear which "
        "files are. Give a glob or a list of the files to read, or choose with {path: ..., split: NAME}."
    )


def for_evaluation(names: list[str]) -> list[str]:
    """Those named for validation, or else for testing."""
    shared = _shared_folder(names)
    train = _named(names, _TRAIN, shared)
    kinds = (_named(names, words, shared) for words in _SPLIT_WORDS.values())
    return next(filter(None, ([name for name in named if name not in train] for named in kinds)), [])


def report_mixed_files(names: list[str], where: str, report: Report, glob: str = "") -> None:
    """Reports files that are read together, though their names, which `glob` matched, suggest alternatives."""

    def suspect(files: list[str], why: str) -> None:
        report(SuspectData(f"{where} holds {some(files)}, {why}.", kind="mixed_files", advice=_CHOOSE_FILES))

    shared = _shared_folder(names)
    held_out = _named(names, _HELD_OUT, shared)
    train = _named(names, _TRAIN, shared)
    if held_out and len(held_out) < len(names):
        suspect(held_out, "which by name is not for training")
    by_stem: dict[str, list[str]] = {}
    for name in names:
        by_stem.setdefault(_FORMAT_MARKS.sub("", _stem(name)), []).append(name)
    in_several_formats = (alike for alike in by_stem.values() if len(set(map(_suffixes, alike))) > 1)
    if copies := [name for alike in in_several_formats for name in alike]:
        suspect(copies, "which by name hold the same rows")
    variants = {_training_set(name, shared): name for name in reversed(train)}
    # A glob that spells out `train` has chosen its sets.
    if len(variants) > 1 and not _named([glob], _TRAIN):
        suspect(sorted(variants.values()), "which by name are different training sets")


class FileOpenings:
    """Finds one data set in two kinds of file, under names that do not tell, by the tokens of their first rows."""

    def __init__(self) -> None:
        self._hashes: dict[tuple[Hashable, str], list[int]] = {}

    def note(self, source: Hashable, file: str, input_ids: bytes) -> None:
        """Takes a row. Only the files of one `source` are compared, since a list of entries is the user's choice."""
        hashes = self._hashes.setdefault((source, file), [])
        if len(hashes) < _ROWS_COMPARED:
            hashes.append(xxhash.xxh3_64_intdigest(input_ids))

    def copies(self) -> Iterator[SuspectData]:
        alike: dict[Hashable, list[str]] = {}
        for (source, file), hashes in self._hashes.items():
            alike.setdefault((source, *hashes), []).append(file)
        for files in alike.values():
            if len(set(map(_suffixes, files))) > 1:
                text = f"These files open with the same rows, so they seem to be copies of one set: {some(files)}."
                yield SuspectData(text, kind="mixed_files", advice=_CHOOSE_FILES)


def _training_set(name: str, shared: str) -> str:
    """A file's path as far as the part that names it for training. The files of a folder `train` are one set."""
    parts = PurePosixPath(_stem(name).removeprefix(shared)).parts
    last = next((index for index, part in enumerate(parts) if _named([part], _TRAIN)), len(parts))
    return _SHARD_NUMBER.sub("", "/".join(parts[: last + 1]))


def _suffixes(name: str) -> str:
    return name.removeprefix(_stem(name))


def some(names: list[str]) -> str:
    """The first few names, for a message."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _named(names: list[str], words: str, shared: str = "") -> list[str]:
    # A word ends where the letters do, or at a capital, as in `testData`.
    edge = r"(?<=[a-z])(?=[A-Z])"
    pattern = re.compile(rf"((?<![a-zA-Z])|{edge})(?i:({words})(data)?(set|split)?)((?![a-zA-Z])|{edge})")
    return [name for name in names if pattern.search(name.removeprefix(shared))]


def _shared_folder(names: list[str]) -> str:
    return os.path.commonpath([PurePosixPath(name).parent for name in names])


def _stem(name: str) -> str:
    path = without_compression(name)
    # The suffix of `rows.001` is no kind of file.
    return str(path.with_suffix("") if kind_by_name(name) else path)
