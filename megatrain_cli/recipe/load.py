"""A file and its overrides become a Recipe, or one error that lists every mistake."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.defaults import UNSET, Defaults, as_if_typed, todays_defaults
from megatrain_cli.recipe.earlier_run import EarlierRun
from megatrain_cli.recipe.keys import KEYS, SECTIONS, nearest_key_hint
from megatrain_cli.recipe.objectives import blank_and_unread, objective_mistakes
from megatrain_cli.recipe.paths import BadPathError, bundled_recipes, find_model
from megatrain_cli.recipe.provenance import Provenance
from megatrain_cli.recipe.references import escape, resolve_references
from megatrain_cli.recipe.rules import DEVICE, TEXT, BadValueError
from megatrain_cli.recipe.run_paths import LOCATED_AGAIN, folder_of, follow_the_run, locate_again
from megatrain_cli.recipe.schema import GenerationSettings, ModelSettings, Recipe, ResourceSettings
from megatrain_cli.recipe.syntax import apply_override, read_file
from megatrain_cli.recipe.tree import Mistake, Node, Place, shorten

_Locate = Callable[[str, Any], Any]  # takes a key's name, and its value with the paths as they were typed
_GENERATION_KEYS = (
    *("model.revision", "model.init", "model.overrides", "model.attention", "model.trust_remote_code"),
    *("resources.device", "resources.device_memory", "resources.device_reserve", "resources.host_memory"),
    *("resources.disk_dir", "resources.micro_batch_tokens", "train.precision"),
)


def load_recipe(recipe: str, overrides: Sequence[str], *, restart: bool = False) -> Recipe:
    """`recipe` is a file or a bundled name, and each override is `key=value`.

    Where output.dir holds a run, the recipe takes that run's defaults, unless `restart` is to discard it.
    """
    file = _find_recipe(recipe)
    mistakes: list[Mistake] = []
    root = read_file(file, recipe, mistakes)
    former_folder = follow_the_run(root, file)
    for override in overrides:
        root = apply_override(root, override, mistakes)
    written = _known_settings(root, mistakes)
    defaults = Defaults(written, file.stem, Place(recipe), restart=restart)
    settings = defaults.settings()
    run = defaults.run_in_folder()
    locate = partial(_locate, recipe_folder=file.parent, run=run, resuming=defaults.resumed is not None)
    values = _read_settings(settings, locate, mistakes)
    mistakes += _evaluation_mistakes(values, settings) + objective_mistakes(values, settings)
    if mistakes:
        raise InputError(_list_mistakes(mistakes))
    run_folder = values["output"]["dir"]
    notices = defaults.notices()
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
    provenance = Provenance(tuple(written), defaults.values, tuple(folders), defaults.resumed, tuple(notices))
    sections = {section: SECTIONS[section](**chosen) for section, chosen in values.items()}
    return Recipe(**sections, provenance=provenance)


def load_generation(model: str, overrides: Sequence[str]) -> GenerationSettings:
    """For `megatrain generate`, which has no recipe. `model` is what model.path would be, with no references."""
    place = Place("MODEL")
    if TEXT.read(Node(model, place)) is None:
        raise InputError("MODEL is empty. Give a folder or a hub id.")
    try:
        path = find_model(model, Path())
    except BadPathError as error:
        raise InputError(f"MODEL: {error}") from error
    except OSError as error:
        raise InputError(f"MODEL: {shorten(model)} cannot be reached: {error.strerror}.") from error
    mistakes: list[Mistake] = []
    root = Node({}, place)
    for override in overrides:
        root = apply_override(root, override, mistakes)
    defaults = {
        name: node for name, node in as_if_typed(todays_defaults(), "", place).items() if name in _GENERATION_KEYS
    }
    settings = defaults | _generation_settings(root, mistakes)
    values = _read_settings(settings, partial(_locate, recipe_folder=Path()), mistakes)
    if mistakes:
        raise InputError(_list_mistakes(mistakes, "the command"))
    return GenerationSettings(
        model=ModelSettings(path=path, **values["model"]),
        resources=ResourceSettings(**values["resources"]),
        precision=values["train"]["precision"],
    )


def load_device(overrides: Sequence[str]) -> str:
    """For a command with no recipe, where `resources.device` is the one key that means something."""
    device = "auto"
    for override in overrides:
        key, _, device = override.partition("=")
        if key != "resources.device":
            raise InputError(f"{shorten(override)}: with no RECIPE, only resources.device can be set. Give one first.")
        if DEVICE.read(Node(device, Place(override))) is None:
            raise InputError(f"resources.device must be {DEVICE.expected}, not {shorten(device)}.")
    return device.strip()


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


def _known_settings(root: Node, mistakes: list[Mistake]) -> dict[str, Node]:
    assert isinstance(root.value, dict)
    settings = {}
    for section, body in root.value.items():
        if section not in SECTIONS:
            mistakes.append(Mistake(body.place, _unknown_section(section, body)))
        elif isinstance(body.value, dict):
            for name, node in body.value.items():
                key = f"{section}.{name}"
                if key in KEYS:
                    settings[key] = node
                else:
                    hint = nearest_key_hint(key) or f"{section} has: {', '.join(_names_in(section))}."
                    mistakes.append(Mistake(node.place, f"{shorten(key)} is an unknown key. {hint}"))
        elif body.value is not None:
            example = f"{section}.{_names_in(section)[0]}"
            fix = f"Give it keys, such as {example}, each as `name: value` on an indented line."
            mistakes.append(Mistake(body.place, f"{section} is a section, and cannot be {body.describe()}. {fix}"))
    return settings


def _generation_settings(root: Node, mistakes: list[Mistake]) -> dict[str, Node]:
    assert isinstance(root.value, dict)
    given: dict[str, Node] = {}
    for section, body in root.value.items():
        entries = body.value if isinstance(body.value, dict) else {}
        given |= {f"{section}.{name}": node for name, node in entries.items()} or {section: body}
    for key, node in given.items():
        if key not in _GENERATION_KEYS:
            fix = f"It takes {', '.join(_GENERATION_KEYS)}; `megatrain generate --help` lists its options."
            mistakes.append(Mistake(node.place, f"{shorten(key)} is not a setting of generate. {fix}"))
    return {key: node for key, node in given.items() if key in _GENERATION_KEYS}


def _names_in(section: str) -> list[str]:
    return [key.name for key in KEYS.values() if key.section == section]


def _unknown_section(typed: str, body: Node) -> str:
    if typed in KEYS:
        section, name = typed.split(".")
        return f"{typed} is how an override is written. In a file, indent `{name}:` under `{section}:`."
    hint = nearest_key_hint(typed)
    if not hint and isinstance(body.value, dict) and body.value:
        hint = nearest_key_hint(f"{typed}.{next(iter(body.value))}")
    return f"{shorten(typed)} is an unknown key. {hint or 'The sections are: ' + ', '.join(SECTIONS) + '.'}"


def _read_settings(settings: dict[str, Node], locate: _Locate, mistakes: list[Mistake]) -> dict[str, dict[str, Any]]:
    left_out = resolve_references(settings, mistakes) | blank_and_unread(settings)
    values: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for name, node in settings.items():
        if name not in left_out:
            values[KEYS[name].section][KEYS[name].name] = _read(name, node, locate, mistakes)
    return values


def _read(name: str, node: Node, locate: _Locate, mistakes: list[Mistake]) -> Any:
    key = KEYS[name]
    if node.value == UNSET and not node.quoted:
        fix = f"Set it to {key.expected}, in the recipe or as {name}=... after it."
        mistakes.append(Mistake(node.place, f"{name} is required. {fix}"))
        return None
    try:
        value = key.read(node)
        return locate(name, value) if value else value
    except BadValueError as error:
        text = f"{name}{error.path} must be {error.expected}, not {error.node.describe()}."
        mistakes.append(Mistake(error.node.place, text))
    except BadPathError as error:
        mistakes.append(Mistake(node.place, f"{name}: {error}"))
    except OSError as error:
        mistakes.append(Mistake(node.place, f"{name}: {node.describe()} cannot be reached: {error.strerror}."))
    return None


def _locate(name: str, value: Any, recipe_folder: Path, run: EarlierRun | None = None, resuming: bool = False) -> Any:
    if run is not None and name in LOCATED_AGAIN:
        return locate_again(name, value, recipe_folder, run, resuming=resuming)
    rule = KEYS[name].rule
    return rule.locate(value, recipe_folder) if rule and rule.locate else value


def _evaluation_mistakes(values: dict[str, dict[str, Any]], settings: dict[str, Node]) -> list[Mistake]:
    # A value that could not be read is None, and is listed as a mistake already.
    has_path = settings["data.eval_path"].value is not None
    fraction = values["data"].get("eval_fraction")
    if has_path and fraction:
        text = "data.eval_fraction and data.eval_path are both set, and evaluation takes one. Remove the other."
        return [Mistake(settings["data.eval_fraction"].place, text)]
    if values["train"].get("eval_every") and not has_path and fraction == 0:
        text = "train.eval_every is set, but there is nothing to evaluate on. Set data.eval_path or data.eval_fraction."
        return [Mistake(settings["train.eval_every"].place, text)]
    return []


def _list_mistakes(mistakes: list[Mistake], holder: str = "the recipe") -> str:
    ordered = sorted(mistakes, key=lambda mistake: (mistake.place.line is None, mistake.place.line or 0))
    lines = [f"{mistake.place}: {mistake.text}" for mistake in ordered]
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{holder} has {len(lines)} mistakes:", *lines])
