"""An embedding and a head that travel in parts."""

import json
import random

import pytest
import torch

from megatrain_cli.core.vocabulary_shards import end_sizes, shard_vocabulary
from megatrain_cli.engine.slots import Slot
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck.check import Request, choose_execution
from tests.engine.test_bf16 import assert_as_close_as_autocast
from tests.engine.test_families import OPTIMIZER as FAMILY_OPTIMIZER
from tests.engine.test_families import ROWS as FAMILY_ROWS
from tests.engine.test_keeping import compile_without_kernels
from tests.support import families
from tests.support.oracle import evaluate_plainly, load_plainly, train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    edit_tensors,
    in_steps,
    optimizer_keys,
    random_rows,
    read_metrics,
    save_model,
    train,
)

ROWS = random_rows(10)
PARTS = {"part_size": 32 * 40, "head_chunk_tokens": 20}  # of 97 rows: 40, 40 and 17
tied_and_not = pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])


@pytest.mark.gpu_tier
@tied_and_not
@pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])
@pytest.mark.parametrize("placement", [{}, {"pass_tokens": 24, "resident_layers": 2}], ids=["one-pass", "passes"])
def test_training_equals_the_oracle(tmp_path, device, tied, max_grad_norm, placement):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    optimizer = OPTIMIZER | {"max_grad_norm": max_grad_norm}
    settings = {"resources.device": device, "resources.micro_batch_tokens": 24} | optimizer_keys(optimizer)
    outcome = train(tmp_path, model, ROWS, settings, **PARTS, **placement)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **optimizer))


@pytest.mark.parametrize(
    ("key", "frozen"),
    [
        ("llama", ["*embed*"]),
        ("llama", ["lm_head.*"]),
        ("llama", ["*embed*", "*layers*", "model.norm.*"]),
        ("gemma", ["*embed*"]),
        ("phi", ["lm_head.weight"]),
        ("phi", ["lm_head.bias"]),
        ("gemma4", ["*embed_tokens.*"]),
        ("gemma4", ["*embed_tokens_per_layer.*"]),
    ],
)
def test_frozen_tables_and_evaluation(tmp_path, key, frozen):
    model, held_out = families.save(key, tmp_path / "model"), random_rows(3, seed=1)
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    settings = {"model.freeze": frozen, "data.eval_path": str(tmp_path / "held.jsonl"), "train.eval_every": 1}
    outcome = train(tmp_path, model, FAMILY_ROWS, settings | optimizer_keys(FAMILY_OPTIMIZER), **PARTS)
    assert_matches(outcome, train_plainly(model, in_steps(FAMILY_ROWS, 4), **FAMILY_OPTIMIZER, freeze=frozen))
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), held_out)
    assert read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("key", families.FAMILIES)
def test_each_family_passes_the_self_check_and_trains(tmp_path, key):
    config = families.config_of(key)
    layout = StreamedModel(config, torch.device("cpu")).layout
    assert any(table.is_head for table in layout.tables) and any(table.looked_up for table in layout.tables)
    assert choose_execution(
        config, layout, Request(40, True, False, torch.bfloat16, shards_vocabulary=True)
    ).shards_vocabulary
    model = families.save(key, tmp_path / "model")
    outcome = train(tmp_path, model, FAMILY_ROWS, optimizer_keys(FAMILY_OPTIMIZER), **PARTS)
    assert_matches(outcome, train_plainly(model, in_steps(FAMILY_ROWS, 4), **FAMILY_OPTIMIZER))


def test_a_tail_that_mixes_the_logits_keeps_its_head_whole(monkeypatch):
    config, kind = families.config_of("llama"), type(families.build("llama"))
    forward = kind.forward

    def centred(model, *arguments, labels=None, **named):
        output = forward(model, *arguments, **named)
        output.logits = output.logits - output.logits.mean(-1, keepdim=True)
        output.loss = None if labels is None else model.loss_function(output.logits, labels, model.config.vocab_size)
        return output

    monkeypatch.setattr(kind, "forward", centred)
    layout = StreamedModel(config, torch.device("cpu")).layout
    assert not choose_execution(
        config, layout, Request(40, True, False, torch.float32, shards_vocabulary=True)
    ).shards_vocabulary


@tied_and_not
@pytest.mark.slow
def test_bf16_with_confident_logits(tmp_path, device, tied):
    """Large logits would show any difference between the head's two passes."""
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=tied)
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].mul_(12))
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, shortest=16), device, {}, **PARTS)


@pytest.mark.gpu
def test_compiled(tmp_path):
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, tie_word_embeddings=True)
    edit_tensors(model, lambda tensors: tensors["model.norm.weight"].mul_(12))
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, 24), "cuda", {"resources.compile": True}, **PARTS)


@pytest.mark.slow
def test_traced(tmp_path, monkeypatch):
    compile_without_kernels(monkeypatch)
    model = save_model(tmp_path / "model", tie_word_embeddings=True, num_hidden_layers=1)
    outcome = train(tmp_path, model, ROWS, {"resources.compile": True}, **PARTS)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


@tied_and_not
def test_no_slot_holds_a_table(tmp_path, monkeypatch, tied):
    sizes, make = [], Slot.__init__
    monkeypatch.setattr(
        Slot, "__init__", lambda slot, buffer, *rest: sizes.append(len(buffer)) or make(slot, buffer, *rest)
    )
    model = save_model(tmp_path / "model", vocab_size=5000, tie_word_embeddings=tied)
    train(tmp_path, model, ROWS, part_size=2**14)
    assert max(sizes) < 5000 * 32 / 4 and sizes.count(2**14) == 2


@pytest.mark.parametrize("key", ["llama", "phi", "gpt2", "opt", "gemma3n", "gemma4"])
def test_the_parts_cover_a_unit_once_and_are_counted(key):
    layout, rng = StreamedModel(families.config_of(key), torch.device("cpu")).layout, random.Random(0)
    for size in (1, *(rng.randint(30, 20_000) for _ in range(5))):
        counted = end_sizes(layout, size)
        for unit in layout.ends:
            shards = shard_vocabulary(layout, unit, size)
            covered = sorted(at for run in shards.places for at in range(run.start, run.start + run.size))
            assert covered == [at for run in unit.tensors for at in range(run.offset, run.offset + run.size)]
            assert max(part.size for part in shards.units[1:]) <= counted.shard
