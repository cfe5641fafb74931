"""Finds the model and the data of a recipe as its run began with them, and sees that a resume will find them."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.checkpoint.tensors import DamagedError
from megatrain_cli.data.history import SavedData
from megatrain_cli.data.load import Data, load_data
from megatrain_cli.data.row_kind import with_row_kind
from megatrain_cli.data.sources.hub import pin_commits
from megatrain_cli.data.sources.resolve import local_files
from megatrain_cli.data.tokenizer.load import has_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.config_settings import reach_of
from megatrain_cli.models.source.config import ModelSource, locate_model, saved_copy
from megatrain_cli.models.source.location import Location, find_folder
from megatrain_cli.models.source.tied_head import TIED, stores_a_head
from megatrain_cli.models.source.vocabulary import vocab_size_of
from megatrain_cli.recipe.earlier_run import EarlierRun, hub_reference
from megatrain_cli.recipe.paths import CHATML
from megatrain_cli.recipe.run_paths import is_named_as_before
from megatrain_cli.recipe.schema import ModelSettings, Recipe
from megatrain_cli.recipe.sources import as_sources
from megatrain_cli.run_files import MODEL, is_output_name, list_checkpoints
from megatrain_cli.setup.added_tokens import with_chat_tokens
from megatrain_cli.setup.stored_head import head_differs_from_embedding


def open_inputs(recipe: Recipe, report: Report, *, training: bool = False) -> tuple[Recipe, ModelSource]:
    """Returns the recipe, with each data set of the hub at one commit and a template that exists, and its model.

    The model has the recipe's template and added tokens, and objective.rows is settled.
    Weights are read only for `training`, and only where the config leaves in doubt whether the head is tied.
    """
    for text in recipe.provenance.notices:
        report(Notice(text))
    run = recipe.provenance.resumed
    if run is None:
        source = locate_model(recipe.model, is_untied=head_differs_from_embedding if training else stores_a_head)
    else:
        source = _model_of_run(recipe.model, run, report)
    data, commits = pin_commits(recipe.data, run, report)
    named = source.adapter or source
    if named.hub_id is not None:
        commits[hub_reference(named.hub_id, recipe.model.revision)] = named.folder.name
    template, lender = _find_template(data.chat_template, source.with_code, run, report)
    if isinstance(template, str) and lender is not None:
        commits[hub_reference(template, None)] = lender.name
    data = replace(data, chat_template=template)
    recipe = replace(recipe, data=data, provenance=replace(recipe.provenance, commits=commits))
    recipe = with_row_kind(recipe, report)
    return recipe, with_chat_tokens(source, recipe, lender, report)


def _model_of_run(settings: ModelSettings, run: EarlierRun, report: Report) -> ModelSource:
    def was_untied(_: Location) -> bool:
        return run.record["identity"].get("config", {}).get(TIED) is False

    commit = run.commits.get(hub_reference(settings.path, settings.revision))
    try:
        source = locate_model(replace(settings, revision=commit or settings.revision), is_untied=was_untied)
    except InputError as error:
        if Path(settings.path).is_absolute() and Path(settings.path, "config.json").exists():
            raise
        if run.record["identity"].get("lora.rank") and "adapter" in (run.record.get("source") or {}):
            fix = "Put it back, or give its new place as model.path."
            text = f"The run in {run.folder} began from an adapter, and needs it and its base to go on. {fix}"
            raise InputError(str(error) if Path(settings.path).exists() else text) from error
        copy = _sound_copy(run) if is_named_as_before(settings.path, run.paths("model.path")) else None
        if copy is not None:
            report(Notice(f"{settings.path} cannot be found, so its config and tokenizer are read from {copy}."))
            return saved_copy(settings, copy, run.record["identity"]["config"])
        if commit is None:
            raise
        # The commit may have been squashed away. Contents are compared in any case.
        return locate_model(settings, is_untied=was_untied)
    if commit is not None:
        report(Notice(f"Reading {settings.path} at commit {commit[:7]}, as the run began with it."))
    return source


def _find_template(
    given: Path | str | None, with_code: bool, run: EarlierRun | None, report: Report
) -> tuple[Path | str | None, Path | None]:
    """data.chat_template, or the run's copy of one that is gone, and the folder of any model that has its tokens."""
    if given is None or given == CHATML:
        return given, None
    if isinstance(given, Path):
        if given.exists() or run is None or (copy := _sound_copy(run)) is None:
            return given, given if given.is_dir() else None
    else:
        commit = run.commits.get(hub_reference(given, None)) if run else None
        try:
            return given, find_folder(given, commit, with_code)[0]
        except InputError as error:
            if run is None or commit is None or (copy := _sound_copy(run)) is None:
                raise InputError(f"data.chat_template: {error}") from error
    report(Notice(f"{given} cannot be found, so the chat template is read from {copy}."))
    return copy / "chat_template.jinja", copy if has_tokenizer(copy) else None


def _sound_copy(run: EarlierRun) -> Path | None:
    for folder in run.copies_of_the_model():
        if folder.name == MODEL:
            return folder
        with suppress(DamagedError):  # `read_resume_state` names it
            return open_checkpoint(folder).folder
    return None


def load_data_by_config(recipe: Recipe, source: ModelSource, report: Report, saved: SavedData | None = None) -> Data:
    """The data, for a command that does not build the model."""
    if not (vocab_size := vocab_size_of(source.config)):
        raise InputError(f"{source.folder / 'config.json'} has no vocab_size. Give a causal language model.")
    return load_data(recipe, source.tokenizer_folder, vocab_size, report, reach_of(source.config), saved)


def saved_data_of(recipe: Recipe) -> SavedData | None:
    """What the run in output.dir has saved of its data, if an amendment makes that matter to what is held out."""
    run = recipe.provenance.resumed
    for folder in list_checkpoints(run.folder) if run and run.record.get("amendments") else []:
        with suppress(DamagedError):
            checkpoint = open_checkpoint(folder)
            return SavedData.of(checkpoint.training or {}, checkpoint.files, may_change=True)
    return None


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
