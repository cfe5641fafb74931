"""A second start takes its graphs from the cache."""

import pytest
import torch
from torch._dynamo.utils import counters

from megatrain_cli.events import Progress
from megatrain_cli.hardware import compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.system.caches import source_digest
from tests.support.oracle import train_plainly
from tests.support.tiny import OPTIMIZER, assert_matches, in_steps, random_rows, save_model, train


@pytest.mark.slow
def test_a_second_start_traces_no_backward_and_trains_the_same(tmp_path, monkeypatch, device):
    """The layer's graphs have autograd.Functions, our operators and `sdpa_kernel`, and serve two numbers of rows."""
    if device == "cpu":  # whose kernels would take most of the time to build
        monkeypatch.setitem(compiler._INDUCTOR_OPTIONS, "fallback_by_default", True)
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    rows = random_rows(10, 12, 12)
    settings = {"resources.device": device, "resources.compile": True}
    oracle = train_plainly(model, in_steps(rows, 4), **OPTIMIZER)
    graphs = []
    for start in ("first", "second"):
        torch.compiler.reset()
        counters.clear()
        assert_matches(train(tmp_path / start, model, rows, settings, events=(events := [])), oracle)
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] == graphs[1] == counters["aot_autograd"]["autograd_cache_hit"], counters["aot_autograd"]
    assert source_digest(*compiler.OPERATOR_PACKAGES) in torch.compiler.config.cache_key_tag
    compiling = [event for event in events if isinstance(event, Progress) and event.task.startswith("Compiling")]
    assert [(event.task, event.done) for event in compiling] == [("Compiling, and step 1", done) for done in (0, 1)]


@pytest.mark.slow
def test_a_function_with_another_backward_is_not_served_from_the_cache(monkeypatch):
    """torch does not cache an autograd.Function unless told to, so this holds it to what that relies on."""
    monkeypatch.setitem(compiler._INDUCTOR_OPTIONS, "fallback_by_default", True)

    def gradient(slope):
        class Sloped(torch.autograd.Function):
            @staticmethod
            def forward(context, values):
                return values.cos()

            @staticmethod
            def backward(context, grad_output):
                return grad_output * slope

        torch.compiler.reset()
        values = torch.ones(3, requires_grad=True)
        run = compiler.Compiler(Device(), True, print).run
        counters.clear()
        run(lambda values: Sloped.apply(values), lambda function: function(values)).sum().backward()
        return values.grad[0].item()

    assert [gradient(2), gradient(3), gradient(2)] == [2, 3, 2]
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
