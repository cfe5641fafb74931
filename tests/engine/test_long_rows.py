"""Rows that pass through a layer in chunks."""

import json
import random

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import in_passes, pack
from megatrain_cli.engine.engine import Engine
from megatrain_cli.events import Notice
from megatrain_cli.models.ops.attention import chunked, kernels
from megatrain_cli.models.ops.attention.chunked import RowChunk, RowKeys, Scoring, attend_in_chunks
from megatrain_cli.models.ops.attention.flex import in_full
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck.check import Request, choose_execution
from tests.engine.test_bf16 import ERRATIC, WIDE, assert_as_close_as_autocast
from tests.engine.test_families import OPTIMIZER as FAMILY_OPTIMIZER
from tests.engine.test_families import ROWS as FAMILY_ROWS
from tests.engine.test_keeping import compile_without_kernels
from tests.support import families
from tests.support.oracle import evaluate_plainly, load_plainly, train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    edit_config,
    edit_tensors,
    in_steps,
    optimizer_keys,
    random_rows,
    read_metrics,
    save_model,
    train,
)

ROWS = random_rows(10, 2, 60)
# Their attention is their own, or a position depends on the row's length.
WHOLE_ONLY = {"falcon", "falcon_new", "phi3_longrope", "llama4", "llama4_multimodal"}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(chunked, "KEY_BLOCK", 16)
    monkeypatch.setattr(kernels, "SCORE_TILE", 5)


def was_cut(folder):
    return json.loads((folder / "run/summary.json").read_text())["plan"]["longest_cut_row"] > 0


def in_chunks(inputs, sinks, grad_output, size, scoring):
    """As the engine goes through a row. Returns the output, then the gradients."""
    length = len(grad_output)
    row = RowKeys(grad_output.new_empty(0), grad_output.new_empty(0, dtype=torch.float32), key_width=1)

    def chunk(start):
        chunks = [part[start : start + size] for part in inputs]
        return attend_in_chunks(chunks, sinks, RowChunk(start, size, length, row), scoring, None, False)

    with torch.no_grad():
        output = torch.cat([chunk(start) for start in range(0, length, size)])
    for start in reversed(range(0, length, size)):
        chunk(start).backward(grad_output[start : start + size])
    return [output, *(leaf.grad for leaf in (*inputs, sinks) if leaf is not None)]


def whole(inputs, sinks, grad_output, scoring):
    leaves = [leaf.detach().float().requires_grad_() for leaf in (*inputs, sinks) if leaf is not None]
    visible = torch.ones(len(grad_output), len(grad_output), dtype=torch.bool, device=grad_output.device).tril()
    visible = visible.triu(1 - scoring.window) if scoring.window else visible
    parts = (part.transpose(0, 1)[None] for part in leaves[:3])
    output = in_full(*parts, visible, scoring.scale, 0.0, scoring.softcap, sinks if sinks is None else leaves[3])
    output = output[0].transpose(0, 1)
    return [output.detach(), *torch.autograd.grad(output, leaves, grad_output.float())]


@pytest.mark.parametrize("seed", range(40))
def test_attention_in_chunks_equals_the_square(small_blocks, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    length, key_heads, group = rng.randint(2, 50), rng.randint(1, 2), rng.randint(1, 3)
    shapes = (key_heads * group, 6), (key_heads, 6), (key_heads, rng.choice([4, 6, 8]))
    inputs = [torch.randn(length, *shape, requires_grad=True) for shape in shapes]
    sinks = torch.randn(key_heads * group, requires_grad=True) if rng.random() < 0.3 else None
    scoring = Scoring(rng.choice([None, rng.randint(1, 40)]), 0.7, rng.choice([None, None, 2.0]), flash=False)
    grad_output = torch.randn(length, key_heads * group, shapes[2][1])
    ours = in_chunks(inputs, sinks, grad_output, rng.randint(1, length), scoring)
    torch.testing.assert_close(ours, whole(inputs, sinks, grad_output, scoring), rtol=1e-4, atol=2e-5)


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize(("length", "window"), [(2048, None), (1793, None), (1900, None), (1900, 300), (1900, 700)])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_the_fused_kernels_in_pieces(monkeypatch, length, window, with_sinks):
    monkeypatch.setattr(chunked, "KEY_BLOCK", 512)
    torch.manual_seed(0)
    *inputs, grad_output = (torch.randn(length, heads, 128, device="cuda").bfloat16() for heads in (6, 2, 2, 6))
    sinks = torch.randn(6, device="cuda", requires_grad=True) if with_sinks else None
    scoring = Scoring(window, 0.2, None, flash=True)
    ours = in_chunks([part.requires_grad_() for part in inputs], sinks, grad_output, 256, scoring)
    for found, exact in zip(ours, whole(inputs, sinks, grad_output, scoring), strict=True):
        assert (found - exact).norm() < 0.01 * exact.norm() * (3 if found.ndim == 1 else 1)


PLACEMENTS = {
    "plain": {},
    "inputs-on-host": {"saved_on_host": 5},
    "kept": {"kept_layers": 2, "layers_kept_on_host": 2},
    "projections-kept": {"kept_layers": 2, "layers_kept_on_host": 3, "keeps_attention": False},
    "passes": {"pass_tokens": 60, "saved_on_host": 3, "layers_kept_on_host": 5},
}


@pytest.mark.slow
@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("size", "packing"), [(7, True), (16, False), (29, True)])
def test_training_equals_the_oracle(tmp_path, small_blocks, device, placement, size, packing):
    """Three of the layers have a window."""
    model = save_model(tmp_path / "model", "qwen3", tie_word_embeddings=packing)
    settings = {"resources.device": device, "resources.micro_batch_tokens": size, "data.packing": packing}
    outcome = train(tmp_path, model, ROWS, settings, **PLACEMENTS[placement])
    assert was_cut(tmp_path)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


def test_evaluation_and_frozen_weights(tmp_path, device):
    model, held_out = save_model(tmp_path / "model"), random_rows(3, 70, 90, seed=1)
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    frozen = ["*embed*", "*layers.0.*", "*k_proj*"]
    settings = {"resources.device": device, "resources.micro_batch_tokens": 16, "model.freeze": frozen}
    outcome = train(tmp_path, model, ROWS, settings | {"data.eval_path": str(tmp_path / "held.jsonl")})
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER, freeze=frozen))
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), held_out)
    assert read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("key", families.FAMILIES)
def test_each_family_in_pieces_or_whole_with_a_notice(tmp_path, monkeypatch, key):
    of, fitted, events = RowKeys.of, [], []

    def noting(row, *arguments):
        before, views = row._values, of(row, *arguments)
        fitted.extend([row._values is before] * (arguments[0] > 24))  # shorter rows may be the self-check's
        return views

    monkeypatch.setattr(RowKeys, "of", noting)
    model = families.save(key, tmp_path / "model")
    settings = optimizer_keys(FAMILY_OPTIMIZER) | {"resources.micro_batch_tokens": 12}
    outcome = train(tmp_path, model, FAMILY_ROWS, settings, events=events, layers_kept_on_host=2)
    assert_matches(outcome, train_plainly(model, in_steps(FAMILY_ROWS, 4), **FAMILY_OPTIMIZER))
    raised = any("raised to the longest example" in event.text for event in events if isinstance(event, Notice))
    assert was_cut(tmp_path) != raised == (key in WHOLE_ONLY)
    assert all(fitted), "the plan must count the row's keys"


def test_keys_that_are_wider_than_the_config_says_are_counted():
    """JetMoE repeats them for each expert that a token attends with."""
    config = AutoConfig.for_model("jetmoe", num_hidden_layers=2)
    layout = StreamedModel(config, torch.device("cpu")).layout
    execution = choose_execution(config, layout, Request(4096, True, False, torch.float32, chunks_sequences=True))
    counted = StreamedModel(config, torch.device("cpu"), execution).layout.widths.widest_key
    assert counted >= config.num_experts_per_tok * config.num_key_value_heads * config.kv_channels


@pytest.mark.parametrize("change", [{"model.overrides": {"attention_dropout": 0.1}}, {"model.attention": "eager"}])
def test_dropout_and_eager_attention_keep_a_row_whole(tmp_path, change):
    train(tmp_path, save_model(tmp_path / "model"), ROWS, {"resources.micro_batch_tokens": 16} | change)
    assert not was_cut(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 5], ids=["recomputed", "kept"])
def test_bf16_with_a_large_key_bias(tmp_path, device, kept):
    def enlarge(tensors):
        tensors["model.layers.3.self_attn.q_proj.bias"][[15, 47]] = 10
        tensors["model.layers.3.self_attn.k_proj.bias"][15] = 400

    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "use_sliding_window": False}
    slow_rotation = {"rope_type": "default", "rope_theta": 1e6}
    model = save_model(tmp_path / "model", "qwen2", dtype=torch.bfloat16, **shape, rope_parameters=slow_rotation)
    edit_tensors(model, enlarge)
    rows, settings = random_rows(48, 48, 48), {"resources.micro_batch_tokens": 16}
    assert_as_close_as_autocast(tmp_path, model, rows, device, settings, ERRATIC, layers_kept_on_host=kept)
    assert was_cut(tmp_path)


@pytest.mark.gpu
def test_compiled_on_the_fused_kernels(tmp_path, monkeypatch):
    monkeypatch.setattr(chunked, "KEY_BLOCK", 256)
    model = save_model(tmp_path / "model", "qwen2", dtype=torch.bfloat16, **WIDE, sliding_window=200)
    rows = random_rows(48, 300, 700, vocabulary=512)
    settings = {"resources.compile": True, "resources.micro_batch_tokens": 128}
    assert_as_close_as_autocast(tmp_path, model, rows, "cuda", settings, layers_kept_on_host=3)


@pytest.mark.slow
def test_later_pieces_and_other_lengths_compile_nothing(tmp_path, monkeypatch):
    compile_without_kernels(monkeypatch)
    model, graphs = save_model(tmp_path / "model"), []
    rows = [random_rows(1, length, length, seed=length)[0] for length in (40, 75, 64, 35, 99)]
    step = Engine.queue_step
    monkeypatch.setattr(
        Engine, "queue_step", lambda *given: (step(*given), graphs.append(counters["stats"]["unique_graphs"]))[0]
    )
    settings = {"resources.compile": True, "resources.micro_batch_tokens": 16, "train.batch_size": 1}
    outcome = train(tmp_path, model, rows, settings, layers_kept_on_host=3)
    assert graphs[-5] == graphs[-1] > 0
    assert_matches(outcome, train_plainly(model, in_steps(rows, 1), **OPTIMIZER))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.slow
def test_no_tensor_grows_faster_than_the_row(tmp_path, monkeypatch, family):
    """Nor is any as wide as the feed-forward block or the vocabulary, for the whole row."""
    largest, run_pass = [0], Engine._run_pass

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), named=None):
            result = operation(*arguments, **(named or {}))
            largest[0] = max([largest[0], *(leaf.numel() for leaf in tree_leaves(result) if torch.is_tensor(leaf))])
            return result

    def watched(*arguments):
        with Watching():
            return run_pass(*arguments)

    monkeypatch.setattr(Engine, "_run_pass", watched)
    monkeypatch.setattr(kernels, "SCORE_TILE", 128)
    model, length = families.save(family, tmp_path / "model"), 1536
    edit_config(model, max_position_embeddings=length)
    config, row = families.config_of(family), random_rows(1, length, length)
    train(tmp_path, model, row, {"resources.micro_batch_tokens": 128}, head_chunk_tokens=128)
    keys_and_values = 2 * config.num_key_value_heads * config.head_dim
    assert length * config.hidden_size <= largest[0] <= max(length * max(config.hidden_size, keys_and_values), 2**17)


@pytest.mark.parametrize("seed", range(20))
def test_a_rows_pieces_are_in_order_and_in_one_pass(seed):
    rng = random.Random(seed)
    lengths, limit = [rng.randint(2, 40) for _ in range(rng.randint(1, 9))], rng.randint(1, 30)
    examples = [Example(ids := 100 * number + np.arange(1, length + 1), ids) for number, length in enumerate(lengths)]
    batches, pass_tokens = pack(examples, limit, None, True), max(lengths) + rng.randint(0, 30)
    assert all(batch.input_ids.size <= limit for batch in batches)
    seen = []
    for span in in_passes(batches, max(pass_tokens, limit)):
        ids, positions, targets = (
            np.concatenate([getattr(batch, name)[0] for batch in batches[span]])
            for name in ("input_ids", "position_ids", "targets")
        )
        assert len(ids) <= max(pass_tokens, limit) and positions[0] == 0 and (ids % 100 == positions + 1).all()
        assert ((targets[:-1] == ids[1:]) == (positions[1:] > 0)).all() and targets[-1] == -100
        seen += ids.tolist()
    assert sorted(seen) == [token for example in examples for token in example.input_ids]
