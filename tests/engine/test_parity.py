"""In fp32, training equals plain transformers with torch.optim.AdamW and clip_grad_norm_."""

import random

import pytest
import torch

from megatrain_cli.engine.engine import dropout_seeds
from megatrain_cli.models.ops.attention import dispatch
from megatrain_cli.objectives.sft import SupervisedLoss
from tests.support.oracle import train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    QUIRKS,
    assert_matches,
    in_steps,
    optimizer_keys,
    random_rows,
    save_model,
    train,
)

ROWS = random_rows(14)  # three steps of four, and a short one


@pytest.mark.parametrize("family", QUIRKS)
@pytest.mark.parametrize(
    ("tied", "max_grad_norm", "packing"),
    [(True, 0.5, True), (True, None, False), (False, 0.5, False), (False, None, True)],  # every pair of values
)
def test_tied_clipped_and_packed_or_not(tmp_path, device, family, tied, max_grad_norm, packing):
    model = save_model(tmp_path / "model", family, tie_word_embeddings=tied)
    optimizer = OPTIMIZER | {"max_grad_norm": max_grad_norm}
    settings = {"resources.device": device, "data.packing": packing, "resources.micro_batch_tokens": 48}
    oracle = train_plainly(model, in_steps(ROWS, 4), **optimizer)
    assert min(oracle.norms) > 0.5, "clipping must bite"
    assert_matches(train(tmp_path, model, ROWS, settings | optimizer_keys(optimizer)), oracle)


@pytest.mark.slow
@pytest.mark.parametrize("micro_batch_tokens", [1, 31, "auto"])
@pytest.mark.parametrize("saved_on_host", [0, 1, 3, 5])
def test_memory_settings_change_nothing(tmp_path, device, micro_batch_tokens, saved_on_host):
    model = save_model(tmp_path / "model", "qwen3")
    settings = {"resources.device": device, "resources.micro_batch_tokens": micro_batch_tokens}
    outcome = train(tmp_path, model, ROWS, settings, saved_on_host=saved_on_host)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


PLACEMENTS = {
    "first-layers": {"resident_layers": 2},
    "embedding": {"resident_embedding": True},
    "all-layers": {"resident_layers": 5, "saved_on_host": 4},
    "everything": {"resident_layers": 5, "resident_embedding": True, "resident_head": True},
    "passes": {"pass_tokens": 24, "saved_on_host": 4},
    "passes-and-residents": {"pass_tokens": 48, "resident_layers": 1, "resident_embedding": True},
    "kept": {"kept_layers": 2, "saved_on_host": 4},
    "kept-on-host": {"kept_layers": 1, "layers_kept_on_host": 4, "pass_tokens": 48},
    "projections-on-host": {"kept_layers": 1, "layers_kept_on_host": 3, "keeps_attention": False},
    "passes-all-kept": {"pass_tokens": 48, "kept_layers": 5, "resident_layers": 2},
}


@pytest.mark.gpu_tier
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])
def test_every_placement(tmp_path, device, placement, tied, max_grad_norm):
    """The embedding is larger than a layer, so its sum crosses between passes in several parts."""
    model = save_model(tmp_path / "model", "qwen3", tie_word_embeddings=tied, vocab_size=1000)
    optimizer = OPTIMIZER | {"max_grad_norm": max_grad_norm}
    settings = {"resources.device": device, "resources.micro_batch_tokens": 24} | optimizer_keys(optimizer)
    outcome = train(tmp_path, model, ROWS, settings, **PLACEMENTS[placement])
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **optimizer))


@pytest.mark.gpu_tier
@pytest.mark.parametrize("seed", range(12))
def test_random_recipes(tmp_path, device, seed):
    rng = random.Random(seed)
    layers, batch_size, longest = rng.randint(1, 7), rng.randint(1, 6), rng.randint(2, 20)
    family, tied = rng.choice(list(QUIRKS)), rng.random() < 0.5
    model = save_model(tmp_path / "model", family, num_hidden_layers=layers, tie_word_embeddings=tied)
    rows = random_rows(rng.randint(batch_size + 1, 3 * batch_size), rng.choice([2, longest]), longest, seed)
    optimizer = OPTIMIZER | {
        "max_grad_norm": rng.choice([None, 0.1, 1e3]),
        "betas": rng.choice([(0.9, 0.999), (0.5, 0.9), (0.0, 0.95)]),
        "schedule": rng.choice(["cosine", "linear", "constant"]),
        "warmup_steps": rng.randint(0, 3),
    }
    settings = {
        "resources.device": device,
        "resources.micro_batch_tokens": rng.randint(1, 80),
        "model.attention": rng.choice(["auto", "eager"]),
        "data.packing": rng.random() < 0.5,
        "train.batch_size": batch_size,
        "train.epochs": 2,
    }
    placement = {
        "saved_on_host": rng.randint(0, layers),
        "resident_layers": rng.randint(0, layers),
        "resident_embedding": rng.random() < 0.5,
        "resident_head": rng.random() < 0.5,
        "pass_tokens": max(longest, settings["resources.micro_batch_tokens"]) * rng.choice([1, 2, 100]),
        "kept_layers": rng.randint(0, layers),
        "layers_kept_on_host": rng.randint(0, layers),
        "keeps_attention": rng.random() < 0.5,
    }
    outcome = train(tmp_path, model, rows, settings | optimizer_keys(optimizer), **placement)
    assert_matches(outcome, train_plainly(model, 2 * in_steps(rows, batch_size), **optimizer))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope(tmp_path, rope):
    model = save_model(tmp_path / "model", rope_parameters={"rope_theta": 100.0, **rope})
    assert_matches(train(tmp_path, model, ROWS), train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


@pytest.mark.parametrize("block", [1, 4, 7])
def test_a_window_in_blocks_of_queries(tmp_path, monkeypatch, device, block):
    monkeypatch.setattr(dispatch, "WINDOW_BLOCK", block)
    model = save_model(tmp_path / "model", "mistral", num_hidden_layers=2)
    outcome = train(tmp_path, model, ROWS, {"resources.device": device})
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


def test_the_objective_is_told_where_each_chunk_lies_in_the_step(tmp_path, monkeypatch):
    spans, loss = [], SupervisedLoss.__call__
    monkeypatch.setattr(
        SupervisedLoss, "__call__", lambda self, scores, span: spans.append((self, span)) or loss(self, scores, span)
    )
    settings = {"train.batch_size": len(ROWS), "resources.micro_batch_tokens": 24}
    train(tmp_path, save_model(tmp_path / "model"), ROWS, settings, pass_tokens=48, head_chunk_tokens=5)
    trained = sum(label != -100 for row in ROWS for label in row["labels"][1:])
    spans = [
        span for token_loss, span in spans if token_loss.trained_tokens == trained
    ]  # the others are the self-check's
    assert [index for span in spans for index in range(span.start, span.stop)] == list(range(trained))


def test_labels_need_not_be_the_tokens(tmp_path):
    model = save_model(tmp_path / "model")
    rows = [{"input_ids": row["input_ids"], "labels": row["input_ids"][::-1]} for row in ROWS]
    assert_matches(train(tmp_path, model, rows), train_plainly(model, in_steps(rows, 4), **OPTIMIZER))


@pytest.mark.slow
@pytest.mark.gpu_tier
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_dropout_is_replayed_in_the_recompute(tmp_path, device, compile):
    """With an example to a micro-batch and the same seeds, the oracle draws the same masks, and keeps them."""
    model = save_model(tmp_path / "model", attention_dropout=0.3, num_hidden_layers=2)
    rows = random_rows(8, shortest=12, longest=12)

    def seed_each_layer(plain, step, number):
        for layer, seeds in zip(plain.model.layers, dropout_seeds((0, step), 2, 4), strict=True):
            layer._forward_pre_hooks.clear()
            layer.register_forward_pre_hook(lambda *_, seed=seeds[number]: torch.manual_seed(seed) and None)

    oracle = train_plainly(model, in_steps(rows, 4), **OPTIMIZER, device=device, before_example=seed_each_layer)
    settings = {
        "resources.device": device,
        "resources.compile": compile,
        "resources.micro_batch_tokens": 12,
        "model.attention": "eager",
    }
    assert_matches(train(tmp_path, model, rows, settings, kept_layers=1), oracle)
    without = train(tmp_path / "without", model, rows, {"model.overrides": {"attention_dropout": 0.0}})
    assert without.losses[0] != pytest.approx(oracle.losses[0], rel=1e-4)


@pytest.mark.slow
def test_compiled(tmp_path, device):
    """Whole rows and packed ones, layers with a window and without, kept and not, with state on either side."""
    model = save_model(tmp_path / "model", "qwen2", tie_word_embeddings=True)
    rows = random_rows(4, shortest=24, longest=24) + ROWS
    settings = {"resources.device": device, "resources.compile": True, "resources.micro_batch_tokens": 48}
    outcome = train(tmp_path, model, rows, settings, resident_layers=2, pass_tokens=48, kept_layers=2)
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))
