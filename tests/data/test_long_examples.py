"""Examples stay whole unless the recipe says otherwise, and those that the model cannot take are refused."""

import json
from dataclasses import replace
from unittest import mock

import pytest
from transformers import AutoConfig, AutoTokenizer
from typer.testing import CliRunner

from megatrain_cli.cli.app import app
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup import planning
from megatrain_cli.train.run import run_training
from tests.support import families
from tests.support.data.chat_fixtures import chat, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load
from tests.support.tiny import SHAPE, save_model, write_recipe

GRPO = {"objective.name": "grpo", "objective.rewards": ["final_number"], "objective.max_new_tokens": 8}


def tokens(length, first=5):
    return {"input_ids": [first] + [5] * (length - 1)}


def pair(length):
    halves = {"chosen": [5, 6], "rejected": [5] + [7] * (length - 1)}
    return {key: {"input_ids": ids, "labels": [-100, *ids[1:]]} for key, ids in halves.items()}


def lengths_shown(folder, rows, settings=None, family="llama", **config):
    """The lengths of the examples that `megatrain data` prints, for a model with 32 positions."""
    model = folder / "model"
    sizes = SHAPE | {"vocab_size": write_tiny_tokenizer(model), "max_position_embeddings": 32}
    AutoConfig.for_model(family, **(sizes | config)).save_pretrained(model)
    recipe = write_recipe(folder, model, rows, settings)
    result = CliRunner().invoke(app, ["data", str(recipe), "--json"], catch_exceptions=False)
    shown = [json.loads(line) for line in result.stdout.splitlines()]
    return [len(row.get("rejected", row)["input_ids"]) for row in shown]


def test_a_long_chat_trains_its_conclusion_and_its_terminator(tmp_path):
    write_tiny_tokenizer(tmp_path)
    answer = "0123456789" * 300 + "So it is 7."
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("Why?", answer)}])
    ((ids, labels),) = listed(load(path, tmp_path).train)
    trained = [label for label in labels if label != -100]
    assert AutoTokenizer.from_pretrained(tmp_path).decode(trained) == answer + "<|im_end|>"
    assert listed(load(path, tmp_path, max_length=2048).train) == [(ids[:2048], labels[:2048])]


@pytest.mark.parametrize(("positions", "lengths"), [(4096, [2048, 953]), (1200, [1200, 1200, 601])])
def test_documents_are_split_at_2048_or_at_the_positions(tmp_path, positions, lengths):
    assert lengths_shown(tmp_path, [{"text": "0123456789" * 300}], max_position_embeddings=positions) == lengths


@pytest.mark.parametrize(("objective", "row_of"), [("sft", tokens), ("dpo", pair)])
def test_an_example_past_the_positions_is_cut_or_dropped_only_on_request(tmp_path, objective, row_of):
    def shown(**settings):
        data = {f"data.{key}": value for key, value in settings.items()}
        return lengths_shown(tmp_path, [row_of(32), row_of(33)], {"objective.name": objective, **data})

    for settings in ({}, {"bad_rows": "skip"}, {"max_length": 40}):
        with pytest.raises(InputError, match=r"line 2: .* 33 tokens.* 32 positions.*max_length=32.*drop.*RoPE"):
            shown(**settings)
    assert shown(max_length=32) == shown(too_long="truncate") == [32, 32]
    assert shown(too_long="drop") == shown(max_length=32, too_long="drop") == [32]


def test_held_out_rows_and_pieces_must_fit_too(tmp_path):
    other = write_jsonl(tmp_path / "other.jsonl", [tokens(33)])
    with pytest.raises(InputError, match=r"other\.jsonl, line 1: .* 32 positions"):
        lengths_shown(tmp_path, [tokens(5)], {"data.eval_path": str(other)})
    with pytest.raises(InputError, match=r"line 1: .*data\.max_length=32 to split"):
        lengths_shown(tmp_path, [{"text": "0123456789" * 9}], {"data.max_length": 64})


@pytest.mark.parametrize(
    ("family", "config", "positions"),
    [
        ("qwen2", {"rope_parameters": families.rope("linear", factor=4.0)}, 32),
        ("qwen2", {"rope_parameters": families.rope("dynamic", factor=4.0)}, 32),
        ("qwen2", {"rope_parameters": families.rope("yarn", factor=4.0, original_max_position_embeddings=32)}, 128),
        ("gpt2", {}, 32),
        ("roberta", {"is_decoder": True}, 28),
    ],
)
def test_how_far_positions_reach(tmp_path, family, config, positions):
    assert lengths_shown(tmp_path, [tokens(positions)], None, family, **config) == [positions]
    with pytest.raises(InputError, match=f"has {positions} positions") as refusal:
        lengths_shown(tmp_path, [tokens(positions + 1)], None, family, **config)
    assert ("RoPE" in str(refusal.value)) == (family == "qwen2")


def test_a_prompt_needs_room_for_its_completion(tmp_path):
    rows = [tokens(24), tokens(25)]
    with pytest.raises(InputError, match=r"line 2: .*25 \+ 8 .*32 positions.*max_new_tokens=7.*data\.max_length=24"):
        lengths_shown(tmp_path, rows, GRPO)
    for way_out in ({"data.max_length": 24}, {"data.too_long": "drop"}):
        assert lengths_shown(tmp_path, rows, GRPO | way_out) == [24]
    assert lengths_shown(tmp_path, rows, GRPO | {"objective.max_new_tokens": 7}) == [24, 25]


def test_a_completion_may_not_cross_the_switch_of_longrope(tmp_path):
    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    rope = families.rope("longrope", factor=2.0, original_max_position_embeddings=16, **factors)

    def shown(lengths, settings):
        return lengths_shown(tmp_path, list(map(tokens, lengths)), settings, rope_parameters=rope)

    assert shown([8, 17], GRPO) == [8, 17]
    assert shown([9, 17], {}) == [9, 17]
    for length in (9, 16):
        with pytest.raises(InputError, match=r"line 2: .*longrope.* 16 tokens.*data\.max_length=8"):
            shown([8, length], GRPO)
    assert shown([8, 9, 17], GRPO | {"data.too_long": "drop"}) == [8, 17]


@pytest.mark.parametrize("command", ["train", "profile"])
def test_commands_refuse_an_example_past_the_positions(tmp_path, command):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model", max_position_embeddings=32), [tokens(4), tokens(33)])
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: .* 32 positions"):
        CliRunner().invoke(app, [command, str(recipe)], catch_exceptions=False)


def test_generate_names_the_prompt_that_is_past_the_positions(tmp_path):
    model = save_model(tmp_path / "model", max_position_embeddings=32)
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [tokens(4), tokens(25), tokens(4)])
    arguments = ["generate", str(model), "--prompts", str(prompts), "--max-new-tokens", "8"]
    with pytest.raises(InputError, match=r"prompts\.jsonl, line 2: .* 32 positions.*--max-new-tokens within 32"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_a_few_huge_rows_are_named_when_the_plan_does_not_fit(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", max_position_embeddings=10**6, hidden_size=512)
    rows = [tokens(10, first) for first in range(8)]
    rows[1] = tokens(50)
    rows[2] = tokens(200_000)
    rows[5] = tokens(300_000)

    def run(room, *overrides):
        def budgets_with_room(*arguments, **options):
            budgets = budgets_of(*arguments, **options)
            return replace(budgets, host_bytes=budgets.host_bytes_in_use + room)

        monkeypatch.setattr("megatrain_cli.train.run.budgets_of", budgets_with_room)
        run_training(load_recipe(str(write_recipe(tmp_path, model, rows)), list(overrides)), lambda _: None)

    budgets_of = planning.budgets_of
    # Ends a run that fits, which with the huge rows would take hours.
    monkeypatch.setattr("megatrain_cli.train.run.plan_run", mock.Mock(side_effect=SystemExit("it fits")))
    with pytest.raises(DoesNotFitError) as refusal:
        run(2**20)
    assert "huge" not in str(refusal.value)
    with pytest.raises(DoesNotFitError) as refusal:
        run(2**30)
    assert "2 huge rows: rows.jsonl, line 6 (300,000 tokens); rows.jsonl, line 3 (200,000 tokens)." in str(
        refusal.value
    )
    assert "data.max_length=50 data.too_long=drop" in str(refusal.value)
    with pytest.raises(SystemExit, match="it fits"):
        run(2**30, "data.max_length=50", "data.too_long=drop")
