"""The model and the data of a recipe. For a run that goes on, they are found as that run began with them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain_cli.checkpoint.reader import open_checkpoint
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.data.sources.hub import pin_commits
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.source.config import ModelSource, locate_model, saved_copy
from megatrain_cli.recipe.earlier_run import EarlierRun, hub_reference
from megatrain_cli.recipe.run_paths import is_named_as_before
from megatrain_cli.recipe.schema import ModelSettings, Recipe
from megatrain_cli.run_files import MODEL


def open_inputs(recipe: Recipe, report: Report) -> tuple[Recipe, ModelSource]:
    """Returns the recipe, with each data set of the hub at one commit and a template that exists, and its model."""
    for text in recipe.provenance.notices:
        report(Notice(text))
    run = recipe.provenance.resumed
    source = locate_model(recipe.model) if run is None else _model_of_run(recipe.model, run, report)
    data, commits = pin_commits(recipe.data, run, report)
    if source.hub_id is not None:
        commits[hub_reference(source.hub_id, recipe.model.revision)] = source.folder.name
    if run is not None and data.chat_template is not None and not data.chat_template.exists():
        data = replace(data, chat_template=_saved_template(data.chat_template, run, report))
    return replace(recipe, data=data, provenance=replace(recipe.provenance, commits=commits)), source


def _model_of_run(settings: ModelSettings, run: EarlierRun, report: Report) -> ModelSource:
    commit = run.commits.get(hub_reference(settings.path, settings.revision))
    try:
        source = locate_model(replace(settings, revision=commit or settings.revision))
    except InputError:
        if Path(settings.path).is_absolute() and Path(settings.path, "config.json").exists():
            raise
        copy = _sound_copy(run) if is_named_as_before(settings.path, run.paths("model.path")) else None
        if copy is not None:
            report(Notice(f"{settings.path} cannot be found, so its config and tokenizer are read from {copy}."))
            return saved_copy(settings, copy, run.record["identity"]["config"])
        if commit is None:
            raise
        return locate_model(settings)  # the commit may have been squashed away. Contents are compared in any case
    if commit is not None:
        report(Notice(f"Reading {settings.path} at commit {commit[:7]}, as the run began with it."))
    return source


def _saved_template(template: Path, run: EarlierRun, report: Report) -> Path:
    if (copy := _sound_copy(run)) is None:
        return template
    report(Notice(f"{template} cannot be found, so the chat template is read from {copy}."))
    return copy / "chat_template.jinja"


def _sound_copy(run: EarlierRun) -> Path | None:
    for folder in run.copies_of_the_model():
        if folder.name == MODEL:
            return folder
        with suppress(DamagedError):  # `read_resume_state` names it
            return open_checkpoint(folder).folder
    return None
