"""What makes two starts, or two ranks, the same run. Every key counts, unless it is listed here."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version

from megatrain_cli import __version__
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.defaults import FIRST_DEFAULTS
from megatrain_cli.recipe.dump import recipe_to_dict
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.run_folder.records import Changes, Identity
from megatrain_cli.setup.run_setup import Setup

HARMLESS = frozenset(
    {
        *("data.packing", "data.eval_path"),
        *("train.epochs", "train.max_steps", "train.eval_every", "train.skip_steps"),
        *("train.patience", "output.keep_best", "output.export_every"),
        *("resources.device", "resources.device_memory", "resources.device_reserve", "resources.host_memory"),
        *("resources.disk_dir", "resources.micro_batch_tokens", "resources.compile", "resources.rank_timeout"),
        *("output.dir", "output.export", "output.dtype", "output.checkpoint_every", "output.keep", "output.loggers"),
    }
)
# These act only through the config, the weights or the tokens, which are compared instead. So files may move.
BY_CONTENT = frozenset(
    {
        *("model.path", "model.revision", "model.base"),
        *("objective.teacher", "objective.teacher_revision", "objective.teacher_base"),
        *("data.path", "data.format", "data.columns", "data.ignore_columns", "data.allow", "data.quoted_cells"),
        *("data.text_rows", "data.prompt_style", "data.train_on", "data.max_length", "data.too_long"),
        *("data.chat_template", "data.template_arguments", "data.template_date", "data.bad_rows", "data.eval_fraction"),
    }
)
# What `train --amend` may change in an identity.
AMENDABLE = frozenset(
    {
        *("optimizer.lr", "optimizer.min_lr", "optimizer.schedule", "optimizer.max_grad_norm"),
        *("optimizer.warmup_steps", "optimizer.warmup_ratio", "optimizer.decay_steps", "optimizer.decay_ratio"),
        *("tokens", "mixture", "data.shuffle"),
    }
)
_NOT_RECORDED = "not recorded"
_MIXTURE = "the sources' weights"
TOKENS = "the data's tokens"
STOP_IDS = "the model's stop ids"
_TEACHER_CONFIG = "the teacher's config.json"
_CONTENTS = {
    "config": "the model's config.json",
    "tokens": TOKENS,
    "mixture": _MIXTURE,
    "stop_ids": STOP_IDS,
    "teacher_config": _TEACHER_CONFIG,
}
# These may differ between ranks. What a path leads to may not.
_OF_THE_MACHINE = {
    *("model.path", "model.base", "data.path", "data.eval_path", "data.chat_template"),
    *("objective.rewards", "objective.teacher", "objective.teacher_base", "output.dir"),
    *(f"resources.{key}" for key in ("device", "device_memory", "device_reserve", "host_memory", "disk_dir")),
}
_LONGEST_QUOTED = 24


def _dotted_values(recipe: Recipe) -> dict[str, object]:
    """The recipe as plain data, under keys such as `optimizer.lr`."""
    sections = recipe_to_dict(recipe)
    return {f"{section}.{name}": value for section, values in sections.items() for name, value in values.items()}


def identify(setup: Setup) -> Identity:
    identity = {key: value for key, value in _dotted_values(setup.recipe).items() if key not in HARMLESS | BY_CONTENT}
    objective = setup.recipe.objective
    if "beta" in objective.spec.keys:
        identity["objective.beta"] = objective.effective_beta
    # A reward counts by its name alone, so that one which failed can be mended.
    identity["objective.rewards"] = [
        replace(entry, function=re.sub(r"^/.*/(?=[^/]*$)", "", entry.function)).written() for entry in objective.rewards
    ]
    identity["train.precision"] = setup.precision
    identity["config"] = setup.source.config_json
    identity["tokens"] = setup.data.train.summary.fingerprint
    identity["mixture"] = [list(share) for share in setup.data.mixture] or None
    if setup.sampling is not None:
        identity["stop_ids"] = sorted(setup.sampling.stop_tokens.stop_ids)
    if setup.teacher is not None:
        identity["teacher_config"] = setup.teacher.source.config_json
    return identity


def changes(recorded: Identity, identity: Identity) -> Changes:
    """What differs. A key that the record lacks had its first default then, if it has one."""
    before = FIRST_DEFAULTS | {"mixture": None} | recorded
    both = {name: [before.get(name, _NOT_RECORDED), value] for name, value in identity.items()}
    return {name: values for name, values in both.items() if values[0] != values[1]}


def describe_changes(changed: Changes) -> list[str]:
    return [
        _CONTENTS.get(name) or f"{name} ({then if then == _NOT_RECORDED else json.dumps(then)}, now {json.dumps(now)})"
        for name, (then, now) in changed.items()
    ]


def check_same_recipe(ranks: Ranks, recipe: Recipe, restart: bool, amend: bool) -> None:
    shared = {key: value for key, value in _dotted_values(recipe).items() if key not in _OF_THE_MACHINE}
    versions = {f"the version of {name}": version(name).partition("+")[0] for name in ("torch", "transformers")}
    flags = {"--restart": restart, "--amend": amend}
    check_same(ranks, shared | versions | {"the version of megatrain": __version__} | flags)


def check_same_setup(setup: Setup, identity: Identity) -> None:
    held_out = setup.data.held_out
    found = {
        "the model's config.json": identity["config"],
        "the adapter": setup.adapter.changes.fingerprint if setup.adapter else None,
        TOKENS: identity["tokens"],
        _MIXTURE: identity["mixture"],
        "the held-out tokens": held_out.summary.fingerprint if held_out is not None else None,
        STOP_IDS: identity.get("stop_ids"),
        "objective.rewards": identity.get("objective.rewards"),
        "the rewards' files": setup.sampling.rewards.file_hashes if setup.sampling else None,
        "the precision that the device allows": setup.precision,
        "what the self-check allows": setup.streamed_model.execution.fields(),
        _TEACHER_CONFIG: identity.get("teacher_config"),
        "the teacher's adapter": setup.teacher.adapter_fingerprint if setup.teacher else None,
    }
    check_same(setup.ranks, found)


def check_same(ranks: Ranks, values: Mapping[str, object]) -> None:
    """Raises unless each rank's values equal rank 0's. Their keys name them. A rank with none has no say."""
    first, *others = ranks.main.gather(values)
    for name, theirs in zip(ranks.names[1:], others, strict=True):
        if changed := [key + _both(first.get(key), value) for key, value in theirs.items() if first.get(key) != value]:
            raise InputError(
                f"The ranks were not given the same run: {name} differs from rank 0 in: {'; '.join(changed)}. "
                "Give every machine the same recipe, arguments, files and software."
            )


def _both(first: object, other: object) -> str:
    texts = json.dumps(other), json.dumps(first)
    return f" ({texts[0]}, against {texts[1]})" if max(map(len, texts)) <= _LONGEST_QUOTED else ""
