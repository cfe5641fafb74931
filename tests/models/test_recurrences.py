"""The convolution and the recurrences equal their definitions, worked out a document and a token at a time."""

from itertools import pairwise

import pytest
import torch
from torch.nn.functional import conv1d, normalize, pad, silu

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.models.ops.documents import describe_documents
from megatrain_cli.models.ops.recurrent import rules, twins
from megatrain_cli.models.ops.recurrent.convolution import convolve

LENGTHS = [1, 70, 2, 64, 3, 17]
KEY_HEADS, HEADS, KEY_SIZE, VALUE_SIZE = 2, 4, 6, 5
RULES = ["delta", "channel-delta", "decayed", "selective"]


def documents_of(lengths, device, **options):
    return describe_documents(lengths, False, torch.device(device), widest_flash_head=0, reference=False, **options)


def draw(rule, tokens, device, strength=0.3):
    """The rule's function, its arguments before the documents, and a state."""

    def normal(*shape):
        return torch.randn(*shape, device=device)

    if rule == "selective":
        by_token = [normal(tokens, size) for size in (KEY_SIZE, KEY_SIZE, VALUE_SIZE)]
        arguments = [*by_token, normal(tokens, VALUE_SIZE).abs(), -strength * normal(VALUE_SIZE, KEY_SIZE).abs()]
        return rules.selective_scan, arguments, normal(VALUE_SIZE, KEY_SIZE)
    query, key = (normalize(normal(tokens, KEY_HEADS, KEY_SIZE), dim=-1) for _ in range(2))
    log_decay = -strength * normal(tokens, HEADS, *[KEY_SIZE] * (rule == "channel-delta")).abs() ** 3
    arguments = [query, key, normal(tokens, HEADS, VALUE_SIZE), log_decay]
    state = normal(1, HEADS, KEY_SIZE, VALUE_SIZE)
    if rule == "decayed":
        return rules.decayed_attention, arguments, state
    return rules.delta_rule, [*arguments, 2 * normal(tokens, HEADS).sigmoid()], state


def next_state_and_output(rule, state, token, query, key, value, decay, last=None):
    if rule == "selective":
        state = (decay[token, :, None] * last).exp() * state + torch.outer(decay[token] * value[token], key[token])
        return state, state @ query[token]
    query, key = (part[token].repeat_interleave(HEADS // KEY_HEADS, 0)[..., None] for part in (query, key))
    state = state * decay[token].exp().view(HEADS, -1, 1)
    written = value[token] if rule == "decayed" else last[token, :, None] * (value[token] - (key * state[0]).sum(1))
    state = state + key * written[:, None]
    return state, (query * state[0]).sum(1)


def by_definition(rule, arguments, first_state, boundaries):
    arguments, outputs = [part.double() for part in arguments], []
    for start, stop in pairwise(boundaries):
        state = first_state.double()
        for token in range(start, stop):
            state, output = next_state_and_output(rule, state, token, *arguments)
            outputs.append(output)
    return torch.stack(outputs).float(), state.float()


def with_gradients(results, leaves):
    generator = torch.Generator().manual_seed(1)
    grad_outputs = [torch.randn(result.shape, generator=generator).to(result) for result in results]
    return [*results, *torch.autograd.grad(results, leaves, grad_outputs)]


def assert_near(found, exact, tolerance):
    errors = [
        float((ours - theirs).detach().norm() / theirs.detach().norm())
        for ours, theirs in zip(found, exact, strict=True)
    ]
    assert all(error < tolerance for error in errors), errors


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("strength", "segment_size"), [(0.1, 2**23), (300, 1)], ids=["slow-decay", "strong-decay"])
def test_packed_documents(monkeypatch, device, rule, strength, segment_size):
    """With the strong decay, a block's would overflow if it were ever inverted."""
    monkeypatch.setattr(twins, "_SEGMENT_SIZE", segment_size)
    torch.manual_seed(0)
    function, arguments, state = draw(rule, sum(LENGTHS), device, strength)
    arguments = [part.requires_grad_() for part in arguments]
    documents = documents_of(LENGTHS, device)
    output, no_state = function(*arguments, documents)
    exact, _ = by_definition(rule, arguments, torch.zeros_like(state), documents.boundaries.tolist())
    assert no_state is None
    assert_near(with_gradients([output], arguments), with_gradients([exact], arguments), 2e-5)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("tokens", [1, 70])
def test_from_a_state_to_a_state(monkeypatch, device, rule, tokens):
    monkeypatch.setattr(twins, "_SEGMENT_SIZE", 2**11)  # one long block to a segment, and a few short ones
    torch.manual_seed(0)
    function, arguments, state = draw(rule, tokens, device, strength=0.01)
    leaves = [part.requires_grad_() for part in (*arguments, state)]
    found = function(*arguments, documents_of([tokens], device), state)
    exact = by_definition(rule, arguments, state, [0, tokens])
    assert_near(with_gradients(found, leaves), with_gradients(exact, leaves), 2e-5)


def compare_convolution(dilation, with_bias, channels, device, kernels=frozenset()):
    """Packed, and as the chunks of one row. The inputs are some columns of a wider matrix."""
    torch.manual_seed(0)
    leaves = [torch.randn(shape, device=device) for shape in ((sum(LENGTHS), channels + 3), (channels, 4), (channels,))]
    wider, weight, bias = (leaf.requires_grad_() for leaf in leaves)
    inputs, bias, leaves = wider[:, 3:], bias if with_bias else None, leaves[: 2 + with_bias]

    def alone(document):
        parts = [part if part is None else part.double() for part in (document.t(), weight[:, None], bias)]
        return (
            silu(conv1d(pad(parts[0], (3 * dilation, 0)), *parts[1:], dilation=dilation, groups=channels)).t().float()
        )

    def ours(part, lengths, earlier=None):
        return convolve(part, weight, bias, "silu", dilation, documents_of(lengths, device, kernels=kernels), earlier)

    earlier, chunks = torch.zeros(3 * dilation, channels, device=device), []
    for chunk in inputs.split(LENGTHS):
        output, earlier = ours(chunk, [len(chunk)], earlier)
        chunks.append(output)
    found = [ours(inputs, LENGTHS)[0], torch.cat(chunks)]
    exact = [torch.cat([alone(document) for document in inputs.split(LENGTHS)]), alone(inputs)]
    assert_near(with_gradients(found, leaves), with_gradients(exact, leaves), 1e-5)


@pytest.mark.parametrize(("dilation", "with_bias"), [(1, False), (3, True)])
def test_the_convolution(device, dilation, with_bias):
    compare_convolution(dilation, with_bias, 5, device)


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize(("dilation", "with_bias", "channels"), [(1, False, 512), (3, True, 200)])
def test_the_kernel_of_the_convolution(dilation, with_bias, channels):
    compare_convolution(dilation, with_bias, channels, "cuda", frozenset([Kernel.CONVOLUTION]))


def compare_scan_with_twin(lengths, channels, size, with_state, device):
    torch.manual_seed(0)
    tokens = sum(lengths)
    operands = [torch.randn(tokens, width, device=device).bfloat16() for width in (size, size, channels)]
    time_step, rates = torch.rand(tokens, channels, device=device), -torch.rand(channels, size, device=device)
    state = torch.randn_like(rates).requires_grad_() if with_state else None
    arguments = [part.requires_grad_() for part in (*operands, time_step, rates)]
    results = []
    for kernels in (frozenset([Kernel.SELECTIVE_SCAN]), frozenset()):
        outputs = rules.selective_scan(*arguments, documents_of(lengths, device, kernels=kernels), state)
        results.append(with_gradients(outputs[: 1 + with_state], [*arguments, state][: 5 + with_state]))
    for found, exact in zip(*results, strict=True):
        assert_near([found.float()], [exact.float()], 1e-2 if exact.dtype == torch.bfloat16 else 1e-4)


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize(("channels", "size"), [(512, 16), (40, 12)])
@pytest.mark.parametrize(("lengths", "with_state"), [(LENGTHS, False), ([16, 16], False), ([1], True), ([75], True)])
def test_the_kernel_of_the_selective_scan_equals_its_twin(lengths, with_state, channels, size):
    compare_scan_with_twin(lengths, channels, size, with_state, "cuda")


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rule", "kernel", "sizes"),
    [
        ("delta", Kernel.DELTA_RULE, (16, 32, 128, 128)),
        ("channel-delta", Kernel.CHANNEL_DELTA_RULE, (32, 32, 128, 128)),
        ("decayed", Kernel.DECAYED_ATTENTION, (8, 128, 128, 64)),
    ],
    ids=["delta", "channel-delta", "decayed"],
)
def test_flas_kernels_equal_their_twins(monkeypatch, rule, kernel, sizes):
    """Packed, and from a state to a state, with the heads of real models."""
    for name, size in zip(("KEY_HEADS", "HEADS", "KEY_SIZE", "VALUE_SIZE"), sizes, strict=True):
        monkeypatch.setitem(globals(), name, size)
    torch.manual_seed(0)
    function, arguments, state = draw(rule, sum(LENGTHS), "cuda", strength=0.03)
    arguments = [part.requires_grad_() for part in (*(part.bfloat16() for part in arguments[:3]), *arguments[3:])]
    for lengths, first_state in ((LENGTHS, []), ([sum(LENGTHS)], [state.requires_grad_()])):
        results = []
        for kernels in (frozenset([kernel]), frozenset()):
            outputs = function(*arguments, documents_of(lengths, "cuda", kernels=kernels), *first_state)
            found = with_gradients(outputs[: 1 + len(first_state)], arguments + first_state)
            results.append([part.float() for part in found])
        assert_near(*results, 0.02)
