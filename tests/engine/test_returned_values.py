"""A layer may return more than the hidden state, which the model passes to later layers."""

import pytest
import torch

from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from tests.support import families, sparse_models
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.oracle import generate_plainly, load_plainly, train_plainly
from tests.support.sparse_models import OPTIMIZER, ROWS
from tests.support.tiny import assert_matches, in_steps, optimizer_keys, train

ZAYA = families.TOKENS | {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "moe_intermediate_size": 16,
    "num_experts": 4,
    "router_hidden_size": 8,
}
# With few heads, many of the indexer's scores tie at zero, and a GPU breaks those ties otherwise than the CPU.
UNTIED = {"index_n_heads": 32}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "changes"), [("glm_moe_dsa", UNTIED), ("zaya", ZAYA)], ids=["indices", "floats"]
)
def test_training_in_several_passes(tmp_path, device, model_type, changes):
    """Zaya's routers add up their states, so each gets gradients from all the later ones."""
    model = sparse_models.save(model_type, tmp_path / "model", **changes)
    settings = optimizer_keys(OPTIMIZER) | {"resources.device": device, "resources.micro_batch_tokens": 40}
    outcome = train(tmp_path, model, ROWS, settings, pass_tokens=64, saved_on_host=2)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["glm_moe_dsa", "hy_v4"])
def test_generation_with_shared_indices(tmp_path, model_type):
    model = sparse_models.save(model_type, tmp_path / "model", index_n_heads=32, eos_token_id=None)
    plain = load_plainly(model)
    assert generate(model, cache_on_host=True) == [generate_plainly(plain, prompt, NEW) for prompt in PROMPTS]


@pytest.mark.parametrize(("sharing", "held"), [(True, (sparse_models.TOP_K, 2)), (False, (0, 0))])
def test_the_layout_counts_the_indices_of_each_indexer(sharing, held):
    config = sparse_models.config_of("glm_moe_dsa")
    widths = StreamedModel(config, torch.device("cpu"), ExecutionConfig(sharing=sharing)).layout.widths
    assert (widths.returned, widths.returning_layers) == held
