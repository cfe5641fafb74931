"""Linear modules in FP8, against the format's definition. On a GPU these are its own matmuls and the Triton casts."""

import math
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.engine.layer_runner import mixed_precision
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.lora.transform import Lora
from megatrain_cli.models.ops.fp8 import casts
from megatrain_cli.models.ops.fp8.matmuls import GpuMatmuls
from megatrain_cli.models.ops.linear import keeping
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Freeze
from tests.support import families, fp8_oracle

# Neither is a multiple of the kernels' tile.
SHAPE = {"hidden_size": 144, "intermediate_size": 272, "num_attention_heads": 9, "num_hidden_layers": 1}
# As the largest value, it leaves none halfway between two codes, where the last bit of a scale would decide.
PRIME = 251
TRANSFORMS = {"trained": (), "frozen": (Freeze(("*up_proj.weight",)),), "adapted": (Lora(4, 6.0, 0.0, (), ()),)}


@contextmanager
def up_proj(device, kind="trained", backward=True, seed=None):
    """A layer's module with random weights, bound as the engine binds it."""
    config = AutoConfig.for_model("llama", vocab_size=16, mlp_bias=True, **SHAPE)
    model = StreamedModel(config, torch.device(device), ExecutionConfig(transforms=TRANSFORMS[kind], fp8=True))
    (unit,) = model.layout.layers
    torch.manual_seed(0)
    weights = [0.1 * torch.randn(tensor.shape, device=device) for tensor in unit.tensors]
    for weight in weights:
        weight.view(-1)[0] = PRIME / 256
    weights = [weight.bfloat16() if weight.ndim == 2 else weight for weight in weights]
    sums = [torch.ones(tensor.shape, device=device) for tensor in unit.trained_tensors]
    room = torch.full((unit.fp8_bytes,), 255, dtype=torch.uint8, device=device)  # NaN, as a code and as a scale
    with (
        model.in_fp8(room, seed),
        model.bound(unit, weights, sums, backward=backward),
        mixed_precision(torch.device(device), torch.bfloat16),
    ):
        yield model.layers[0].mlp.up_proj


def uneven(tokens, width, device):
    """Tokens whose sizes differ by orders of magnitude, and a last one of zeros."""
    values = torch.randn(1, tokens, width, device=device)
    values[..., 0] = -PRIME / 32
    values *= 2.0 ** torch.randint(-6, 7, (tokens, 1), device=device)
    values[:, max(1, tokens - 1) :] = 0
    return values


def assert_near(found, expected):
    """FP8's own rounding is 4%. What may differ is bf16's, and that of the GPU's accumulator."""
    assert (found.float() - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.gpu_tier
@pytest.mark.parametrize("kind", TRANSFORMS)
def test_all_three_directions_round_as_the_format_does(device, kind):
    with up_proj(device, kind) as module:
        for tokens, kept in ((1, False), (37, True), (128, False), (301, False)):
            inputs, grad_output = uneven(tokens, 144, device).requires_grad_(), uneven(tokens, 272, device).bfloat16()
            plain = {name: weight.detach().float().requires_grad_() for name, weight in module.named_parameters()}
            with torch.autocast(device, enabled=False):
                expected = fp8_oracle.linear(inputs, plain["weight"], plain["bias"])
                if kind == "adapted":
                    expected = expected + inputs @ plain["lora_A"].T @ plain["lora_B"].T * 1.5
                grad_inputs, *gradients = torch.autograd.grad(expected, [inputs, *plain.values()], grad_output.float())
            gradients = dict(zip(plain, gradients, strict=True))
            sums = {"trained": ["weight"], "frozen": [], "adapted": ["lora_A", "lora_B"]}[kind]
            sums = {name: getattr(module, f"{name}_sum".replace("weight", "gradient")) for name in sums}
            before = {name: total.normal_(std=gradients[name].std().item()).clone() for name, total in sums.items()}

            buffers = {module: torch.empty_like(grad_output[0])} if kept else {}
            with torch.no_grad(), keeping(buffers, filled=False):
                assert_near(module(inputs), expected)
            with keeping(buffers, filled=True):
                output = module(inputs)
            assert_near(output, expected)
            output.backward(grad_output)
            for token in range(tokens):  # each, so that the large ones hide nothing
                assert (inputs.grad - grad_inputs)[0, token].norm() <= 0.03 * grad_inputs[0, token].norm()
            assert_near(inputs.grad, grad_inputs)
            for name, total in sums.items():
                assert_near(total - before[name], gradients[name])
            if kind != "adapted":
                assert_near(module.bias.grad, gradients["bias"])
                module.bias.grad = None


def test_a_weight_gets_its_gradient_though_the_input_needs_none():
    sums = []
    for needs_gradient in (True, False):
        with up_proj("cpu") as module:
            module.bias = None
            inputs = uneven(9, 144, "cpu").requires_grad_(needs_gradient)
            torch.autograd.grad(module(inputs).sum(), [inputs if needs_gradient else module.weight], allow_unused=True)
            sums.append(module.gradient_sum)
    assert torch.equal(*sums) and not (sums[0] == 1).all()


@pytest.mark.gpu_tier
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_stays_so(device, bad):
    """A cast that saturated would hide it from the check that skips such a step."""
    with up_proj(device) as module:
        inputs, grad_output = torch.randn(2, 1, 5, 272, device=device)
        inputs, grad_output = inputs[..., :144].clone().requires_grad_(), grad_output.bfloat16()
        grad_output[0, 2, 7] = bad
        module(inputs).backward(grad_output)
        assert inputs.grad[0].isfinite().all(-1).tolist() == [True, True, False, True, True]
        assert not module.gradient_sum.isfinite().all()
        inputs = inputs.detach().index_fill(1, torch.tensor(3, device=device), bad)
        assert module(inputs)[0].isfinite().all(-1).tolist() == [True, True, True, False, True]


@pytest.mark.gpu_tier
def test_a_visit_without_a_backward_gives_the_same_output(device):
    outputs = []
    for backward in (True, False):
        with up_proj(device, backward=backward) as module, torch.no_grad():
            outputs.append(module(uneven(9, 144, device)))
            assert module(torch.empty(0, 144, device=device)).shape == (0, 272)  # as an expert that nothing chose
    assert torch.equal(*outputs)


@pytest.mark.gpu_tier
@pytest.mark.gpu
def test_the_fast_accumulator_loses_less_than_the_operands_do():
    """Over the widest side of a 7B model's matrices."""
    torch.manual_seed(0)
    rows, weight = (casts.cast_rows(torch.randn(256, 18944, device="cuda")) for _ in range(2))
    exact = rows.codes.double() @ weight.codes.double().T
    found = GpuMatmuls().input_gradient(rows.codes, weight.codes, torch.ones(256, device="cuda"))
    error = (found - exact).norm() / exact.norm()
    print(f"off by {error:.2%}")
    assert error < 0.03


def test_a_weight_s_errors_cancel_over_the_steps():
    def error_over(seeds):
        outputs = []
        for seed in seeds:
            with up_proj("cpu", seed=seed) as module, torch.no_grad():
                outputs.append(module(torch.eye(144)) - module.bias)
                weight = module.weight.T.float()
        return (torch.stack(outputs).mean(0) - weight).norm() / weight.norm()

    assert error_over([0, step] for step in range(16)) < 0.4 * error_over([None])


def test_the_emulation_reads_every_code():
    bits = torch.cat([torch.arange(127), torch.arange(128, 255)]).to(torch.uint8)
    found = casts.emulated_product(bits.view(casts.FP8)[:, None], torch.ones(1, 1).to(casts.FP8))
    assert torch.equal(found[:, 0].double(), torch.cat([fp8_oracle.MAGNITUDES, -fp8_oracle.MAGNITUDES]))


@pytest.mark.parametrize(
    ("family", "changes", "left"),
    [
        ("llama", {"intermediate_size": 72}, {"gate_proj", "up_proj", "down_proj"}),
        ("llama4", {"num_local_experts": 16}, {"router"}),
        ("qwen3_5", {"hidden_size": 1024, "linear_num_value_heads": 16}, {"in_proj_a", "in_proj_b"}),
    ],
)
def test_odd_widths_routers_gates_and_the_head_are_left(family, changes, left):
    config = families.config_of(family)
    config.update(changes)
    model = StreamedModel(config, torch.device("cpu"), ExecutionConfig(fp8=True))
    linears = {f"{name}.weight" for name, part in model.model.named_modules() if isinstance(part, torch.nn.Linear)}
    taken = {name for tensor in model.layout.tensors if tensor.in_fp8 for name in tensor.names}
    assert {name.split(".")[-2] for name in linears - taken} == left | {"lm_head"}
