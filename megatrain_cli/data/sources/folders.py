"""Which files of a folder, a zip archive or a glob hold the rows to train on, going by the splits in their names."""

import json
import os
import re
from collections.abc import Hashable, Iterator
from pathlib import Path, PurePosixPath

import xxhash

from megatrain_cli.data.readers.file_kinds import kind_by_name, without_compression
from megatrain_cli.data.records import SourceError, SuspectData, explaining_read_errors
from megatrain_cli.events import Notice, Report
from megatrain_cli.quantities import some
from megatrain_cli.run_files import KEPT_RECORD, RECORD, is_output_name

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
_ROWS_COMPARED = 10
_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_MODEL_OR_RUN_FILES = {"config.json", RECORD}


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


def files_in_folder(folder: Path, split: str | None, report: Report) -> list[Path]:
    if (folder / "dataset_dict.json").is_file():
        splits = _listed(folder / "dataset_dict.json", "splits")
        return files_in_folder(folder / choose_split(splits, split, str(folder), report), None, report)
    if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
        if split not in (None, "train", FOR_EVALUATION, folder.name):
            raise SourceError(f"{folder} holds a single split. Remove `split`.")
        # `save_to_disk` lists its shards. Other Arrow files beside them are caches of the same rows.
        return [folder / name for name in _listed(folder / "state.json", "_data_files")]
    return [folder / name for name in choose_files(_list_files(folder, report), split, str(folder), report)]


def choose_split(splits: list[str], split: str | None, where: str, report: Report) -> str:
    chosen = split or "train"
    if split == FOR_EVALUATION:
        fitting = for_evaluation(splits) or splits
        chosen = fitting[0] if len(fitting) == 1 else "validation"
    if chosen not in splits:
        advice = f"Choose one, as in {{path: {where}, split: NAME}}."
        raise SourceError(f"{where} has no split `{chosen}`, but has {some(splits)}. {advice}")
    if len(splits) > 1:
        report(Notice(f"Reading the `{chosen}` split of {where}, which has {some(splits)}."))
    return chosen


def choose_files(names: list[str], split: str | None, where: str, report: Report) -> list[str]:
    """Those of a folder's or an archive's files that hold the split's rows. `names` are relative paths."""
    visible = sorted(name for name in names if not _is_hidden(name) and not _NOT_DATA.fullmatch(Path(name).name))
    data = [name for name in visible if kind_by_name(name)]
    # Beside files of rows, plain text is somebody's notes.
    data = [name for name in data if kind_by_name(name) != "text"] or data
    if not data:
        held = f", only {some(visible)}" if visible else ""
        raise SourceError(
            f"{where} holds no JSON, CSV, TSV, Parquet, Arrow or text file{held}. Files are known by their suffix."
        )
    chosen = of_split(data, split, where)
    if others := sorted(set(visible) - set(chosen)):
        report(Notice(f"Passed over in {where}: {some(others)}.", warning=split in (None, FOR_EVALUATION)))
    report_mixed_files(chosen, where, report)
    return chosen


def files_of_glob(pattern: Path, matches: list[Path], split: str | None, report: Report) -> list[Path]:
    """The matches that are named for `split`. Without one, all: they are the user's own choice."""
    folder = next(parent for parent in pattern.parents if not re.search(r"[*?\[]", str(parent)))
    names = [str(match.relative_to(folder)) for match in matches]
    chosen = names if split in (None, FOR_EVALUATION) else of_split(names, split, str(pattern))
    if others := sorted(set(names) - set(chosen)):
        report(Notice(f"Passed over in {pattern}: {some(others)}."))
    if split != FOR_EVALUATION:
        report_mixed_files(chosen, str(pattern), report, str(pattern.relative_to(folder)))
    return [folder / name for name in chosen]


def _list_files(folder: Path, report: Report) -> list[str]:
    def refuse(error: OSError) -> None:
        raise SourceError(f"{error.filename} cannot be read: {error.strerror}.") from error

    names = []
    seen = set()
    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        here = Path(parent)
        is_output = here != folder and not _MODEL_OR_RUN_FILES.isdisjoint(files)
        if is_output and KEPT_RECORD not in files:
            report(Notice(f"Passed over {here}, which holds a model or a run."))
        if is_output or here.resolve() in seen or KEPT_RECORD in files:
            folders.clear()
            continue
        seen.add(here.resolve())
        # A run may lie beside its data.
        outputs = set(filter(is_output_name, [*folders, *files])) if RECORD in files else set()
        folders[:] = sorted(name for name in folders if not _is_hidden(name) and name not in outputs)
        names += [str(here.relative_to(folder) / name) for name in files if name not in outputs]
    return names


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in PurePosixPath(name).parts)


def _listed(index: Path, key: str) -> list[str]:
    """The names under `key` in one of the indexes that `save_to_disk` writes."""
    try:
        with explaining_read_errors(index):
            return [item if isinstance(item, str) else item["filename"] for item in json.loads(index.read_bytes())[key]]
    except (ValueError, LookupError, TypeError) as error:
        raise SourceError(f"{index} is not as `save_to_disk` writes it. Save the set again.") from error
