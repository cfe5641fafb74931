"""A quantised model trains and answers as its decoded copy does."""

import json

import pytest
import torch

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.models.source.location import locate
from tests.support.converting import assert_same_bits
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.oracle import evaluate_plainly, generate_plainly, load_plainly, train_plainly
from tests.support.peft_oracle import train_lora, train_with_peft
from tests.support.quantized_models import MAIN_FORMATS, save_quantized
from tests.support.resuming import start
from tests.support.tiny import (
    OPTIMIZER,
    assert_identical,
    assert_matches,
    edit_config,
    edit_tensors,
    in_steps,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    tensors_in,
    train,
    write_recipe,
)

ROWS = random_rows(8)
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("key", MAIN_FORMATS)
def test_full_training_is_that_of_the_decoded_copy_and_exports_floats(tmp_path, key):
    model, copy = save_quantized(key, tmp_path)
    events = []
    outcome = train(tmp_path, model, ROWS, events=events)
    assert_matches(outcome, train_plainly(copy, in_steps(ROWS, 4), **OPTIMIZER))
    export = tmp_path / "run" / "model"
    assert {name: (tensor.dtype, tensor.shape) for name, tensor in tensors_in(export).items()} == {
        name: (tensor.dtype, tensor.shape) for name, tensor in tensors_in(copy).items()
    }
    assert json.loads((export / "config.json").read_text()) == json.loads((copy / "config.json").read_text())
    assert locate(str(export)).quantization is None
    assert any("exported as floats" in event.text for event in events if isinstance(event, Notice))


@pytest.mark.parametrize("key", MAIN_FORMATS)
def test_lora_is_that_of_peft_on_the_decoded_copy(tmp_path, key):
    model, copy = save_quantized(key, tmp_path)
    run = train_lora(tmp_path, model, ROWS)
    assert_matches(run.outcome, train_with_peft(copy, in_steps(ROWS, 4), run.start, **OPTIMIZER))


@pytest.mark.parametrize("key", MAIN_FORMATS)
def test_generate_answers_as_the_decoded_copy(tmp_path, key):
    model, copy = save_quantized(key, tmp_path)
    plain = load_plainly(copy)
    answers = generate(model, PROMPTS[:2], "train.precision=auto", fast=True)
    assert answers == [generate_plainly(plain, prompt, NEW) for prompt in PROMPTS[:2]]


def test_a_run_resumes_without_its_source_and_exports_the_unused_layers_decoded(tmp_path):
    unused = "model.layers.2.self_attn.o_proj.weight"
    extra = {unused: torch.linspace(-1, 1, 64 * 64).view(64, 64).bfloat16()}
    model, copy = save_quantized("tensor_fp8", tmp_path, extra)
    settings = {"output.checkpoint_every": 1, "output.dtype": "auto", "train.precision": "bf16"}
    whole = train(tmp_path / "whole", model, ROWS, settings)
    recipe = write_recipe(tmp_path / "resumed", model, ROWS, settings)
    start(recipe, stop_after=2)
    (model / "model.safetensors").unlink()
    assert "Resuming from" in start(recipe)
    assert_identical(read_outcome(tmp_path / "resumed" / "run"), whole)
    exported = tensors_in(tmp_path / "resumed" / "run" / "model")
    assert exported.keys() == tensors_in(copy).keys()
    assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    assert_same_bits({unused: exported[unused]}, {unused: tensors_in(copy)[unused].bfloat16()})


def test_a_scale_that_is_not_finite_is_named(tmp_path):
    model, _ = save_quantized("tensor_fp8", tmp_path)
    name = "model.layers.1.mlp.up_proj.weight_scale_inv"
    edit_tensors(model, lambda tensors: tensors[name].fill_(torch.nan))
    with pytest.raises(InputError, match=f"{name} holds NaN"):
        train(tmp_path, model, ROWS)


@pytest.mark.parametrize(
    ("method", "settings"), [("fp8", {}), ("gptq", {}), ("fp8", {"model.overrides": {"quantization_config": None}})]
)
def test_floats_train_under_a_stale_config(tmp_path, method, settings):
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    loss = evaluate_plainly(load_plainly(model), ROWS[:4])
    names = tensors_in(model).keys()
    edit_config(model, quantization_config={"quant_method": method})
    if not settings:  # some tools leave the scales that they have applied
        scales = {"model.layers.0.mlp.up_proj.weight_scale_inv": torch.full((1, 1), 0.01)}
        edit_tensors(model, lambda tensors: tensors.update(scales))
    train(tmp_path, model, ROWS[:4], settings)
    assert read_metrics(tmp_path / "run")[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert tensors_in(tmp_path / "run" / "model").keys() == names
    assert "quantization_config" not in (tmp_path / "run" / "model" / "config.json").read_text()
