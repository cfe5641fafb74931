"""Models that select their keys train packed, through our attention, and with no square of a row's length."""

import json

import pytest

from megatrain_cli.models.ops.attention.sparse import selection
from tests.support import sparse_models
from tests.support.oracle import train_plainly
from tests.support.sparse_models import OPTIMIZER, ROWS
from tests.support.tiny import assert_matches, in_steps, optimizer_keys, train

pytestmark = pytest.mark.slow

SETTINGS = optimizer_keys(OPTIMIZER) | {"resources.micro_batch_tokens": 64}


def assert_trains_exactly(folder, model_type, rows, settings, **placement):
    model = sparse_models.save(model_type, folder / "model")
    outcome = train(folder, model, rows, SETTINGS | settings, **placement)
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))
    method = json.loads((folder / "run/summary.json").read_text())["method"]
    assert (method["attention"], method["rows"]) == ("megatrain", "packed")


@pytest.mark.parametrize("model_type", sparse_models.SETTINGS)
def test_documents_on_both_sides_of_the_top_k(tmp_path, monkeypatch, model_type):
    """The indexers' weights get no gradient, so they must not decay either."""
    monkeypatch.setattr(selection, "WINDOW_BLOCK", 7)  # several blocks, which end within groups of keys
    assert_trains_exactly(tmp_path, model_type, ROWS, {}, kept_layers=1, layers_kept_on_host=1)
