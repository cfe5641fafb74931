"""The README.md of a run's weights. It may be published, so it has no path, file name or text of the user's."""

import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from megatrain_cli import __version__
from megatrain_cli.models.source import cards
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.dump import recipe_to_dict
from megatrain_cli.recipe.paths import HUB_ID
from megatrain_cli.recipe.rewards import ANSWER_REWARDS, RewardEntry
from megatrain_cli.recipe.schema import KEYS
from megatrain_cli.recipe.sources import as_sources
from megatrain_cli.scoreboard import Scoreboard
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.teacher import Teacher

_HUB = "https://huggingface.co"
_IN_THE_HUBS_CACHE = re.compile(r".*/models--([^/]+)/snapshots/[0-9a-f]{40}")
_SHOWN_SECTIONS = ("lora", "objective", "train", "optimizer")
_ALSO_SHOWN = ("model.freeze", "data.train_on", "data.max_length")
_WITHOUT_EFFECT = ("train.eval_every",)
_NAMES_OF_PARAMETERS = ("model.freeze", "lora.targets", "lora.also_train")  # each has matched some of the model's
_METRICS = ("loss", "reward", "accuracy", "margin")  # any other may be named after the user's code


@dataclass(frozen=True)
class _Base:
    """What is known of the starting weights."""

    description: str
    hub_id: str | None = None  # its own, or that of the model from which it was trained
    licence: cards.Licence | None = None


def model_card(setup: Setup, step: int, scores: Scoreboard, *, is_adapter: bool) -> dict[str, bytes]:
    """The card of the weights after this step, by its file's name."""
    base = _find_base(setup)
    licence = base.licence
    paths = (source.path for source in as_sources(setup.recipe.data.path))
    datasets = list(dict.fromkeys(path for path in paths if isinstance(path, str) and HUB_ID.fullmatch(path)))
    objective = setup.recipe.objective.name
    header = {
        "library_name": cards.library_of(is_adapter),
        "pipeline_tag": "text-generation",
        "base_model": base.hub_id,
        "license": licence and licence.identifier,
        "license_name": licence and licence.name,
        "license_link": licence and licence.link,
        "datasets": datasets,
        "tags": [cards.TAG, objective, *(["lora"] if setup.is_lora else [])],
    }
    method = objective.upper() if setup.teacher is None else f"distillation from {_describe_teacher(setup.teacher)}"
    if setup.is_lora:
        method += f" by LoRA of rank {setup.recipe.lora.rank}"
    data = f"{counted(len(setup.lengths), _row_noun(setup))} of {len(setup.data.train.input_ids):,} tokens in all"
    if datasets:
        data += f", with rows of {', '.join(_link(name, 'datasets/') for name in datasets)}"
    teachers_terms = "" if setup.teacher is None else " The teacher's terms may apply too."
    lines = [
        "",
        f"# {'Fine-tuned' if setup.recipe.model.init == 'pretrained' else 'Trained'} {_title(setup, base)}",
        "",
        f"- **Base model:** {base.description}{_starting_adapter(setup)}.",
        f"- **Licence:** {_describe_licence(setup, licence)}{teachers_terms}",
        f"- **Training:** {method}, with megatrain {__version__}. These are the weights after "
        f"step {step:,} of {setup.total_steps:,}.",
        f"- **Data:** {data}.",
        "",
        "## Evaluation",
        "",
        *_evaluation(setup, step, scores),
        "",
        "## Settings",
        "",
        *_amendments(setup),
        "```yaml",
        *_settings(setup),
        "```",
        "",
    ]
    header = {name: value for name, value in header.items() if value}
    return {cards.CARD: cards.with_header("\n".join(lines).encode(), header)}


def _row_noun(setup: Setup) -> str:
    return setup.recipe.objective.spec.rows.removesuffix("s")


def _link(hub_id: str, kind: str = "") -> str:
    return f"[`{hub_id}`]({_HUB}/{kind}{hub_id})"


def _architecture(source: ModelSource) -> str:
    return re.sub(r"[^\w.-]", "", source.config.model_type)


def _describe_teacher(teacher: Teacher) -> str:
    source = teacher.source
    if teacher.model.settings.init == "random":
        return f"a random `{_architecture(source)}` model"
    named = source.adapter or source
    if named.hub_id is None:
        return f"a local `{_architecture(source)}` model"
    return f"{_link(named.hub_id)} at commit `{named.folder.name}`"


def _title(setup: Setup, base: _Base) -> str:
    return f"`{base.hub_id}`" if base.hub_id else f"`{_architecture(setup.source)}` model"


def _find_base(setup: Setup) -> _Base:
    source = setup.source
    if setup.recipe.model.init == "random":
        return _Base("none, since the weights began at random")
    hub_id = source.hub_id
    if hub_id is None and (cached := _IN_THE_HUBS_CACHE.fullmatch(str(source.folder))):
        hub_id = _as_hub_id(cached[1].replace("--", "/"))
    header = cards.header_of(cards.read_card(source.folder) or fetch_base_card(setup))
    if hub_id is not None:
        commit = source.folder.name
        licence = cards.licence_in(header, f"{_HUB}/{hub_id}/blob/{commit}")
        return _Base(f"{_link(hub_id)} at commit `{commit}`", hub_id, licence)
    # Other trainers write a local path there, which can look like a hub id.
    ancestor = _as_hub_id(header.get("base_model")) if cards.is_of_a_run(header) else None
    licence = cards.licence_in(header, None)
    if ancestor == setup.recipe.model.path:  # it is gone from the hub, and the run's own copy stands in for it
        return _Base(_link(setup.recipe.model.path), ancestor, licence)
    lineage = f", itself trained from {_link(ancestor)}" if ancestor else ""
    return _Base(f"a local `{_architecture(source)}` model{lineage}", ancestor, licence)


def _as_hub_id(value: object) -> str | None:
    return value if isinstance(value, str) and HUB_ID.fullmatch(value) else None


def fetch_base_card(setup: Setup) -> bytes:
    """The card of a base on the hub. Empty for any other."""
    source = setup.source
    if source.hub_id is None or setup.recipe.model.init != "pretrained":
        return b""
    from megatrain_cli.models.source import hub

    return hub.fetch_if_possible(source.hub_id, source.folder.name, cards.CARD)


def _starting_adapter(setup: Setup) -> str:
    if setup.adapter is None or (found := setup.source.adapter) is None:
        return ""
    return f", with the adapter {_link(found.hub_id)}" if found.hub_id else ", with a local adapter"


def _describe_licence(setup: Setup, licence: cards.Licence | None) -> str:
    if setup.recipe.model.init == "random":
        return "not stated."
    if licence is None:
        return "not known. The base model's applies, so look it up before you share these weights."
    name = f"`{licence.name or licence.identifier}`"
    return f"{f'[{name}]({licence.link})' if licence.link else name}, which is the base model's."


def _evaluation(setup: Setup, step: int, scores: Scoreboard) -> list[str]:
    held_out = setup.data.held_out
    if held_out is None or scores.last is None:
        return ["These weights were not evaluated on held-out rows."]
    found = {each.step: each for each in (scores.start, scores.best, scores.last) if each is not None}
    names = [name for name in _METRICS if all(name in each.metrics for each in found.values())]
    if "reward" in names:  # the loss is then only its negative
        names.remove("loss")
    rows = len(held_out) // setup.recipe.objective.spec.examples_per_row
    lines = [f"On {counted(rows, f'held-out {_row_noun(setup)}')}:", ""]
    lines += [f"| Step | {' | '.join(name.capitalize() for name in names)} | |", "|---" * (len(names) + 2) + "|"]
    for at, evaluation in sorted(found.items()):
        labels = {"the start": at == 0, "the best": scores.is_best(at), "**these weights**": at == step}
        figures = " | ".join(f"{evaluation.metrics[name]:z.4f}" for name in names)
        lines.append(f"| {at:,} | {figures} | {', '.join(label for label, holds in labels.items() if holds)} |")
    if step not in found:
        lines += ["", f"The weights of step {step:,} were not evaluated."]
    return lines


def _amendments(setup: Setup) -> list[str]:
    if not setup.amendments:
        return []
    steps = ", ".join(f"{amendment['step']:,}" for amendment in setup.amendments)
    return [f"The settings or the data were changed after step {steps}. This card has the latest.", ""]


def _settings(setup: Setup) -> list[str]:
    """The keys that shape the result, as in a recipe. A key that takes free text is left out, also a future one."""
    recipe = setup.recipe
    sections = recipe_to_dict(recipe)
    sections["train"]["precision"] = setup.precision
    if recipe.train.max_steps is not None:
        del sections["train"]["epochs"]
    if recipe.train.batch_tokens is not None:
        del sections["train"]["batch_size"]
    if recipe.optimizer.schedule != "wsd" or recipe.optimizer.decay_steps is not None:
        del sections["optimizer"]["decay_ratio"]
    if not setup.is_lora:
        del sections["lora"]
    objective = sections["objective"] | {"beta": recipe.objective.effective_beta}
    objective["rewards"] = list(map(_kind_of_reward, recipe.objective.rewards))
    sections["objective"] = {name: objective[name] for name in ("name", *recipe.objective.spec.keys)}
    lines = []
    for section, values in sections.items():
        shown = [name for name, value in values.items() if _is_shown(f"{section}.{name}", value)]
        lines += [f"{section}:"] if shown else []
        lines += [f"  {name}: {_as_yaml(values[name])}" for name in shown]
    return lines


def _kind_of_reward(entry: RewardEntry) -> str:
    kind = entry.function
    if kind not in ANSWER_REWARDS:
        kind = "a pattern" if entry.is_built_in else "a Python function"
    return kind if entry.weight == 1 else f"{kind} of weight {entry.weight:g}"


def _is_shown(key: str, value: Any) -> bool:
    is_wanted = key.partition(".")[0] in _SHOWN_SECTIONS or key in _ALSO_SHOWN
    if not is_wanted or key in _WITHOUT_EFFECT or value in ([], ()) or (value is None and KEYS[key].default is None):
        return False
    if key in _NAMES_OF_PARAMETERS or key == "objective.rewards":
        return True
    choices = re.findall(r"\w+", KEYS[key].expected)
    items = value if isinstance(value, list) else [value]
    return all(item is None or isinstance(item, int | float) or item in choices for item in items)


def _as_yaml(value: object) -> str:
    """On one line, and with text in quotes, so that nothing can end the block of code."""
    if isinstance(value, list):
        return f"[{', '.join(map(_as_yaml, value))}]"
    return json.dumps(value) if isinstance(value, str) else yaml.safe_dump(value).partition("\n")[0]
