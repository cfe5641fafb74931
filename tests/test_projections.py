"""What keeping saves, and that the plan counts it. test_parity.py has the arithmetic."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain_cli.engine import kept_outputs
from megatrain_cli.engine.arithmetic import Arithmetic
from megatrain_cli.models.projections import Kept, take_over
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.plan.job import Placement
from tests import families
from tests.tiny import random_rows, save_model, train


class Matmuls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        self.count += operation in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return operation(*arguments, **(named or {}))


def test_a_kept_layer_recomputes_only_its_last_matmul(tmp_path, monkeypatch):
    backward, counts = Arithmetic.layer_backward, []

    def counting(*arguments):
        with Matmuls() as matmuls:
            gradients = backward(*arguments)
        counts.append(matmuls.count)
        return gradients

    monkeypatch.setattr(Arithmetic, "layer_backward", counting)
    train(tmp_path, save_model(tmp_path / "model"), random_rows(4), kept_layers=2)
    # Each of the seven projections has one for its input's gradient.
    assert counts[-5:] == [7 + 1] * 2 + [7 + 7] * 3


@pytest.mark.parametrize("key", families.FAMILIES)
def test_the_plan_counts_the_buffers(key):
    skeleton = Skeleton(families.config_of(key), torch.device("cpu"))
    placement = Placement(10, 10, 10, 0, 0, False, False, kept_layers=2)
    buffers = kept_outputs.KeptOutputs(skeleton, placement, torch.bfloat16, torch.device("cpu"))._buffers
    size = sum(buffer.numel() for own in buffers.values() for buffer in own.values())
    assert len(buffers) == 2 and size == 10 * placement.kept_sizes(skeleton.layout)[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda linear, x: linear(x).mul_(3),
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
    linear, kept, buffer = layer[0], Kept(), torch.empty(2, 3, 4)
    inputs = x, linear.bias, linear.weight
    expected = torch.autograd.grad(use(linear, x).square().sum(), inputs)
    take_over(layer, [layer], kept)
    use = torch.compile(use, fullgraph=True) if compile else use
    with torch.no_grad():
        kept.buffers = {"0": buffer}
        use(linear, x)
    kept.buffers, kept.filled, linear.gradient_sum = {"0": buffer}, True, torch.ones(4, 4)
    *gradients, of_weight = torch.autograd.grad(use(linear, x).square().sum(), inputs, allow_unused=True)
    assert of_weight is None
    torch.testing.assert_close([*gradients, linear.gradient_sum - 1], list(expected))
