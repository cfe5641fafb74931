"""Which split a file belongs to, as far as its name tells."""

import os
import re
from pathlib import PurePosixPath

from megatrain_cli.data.readers.compression import COMPRESSED_SUFFIXES
from megatrain_cli.data.readers.file_kinds import kind_by_name
from megatrain_cli.data.row_errors import SuspectData
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report

# The split of an entry of data.eval_path that names none. No recipe can hold this text.
FOR_EVALUATION = "\0evaluation"
CHOOSE_FILES = "Give the files to read as a list, or as a glob that matches no others."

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


def of_split(names: list[str], split: str | None, where: str) -> list[str]:
    """`names` are relative paths. Rows that were set aside for testing are never trained by default."""
    if split == FOR_EVALUATION:
        return for_evaluation(names) or names
    # A folder that holds all the files, as in an archive of `test-run/`, says nothing about any one of them.
    shared = "" if split else _shared_folder(names)
    train = _named(names, _TRAIN, shared)
    held_out = _named(names, _HELD_OUT, shared)
    if split not in (None, "train"):
        if chosen := _named(names, _SPLIT_WORDS.get(split, re.escape(split))):
            return [name for name in chosen if name not in train] or chosen
        raise InputError(f"data.path: no file of {where} is named for the split `{split}`. It holds {some(names)}.")
    if not held_out or (split is None and len(names) == 1):
        return train if split and train else names
    if train and set(train).isdisjoint(held_out) and (split or len(train) + len(held_out) == len(names)):
        return train
    raise InputError(
        f"data.path: {where} holds {some(held_out)}, which by name is not for training, and it is not clear which "
        "files are. Give a glob or a list of the files to read, or choose with {path: ..., split: NAME}."
    )


def for_evaluation(names: list[str]) -> list[str]:
    """Those named for validation, or else for testing."""
    shared = _shared_folder(names)
    train = _named(names, _TRAIN, shared)
    kinds = (_named(names, words, shared) for words in _SPLIT_WORDS.values())
    return next(filter(None, ([name for name in named if name not in train] for named in kinds)), [])


def doubt_mixing(names: list[str], where: str, report: Report, *, is_glob: bool = False) -> None:
    """Reports files that are read together, though their names suggest that they are alternatives."""

    def doubt(files: list[str], why: str) -> None:
        report(SuspectData(f"{where} holds {some(files)}, {why}.", kind="mixed_files", advice=CHOOSE_FILES))

    shared = _shared_folder(names)
    held_out = _named(names, _HELD_OUT, shared)
    train = _named(names, _TRAIN, shared)
    if held_out and len(held_out) < len(names):
        doubt(held_out, "which by name is not for training")
    by_stem: dict[str, list[str]] = {}
    for name in names:
        by_stem.setdefault(_FORMAT_MARKS.sub("", _stem(name)), []).append(name)
    in_several_formats = (alike for alike in by_stem.values() if len(set(map(format_suffixes, alike))) > 1)
    if copies := [name for alike in in_several_formats for name in alike]:
        doubt(copies, "which by name hold the same rows")
    variants = {_training_set(name, shared): name for name in reversed(train)}
    # A glob that spells out `train` has chosen its sets.
    if len(variants) > 1 and not (is_glob and _named([where.removeprefix(_before_pattern(where))], _TRAIN)):
        doubt(sorted(variants.values()), "which by name are different training sets")


def _before_pattern(glob: str) -> str:
    """The folders above the first part of a glob that holds a wildcard."""
    return re.split(r"[*?\[]", glob)[0].rpartition("/")[0]


def _training_set(name: str, shared: str) -> str:
    """A file's path as far as the part that names it for training. The files of a folder `train` are one set."""
    parts = PurePosixPath(_stem(name).removeprefix(shared)).parts
    last = next((index for index, part in enumerate(parts) if _named([part], _TRAIN)), len(parts))
    return _SHARD_NUMBER.sub("", "/".join(parts[: last + 1]))


def format_suffixes(name: str) -> str:
    return name.removeprefix(_stem(name))


def some(names: list[str]) -> str:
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
    path = PurePosixPath(name)
    path = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    # The suffix of `rows.001` is no kind of file.
    return str(path.with_suffix("") if kind_by_name(name) else path)
