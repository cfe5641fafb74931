"""Where a recipe's paths lead once its run exists: the run may have moved, hide an input, or outlive its model."""

import os
import re
from pathlib import Path
from typing import Any

from megatrain_cli.recipe.earlier_run import EarlierRun, read_earlier_run
from megatrain_cli.recipe.paths import HUB_ID, absolute, expand_glob, find_data, find_file, find_model, places_of
from megatrain_cli.recipe.references import escape
from megatrain_cli.recipe.sources import locate_sources
from megatrain_cli.recipe.tree import Node

LOCATED_AGAIN = ("model.path", "data.path", "data.eval_path", "data.chat_template")


def folder_of(recipe_file: Path) -> Path:
    return (recipe_file.resolve() if recipe_file.is_symlink() else absolute(recipe_file)).parent


def follow_the_run(root: Node, recipe_file: Path) -> str | None:
    """Point the recipe of a copied or moved run at the folder where it lies. Returns the folder that it named.

    An output.dir that the run never wrote is the user's own edit, and stays.
    """
    output = root.value.get("output") if isinstance(root.value, dict) else None
    named = output.value.get("dir") if output is not None and isinstance(output.value, dict) else None
    if named is None or not isinstance(former := named.value, str):
        return None
    folder = folder_of(recipe_file)
    run = read_earlier_run(folder)
    if run is None or former not in run.folders or os.path.realpath(former) == os.path.realpath(folder):
        return None
    _move_paths(root, Path(former), Path(escape(str(folder))))
    return former


def _move_paths(node: Node, former: Path, present: Path) -> None:
    if isinstance(node.value, dict | list):
        for item in node.value.values() if isinstance(node.value, dict) else node.value:
            _move_paths(item, former, present)
    elif node.value is not None and node.value.startswith("/"):
        node.value = str(_moved(Path(node.value), former, present))


def _moved(path: Path, former: Path, present: Path) -> Path:
    """An input inside the run folder has gone along with it. One outside may have too, if a whole project moved."""
    if path.is_relative_to(former):
        moved = present / path.relative_to(former)
        return moved if path == former or _exists(moved) or not _exists(path) else path
    if _exists(path):
        return path
    parents = zip(former.parents, present.parents, strict=False)
    places = (now / path.relative_to(before) for before, now in parents if path.is_relative_to(before))
    return next(filter(_exists, places), path)


def _exists(path: Path) -> bool:
    """`path` may also be a glob, or a reward's file.py:function."""
    file = re.sub(r"(?<=\.py):\w+$", "", str(path))
    return os.path.lexists(file) or bool(expand_glob(path))


def locate_again(key: str, value: Any, recipe_folder: Path, run: EarlierRun, *, resuming: bool) -> Any:
    """Locate one of `LOCATED_AGAIN` as the run's last start did."""
    recorded = run.paths(key)
    may_be_gone = resuming and bool(run.copies_of_the_model())
    if key == "model.path":
        if hidden := _hidden_by_the_run(value, recipe_folder, run, recorded):
            return str(hidden)
        gone = _gone(value, recipe_folder, recorded) if may_be_gone else None
        if gone is not None and (escape(str(gone)) in recorded or not HUB_ID.fullmatch(value)):
            return str(gone)
        return find_model(value, recipe_folder)
    if key == "data.chat_template":
        gone = _gone(value, recipe_folder, recorded) if may_be_gone and recorded else None
        return gone or find_file(value, recipe_folder)
    return locate_sources(
        value, lambda text: _hidden_by_the_run(text, recipe_folder, run, recorded) or find_data(text, recipe_folder)
    )


def is_named_as_before(path: str, recorded: list[str]) -> bool:
    """Whether a path that leads nowhere is the run's own input, rather than a slip in the name of another."""
    return not recorded or escape(Path(path).name) in [Path(before).name for before in recorded]


def _gone(text: str, recipe_folder: Path, recorded: list[str]) -> Path | None:
    places = places_of(text, recipe_folder)
    if any(place.exists() for place in places) or not is_named_as_before(text, recorded):
        return None
    return next((place for place in places if escape(str(place)) in recorded), places[0])


def _hidden_by_the_run(text: str, recipe_folder: Path, run: EarlierRun, recorded: list[str]) -> Path | str | None:
    """What the text meant before the run made a folder of that name, as with `model.path=gpt2 output.dir=gpt2/a`."""
    places = places_of(text, recipe_folder)
    if not places[0].exists() or escape(str(places[0])) in recorded:
        return None
    nearest = places[0].resolve()
    run_folder = run.folder.resolve()
    if not (nearest.is_relative_to(run_folder) or run_folder.is_relative_to(nearest)):
        return None
    meanings: list[Path | str] = [*places[1:], text]
    return next((meaning for meaning in meanings if escape(str(meaning)) in recorded), None)
