"""Every family in docs/reference/models.md trains as plain transformers does. `--write-docs` lists them there."""

import json
import re
from collections import defaultdict

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.events import Notice
from megatrain_cli.models.build import build
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from tests.support import families, tiny
from tests.support.oracle import train_plainly
from tests.support.paths import CHECKOUT
from tests.support.tiny import assert_matches, in_steps, optimizer_keys, random_rows, tensors_in, train

# Each step has rows on both sides of every window, and short ones that could share a micro-batch with longer.
ROWS = [random_rows(1, length, length, seed=length)[0] for length in (40, 22, 13, 7, 31, 19, 12, 5)]
# With a smaller eps, Gemma 4's second step differs as much between transformers' own two attentions as is allowed here.
OPTIMIZER = tiny.OPTIMIZER | {"eps": 1e-3}
SETTINGS = optimizer_keys(OPTIMIZER)
DOCS = CHECKOUT / "docs" / "reference" / "models.md"
TABLE = re.compile(r"(?<=<!-- families -->\n).*?(?=<!-- end -->)", re.DOTALL)
HEADER = "| Rows | Attention | Families |\n|---|---|---|\n"


def documented():
    """Each family's title, with its rows and attention."""
    lines = TABLE.search(DOCS.read_text())[0].removeprefix(HEADER).splitlines()
    cells = (line.strip("| ").split(" | ") for line in lines)
    return {title: (rows, attention) for rows, attention, titles in cells for title in titles.split(", ")}


@pytest.fixture(scope="module")
def ways(request):
    """The table's entries. With --write-docs, what the tests put here is written to it."""
    entries = documented()
    yield entries
    if request.config.getoption("--write-docs"):
        titles = defaultdict(list)
        for family in families.FAMILIES.values():
            titles[entries[family.title]].append(family.title)
        lines = (f"| {rows} | {attention} | {', '.join(names)} |\n" for (rows, attention), names in titles.items())
        DOCS.write_text(TABLE.sub(lambda _: HEADER + "".join(lines), DOCS.read_text()))


@pytest.mark.slow
@pytest.mark.parametrize("key", families.FAMILIES)
def test_two_steps_packed_and_not(tmp_path, device, key, ways, request):
    model = families.save(key, tmp_path / "model")
    oracle = train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER)
    for packing in (False, True):
        folder = tmp_path / f"packing {packing}"
        settings = SETTINGS | {"resources.device": device, "data.packing": packing, "resources.micro_batch_tokens": 64}
        assert_matches(train(folder, model, ROWS, settings, saved_on_host=2), oracle)
    shapes = [
        {name: tensor.shape for name, tensor in tensors_in(path).items()} for path in (model, folder / "run/model")
    ]
    assert shapes[0] == shapes[1]
    family = families.FAMILIES[key]
    execution = json.loads((folder / "run/summary.json").read_text())["method"]
    attention = "ours" if execution["attention"] == "megatrain" else f"its own {execution['attention']}"
    if request.config.getoption("--write-docs"):
        ways[family.title] = execution["rows"], attention
    assert ways.get(family.title) == (execution["rows"], attention), "run this file with --write-docs"


def test_the_data_command_takes_a_multimodal_config(tmp_path):
    recipe = tiny.write_recipe(tmp_path, families.save("gemma3_multimodal", tmp_path / "model"), ROWS)
    lines = tiny.megatrain("data", recipe, "--json").stdout.splitlines()
    assert [json.loads(line)["input_ids"] for line in lines] == [row["input_ids"] for row in ROWS]


def test_gemma_3n_as_it_is_published_needs_no_timm(tmp_path):
    """Its text side equals the text-only model with the same weights, and its vision tower passes through."""
    senses = {"vocab_size": 4, "hidden_size": 32}
    audio = senses | {"vocab_offset": 124, "conf_num_hidden_layers": 1, "conf_num_attention_heads": 2}
    parts = {
        "text_config": dict(families.GEMMA3N),
        "vision_config": senses | {"vocab_offset": 120},
        "audio_config": audio,
    }
    whole = build(AutoConfig.for_model("gemma3n", **parts, image_token_id=121, audio_token_id=125))
    whole.model.language_model.load_state_dict(families.build("gemma3n").model.state_dict())
    whole.save_pretrained(tmp_path / "model")
    tower = {"model.vision_tower.timm_model.conv_stem.conv.weight": torch.randn(4, 3, 3, 3)}
    tiny.edit_tensors(tmp_path / "model", lambda tensors: tensors.update(tower))
    run_training(load_recipe(str(tiny.write_recipe(tmp_path, tmp_path / "model", ROWS, SETTINGS)), []), lambda _: None)
    oracle = train_plainly(families.save("gemma3n", tmp_path / "text"), in_steps(ROWS, 4), **OPTIMIZER)
    assert [line["loss"] for line in tiny.read_metrics(tmp_path / "run")] == pytest.approx(oracle.losses, rel=1e-5)
    assert all(torch.equal(tensors_in(tmp_path / "run/model")[name], tensor) for name, tensor in tower.items())


@pytest.mark.parametrize(("key", "changes", "warning"), [("mistral3", {}, False), ("llama", {"mlp_bias": False}, True)])
def test_tensors_that_are_not_used_are_named(tmp_path, key, changes, warning):
    model = families.save(key, tmp_path / "model")
    events = []
    tiny.edit_config(model, **changes)
    train(tmp_path, model, ROWS[:2], events=events)
    said = [event for event in events if isinstance(event, Notice) and "exported unchanged" in event.text]
    assert [(notice.warning, "_proj.bias" in notice.text) for notice in said] == [(warning, warning)]


def test_the_table_has_no_other_family():
    assert documented().keys() == {family.title for family in families.FAMILIES.values()}


@pytest.mark.gpu_tier
@pytest.mark.parametrize("key", ["mixtral", "qwen3_next", "gemma3n", "gemma4", "opt"])
def test_in_several_passes_with_state_on_the_device(tmp_path, device, key):
    """The balancing loss still pools over the whole step, and shared keys stay with their micro-batch."""
    model = families.save(key, tmp_path / "model")
    settings = SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 40}
    kept = {"kept_layers": 1, "layers_kept_on_host": 1, "keeps_attention": key != "gemma3n"}
    outcome = train(tmp_path, model, ROWS, settings, pass_tokens=40, saved_on_host=3, resident_layers=1, **kept)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


@pytest.mark.parametrize("key", ["gemma2", "gpt_oss", "deepseek_v3", "gpt2", "falcon", "llama4"])
def test_with_the_reference_arithmetic(tmp_path, key):
    model = families.save(key, tmp_path / "model")
    outcome = train(tmp_path, model, ROWS, SETTINGS | {"model.attention": "eager"})
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))
