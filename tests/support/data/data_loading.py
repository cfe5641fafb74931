"""Loading data as a recipe asks, and comparing what comes of it."""

from pathlib import Path

from megatrain_cli.data.load import load_data
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import (
    DataSettings,
    ModelSettings,
    ObjectiveSettings,
    OutputSettings,
    Recipe,
    TrainSettings,
)


def load(path, model, events=None, *, seed=0, vocab_size=320, trust_remote_code=False, objective="sft", **settings):
    recipe = Recipe(
        model=ModelSettings(path=str(model), trust_remote_code=trust_remote_code),
        data=DataSettings(path=path, **settings),
        objective=ObjectiveSettings(name=objective),
        train=TrainSettings(seed=seed),
        output=OutputSettings(dir=Path("unused")),
    )
    return load_data(recipe, model, vocab_size, ([] if events is None else events).append)


def listed(examples):
    return [(examples[index].input_ids.tolist(), examples[index].labels.tolist()) for index in range(len(examples))]


def notices(events, *, only_warnings=False):
    return [event.text for event in events if isinstance(event, Notice) and event.warning >= only_warnings]


def numbered_rows(count):
    return [{"input_ids": [1, number % 300, number // 300]} for number in range(count)]
