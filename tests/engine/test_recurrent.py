"""Layers with convolutions, linear attention or state spaces are packed, chunked and compiled like any other."""

import json
from collections import Counter

import pytest
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as cached_graphs
from torch._dynamo.utils import counters

from megatrain_cli.engine.layer_runner import _forward, _recompute
from tests.engine.test_families import OPTIMIZER, SETTINGS
from tests.engine.test_keeping import compile_without_kernels
from tests.engine.test_long_rows import was_cut
from tests.support import recurrent_models
from tests.support.families import LINEAR
from tests.support.oracle import train_plainly
from tests.support.recurrent_models import MODELS
from tests.support.tiny import assert_matches, in_steps, random_rows, train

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
def test_packed_rows_and_chunks_of_long_ones(tmp_path, device, kind):
    model = recurrent_models.save(kind, tmp_path / "model")
    settings = SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 12}
    outcome = train(tmp_path, model, ROWS, settings, kept_layers=1, layers_kept_on_host=1, keeps_attention=False)
    assert method_of(tmp_path)["rows"] == "packed" and was_cut(tmp_path)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


@pytest.mark.parametrize(
    ("kind", "chunked"), [("delta-rule", False), ("delta-rule", True), ("mamba2", False), ("mamba-alone", False)]
)
def test_one_graph_forward_and_one_for_the_recompute(tmp_path, monkeypatch, device, kind, chunked):
    """Whatever the lengths and the number of documents. The models have only recurrent layers."""
    compile_without_kernels(monkeypatch)
    model = recurrent_models.save(kind, tmp_path / "model", **ONLY_RECURRENT[kind])
    lengths = (40, 75, 66, 35) if chunked else (9, 8, 12, 2, 5, 3, 4, 6, 7, 11, 2, 13)
    rows = [{"input_ids": random_rows(1, length, length, seed=length)[0]["input_ids"]} for length in lengths]
    size = 1 if chunked else 4
    settings = SETTINGS | {"resources.device": device, "resources.compile": True, "train.batch_size": size}
    outcome = train(tmp_path, model, rows, settings | {"resources.micro_batch_tokens": 16 if chunked else 24})
    graphs = Counter(code.co_name for code in (_forward.__code__, _recompute.__code__) for _ in cached_graphs(code))
    assert graphs == {"_forward": 1, "_recompute": 1} and not counters["graph_break"]
    assert_matches(outcome, train_plainly(model, in_steps(rows, size), **OPTIMIZER))
