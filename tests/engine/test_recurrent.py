"""Layers with convolutions, linear attention or state spaces are packed, chunked and compiled like any other."""

import json
from collections import Counter

import pytest
import torch
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as cached_graphs
from torch._dynamo.utils import counters
from transformers import AutoConfig

from megatrain_cli.core.capabilities import Capabilities, DeviceFeatures
from megatrain_cli.engine.layer_runner import _forward, _recompute
from megatrain_cli.engine.row_states import RowStates
from megatrain_cli.events import Notice
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.ops.linear import o_proj
from megatrain_cli.models.ops.recurrent import mixers
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck import check
from megatrain_cli.setup import run_setup
from tests.engine.test_bf16 import ERRATIC, assert_as_close_as_autocast
from tests.engine.test_families import OPTIMIZER, SETTINGS
from tests.engine.test_keeping import compile_without_kernels
from tests.engine.test_long_rows import was_cut
from tests.support import recurrent_models
from tests.support.families import LINEAR
from tests.support.oracle import train_plainly
from tests.support.recurrent_models import MODELS
from tests.support.tiny import assert_matches, in_steps, optimizer_keys, random_rows, train

pytestmark = pytest.mark.slow

# Some are shorter than a convolution. In chunks of 12, the others end with one of 1, 2, 3 and 12 tokens.
ROWS = [random_rows(1, length, length, seed=length)[0] for length in (37, 2, 3, 7, 26, 5, 15, 24)]
ONLY_RECURRENT = {
    "delta-rule": {"num_hidden_layers": 2, "layer_types": [LINEAR, LINEAR]},
    "mamba2": {"num_hidden_layers": 2, "layers_block_type": [LINEAR, LINEAR]},
    "mamba-alone": {},
}


def method_of(folder):
    return json.loads((folder / "run/summary.json").read_text())["method"]


@pytest.mark.parametrize("kind", MODELS)
def test_packed_rows_and_chunks_of_long_ones(tmp_path, monkeypatch, device, kind):
    pass_on, fitted = RowStates.pass_on, []

    def noting(states, call):
        before = states._buffer
        pass_on(states, call)
        if call is not None and call.documents.chunk and call.documents.chunk.size == 12:  # not the self-check's
            fitted.append(states._buffer is before and sum(map(len, call.last_states)) == len(call.first_states))

    monkeypatch.setattr(RowStates, "pass_on", noting)
    model = recurrent_models.save(kind, tmp_path / "model")
    settings = SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 12}
    outcome = train(tmp_path, model, ROWS, settings, kept_layers=1, layers_kept_on_host=1, keeps_attention=False)
    assert method_of(tmp_path)["rows"] == "packed" and was_cut(tmp_path)
    assert fitted and all(fitted), "the plan must count the states exactly"
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


def test_kept_attention_beside_a_recurrence(tmp_path, device):
    model = recurrent_models.save("mamba2-beside-attention", tmp_path / "model")
    settings = SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 12}
    frozen = ["*embed*", "*layers.0.mamba.*"]
    outcome = train(tmp_path, model, ROWS, settings | {"model.freeze": frozen}, kept_layers=1, layers_kept_on_host=1)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER, freeze=frozen))


@pytest.mark.parametrize(("kind", "name"), [("delta-rule", "linear_attn"), ("mamba", "mamba"), ("convolution", "conv")])
def test_the_projection_that_ends_a_mixer_can_be_kept(kind, name):
    model = StreamedModel(recurrent_models.config_of(kind, intermediate_size=144), torch.device("cpu"))
    assert o_proj(model.layers[0], model.layout.hidden_size) is model.layers[0].get_submodule(name).out_proj


@pytest.mark.parametrize("kind", ["delta-rule", "channel-decay", "mamba2", "mamba-alone"])
def test_changing_one_packed_example_changes_no_other(tmp_path, monkeypatch, device, kind):
    logits, epilogue = [], StreamedModel.epilogue
    monkeypatch.setattr(StreamedModel, "epilogue", lambda *given: logits.append(epilogue(*given)) or logits[-1])
    model = recurrent_models.save(kind, tmp_path / "model")
    settings = {"resources.device": device, "resources.micro_batch_tokens": 128, "train.batch_size": 8}
    settings |= {"train.precision": "bf16" if device == "cuda" else "fp32"}
    lengths = [19, 18, 17, 16, 15, 14, 3, 2]  # in the order of packing
    rows = [{"input_ids": random_rows(1, length, length, seed=length)[0]["input_ids"]} for length in lengths]
    by_run = []
    for run in range(2):
        rows[1] = {"input_ids": [10 + run] * lengths[1]}
        train(tmp_path / str(run), model, rows, settings)
        by_run.append(logits[-1].split([length - 1 for length in lengths]))
    assert method_of(tmp_path / "1")["rows"] == "packed"
    assert [number for number, pair in enumerate(zip(*by_run, strict=True)) if not torch.equal(*pair)] == [1]


@pytest.mark.parametrize("why", ["a-fault", "asked-for"])
def test_the_models_own_recurrences_remain(tmp_path, monkeypatch, why):
    monkeypatch.setattr(run_setup, "choose_execution", check.choose_execution)
    monkeypatch.setattr(mixers, "softplus", torch.sigmoid)
    model, events = recurrent_models.save("mamba-alone", tmp_path / "model"), []
    settings = SETTINGS | {"model.attention": "eager" if why == "asked-for" else "auto"}
    assert_matches(
        train(tmp_path, model, ROWS[:4], settings, events=events), train_plainly(model, [ROWS[:4]], **OPTIMIZER)
    )
    said = any("its own convolutions" in event.text for event in events if isinstance(event, Notice))
    assert (method_of(tmp_path)["rows"], said) == ("padded", why == "a-fault")


@pytest.mark.parametrize(
    ("config", "our_recurrences", "uncompiled"),
    [
        (recurrent_models.config_of("delta-rule"), True, set()),
        (recurrent_models.config_of("delta-rule"), False, {0, 2}),
        (AutoConfig.for_model("minimax", num_hidden_layers=2), True, {1}),
        (AutoConfig.for_model("recurrent_gemma", num_hidden_layers=3), True, {0, 1}),
    ],
)
def test_only_the_models_own_recurrences_are_left_uncompiled(config, our_recurrences, uncompiled):
    layout = StreamedModel(config, torch.device("cpu"), ExecutionConfig(our_recurrences=our_recurrences)).layout
    assert Capabilities.resolve(DeviceFeatures(), layout, 4).uncompiled_layers == uncompiled


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["delta-rule", "channel-decay", "mamba2", "mamba"])
@pytest.mark.parametrize("micro_batch", [600, 128], ids=["packed", "chunked"])
def test_compiled_in_bf16(tmp_path, kind, micro_batch):
    model = recurrent_models.save(kind, tmp_path / "model")
    settings = {"resources.compile": True, "resources.micro_batch_tokens": micro_batch}
    torch.compiler.reset()
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, 100, 300), "cuda", settings, ERRATIC)


@pytest.mark.parametrize("kind", ["channel-decay", "mamba2", "mamba"])
def test_uncompiled_in_bf16(tmp_path, device, kind):
    """The longer rows pass in chunks. test_bf16.py has the delta rule."""
    model = recurrent_models.save(kind, tmp_path / "model")
    rows, settings = random_rows(24, 4, 20), {"resources.micro_batch_tokens": 16}
    assert_as_close_as_autocast(tmp_path, model, rows, device, settings, ERRATIC)


@pytest.mark.parametrize(("kind", "chunked"), [("delta-rule", False), ("mamba2", True), ("mamba-alone", False)])
def test_one_graph_forward_and_one_for_the_recompute(tmp_path, monkeypatch, device, kind, chunked):
    """Whatever the lengths and the number of documents. The models have only recurrent layers."""
    compile_ = torch.compile
    compile_without_kernels(monkeypatch)
    if kind != "delta-rule":  # tracing the backward takes most of the time, and the twins share theirs
        monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend="eager"))
    model = recurrent_models.save(kind, tmp_path / "model", **ONLY_RECURRENT[kind])
    lengths = (40, 75, 66, 35) if chunked else (9, 8, 12, 2, 5, 3, 4, 6, 7, 11, 2, 13)
    rows = [{"input_ids": random_rows(1, length, length, seed=length)[0]["input_ids"]} for length in lengths]
    size = 1 if chunked else 4
    optimizer = OPTIMIZER | {"lr": 3e-4}  # at the usual rate, the oracle's own third norm is 1e-4 from fp64's
    settings = optimizer_keys(optimizer) | {"resources.device": device, "resources.compile": True}
    settings |= {"train.batch_size": size}
    outcome = train(tmp_path, model, rows, settings | {"resources.micro_batch_tokens": 16 if chunked else 24})
    graphs = Counter(code.co_name for code in (_forward.__code__, _recompute.__code__) for _ in cached_graphs(code))
    assert graphs == {"_forward": 1, "_recompute": 1} and not counters["graph_break"]
    assert_matches(outcome, train_plainly(model, in_steps(rows, size), **optimizer))


def test_a_micro_batch_reuses_its_graphs_wherever_it_lies_in_a_pass(tmp_path, monkeypatch, device):
    """Packed examples first come after whole rows, then before any, then alone and as few as two tokens."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend="eager"))
    torch.compiler.reset()
    model = recurrent_models.save("mamba-alone", tmp_path / "model")
    steps = [(16, 16, 5, 6), (16, 16, 4, 7), (9, 8, 7, 5), (15, 14, 3, 2), (16, 16, 16, 3)]
    rows = [{"input_ids": random_rows(1, length, length)[0]["input_ids"]} for step in steps for length in step]
    settings = {"resources.device": device, "resources.compile": True, "resources.micro_batch_tokens": 32}
    train(tmp_path, model, rows, settings)
    assert [len(cached_graphs(function.__code__)) for function in (_forward, _recompute)] == [2, 2]
