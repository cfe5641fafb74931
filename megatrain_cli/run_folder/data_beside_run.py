"""Refuses a start whose own files would hide some of its data from the resume."""

from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.sources.resolve import local_files
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.recipe.sources import as_sources
from megatrain_cli.run_files import is_output_name


def check_data_stays_visible(recipe: Recipe) -> None:
    data = recipe.data
    run = recipe.output.dir.resolve()
    for entry in as_sources(data.path):
        _check(entry.path, local_files(replace(data, path=(entry,), eval_path=None)), run)
    for entry in as_sources(data.eval_path or ()):
        _check(entry.path, local_files(replace(data, path=(), eval_path=(entry,))), run)


def _check(given: Path | str, files: list[Path], run: Path) -> None:
    places = {file: file.parent.resolve() / file.name for file in files}
    inside = {file: place.relative_to(run) for file, place in places.items() if place.is_relative_to(run)}
    if not inside:
        return
    if Path(given).is_dir() and not Path(given).resolve().is_relative_to(run):
        hidden = list(inside)  # a subfolder that holds a run is passed over whole
    else:
        hidden = [file for file, place in inside.items() if is_output_name(place.parts[0])]
        if len(hidden) == len(files) and Path(given).resolve() != run:
            return  # they are asked for by name
    if hidden:
        raise InputError(
            f"output.dir: once {run} holds a run, {hidden[0]} would be passed over as part of that run, and a resume "
            f"would find other data in {given}. Choose another output.dir."
        )
