"""Refuses ranks that were not given the same run. Paths may differ between machines; what they lead to may not."""

import json
from collections.abc import Mapping
from importlib.metadata import version

from megatrain_cli import __version__
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.run_folder.records import Identity
from megatrain_cli.setup.identity import dotted_values
from megatrain_cli.setup.run_setup import Setup

_OF_THE_MACHINE = {
    *("model.path", "data.path", "data.eval_path", "data.chat_template", "objective.rewards", "output.dir"),
    *(f"resources.{key}" for key in ("device", "device_memory", "device_reserve", "host_memory", "disk_dir")),
}
_LONGEST_QUOTED = 24


def check_same_recipe(ranks: Ranks, recipe: Recipe, restart: bool) -> None:
    shared = {key: value for key, value in dotted_values(recipe).items() if key not in _OF_THE_MACHINE}
    versions = {f"the version of {name}": version(name).partition("+")[0] for name in ("torch", "transformers")}
    check_same(ranks, shared | versions | {"the version of megatrain": __version__, "--restart": restart})


def check_same_setup(setup: Setup, identity: Identity) -> None:
    held_out = setup.data.held_out
    found = {
        "the model's config.json": identity["config"],
        "the data's tokens": identity["tokens"],
        "the held-out tokens": held_out.summary.fingerprint if held_out is not None else None,
        "the model's stop ids": identity.get("stop_ids"),
        "objective.rewards": identity.get("objective.rewards"),
        "the rewards' files": setup.sampling.rewards.file_hashes if setup.sampling else None,
        "the precision that the device allows": setup.precision,
        "what the self-check allows": setup.streamed_model.execution.fields(),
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
