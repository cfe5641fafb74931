"""Which files of a folder, a zip archive or a glob hold the rows to train on."""

import json
import os
import re
from pathlib import Path, PurePosixPath

from megatrain_cli.data.readers.file_kinds import kind_by_name
from megatrain_cli.data.records import SourceError, explaining_read_errors
from megatrain_cli.data.sources.splits import FOR_EVALUATION, for_evaluation, of_split, report_mixed_files, some
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.paths import RECORD, is_output_name

_NOT_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json", re.IGNORECASE)
_MODEL_OR_RUN_FILES = {"config.json", "run.json"}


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
        raise SourceError(
            f"{where} has no split `{chosen}`, but has {some(splits)}. "
            f"Choose one, as in {{path: {where}, split: NAME}}."
        )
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
        if is_output:
            report(Notice(f"Passed over {here}, which holds a model or a run."))
        if is_output or here.resolve() in seen:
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
