"""However a micro-batch falls into documents, it reuses the compiled graphs."""

import pytest

from tests.support.graph_counts import GraphCounts, trace_only
from tests.support.tiny import random_rows, save_model, train

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ({}, {}),
        ({}, {"train.precision": "bf16"}),
        ({}, {"model.attention": "eager"}),
        ({"attention_dropout": 0.1}, {"train.precision": "bf16"}),
    ],
    ids=["fp32", "bf16", "eager-attention", "dropout"],
)
def test_nothing_is_compiled_after_the_second_step(tmp_path, monkeypatch, device, changes, settings):
    """Most of these attend a document at a time, outside the graphs."""
    trace_only(monkeypatch)
    model = save_model(tmp_path / "model", num_hidden_layers=1, **changes)
    # Each step has shorter rows than the last, and so more of them in a micro-batch.
    rows = [row for count in range(2, 8) for row in random_rows(12, 96 // count - 5, 96 // count, seed=count)]
    settings = settings | {"resources.device": device, "resources.compile": True}
    settings |= {"train.batch_size": 12, "resources.micro_batch_tokens": 96}
    train(tmp_path, model, rows, settings, events=(counts := GraphCounts()))
    assert len(counts) == 6 and 0 < counts[1] == counts[-1], counts
