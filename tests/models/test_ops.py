"""Each operation that we take over has one place."""

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.models.ops.experts.spec import ExpertSpec
from megatrain_cli.models.ops.linear import MatmulBackend, keeping, take_over
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck.reference import kind_of_weight
from tests.support import families


class Doubling(MatmulBackend):
    """Computes as if the weight were twice what it is."""

    def forward(self, inputs, weight, bias):
        return super().forward(inputs, 2 * weight, bias)

    def forward_into(self, output, inputs, weight, bias):
        super().forward_into(output, inputs, 2 * weight, bias)

    def input_gradient(self, grad_output, weight):
        return super().input_gradient(grad_output, 2 * weight)

    def add_weight_gradient(self, total, grad_output, inputs):
        super().add_weight_gradient(total, grad_output, 2 * inputs)


@pytest.mark.parametrize("way", ["plain", "summing", "kept", pytest.param("compiled", marks=pytest.mark.slow)])
def test_every_matmul_of_a_projection_goes_through_its_backend(way):
    linear = torch.nn.Linear(3, 4)
    inputs = torch.randn(5, 3, requires_grad=True)
    expected = inputs @ (2 * linear.weight).T + linear.bias
    gradients = torch.autograd.grad(expected.square().sum(), [inputs, linear.weight])
    take_over(linear, Doubling())
    take_over(linear)  # as the streamed model does after the transforms
    linear.gradient_sum = None if way == "plain" else torch.zeros(4, 3)
    kept = {linear: torch.empty(5, 4)} if way == "kept" else {}
    with torch.no_grad(), keeping(kept, filled=False):
        linear(inputs)
    call = torch.compile(linear, backend="aot_eager", fullgraph=True) if way == "compiled" else linear
    with keeping(kept, filled=True):
        output = call(inputs)
    output.square().sum().backward()
    grad_weight = linear.weight.grad if way == "plain" else linear.gradient_sum
    torch.testing.assert_close((output, inputs.grad, grad_weight), (expected, *gradients))


@pytest.mark.parametrize(
    ("model_type", "count", "per_token"),
    [("llama", 1, 1), ("mixtral", 8, 2), ("qwen3_moe", 128, 8), ("deepseek_v3", 256, 8), ("ernie4_5_moe", 64, 6)],
)
def test_the_shape_of_a_mixture_under_any_name(model_type, count, per_token):
    spec = ExpertSpec.of(AutoConfig.for_model(model_type), [])
    assert (spec.count, spec.per_token) == (count, per_token)


@pytest.mark.parametrize(("key", "has_experts"), [("lfm2", False), ("mixtral", True), ("llama4", True)])
def test_the_layout_knows_a_mixture(key, has_experts):
    assert StreamedModel(families.config_of(key), torch.device("cpu")).layout.has_experts == has_experts


def test_a_layers_numbered_experts_are_of_one_kind():
    first, other_expert, other_layer = (
        kind_of_weight(f"model.layers.{layer}.mlp.experts.{expert}.up.weight")
        for layer, expert in ((0, 0), (0, 7), (1, 0))
    )
    assert first == other_expert != other_layer
