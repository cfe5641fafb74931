"""Our block of experts, against transformers' loop over experts in float64."""

import copy
import importlib
from contextlib import contextmanager, nullcontext

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.models.ops.experts.block import CAST_ATTRIBUTES, SUM_ATTRIBUTES, prepare_blocks, run_experts
from megatrain_cli.models.ops.experts.fp8 import cast_stack
from megatrain_cli.models.ops.experts.gates import recognize_gate
from megatrain_cli.models.ops.experts.routes import route
from megatrain_cli.models.ops.fp8.casts import FP8, CastWeight

pytestmark = pytest.mark.gpu_tier

EXPERTS = 6
# By model type: the block's class and its sizes. Some are no multiple of any tile, or even of eight.
BLOCKS = {
    "qwen3_moe": ("Qwen3MoeExperts", {"hidden_size": 320, "moe_intermediate_size": 256, "num_experts": EXPERTS}),
    "mixtral": ("MixtralExperts", {"hidden_size": 36, "intermediate_size": 50, "num_local_experts": EXPERTS}),
    "gpt_oss": ("GptOssExperts", {"hidden_size": 360, "intermediate_size": 168, "num_local_experts": EXPERTS}),
    "nemotron_h": ("NemotronHExperts", {"hidden_size": 64, "moe_intermediate_size": 88, "n_routed_experts": EXPERTS}),
}
# The tokens, and each expert's odds of being chosen.
ROUTINGS = {
    "even": (500, [1] * EXPERTS),
    "uneven": (700, [0, 100, 1, 0, 10, 0.01]),
    "one-token": (1, [1] * EXPERTS),
}


def block_of(model_type):
    name, sizes = BLOCKS[model_type]
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    block = getattr(module, name)(AutoConfig.for_model(model_type, experts_implementation="eager", **sizes))
    for weight in block.parameters():
        weight.data = (torch.randn_like(weight) * weight.shape[-1] ** -0.5).bfloat16().float()
    if model_type == "gpt_oss":
        block.limit = 1.5  # so that it bites
    return block


@contextmanager
def without_waiting_for(device):
    if device != "cpu":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device != "cpu":
            torch.cuda.set_sync_debug_mode("default")


def add_adapters(block, rank):
    block.lora_scale = 0.5
    for name, stack in list(block.named_parameters()):
        stack.requires_grad_(False)
        if stack.ndim == 3:
            _, outputs, inputs = (stack.mT if block.is_transposed else stack).shape
            for part, shape in ("A", (EXPERTS, rank, inputs)), ("B", (EXPERTS, outputs, rank)):
                values = (torch.randn(shape) * shape[-1] ** -0.5).bfloat16().to(stack)
                block.register_parameter(f"{name}_lora_{part}", torch.nn.Parameter(values))


def merged_stacks(block):
    """Each adapted stack with its update added, which is how PEFT runs it."""
    merged = {}
    for name, stack in block.named_parameters():
        if hasattr(block, f"{name}_lora_A"):
            update = block.lora_scale * getattr(block, f"{name}_lora_B") @ getattr(block, f"{name}_lora_A")
            merged[name] = stack + (update.mT if block.is_transposed else update)
    return merged


def empty_cast(stack):
    """For [experts, outputs, inputs]."""
    codes = (stack.new_empty(each.shape, dtype=FP8) for each in (stack, stack.mT))
    return CastWeight(*codes, stack.new_empty(len(stack), dtype=torch.float32))


def lend_casts(block):
    for name, stack in block.named_parameters():
        if name in CAST_ATTRIBUTES:
            oriented = stack.detach().mT if block.is_transposed else stack.detach()
            setattr(block, CAST_ATTRIBUTES[name], cast := empty_cast(oriented))
            cast_stack(oriented, cast, block.fast)


def compare(model_type, routing, device, run=run_experts, rank=None, fp8=False):
    """In fp32 on the CPU, and with the kernels in bf16 on a GPU. With `fp8`, in that on either."""
    torch.manual_seed(0)
    dtype, tolerance = (torch.float32, 1e-5) if device == "cpu" else (torch.bfloat16, 0.02)
    if fp8:
        dtype, tolerance = torch.bfloat16, 0.1
    exact = block_of(model_type).to(device, torch.float64)
    if rank:
        add_adapters(exact, rank)
    if rank or fp8:
        exact.limit = 100  # a sum of two rounded outputs, or one of FP8, could fall on its other side
    ours = copy.deepcopy(exact).to(dtype)
    if model_type == "gpt_oss":  # the gradient jumps there, so the oracle must round to the same side
        gate = exact._apply_gate
        exact._apply_gate = lambda rows: gate(rows + (rows.to(dtype) - rows).detach())
    tokens, odds = ROUTINGS[routing]
    choices = torch.tensor(odds).float().expand(tokens, -1).multinomial(2).to(device)
    sizes = (tokens, BLOCKS[model_type][1]["hidden_size"]), (tokens, 2)
    inputs = [torch.randn(size, device=device).to(dtype).requires_grad_() for size in sizes]
    grad_output = torch.randn_like(inputs[0])
    prepare_blocks(ours, fast=device != "cpu")
    if fp8:
        lend_casts(ours)
    trained = {name: weight for name, weight in ours.named_parameters() if weight.requires_grad}
    sums = {name: torch.ones_like(weight).float() for name, weight in trained.items() if name in SUM_ATTRIBUTES}
    for name, total in sums.items():
        setattr(ours, SUM_ATTRIBUTES[name], total)
    with without_waiting_for(device) if run is run_experts else nullcontext():  # compiling waits
        output = run(ours, inputs[0], choices, inputs[1])
        output.backward(grad_output)
    exact_inputs = [part.detach().double().requires_grad_() for part in inputs]
    expected = torch.func.functional_call(exact, merged_stacks(exact), (exact_inputs[0], choices, exact_inputs[1]))
    expected.backward(grad_output.double())
    pairs = [(output, expected), *((part.grad, right.grad) for part, right in zip(inputs, exact_inputs, strict=True))]
    for name, weight in trained.items():
        assert (weight.grad is None) == (name in sums)
        gradient = sums[name] - 1 if name in sums else weight.grad
        assert not gradient[torch.tensor(odds) == 0].any()
        pairs.append((gradient, exact.get_parameter(name).grad))
    for result, right in pairs:
        assert (result - right).norm() < tolerance * right.norm()
    assert not fp8 or (output - expected).norm() > 0.02 * expected.norm()


@pytest.mark.parametrize("routing", ROUTINGS)
@pytest.mark.parametrize("model_type", BLOCKS)
def test_outputs_and_gradients(device, model_type, routing):
    compare(model_type, routing, device)


@pytest.mark.parametrize(
    ("model_type", "rank"), [("qwen3_moe", 32), ("mixtral", 3), ("gpt_oss", 8), ("nemotron_h", 16)]
)
def test_adapters(device, model_type, rank):
    compare(model_type, "uneven", device, rank=rank)


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "rank"), [("qwen3_moe", None), ("gpt_oss", None), ("gpt_oss", 8)])
def test_it_compiles_whole(device, model_type, rank):
    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(run_experts, backend=backend, fullgraph=True, dynamic=False)
    compare(model_type, "uneven", device, compiled, rank)


@pytest.mark.parametrize("seed", range(20))
def test_each_pair_has_a_row_in_its_experts_tiles(seed):
    torch.manual_seed(seed)
    tokens, experts, tile = (int(torch.randint(1, most, ())) for most in (40, 9, 6))
    choices = torch.randint(experts, (tokens, 3))
    routes = route(choices, experts, tile)
    assert len(routes.rows.unique()) == choices.numel()
    assert torch.equal(routes.experts[routes.rows].long(), choices)
    assert torch.equal(routes.tokens[routes.rows].long(), torch.arange(tokens)[:, None].expand(-1, 3))
    assert torch.equal(routes.counts.long(), choices.flatten().bincount(minlength=experts))
    assert (routes.rows < (routes.starts[:-1] + routes.counts)[choices]).all()
    assert not (routes.starts % tile).any()
    assert routes.starts[-1] <= len(routes.tokens)


@pytest.mark.parametrize(
    ("model_type", "change", "fused"),
    [
        ("qwen3_moe", {}, True),
        ("gpt_oss", {}, True),
        ("nemotron_h", {}, False),
        ("qwen3_moe", {"act_fn": torch.nn.GELU()}, False),
        ("qwen3_moe", {"act_fn": lambda gate: torch.nn.functional.silu(gate).clamp(max=1000)}, False),
    ],
)
def test_only_a_gate_that_the_kernel_has_is_fused(model_type, change, fused):
    block = block_of(model_type)
    vars(block).update(change)
    assert (recognize_gate(block) is not None) == fused


def compare_few_tokens(model_type, tokens, rank, device, dtype):
    torch.manual_seed(0)
    exact = block_of(model_type).to(device, torch.float64)
    if rank:
        add_adapters(exact, rank)
    ours = copy.deepcopy(exact).to(dtype)
    prepare_blocks(ours, fast=True, generates=True)
    hidden = torch.randn(tokens, BLOCKS[model_type][1]["hidden_size"], device=device).to(dtype)
    weights, choices = (torch.rand(tokens, EXPERTS, device=device) * torch.arange(EXPERTS, device=device)).topk(2)
    with torch.no_grad():
        expected = torch.func.functional_call(exact, merged_stacks(exact), (hidden.double(), choices, weights.double()))
        with without_waiting_for(device):
            output = run_experts(ours, hidden, choices, weights.to(dtype))
    assert (output - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "rank"), [(1, None), (48, None), (5, 8)])
@pytest.mark.parametrize("model_type", BLOCKS)
def test_the_small_tiles_of_generation(model_type, tokens, rank):
    compare_few_tokens(model_type, tokens, rank, "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_the_kernels_of_gpus_other_than_hopper(monkeypatch, model_type):
    from megatrain_cli.models.ops.experts import triton_tiles

    monkeypatch.setattr(triton_tiles, "HOPPER", triton_tiles.PORTABLE)
    compare(model_type, "uneven", "cuda")


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_frozen_stacks_may_be_transposed_views(device, model_type):
    torch.manual_seed(0)
    block = block_of(model_type).requires_grad_(False).to(device, torch.bfloat16)
    prepare_blocks(block, fast=device != "cpu")
    hidden = torch.randn(40, BLOCKS[model_type][1]["hidden_size"], device=device, dtype=torch.bfloat16)
    routing_weights, choices = torch.rand(40, EXPERTS, device=device).topk(2)

    def output_and_gradient():
        inputs = hidden.clone().requires_grad_()
        with torch.autocast(hidden.device.type, torch.bfloat16):
            output = run_experts(block, inputs, choices, routing_weights)
        return torch.cat([output.float(), *torch.autograd.grad(output.sum(), inputs)])

    expected = output_and_gradient()
    for stack in (block.gate_up_proj, block.down_proj):
        stack.data = stack.data.mT.contiguous().mT
    assert (output_and_gradient() - expected).norm() < 0.01 * expected.norm()
