"""Every family in docs/models.md trains as plain transformers does. `--write-docs` writes that table from here."""

import json
import re
from pathlib import Path

import pytest

from tests import families, tiny
from tests.oracle import train_plainly
from tests.tiny import assert_matches, in_steps, optimizer_keys, random_rows, tensors_in, train

# Each step has rows on both sides of every window, and short ones that could share a micro-batch with longer.
ROWS = [random_rows(1, length, length, seed=length)[0] for length in (40, 22, 13, 7, 31, 19, 12, 5)]
# With a smaller eps, Gemma 4's second step differs as much between transformers' own two attentions as is allowed here.
OPTIMIZER = tiny.OPTIMIZER | {"eps": 1e-3}
SETTINGS = optimizer_keys(OPTIMIZER)
DOCS = Path(__file__).parents[1] / "docs" / "models.md"
TABLE = re.compile(r"(?<=<!-- families -->\n).*?(?=<!-- end -->)", re.DOTALL)
HEADER = "| Family | What the test turns on | Rows | Attention |\n|---|---|---|---|\n"


@pytest.fixture(scope="module")
def document(request):
    """Takes a family's line of the table."""
    lines, writing = [], request.config.getoption("--write-docs")

    def check(line):
        assert line in TABLE.search(DOCS.read_text())[0], "run pytest tests/test_families.py --write-docs"

    yield lines.append if writing else check
    if writing:
        DOCS.write_text(TABLE.sub(lambda _: HEADER + "".join(dict.fromkeys(lines)), DOCS.read_text()))


@pytest.mark.parametrize("key", families.FAMILIES)
def test_two_steps_packed_and_not(tmp_path, device, key, document):
    model = families.save(key, tmp_path / "model")
    oracle = train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER)
    for packing in (False, True):
        folder = tmp_path / f"packing {packing}"
        settings = SETTINGS | {"resources.device": device, "data.packing": packing, "resources.micro_batch_tokens": 64}
        assert_matches(train(folder, model, ROWS, settings, saved_on_host=2), oracle)
    shapes = [{name: tensor.shape for name, tensor in tensors_in(own).items()} for own in (model, folder / "run/model")]
    assert shapes[0] == shapes[1]
    family, method = families.FAMILIES[key], json.loads((folder / "run/summary.json").read_text())["method"]
    attention = "ours" if method["attention"] == "megatrain" else f"its own {method['attention']}"
    document(f"| {family.title} | {family.quirks} | {method['rows']} | {attention} |\n")


def test_the_data_command_takes_a_multimodal_config(tmp_path):
    recipe = tiny.write_recipe(tmp_path, families.save("gemma3_multimodal", tmp_path / "model"), ROWS)
    lines = tiny.megatrain("data", recipe, "--json").stdout.splitlines()
    assert [json.loads(line)["input_ids"] for line in lines] == [row["input_ids"] for row in ROWS]


def test_the_table_has_no_other_family():
    lines = TABLE.search(DOCS.read_text())[0].removeprefix(HEADER).splitlines()
    assert [line.split(" | ")[0] for line in lines] == [f"| {family.title}" for family in families.FAMILIES.values()]


@pytest.mark.parametrize("key", ["mixtral", "qwen3_next", "gemma3n", "gemma4", "opt"])
def test_in_several_walks_with_state_on_the_device(tmp_path, device, key):
    """The balancing loss still pools over the whole step, and shared keys stay with their micro-batch."""
    model = families.save(key, tmp_path / "model")
    settings = SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 40}
    outcome = train(tmp_path, model, ROWS, settings, walk_tokens=40, saved_on_host=3, resident_layers=1)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


@pytest.mark.parametrize("key", ["gemma2", "gpt_oss", "deepseek_v3", "gpt2", "falcon", "llama4"])
def test_with_the_reference_arithmetic(tmp_path, key):
    model = families.save(key, tmp_path / "model")
    outcome = train(tmp_path, model, ROWS, SETTINGS | {"model.attention": "eager"})
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))
