"""A file and its overrides become a Recipe, or one error that lists every mistake."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.recipe import defaults
from megatrain_cli.recipe.foreign.detect import trainer_of
from megatrain_cli.recipe.paths import bundled_recipes
from megatrain_cli.recipe.run_paths import PathFinder, folder_of, follow_the_run
from megatrain_cli.recipe.schema import SECTIONS, GenerationSettings, Provenance, Recipe
from megatrain_cli.recipe.syntax import (
    Place,
    Quoted,
    RawRecipe,
    apply_override,
    as_typed,
    escape,
    key_path,
    read_file,
    shorten,
)
from megatrain_cli.recipe.validate import conflicts, known_settings, read_values

_GENERATION_KEYS = (
    *("model.base", "model.revision", "model.init", "model.overrides", "model.attention", "model.trust_remote_code"),
    *("resources.device", "resources.device_memory", "resources.device_reserve", "resources.host_memory"),
    *("resources.disk_dir", "resources.micro_batch_tokens", "resources.compile", "train.precision"),
)
_EVALUATION_KEYS = (
    *_GENERATION_KEYS,
    *("data.format", "data.columns", "data.ignore_columns", "data.allow", "data.quoted_cells"),
    *("data.text_rows", "data.prompt_style", "data.chat_template", "data.template_arguments", "data.template_date"),
    *("data.train_on", "data.max_length", "data.too_long", "data.bad_rows", "data.packing"),
    *("objective.teacher", "objective.teacher_base", "objective.teacher_revision", "objective.teacher_overrides"),
)


def load_recipe(recipe: str, overrides: Sequence[str], *, restart: bool = False) -> Recipe:
    """Read a recipe, which is a file or a bundled name. Each override is `key=value`.

    Where output.dir holds a run, the recipe takes that run's defaults, unless `restart` is to discard it.
    """
    file = _find_recipe(recipe)
    raw = read_file(file, recipe)
    if trainer := trainer_of(raw.sections):
        raise InputError(
            f"{recipe} is a config of {trainer}, and not a recipe. Translate it, and train the result:\n"
            f"  megatrain init --from {shlex.quote(recipe)} --output recipe.yaml"
        )
    former_folder = follow_the_run(raw, file)
    for override in overrides:
        apply_override(raw, override)
    written = known_settings(raw)
    given = {"output.dir": escape(f"runs/{file.stem}")} | written
    resumed = None if restart else defaults.run_to_resume(given)
    default_values = defaults.defaults_for(given, resumed)
    # Also one that is to be discarded, or that never got through a step.
    run = resumed or defaults.run_in_output_dir(default_values, given)
    finder = PathFinder(file.parent, run, resuming=resumed is not None)
    values = read_values(raw, defaults.settings_under(default_values, given), finder)
    for name, text in conflicts(values):
        raw.add_mistake(key_path(name), text)
    raw.raise_mistakes("the recipe")

    run_folder = values["output.dir"]
    notices = []
    if resumed is not None and (notice := defaults.describe_kept(resumed, given)):
        notices.append(notice)
    if values["lora.rank"] is not None and values["optimizer.state"] != "full":
        notices.append(f"optimizer.state={values['optimizer.state']} does not apply to LoRA, whose state is fp32.")
        values["optimizer.state"] = "full"
    if former_folder is not None and run_folder == folder_of(file):
        is_typed = any(override.startswith("output.dir=") for override in overrides)
        # Without that record, an output.dir that the user edited looks the same as a move.
        if restart and not is_typed and run is not None and "folders" not in run.record:
            raise InputError(
                f"{recipe} names {former_folder} as output.dir, but lies in the run {run_folder}. So that --restart "
                "discards the right one, add output.dir=... to the command."
            )
        notices.append(f"The run was copied or moved from {former_folder}, and goes on in {run_folder}.")
    folders = dict.fromkeys([*(run.folders if run else []), escape(str(run_folder))])
    provenance = Provenance(tuple(written), default_values, tuple(folders), resumed, tuple(notices))
    return Recipe(**{section: _build(section, values) for section in SECTIONS}, provenance=provenance)


def load_generation(model: str, overrides: Sequence[str]) -> GenerationSettings:
    """Read the settings of `megatrain generate`. `model` is what model.path would be, with no references."""
    fix = f"It takes {', '.join(_GENERATION_KEYS)}; `megatrain generate --help` lists its options."
    values = _read_overrides(overrides, _GENERATION_KEYS, f"is not a setting of generate. {fix}", model)
    return GenerationSettings(
        model=_build("model", values), resources=_build("resources", values), precision=values["train.precision"]
    )


def load_evaluation(model: str, data: str, overrides: Sequence[str]) -> Recipe:
    """Read the settings of `megatrain eval`, as a recipe that has only data.eval_path, and writes nothing."""
    refusal = f"is not a setting of eval. It takes {', '.join(_EVALUATION_KEYS)}."
    values = _read_overrides(overrides, _EVALUATION_KEYS, refusal, model, data)
    if values.get("objective.teacher") is None:
        for name in values:
            if name.startswith("objective.teacher_") and values[name]:
                raise InputError(f"{name} does nothing without objective.teacher. Add that, or remove this.")
    values |= {"data.path": (), "output.dir": Path(), "output.export": False, "output.checkpoint_every": None}
    return Recipe(**{section: _build(section, values) for section in SECTIONS})


def load_device(overrides: Sequence[str]) -> str:
    """Read `resources.device`, the one key that means something to `megatrain profile` with no recipe."""
    refusal = "cannot be set: with no RECIPE, only resources.device can. Give one first."
    return str(_read_overrides(overrides, ["resources.device"], refusal)["resources.device"])


def _read_overrides(
    overrides: Sequence[str], names: Sequence[str], refusal: str, model: str | None = None, data: str | None = None
) -> dict[str, Any]:
    """The values of the named keys, for a command with no recipe. `refusal` is what is said of any other key."""
    raw = RawRecipe("the command")
    for override in overrides:
        apply_override(raw, override)
    settings = {name: as_typed(value) for name, value in defaults.todays_defaults().items() if name in names}
    if model is not None:
        settings["model.path"] = escape(model)
        raw.places["model", "path"] = Place("MODEL")
    if data is not None:
        settings["data.eval_path"] = Quoted(escape(data))
        raw.places["data", "eval_path"] = Place("--data")
    for section, body in raw.sections.items():
        given = {f"{section}.{name}": typed for name, typed in body.items()} if isinstance(body, dict) else {}
        for name, typed in (given or {section: body}).items():
            if name in names:
                settings[name] = typed
            else:
                raw.add_mistake(key_path(name), f"{shorten(name)} {refusal}")
    values = read_values(raw, settings, PathFinder(Path()))
    raw.raise_mistakes("the command")
    return values


def _build(section: str, values: dict[str, Any]) -> Any:
    prefix = f"{section}."
    return SECTIONS[section](**{name.removeprefix(prefix): values[name] for name in values if name.startswith(prefix)})


def _find_recipe(recipe: str) -> Path:
    # os.path answers False where pathlib raises, as for a name that is too long.
    path = Path(os.path.expanduser(recipe))  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if os.path.exists(path) and not is_folder:  # noqa: PTH110
        return path
    bundled = bundled_recipes()
    if recipe in bundled:
        return bundled[recipe]
    problem = "is a folder, not a recipe" if is_folder else "is neither a file nor a bundled recipe"
    raise InputError(f"{shorten(recipe)} {problem}. Give a YAML file, or one of: {', '.join(bundled)}.")
