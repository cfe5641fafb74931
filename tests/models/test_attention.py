"""The GPU's kernels at real head sizes, against attention written out in float64."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.hardware.device import features_of, open_device
from megatrain_cli.models.ops.attention.dispatch import attend
from megatrain_cli.models.ops.documents import describe_documents
from megatrain_cli.models.ops.linear import keeping

pytestmark = pytest.mark.gpu_tier

CASES = {
    "gemma2": {"head": 256, "sliding_window": 200, "softcap": 2.0},
    "gpt-oss": {"head": 64, "sliding_window": 128, "sinks": True},
    "mimo": {"head": 192, "value_head": 128, "sinks": True},
    "deepseek": {"head": 192, "value_head": 128},
    "gemma4": {"head": 512},
}


def documents_on(device, lengths, whole_rows):
    features = features_of(device)
    options = {"widest_flash_head": features.widest_flash_head, "kernels": features.kernels}
    return describe_documents(lengths, whole_rows, device, reference=False, **options)


def written_out(query, key, value, sinks, lengths, window, softcap):
    document = torch.repeat_interleave(torch.tensor(lengths)).to(query.device)
    position = torch.arange(len(document), device=query.device)
    behind = position[:, None] - position
    visible = (document[:, None] == document) & (behind >= 0) & (behind < (window or len(document)))
    scores = query @ key.repeat_interleave(2, 1).mT / query.shape[-1] ** 0.5
    weights = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return (weights / total @ value.repeat_interleave(2, 1)).transpose(1, 2)


@pytest.mark.parametrize("name", CASES)
def test_outputs_and_gradients(device, name):
    """Compiled on a GPU, and eager on the CPU."""
    case = CASES[name]
    device = open_device(device)[0]
    window = case.get("sliding_window")
    softcap = case.get("softcap")
    compiler = Compiler(device, device.is_gpu, print)
    torch.manual_seed(0)
    for lengths in ([300, 1, 130, 45], [129, 400, 250]):
        sizes = [(4, case["head"]), (2, case["head"]), (2, case.get("value_head", case["head"]))]
        inputs = [torch.randn(1, heads, sum(lengths), size, device=device.torch).bfloat16() for heads, size in sizes]
        if "sinks" in case:
            inputs.append(2 + torch.randn(4, device=device.torch))
        ours, exact = (
            [part.to(dtype or part.dtype, copy=True).requires_grad_() for part in inputs]
            for dtype in (None, torch.float64)
        )
        documents = documents_on(device.torch, lengths, whole_rows=False)
        for varying in (documents.boundaries, documents.starts, documents.longest):
            vary(varying, 0)
        arguments = (None, *(vary(part, 2) for part in ours[:3]), None)
        options = {"documents": documents, "sliding_window": window, "softcap": softcap, "s_aux": [*ours, None][3]}
        output = compiler.run(attend, lambda function, given=(arguments, options): function(*given[0], **given[1]))[0]
        expected = written_out(*[*exact, None][:4], lengths, window, softcap)
        grad_output = torch.randn_like(output)
        results = (output, *torch.autograd.grad(output, ours, grad_output))
        for result, right in zip(
            results, (expected, *torch.autograd.grad(expected, exact, grad_output.double())), strict=True
        ):
            assert (result - right).norm() < 0.02 * right.norm()


@pytest.mark.parametrize(
    ("head", "value_head", "window", "has_sinks"),
    [
        (128, 128, None, False),
        (64, 64, 3, False),
        (192, 128, None, False),
        (256, 256, 200, False),
        (64, 64, None, True),
    ],
)
@pytest.mark.parametrize("lengths", [[300, 1, 130, 45], [192] * 3, [192]], ids=["packed", "whole-rows", "one-row"])
def test_backward_from_a_kept_output(device, head, value_head, window, has_sinks, lengths):
    device = open_device(device)[0].torch
    whole_rows = len(set(lengths)) == 1
    rows = len(lengths) if whole_rows else 1
    documents = documents_on(device, lengths, whole_rows)
    torch.manual_seed(0)
    sizes = [(4, head), (2, head), (2, value_head)]
    ours = [torch.randn(1, sum(lengths), *size, device=device).bfloat16().requires_grad_() for size in sizes]
    in_rows = [part.view(rows, -1, *part.shape[2:]).transpose(1, 2) for part in ours]
    sinks = [(2 + torch.randn(4, device=device)).requires_grad_()] if has_sinks else []
    options = {"documents": documents, "sliding_window": window, "s_aux": [*sinks, None][0]}
    kept = {documents.kept: ours[0].new_full((sum(lengths), 12 * head + 8), torch.nan)}
    with torch.no_grad(), keeping(kept, filled=False), profile(activities=[ProfilerActivity.CPU]) as calls:
        first, _ = attend(None, *in_rows, None, **options)
    if device.type == "cuda" and head == 128 and torch.cuda.get_device_capability() >= (9, 0):
        assert any("cudnn_attention" in call.name for call in calls.events()) == whole_rows
    assert not kept[documents.kept].view(-1)[: ours[0].numel()].isnan().any()
    with keeping(kept, filled=True):
        output, _ = attend(None, *in_rows, None, **options)
    assert torch.equal(first, output)
    ours += sinks
    exact = [part.detach().double().requires_grad_() for part in ours]
    by_head = (part.transpose(1, 2) for part in exact[:3])
    expected = written_out(*by_head, [*exact, None][3], lengths, window, None).reshape(output.shape)
    grad_output = torch.randn_like(output)
    results = (output, *torch.autograd.grad(output, ours, grad_output))
    for result, right in zip(
        results, (expected, *torch.autograd.grad(expected, exact, grad_output.double())), strict=True
    ):
        assert (result - right).norm() < 0.02 * right.norm()
