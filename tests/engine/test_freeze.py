"""model.freeze equals requires_grad=False in plain PyTorch, and frozen weights cost no moments or gradient."""

import random

import pytest
import torch

from megatrain_cli.core.placement import Placement
from megatrain_cli.errors import InputError
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import choose_transforms
from megatrain_cli.plan.buffer_list import GRADIENTS, SAVED_INPUTS, STATE
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.plan.job import Budgets
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.recipe.schema import ModelSettings
from tests.plan.test_plan import job_of
from tests.support import families
from tests.support.oracle import train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    in_steps,
    optimizer_keys,
    random_rows,
    save_model,
    tensors_in,
    train,
)

ROWS = random_rows(10)
PATTERNS = {
    "embedding": ["*embed_tokens*"],
    "head": ["lm_head.weight"],
    "norms": ["*norm*"],
    "matrices": ["*proj.weight"],
    "middle": ["model.layers.2.*"],
    "first-layers": ["*embed_tokens*", "model.layers.[012].*"],
    "all-layers": ["model.layers.*"],
    "all-but-the-last-norm": ["model.layers.*", "*embed_tokens*", "lm_head.*"],
}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("name", PATTERNS)
def test_equals_plain_pytorch(tmp_path, device, name, tied):
    rng = random.Random(f"{name} {tied}")
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    optimizer = OPTIMIZER | {"max_grad_norm": rng.choice([0.01, None])}
    settings = {"model.freeze": PATTERNS[name], "resources.device": device, "resources.micro_batch_tokens": 24}
    placement = {
        "saved_on_host": rng.randint(0, 5),
        "resident_layers": rng.randint(0, 3),
        "resident_embedding": rng.random() < 0.5,
        "pass_tokens": rng.choice([24, 100]),
        "kept_layers": rng.randint(0, 5),
        "layers_kept_on_host": rng.randint(0, 5),
        "keeps_attention": rng.random() < 0.5,
    }
    outcome = train(tmp_path, model, ROWS, settings | optimizer_keys(optimizer), **placement)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **optimizer, freeze=PATTERNS[name]))


@pytest.mark.parametrize("freeze", [["*.layers.[012].*"], ["*embed*", "*per_layer_*", "*.layers.[01].*"]])
def test_with_shared_keys_and_embeddings_for_each_layer(tmp_path, freeze):
    model, optimizer = families.save("gemma4", tmp_path / "model"), OPTIMIZER | {"eps": 1e-3}
    outcome = train(tmp_path, model, ROWS[:8], {"model.freeze": freeze} | optimizer_keys(optimizer))
    assert_matches(outcome, train_plainly(model, in_steps(ROWS[:8], 4), **optimizer, freeze=freeze))


@pytest.mark.parametrize("resident_layers", [0, 5])
def test_in_bf16_a_frozen_weight_keeps_every_bit_and_sends_no_gradient(tmp_path, monkeypatch, device, resident_layers):
    downloaded, close = [], CopyEngine.close
    monkeypatch.setattr(
        CopyEngine, "close", lambda copy_engine: downloaded.append(copy_engine.bytes_moved()[1]) or close(copy_engine)
    )
    model = save_model(tmp_path / "model")
    settings = {"model.freeze": ["*mlp*", "*.input_layernorm.*"], "train.precision": "bf16", "resources.device": device}
    outcome = train(tmp_path, model, ROWS[:4], settings, resident_layers=resident_layers)
    plain = train_plainly(model, [ROWS[:4]], **OPTIMIZER, freeze=settings["model.freeze"])
    assert outcome.losses + outcome.norms == pytest.approx(plain.losses + plain.norms, rel=0.02)
    sent = 0
    for name, before in tensors_in(model).items():
        frozen = "mlp" in name or "input_layernorm" in name
        assert torch.equal(outcome.weights[name], before) == frozen or name.endswith("k_proj.bias"), name
        sent += -(-before.numel() // 128) * 128 * (not frozen and not (resident_layers and "layers" in name))
    assert downloaded[-1] == 2 * sent


def layout_of(freeze):
    config = families.config_of("qwen3")
    transforms = choose_transforms(ModelSettings(path="/model", freeze=freeze), config)
    return StreamedModel(config, torch.device("cpu"), ExecutionConfig(transforms=transforms)).layout


def test_the_plan_and_the_flops_leave_out_what_is_frozen():
    def held(layout):
        job = job_of(tokens=64, row=64, layout=layout)
        plan = plan_of(job, Budgets(True, 2**40, 0, 2**40, 0, 4), Placement(64, 64, 64, 0, 0, False, False))
        return plan.host_memory[STATE], plan.host_memory[GRADIENTS], model_flops(layout, [1])

    frozen = 3 * 3 * 48 * 96
    saved = [whole - part for whole, part in zip(held(layout_of([])), held(layout_of(["*mlp*"])), strict=True)]
    assert saved == [8 * frozen, 2 * frozen, 2 * frozen]


def test_inputs_that_backward_never_reaches_are_not_kept():
    job = job_of(tokens=64, row=64, layout=layout_of(["*embed*", "*layers.*"]))
    plan = plan_of(job, Budgets(True, 2**40, 0, 2**40, 0, 4), Placement(64, 64, 64, 3, 0, False, False))
    assert (plan.host_memory[SAVED_INPUTS], plan.device_memory[SAVED_INPUTS]) == (0, 3 * 64 * 48 * 2)


@pytest.mark.parametrize(
    ("freeze", "message"),
    [
        (["*mlp*", "model.layers.0"], r"model.layers.0 matches no parameter. Did you mean model.layers.0.\*\?"),
        (["embed_tokens"], r"Did you mean \*embed_tokens\*\?"),
        (["lm_haed.weight"], r"Did you mean lm_head.weight\?"),
        (["*"], "leaves nothing to train"),
    ],
)
def test_bad_patterns(freeze, message):
    with pytest.raises(InputError, match=message):
        layout_of(freeze)


def test_other_patterns_make_another_run(tmp_path):
    model = save_model(tmp_path / "model")
    train(tmp_path, model, ROWS, {"model.freeze": ["*mlp*"]})
    with pytest.raises(InputError, match=r"differs in: model\.freeze"):
        train(tmp_path, model, ROWS, {"model.freeze": ["*norm*"]})
