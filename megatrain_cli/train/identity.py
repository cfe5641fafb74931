"""What decides a run's result. Two starts belong to the same run only if all of it is equal."""

import hashlib
import json
from typing import Any

from megatrain_cli.recipe.dump import recipe_to_dict
from megatrain_cli.train.setup import Setup

_KEYS = {
    "model": ("path", "revision", "init", "overrides", "attention"),
    "data": ("shuffle",),
    "objective": ("name",),
    "train": ("batch_size", "batch_tokens", "seed"),
    "optimizer": ("lr", "betas", "eps", "weight_decay", "max_grad_norm", "schedule", "warmup_steps"),
}
_CONTENTS = ("the model's config.json", "the data's tokens")


def identify(setup: Setup) -> dict[str, Any]:
    recipe = recipe_to_dict(setup.recipe)
    tokens = hashlib.sha256()
    for array in (setup.examples.input_ids, setup.examples.labels, setup.examples.offsets):
        tokens.update(array.data)
    return {
        **{f"{section}.{key}": recipe[section][key] for section, keys in _KEYS.items() for key in keys},
        "train.precision": setup.precision,
        **dict(zip(_CONTENTS, (setup.source.config_json, tokens.hexdigest()), strict=True)),
    }


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        name if name in _CONTENTS else f"{name} ({json.dumps(before.get(name))}, now {json.dumps(value)})"
        for name, value in now.items()
        if before.get(name) != value
    ]
