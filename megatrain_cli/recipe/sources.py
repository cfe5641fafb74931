"""What `data.path` and `data.columns` accept."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from megatrain_cli.recipe.paths import find_data
from megatrain_cli.recipe.rules import TEXT, BadValueError, Rule
from megatrain_cli.recipe.tree import Node

RowFormat = Literal["messages", "sharegpt", "alpaca", "prompt_completion", "text", "tokens", "preference", "prompt"]
Format = Literal["auto", RowFormat]

COLUMN_NAMES = (
    *("messages", "conversations", "system", "tools"),
    *("instruction", "input", "output", "history"),
    *("prompt", "completion", "text"),
    *("input_ids", "labels", "attention_mask"),
    *("chosen", "rejected", "answer", "kto_tag"),
)

_ONE_SOURCE = "a file, folder, glob or hub id"


@dataclass(frozen=True)
class DataSource:
    """One entry of `data.path`. Where `format` or `columns` is None, that of the `data` section holds."""

    path: Path | str  # once located: an absolute file, folder or glob, or else a hub id
    name: str | None = None
    revision: str | None = None
    split: str | None = None
    format: Format | None = None
    columns: dict[str, str] | None = None


# A lone file, folder or glob with no options is just its path.
DataPath = Path | tuple[DataSource, ...]

_SOURCE_KEYS = tuple(field.name for field in dataclasses.fields(DataSource))


def as_sources(path: DataPath) -> tuple[DataSource, ...]:
    return (DataSource(path),) if isinstance(path, Path) else path


def _read_sources(node: Node) -> tuple[DataSource, ...] | None:
    if isinstance(node.value, list):
        return tuple(_read_source(item, f".{index}") for index, item in enumerate(node.value)) or None
    return (_read_source(node, ""),)


def _read_source(node: Node, where: str) -> DataSource:
    if not isinstance(node.value, dict):
        return DataSource(_require_text(node, where, _ONE_SOURCE))
    _check_names(node.value, _SOURCE_KEYS, where)
    given = {key: item for key, item in node.value.items() if item.value is not None}
    return DataSource(
        path=_require_text(given.get("path", Node(None, node.place)), f"{where}.path", _ONE_SOURCE),
        name=_require_text(given["name"], f"{where}.name") if "name" in given else None,
        revision=_require_text(given["revision"], f"{where}.revision") if "revision" in given else None,
        split=_require_text(given["split"], f"{where}.split") if "split" in given else None,
        format=_read_format(given["format"], f"{where}.format") if "format" in given else None,
        columns=_read_columns(given["columns"], f"{where}.columns") if "columns" in given else None,
    )


def _read_format(node: Node, where: str) -> Format:
    formats: tuple[Format, ...] = get_args(Format)
    if found := next((name for name in formats if name == node.value), None):
        return found
    raise BadValueError(where, node, f"one of {', '.join(formats)}")


def _read_columns(node: Node, where: str = "") -> dict[str, str]:
    if node.value is None:  # what is left when its entries are commented out
        return {}
    if not isinstance(node.value, dict):
        raise BadValueError(where, node, COLUMNS.expected)
    _check_names(node.value, COLUMN_NAMES, where)
    return {ours: _require_text(item, f"{where}.{ours}", "a column's name") for ours, item in node.value.items()}


def _check_names(entries: dict[str, Node], known: tuple[str, ...], where: str) -> None:
    for name, item in entries.items():
        if name not in known:
            raise BadValueError(where, Node(name, item.place), f"a mapping whose keys are among {', '.join(known)}")


def _require_text(node: Node, where: str, expected: str = "text") -> str:
    text: str | None = TEXT.read(node)
    if text is None:
        raise BadValueError(where, node, expected)
    return text


def _locate(sources: tuple[DataSource, ...], recipe_folder: Path) -> DataPath:
    return locate_sources(sources, lambda text: find_data(text, recipe_folder))


def locate_sources(sources: tuple[DataSource, ...], find: Callable[[str], Path | str]) -> DataPath:
    found = tuple(dataclasses.replace(source, path=find(str(source.path))) for source in sources)
    first = found[0].path
    return first if isinstance(first, Path) and found == as_sources(first) else found


def _write(path: DataPath) -> Any:
    entries = []
    for source in as_sources(path):
        given = {key: value for key, value in dataclasses.asdict(source).items() if value is not None}
        entries.append(given | {"path": str(source.path)} if len(given) > 1 else str(source.path))
    return entries[0] if len(entries) == 1 else entries


COLUMNS = Rule("a mapping of our names to the data's, such as {prompt: question}", _read_columns)
DATA_PATH = Rule(f"{_ONE_SOURCE}, or a list of them", _read_sources, _write, _locate)

Suspicion = Literal[
    "empty_answers",
    "empty_prompts",
    "json_text",
    "mixed_files",
    "multiline_cells",
    "repeated_prompts",
    "unread_columns",
]
SUSPICIONS: tuple[Suspicion, ...] = get_args(Suspicion)


def _read_suspicions(node: Node) -> tuple[Suspicion, ...] | None:
    if node.value is None:  # what is left when its entries are commented out
        return ()
    names = [item.value for item in (node.value if isinstance(node.value, list) else [node])]
    if any(name not in SUSPICIONS for name in names):
        return None
    return tuple(name for name in SUSPICIONS if name in names)


ALLOWED = Rule(f"{', '.join(SUSPICIONS)} or a list of them", _read_suspicions, list)
