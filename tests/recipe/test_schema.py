"""What follows from the schema and from the table of objectives."""

import json
import subprocess
import sys
from pathlib import Path

from megatrain_cli.recipe.defaults import FIRST_DEFAULTS
from megatrain_cli.recipe.schema import KEYS
from megatrain_cli.recipe.syntax import as_typed
from tests.support.paths import CHECKOUT

WITH_ANOTHER_OBJECTIVE = """
from megatrain_cli.recipe.objective_specs import OBJECTIVES, ObjectiveSpec
OBJECTIVES["toy"] = ObjectiveSpec(rows="pairs", keys=("temperature",), default_lr=0.5)

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.load import load_recipe
recipe = load_recipe("demo", ["objective.name=toy", "objective.temperature=2", "data.format=preference"])
print(recipe.objective.temperature, recipe.provenance.defaults["optimizer.lr"])
try:
    load_recipe("demo", ["objective.name=toy", "objective.beta=1", "data.format=text"])
except InputError as error:
    print(error)
"""


def test_no_first_default_ever_changes():
    """Old runs resume with these. Where a default has to change, mark its key with `FirstDefault(old value)`."""
    pinned = json.loads(Path(__file__).with_name("first_defaults.json").read_text())
    assert {name: FIRST_DEFAULTS[name] for name in pinned} == pinned


def test_each_first_default_is_valid_and_is_written_back_alike():
    for name, value in FIRST_DEFAULTS.items():
        assert KEYS[name].write(KEYS[name].adapter.validate_python(as_typed(value))) == value


def test_one_line_in_the_table_makes_an_objective_valid_in_a_recipe():
    command = [sys.executable, "-c", WITH_ANOTHER_OBJECTIVE]
    said = subprocess.run(command, capture_output=True, text=True, check=True, cwd=CHECKOUT).stdout
    assert said.startswith("2.0 0.5\nthe recipe has 2 mistakes:")
    assert "objective.beta does nothing while objective.name is toy" in said
    assert "data.format is text, which objective.name=toy does not read" in said
