"""The held-out loss is the oracle's, weighted by token, and changes nothing in training."""

import json

import pytest

from tests import families
from tests.oracle import evaluate_plainly, load_plainly, train_plainly
from tests.tiny import (
    OPTIMIZER,
    assert_identical,
    assert_matches,
    in_steps,
    megatrain,
    optimizer_keys,
    random_rows,
    read_metrics,
    save_model,
    train,
    write_recipe,
)

ROWS, HELD_OUT = random_rows(20), random_rows(13, seed=1)


def eval_file(folder, rows=HELD_OUT):
    (folder / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"data.eval_path": str(folder / "eval.jsonl")}


def eval_losses(folder):
    return {line["step"]: line["eval_loss"] for line in read_metrics(folder / "run") if "eval_loss" in line}


@pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize(
    "placement", [{"saved_on_host": 4}, {"walk_tokens": 24, "resident_layers": 2}], ids=["streamed", "walks"]
)
def test_after_each_due_update_and_the_last(tmp_path, device, max_grad_norm, packing, placement):
    model, optimizer, expected = save_model(tmp_path / "model"), OPTIMIZER | {"max_grad_norm": max_grad_norm}, []
    oracle = train_plainly(
        model, in_steps(ROWS, 4), **optimizer, after_step=lambda own: expected.append(evaluate_plainly(own, HELD_OUT))
    )
    settings = {"train.eval_every": 2, "data.packing": packing, "resources.micro_batch_tokens": 24}
    settings |= {"resources.device": device} | eval_file(tmp_path) | optimizer_keys(optimizer)
    assert_matches(train(tmp_path, model, ROWS, settings, **placement), oracle)
    assert eval_losses(tmp_path) == pytest.approx({step: expected[step - 1] for step in (2, 4, 5)}, rel=1e-5)


def test_it_has_no_dropout_and_leaves_every_bit_of_training(tmp_path):
    model = families.save("gpt2", tmp_path / "model")
    settings = {"model.overrides": {"embd_pdrop": 0.2, "attn_pdrop": 0.2, "resid_pdrop": 0.2}}
    evaluated = train(tmp_path, model, ROWS, settings | eval_file(tmp_path) | {"train.eval_every": 1})
    assert_identical(evaluated, train(tmp_path / "without", model, ROWS, settings))
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), HELD_OUT)
    assert eval_losses(tmp_path)[5] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("key", ["mixtral", "phi3_longrope", "gemma4"])
def test_an_example_longer_than_any_step_and_no_balancing_term(tmp_path, key):
    model, held_out = families.save(key, tmp_path / "model"), [*HELD_OUT, *random_rows(1, 200, 200)]
    train(tmp_path, model, random_rows(4, longest=12), eval_file(tmp_path, held_out))
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), held_out)
    assert eval_losses(tmp_path) == pytest.approx({1: expected}, rel=1e-5)


def test_a_fraction_through_the_command(tmp_path):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model"), ROWS, {"data.eval_fraction": 0.2})
    held_out = [json.loads(line) for line in megatrain("data", recipe, "--json", "--held-out").stdout.splitlines()]
    result = megatrain("train", recipe)
    assert len(held_out) == 4 and "20 rows read = 16 trained + 4 held out + 0 dropped" in result.stderr
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), held_out)
    assert eval_losses(tmp_path) == pytest.approx({4: expected}, rel=1e-5)
    assert f"eval loss {eval_losses(tmp_path)[4]:.4f}" in result.stderr
