"""A recipe's text becomes values, key by key, and each mistake is put into words."""

from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from pydantic import ValidationError

from megatrain_cli.recipe.defaults import UNSET
from megatrain_cli.recipe.hints import key_hint
from megatrain_cli.recipe.objective_specs import OBJECTIVES, objectives_for
from megatrain_cli.recipe.paths import BadPathError
from megatrain_cli.recipe.references import resolve_references
from megatrain_cli.recipe.run_paths import PathFinder
from megatrain_cli.recipe.schema import KEYS, SECTIONS, Key
from megatrain_cli.recipe.sources import FORMATS_OF_ROWS, DataSource, as_sources
from megatrain_cli.recipe.syntax import KeyPath, Quoted, RawRecipe, describe, dotted, key_path, shorten
from megatrain_cli.recipe.values import BadValueError, Count, Times

_NUMBERS_OF_A_SOURCE = {"weight": Key(Times, None).expected, "max_rows": Key(Count, None).expected}


def known_settings(raw: RawRecipe) -> dict[str, Any]:
    """What was typed for each `section.name`. Any key that the schema lacks is a mistake."""
    settings = {}
    for section, body in raw.sections.items():
        if section not in SECTIONS:
            raw.add_mistake((section,), _unknown_section(section, body))
        elif isinstance(body, dict):
            for name, typed in body.items():
                key = f"{section}.{name}"
                if key in KEYS:
                    settings[key] = typed
                else:
                    hint = key_hint(key) or f"{section} has: {', '.join(_names_in(SECTIONS[section]))}."
                    raw.add_mistake((section, name), f"{shorten(key)} is an unknown key. {hint}")
        elif body is not None:
            example = f"{section}.{_names_in(SECTIONS[section])[0]}"
            fix = f"Give it keys, such as {example}, each as `name: value` on an indented line."
            raw.add_mistake((section,), f"{section} is a section, and cannot be {describe(body)}. {fix}")
    return settings


def _names_in(record: Any) -> list[str]:
    return [field.name for field in fields(record)]


def _unknown_section(typed: str, body: Any) -> str:
    if typed in KEYS:
        section, name = typed.split(".")
        return f"{typed} is how an override is written. In a file, indent `{name}:` under `{section}:`."
    hint = key_hint(typed)
    if not hint and isinstance(body, dict) and body:
        hint = key_hint(f"{typed}.{next(iter(body))}")
    return f"{shorten(typed)} is an unknown key. {hint or 'The sections are: ' + ', '.join(SECTIONS) + '.'}"


def read_values(raw: RawRecipe, settings: dict[str, Any], finder: PathFinder) -> dict[str, Any]:
    """The value of each setting that is valid. The others are left out, and are added to the recipe's mistakes."""
    values: dict[str, Any] = {}
    for name, typed in resolve_references(settings, raw.add_mistake).items():
        path = key_path(name)
        if typed is None and _is_unread(name, values):  # which asks for nothing
            continue
        if typed == UNSET and not isinstance(typed, Quoted):
            fix = f"Set it to {KEYS[name].expected}, in the recipe or as {name}=... after it."
            raw.add_mistake(path, f"{name} is required. {fix}")
            continue
        try:
            values[name] = KEYS[name].adapter.validate_python(typed, context=replace(finder, key=name))
        except ValidationError as error:
            raw.add_mistake(*_explain(error, name, typed))
        except BadPathError as error:
            raw.add_mistake(path, f"{name}: {error}")
        except OSError as error:
            raw.add_mistake(path, f"{name}: {describe(typed)} cannot be reached: {error.strerror}.")
    return values


def _explain(failure: ValidationError, name: str, typed: Any) -> tuple[KeyPath, str]:
    """Where the first fault in a key's value lies, and what to say of it."""
    error = failure.errors()[0]
    details = error.get("ctx", {})
    path = key_path(name)
    inner = typed
    for step in error["loc"]:  # which also has steps that nobody typed, such as a union's member
        items = dict(enumerate(inner)) if isinstance(inner, list) else inner
        if isinstance(items, dict) and step in items:
            path = (*path, step)
            inner = items[step]
    if isinstance(cause := details.get("error"), BadValueError):
        path += cause.path
        return path, f"{dotted(path)} must be {cause}, not {describe(cause.typed)}."
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return path, f"{dotted(path)}.{error['loc'][-1]} is required. Set it to a file, folder, glob or hub id."
    if error["type"] == "unexpected_keyword_argument":
        return path, f"{dotted(path)} is an unknown key. An entry has: {', '.join(_names_in(DataSource))}."
    if path != key_path(name) and isinstance(path[-1], str):
        expected = "a mapping" if error["type"] == "dict_type" else details.get("expected", "text")
        if name in ("data.path", "data.eval_path") and "columns" not in path:
            expected = _NUMBERS_OF_A_SOURCE.get(path[-1], expected)
        return path, f"{dotted(path)} must be {expected}, not {describe(inner)}."
    return key_path(name), f"{name} must be {KEYS[name].expected}, not {describe(typed)}."


def _is_unread(name: str, values: dict[str, Any]) -> bool:
    """Whether the key is one of an objective's, and not of this recipe's."""
    return bool(objectives_that_read(name)) and values.get("objective.name") not in objectives_that_read(name)


def objectives_that_read(name: str) -> list[str]:
    return [objective for objective, spec in OBJECTIVES.items() if name in (f"objective.{key}" for key in spec.keys)]


def conflicts(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The valid settings that do not go together: for each case, the key to blame and what to say."""
    fraction = values.get("data.eval_fraction")
    if fraction and values.get("data.eval_path"):
        text = "data.eval_fraction and data.eval_path are both set, and evaluation takes one. Remove the other."
        yield "data.eval_fraction", text
    if values.get("train.eval_every") and fraction == 0 and values.get("data.eval_path", "invalid") is None:
        text = "train.eval_every is set, but there is nothing to evaluate on. Set data.eval_path or data.eval_fraction."
        yield "train.eval_every", text
    if values.get("train.patience") and values.get("train.eval_every", "invalid") is None:
        yield "train.patience", "train.patience counts evaluations, and so needs train.eval_every. Set that too."
    if any(source.weight not in (None, 1) for source in as_sources(values.get("data.eval_path") or ())):
        yield "data.eval_path", "data.eval_path has a weight, but each held-out row counts once. Remove it."
    yield from _conflicts_with_schedule(values)
    yield from _conflicts_with_lora(values)
    if objective := values.get("objective.name"):
        yield from _conflicts_with_objective(objective, values)
        yield from conflicts_with_rows(objective, values)


def _conflicts_with_schedule(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if values.get("optimizer.warmup_steps") and values.get("optimizer.warmup_ratio"):
        text = "optimizer.warmup_ratio and optimizer.warmup_steps are both set, and warm-up takes one."
        yield "optimizer.warmup_ratio", f"{text} Set the other to 0."
    schedule = values.get("optimizer.schedule")
    if least := values.get("optimizer.min_lr"):
        if schedule == "constant":
            yield "optimizer.min_lr", "optimizer.min_lr does nothing while optimizer.schedule is constant. Set it to 0."
        elif least > values.get("optimizer.lr", least):
            text = f"optimizer.min_lr ({least:g}) is above optimizer.lr ({values['optimizer.lr']:g})."
            yield "optimizer.min_lr", f"{text} It is a rate, and not a share of the peak. Lower it."
    for name in ("optimizer.decay_ratio", "optimizer.decay_steps"):
        if schedule not in (None, "wsd") and values.get(name, KEYS[name].default) != KEYS[name].default:
            yield name, f"{name} does nothing while optimizer.schedule is {schedule}. Remove it, or set that to wsd."


def _conflicts_with_lora(values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if "lora.rank" not in values:  # it has a mistake of its own
        return
    if values["lora.rank"] is None:
        for name, value in values.items():
            if name.startswith("lora.") and value != KEYS[name].default:
                yield name, f"{name} does nothing without lora.rank. Set that, such as to 32, or remove {name}."
        return
    if values.get("model.freeze"):
        fix = "Remove it, and choose what trains with lora.targets and lora.also_train."
        yield "model.freeze", f"model.freeze does nothing beside lora.rank, which freezes the whole model. {fix}"
    objective = values.get("objective.name")
    if values.get("lora.dropout") and objective and not OBJECTIVES[objective].is_language_modeling:
        cause = f"objective.name={objective} compares the model's scores with others, and so runs without dropout."
        yield "lora.dropout", f"lora.dropout does nothing here: {cause} Remove it."


def _conflicts_with_objective(objective: str, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    spec = OBJECTIVES[objective]
    for name, value in values.items():
        if _is_unread(name, values) and value != KEYS[name].default:
            fix = f"Remove it, or set objective.name to {' or '.join(objectives_that_read(name))}."
            yield name, f"{name} does nothing while objective.name is {objective}. {fix}"
    if spec.needs_beta and values.get("objective.beta") == 0:
        text = f"must be above 0 for {objective}, or nothing is learnt. The default is {spec.default_beta}."
        yield "objective.beta", f"objective.beta {text}"
    if "teacher" in spec.keys and values.get("objective.teacher", "invalid") is None:
        yield "objective.name", f"{objective} needs a teacher. Set objective.teacher to a model's folder or hub id."
    if "rewards" in spec.keys and values.get("objective.rewards") == ():
        expected = KEYS["objective.rewards"].expected
        yield "objective.name", f"{objective} needs a reward. Set objective.rewards to {expected}."
    if (rewards := values.get("objective.rewards")) and not any(entry.weight for entry in rewards):
        yield "objective.rewards", "Every weight in objective.rewards is 0, so nothing is learnt. Raise one."
    if "updates" in spec.keys and values.get("objective.updates") == 1:
        for name in ("objective.clip_ratio", "objective.clip_ratio_high"):
            if values.get(name, KEYS[name].default) != KEYS[name].default:
                yield name, f"{name} does nothing while objective.updates is 1. Remove it, or raise that."


def conflicts_with_rows(objective: str, values: dict[str, Any]) -> Iterator[tuple[str, str]]:
    kinds = [OBJECTIVES[objective].rows]
    reader = f"objective.name={objective}"
    if "rows" in OBJECTIVES[objective].keys:
        asked = values.get("objective.rows", "auto")
        kinds = ["examples", "prompts"] if asked == "auto" else [asked]
        reader += "" if asked == "auto" else f" with objective.rows={asked}"
    readable = list(dict.fromkeys(name for kind in kinds for name in FORMATS_OF_ROWS[kind]))
    if "examples" not in kinds and values.get("data.train_on") == "all":
        text = f"data.train_on=all trains prompts, which {reader} never does. Remove it."
        yield "data.train_on", text
    formats = [("data.format", values.get("data.format"))]
    for name in ("data.path", "data.eval_path"):
        formats += [(name, source.format) for source in as_sources(values.get(name) or ())]
    for name, given in dict.fromkeys(formats):
        if given not in (None, "auto", *readable):
            suited = [kind for kind, names in FORMATS_OF_ROWS.items() if given in names]
            other = f"objective.name to {' or '.join(map(objectives_for, suited))}"
            if "rows" in OBJECTIVES[objective].keys and (kinds := [kind for kind in suited if kind != "pairs"]):
                other = f"objective.rows to {kinds[0]}"
            what = f"data.format is {given}" if name == "data.format" else f"{name} has the format {given}"
            fix = f"Set {other}, or the format to one of auto, {', '.join(readable)}."
            yield name, f"{what}, which {reader} does not read. {fix}"
