"""Another trainer's config becomes a recipe, or one error that lists all that cannot be carried over."""

import json
from collections.abc import Collection, Sequence
from pathlib import Path

from pydantic import ValidationError

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.draft import Draft
from megatrain_cli.recipe.foreign import axolotl, llama_factory, trl
from megatrain_cli.recipe.foreign.config import Config, Inspector, Translation
from megatrain_cli.recipe.foreign.detect import trainer_of
from megatrain_cli.recipe.schema import KEYS
from megatrain_cli.recipe.syntax import MAX_FILE_BYTES, RawRecipe, as_typed, describe, read_file
from megatrain_cli.recipe.validate import conflicts

_PATHS = (
    *("model.path", "model.base", "data.path", "data.eval_path", "data.chat_template"),
    *("objective.rewards", "objective.teacher", "objective.teacher_base", "resources.disk_dir", "output.dir"),
)
_TRANSLATORS = {"axolotl": axolotl.translate, "LLaMA-Factory": llama_factory.translate, "TRL": trl.translate}


def translate(
    file: Path,
    inspector: Inspector,
    overrides: Sequence[str] = (),
    *,
    gpus: int | None = None,
    ignored: Collection[str] = (),
) -> Translation:
    """`overrides` are of the recipe's keys, and `ignored` are keys of the config that count as absent."""
    raw = _read(file)
    trainer = trainer_of(raw.sections)
    if trainer is None:
        raise InputError(
            f"{file} is not a config of axolotl, LLaMA-Factory or TRL, which has base_model or model_name_or_path at "
            "its top level. A recipe needs no translation: give it to `megatrain train`."
        )
    translation = Translation(trainer, raw, file.parent, Draft(overrides), inspector, gpus, ignored)
    # Those trainers take the last of a repeated key, as `read_file` has.
    for mistake in [mistake for mistake in raw.mistakes if " is set twice" in mistake[1]]:
        raw.mistakes.remove(mistake)
        translation.note(f"{mistake[1].partition(' is set twice')[0]} is set twice, and the last counts.")
    _TRANSLATORS[trainer](Config(translation, raw.sections))
    if not raw.mistakes:
        _check(translation.draft, raw)
    if raw.mistakes:
        ordered = sorted(dict.fromkeys(raw.mistakes), key=lambda mistake: mistake[0].line or 0)
        lines = "".join(f"\n  {place}: {text}" for place, text in ordered)
        raise InputError(
            f"This {trainer} config cannot be translated as it is:{lines}\n"
            "To train without a key, and accept that the result differs, add --ignore KEY."
        )
    return translation


def _check(draft: Draft, raw: RawRecipe) -> None:
    """Blames the config for what `train` would refuse in the recipe. Its paths may be another machine's."""
    values = {name: key.default for name, key in KEYS.items() if name not in draft.settings and name not in _PATHS}
    for name, typed in draft.settings.items():
        if name not in _PATHS and "${" not in str(typed):
            try:
                values[name] = KEYS[name].adapter.validate_python(typed)
            except ValidationError:
                raw.add_mistake((), f"{name} must be {KEYS[name].expected}, and would be {describe(typed)}.")
    if draft.get("data.eval_path") and values.get("data.eval_fraction"):
        raw.add_mistake((), "it has both a share to hold out and a set to evaluate on, and evaluation takes one.")
    for _, text in conflicts(values):
        raw.add_mistake((), f"in the recipe, {text}")


def _read(file: Path) -> RawRecipe:
    try:
        return read_file(file, str(file))
    except InputError as error:
        if file.suffix != ".json" or not file.is_file() or file.stat().st_size > MAX_FILE_BYTES:
            raise
        try:  # JSON may be indented with tabs, which YAML refuses
            settings = as_typed(json.loads(file.read_bytes()))
        except (OSError, ValueError, RecursionError):
            raise error from None
        if not isinstance(settings, dict):
            raise
    raw = RawRecipe(str(file))
    raw.sections = settings
    return raw
