"""The experts in FP8: a projection against the same rounding in float64, and a block against transformers'."""

import pytest
import torch

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.hardware.device import open_device
from megatrain_cli.models.ops.experts.block import run_experts
from megatrain_cli.models.ops.experts.fp8 import cast_stack
from megatrain_cli.models.ops.experts.matmuls import Projection, project
from megatrain_cli.models.ops.experts.routes import route
from megatrain_cli.probes.kernels.fp8_experts import _Fp8ExpertsTrial
from megatrain_cli.probes.kernels.trial import disagreement
from tests.models.test_experts import BLOCKS, compare, empty_cast, without_waiting_for
from tests.support import fp8_oracle

# Each expert's tokens: none, one, a whole tile, and several with padding.
COUNTS = (0, 1, EXPERT_TILE, 300, 0)


def rounded(values, axes):
    """With a scale that is constant along the axes."""
    return fp8_oracle.rounded(values, values.abs().amax(axes, keepdim=True))


def drawn(*shape, device, alike=False):
    """Along the first axis, sizes differ by more than one scale could span. Values that are `alike` are positive."""
    values = torch.randn(shape) * torch.rand(shape[-1]).add(0.5)
    sizes = torch.logspace(-8, 2, shape[0]).view(-1, *[1] * (len(shape) - 1))
    return (values.abs() if alike else values * sizes).to(device, torch.bfloat16)


def projected(inputs, stack, grad_output, choices, transposed, is_up):
    """The output, the input's gradient and the stack's, for tokens of one choice each."""
    device = inputs.device.type
    total = torch.zeros_like(stack, dtype=torch.float32)
    oriented = stack.mT if transposed else stack
    how = Projection(total, transposed, device != "cpu", is_up, not is_up, empty_cast(oriented))
    inputs = inputs.clone().requires_grad_()
    with without_waiting_for(device):
        routes = route(choices[:, None], len(stack), EXPERT_TILE)
        rows = routes.rows[:, 0]
        cast_stack(oriented, how.cast, how.fast)
        for _ in range(2):  # the second must add to the sum
            if is_up:
                output = project(inputs, stack, None, routes, how).index_select(0, rows)
            else:  # the padding must not count, whatever it holds
                padded = inputs.new_full((len(routes.tokens), inputs.shape[1]), 1e6).index_copy(0, rows, inputs)
                output = project(padded, stack, None, routes, how)
            (grad_inputs,) = torch.autograd.grad(output, inputs, grad_output)
    return output, grad_inputs, (total.mT if transposed else total) / 2


def compare_projection(device, counts, outputs, width, transposed, is_up, alike=False):
    torch.manual_seed(0)
    choices = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device)
    inputs, grad_output = (drawn(len(choices), size, device=device, alike=alike) for size in (width, outputs))
    stack = drawn(len(counts), outputs, width, device=device, alike=alike)
    order = torch.randperm(len(choices)).to(device)
    inputs, grad_output, choices = inputs[order], grad_output[order], choices[order]
    stored = stack.mT.contiguous() if transposed else stack
    output, grad_inputs, grad_stack = projected(inputs, stored, grad_output, choices, transposed, is_up)
    for expert, matrix in enumerate(rounded(stack.double(), (1, 2))):
        own = choices == expert
        if not counts[expert]:
            assert not grad_stack[expert].any()
            continue
        rows, grad_rows = inputs[own].double(), grad_output[own].double()
        assert_close(output[own], rounded(rows, 1) @ matrix.t())
        assert_close(grad_inputs[own], rounded(grad_rows, 1) @ matrix)
        assert_close(grad_stack[expert], rounded(grad_rows, 0).t() @ rounded(rows, 0))


def assert_close(found, expected):
    """Each row counts alike, whatever its size. FP8 itself moves a product by 3.6%, and its ties by under 1%."""
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.mean() < 0.015 and errors.max() < 0.15


@pytest.mark.parametrize(
    ("transposed", "is_up"),
    [pytest.param(False, True, marks=pytest.mark.gpu_tier), (False, False), (True, True), (True, False)],
)
def test_a_projection_rounds_only_its_operands(device, transposed, is_up):
    compare_projection(device, COUNTS, 272, 400, transposed, is_up)


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_long_sums_of_one_sign_lose_nothing():
    compare_projection("cuda", (0, 8192), 32, 4224, transposed=True, is_up=False, alike=True)


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_the_kernels_pass_their_check():
    device, _ = open_device("cuda")
    trial = _Fp8ExpertsTrial((272, 400), transposed=False, is_view=False, is_up=True, trained=True, choices=1)
    assert disagreement(trial.by_kernel(device, None), trial.by_twin(device)) is None


@pytest.mark.gpu
def test_the_kernels_of_ada(monkeypatch):
    from megatrain_cli.models.ops.experts import triton_tiles

    monkeypatch.setattr(triton_tiles, "HOPPER", triton_tiles.PORTABLE)
    compare_projection("cuda", COUNTS, 272, 400, transposed=False, is_up=True)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_and_zeros_do_no_harm(device, fault):
    choices = torch.tensor([0, 1, 2], device=device)
    inputs, grad_output, stack = (drawn(*shape, device=device) for shape in [(3, 400), (3, 272), (3, 272, 400)])
    for operand in (inputs, grad_output, stack):
        operand[0] = 0
        operand[1].view(-1)[5] = fault
    for result in projected(inputs, stack, grad_output, choices, transposed=False, is_up=True):
        assert not result[0].any() and not result[1].isfinite().all() and result[2].isfinite().all()


@pytest.fixture
def widths_for_fp8(monkeypatch):
    monkeypatch.setitem(BLOCKS["gpt_oss"][1], "hidden_size", 368)
    monkeypatch.setitem(BLOCKS["gpt_oss"][1], "intermediate_size", 176)
    monkeypatch.setitem(BLOCKS["nemotron_h"][1], "moe_intermediate_size", 80)


@pytest.mark.usefixtures("widths_for_fp8")
@pytest.mark.parametrize(
    ("model_type", "routing", "rank"),
    [
        ("qwen3_moe", "uneven", None),
        ("gpt_oss", "uneven", None),
        ("gpt_oss", "uneven", 8),
        ("nemotron_h", "even", None),
    ],
)
def test_a_block(device, model_type, routing, rank):
    compare(model_type, routing, device, rank=rank, fp8=True)


@pytest.mark.slow
@pytest.mark.gpu_tier
@pytest.mark.usefixtures("widths_for_fp8")
def test_it_compiles_whole(device):
    backend = "aot_eager" if device == "cpu" else "inductor"
    torch.compiler.reset()
    compiled = torch.compile(run_experts, backend=backend, fullgraph=True)
    compare("gpt_oss", "uneven", device, compiled, fp8=True)
