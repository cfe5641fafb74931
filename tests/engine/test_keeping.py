"""What keeping saves, and that the plan counts it. test_parity.py has the arithmetic."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.models.ops.attention.saved import AttentionBuffer
from megatrain_cli.models.ops.linear import keeping, o_proj, take_over
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.setup.run_setup import Setup
from tests.support import families
from tests.support.oracle import train_plainly
from tests.support.tiny import OPTIMIZER, assert_matches, in_steps, random_rows, save_model, train


def calls_in_each_backward(monkeypatch, *operations):
    backward, counts = LayerRunner.layer_backward, []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), named=None):
            counts[-1] += operation.overloadpacket in operations
            return operation(*arguments, **(named or {}))

    def counting(*arguments):
        counts.append(0)
        with Counting():
            return backward(*arguments)

    monkeypatch.setattr(LayerRunner, "layer_backward", counting)
    return counts


def test_kept_projections_are_not_recomputed(tmp_path, monkeypatch):
    counts = calls_in_each_backward(monkeypatch, torch.ops.aten.mm, torch.ops.aten.addmm)
    placement = {"kept_layers": 2, "layers_kept_on_host": 2, "keeps_attention": False}
    train(tmp_path, save_model(tmp_path / "model"), random_rows(4), **placement)
    # Each of the seven projections has one for its input's gradient.
    assert counts[-5:] == [7 + 1] * 2 + [7 + 6] * 2 + [7 + 7]


def test_kept_attention_is_not_recomputed(tmp_path, monkeypatch):
    counts = calls_in_each_backward(monkeypatch, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu)
    train(tmp_path, save_model(tmp_path / "model"), random_rows(4, 8, 8), kept_layers=1, layers_kept_on_host=3)
    assert counts[-5:] == [0, 0, 0, 0, 1]


@pytest.mark.parametrize("key", ["qwen3", "gemma4", "deepseek_v3", "lfm2"])
def test_attention_fits_the_buffers_that_are_planned_for_it(tmp_path, monkeypatch, key):
    take, taken = AttentionBuffer.take, []

    def noting(holder, tokens, *sizes):
        offered, buffer = holder.buffer, take(holder, tokens, *sizes)
        taken.extend([buffer is offered] * (offered is not None))
        return buffer

    monkeypatch.setattr(AttentionBuffer, "take", noting)
    train(tmp_path, families.save(key, tmp_path / "model"), random_rows(4), layers_kept_on_host=99)
    assert taken and all(taken)


@pytest.mark.parametrize("key", ["llama", "qwen3", "gemma3n", "gemma4"])
def test_the_o_proj_is_the_one_that_ends_attention(key):
    streamed_model = StreamedModel(families.config_of(key), torch.device("cpu"))
    assert all(
        o_proj(layer, streamed_model.layout.hidden_size) is layer.self_attn.o_proj for layer in streamed_model.layers
    )


@pytest.mark.parametrize(("shortest", "longest", "fused"), [(16, 16, True), (24, 24, False), (8, 9, False)])
def test_a_norms_sums_are_fused_only_on_whole_blocks_of_tokens(tmp_path, monkeypatch, shortest, longest, fused):
    seen = {}

    def noting(function, options):
        seen.setdefault(function.__name__, set()).add(options["triton.mix_order_reduction"])
        return function

    monkeypatch.setattr(torch, "compile", noting)
    train(tmp_path, save_model(tmp_path / "model"), random_rows(8, shortest, longest), {"resources.compile": True})
    assert (seen["_recompute"], seen["_log_probabilities"]) == ({fused}, {False})


@pytest.mark.slow
@pytest.mark.parametrize(
    "use",
    [
        lambda linear, x: linear(x).mul_(3) + linear(x.cos()).mul_(2),
        lambda linear, x: linear(linear(x).tanh()),
        lambda linear, x: linear(torch.stack([x, x.sin()])).sum(0),
        lambda linear, x: linear(x.detach()) * x,
    ],
    ids=["changed-in-place", "called-twice", "several-streams", "constant-input"],
)
@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_odd_uses_of_a_kept_projection(use, compile):
    torch.manual_seed(0)
    layer, x = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.randn(2, 3, 4, requires_grad=True)
    linear, kept = layer[0], {layer[0]: torch.empty(6, 4)}
    inputs = x, linear.bias, linear.weight
    expected = torch.autograd.grad(use(linear, x).square().sum(), inputs)
    take_over(layer)
    use = torch.compile(use, fullgraph=True) if compile else use
    with torch.no_grad(), keeping(kept, filled=False):
        use(linear, x)
    linear.gradient_sum = torch.ones(4, 4)
    with keeping(kept, filled=True):
        *gradients, of_weight = torch.autograd.grad(use(linear, x).square().sum(), inputs, allow_unused=True)
    assert of_weight is None
    torch.testing.assert_close([*gradients, linear.gradient_sum - 1], list(expected))


def compile_without_kernels(monkeypatch, of_backward=lambda graph: None):
    """Tracing is what these tests are about, and generating kernels would take minutes."""

    def forward(graph, _):
        return make_boxed_func(graph.forward)

    def backward(graph, _):
        of_backward(graph)
        return make_boxed_func(graph.forward)

    compile, backend = (
        torch.compile,
        aot_autograd(fw_compiler=forward, bw_compiler=backward, keep_inference_input_mutations=True),
    )
    monkeypatch.setattr(torch, "compile", lambda function, options: compile(function, backend=backend))
    torch.compiler.reset()
    counters.clear()


@pytest.mark.slow
def test_layers_with_different_projections_and_a_break_in_their_graphs(tmp_path, monkeypatch):
    compile_without_kernels(monkeypatch)
    model, rows = families.save("deepseek_v3", tmp_path / "model"), random_rows(4)
    outcome = train(tmp_path, model, rows, {"resources.compile": True}, kept_layers=99, keeps_attention=False)
    assert counters["graph_break"]
    assert_matches(outcome, train_plainly(model, [rows], **OPTIMIZER))


@pytest.mark.slow
def test_the_buffers_of_another_size_compile_nothing(tmp_path, monkeypatch):
    compile_without_kernels(monkeypatch)
    settings = {"resources.compile": True, "train.batch_size": 9, "resources.micro_batch_tokens": 40}
    train(tmp_path, save_model(tmp_path / "model"), random_rows(12, 8, 8), settings, kept_layers=99)
    assert counters["stats"]["unique_graphs"] == 4  # the probe, the forward, the head and the recompute


@pytest.mark.slow
def test_kept_buffers_bring_no_quotients_of_sizes_into_a_graph(tmp_path, monkeypatch):
    """With two variable sizes, as padded rows have, simplifying those took most of the time to compile."""
    graphs = []
    compile_without_kernels(monkeypatch, lambda graph: graphs.append(graph.print_readable(print_output=False)))
    settings = {"resources.compile": True, "data.packing": False}
    train(tmp_path, save_model(tmp_path / "model"), random_rows(4, 13, 23), settings, kept_layers=99)
    assert graphs and not any("//s" in graph for graph in graphs)


@pytest.mark.slow
def test_a_late_failure_to_compile_adds_no_gradient_twice(tmp_path, monkeypatch):
    def fail_for_queries_keys_and_values(graph):
        if (
            graph.code.count("megatrain.add_weight_gradient") == 3
            and "silu" not in graph.code
            and "sigmoid" not in graph.code
        ):
            raise RuntimeError("planted")

    compile_without_kernels(monkeypatch, fail_for_queries_keys_and_values)
    monkeypatch.setattr(Setup, "compile", "auto")
    model, rows, events = save_model(tmp_path / "model"), random_rows(8), []
    outcome = train(tmp_path, model, rows, events=events)
    assert any("Running eagerly" in getattr(event, "text", "") for event in events)
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))
