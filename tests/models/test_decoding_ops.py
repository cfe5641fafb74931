"""What decoding calls equals its definition: attention to pages, and recurrences whose states wait in places.

With Triton installed, TRITON_INTERPRET=1 has the kernels run on the CPU too.
"""

import os
import random

import pytest
import torch
from torch.nn.functional import conv1d, pad, silu

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.models.ops.attention import paged
from megatrain_cli.models.ops.attention.paged import attend_pages, write_pages
from megatrain_cli.models.ops.recurrent import held, steps
from megatrain_cli.models.ops.recurrent.held import HeldCall
from tests.models.test_recurrences import RULES, by_definition, documents_of, draw

KERNELS = frozenset([Kernel.PAGED_ATTENTION, Kernel.RECURRENT_STEP])
RULE_NAMES = {"decayed": "decayed attention", "selective": "selective scan"}


@pytest.fixture(params=["twin", pytest.param("kernel", marks=[pytest.mark.gpu, pytest.mark.gpu_tier])])
def way(request):
    """The device, and the kernels."""
    if request.param == "kernel":
        return "cuda", KERNELS
    return "cpu", KERNELS if os.environ.get("TRITON_INTERPRET") else frozenset()


def attend_by_definition(query, keys, values, *, scaling, window, chunk, softcap, sinks):
    last = len(keys) - 1
    seen = [
        at for at in range(len(keys)) if last - at < (window or 1e9) and (not chunk or at // chunk == last // chunk)
    ]
    keys, values = (part[seen].double().repeat_interleave(len(query) // part.shape[1], 1) for part in (keys, values))
    scores = torch.einsum("hd,thd->ht", query.double(), keys) * scaling
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if sinks is not None:
        scores = torch.cat([scores, sinks.double()[:, None]], 1)
    return torch.einsum("ht,thd->hd", scores.softmax(1)[:, : len(seen)], values).float()


@pytest.mark.parametrize("seed", range(16))
def test_attention_to_pages(monkeypatch, way, seed):
    """Pages are shuffled, a window's are a ring, and all that was never written is NaN."""
    device, kernels = way
    pick = random.Random(seed).choice
    torch.manual_seed(seed)
    monkeypatch.setattr(paged, "_VALUES_AT_ONCE", pick([2**11, 2**23]))
    dtype, tolerance = (torch.bfloat16, 2e-2) if device == "cuda" else (torch.float32, 1e-5)
    key_heads, group, page = pick([1, 2, 3]), pick([1, 2, 7, 40]), pick([1, 4, 16, 256])
    key_size, value_size = pick([(16, 16), (24, 8), (6, 40)])
    window, chunk = pick([(None, None), (None, None), (5, None), (150, None), (None, 8), (None, 160)])
    sinks = pick([None, 3 * torch.randn(key_heads * group, device=device)])
    scoring = {"scaling": 0.4, "window": window, "chunk": chunk, "softcap": pick([None, 1.5]), "sinks": sinks}
    lengths = pick([[300, 0], [1, 0, 16, 17, 160, 161, 8], [0, 3]])
    width = -(-max(lengths) // page) + 1
    ring = min(width, -(-window // page) + 1) if window else width
    table = torch.randperm(len(lengths) * ring).view(-1, ring)[:, torch.arange(width) % ring].int().to(device)
    pages = [
        torch.full((len(lengths) * ring, page, key_heads, size), torch.nan, dtype=dtype, device=device)
        for size in (key_size, value_size)
    ]
    query = torch.randn(len(lengths), key_heads * group, key_size, device=device).to(dtype)
    exact = []
    for sequence, length in enumerate(lengths):
        keys, values = (torch.randn(length, key_heads, part.shape[3], device=device).to(dtype) for part in pages)
        for positions in torch.arange(length, device=device).split(ring * page):
            rows = table[sequence, positions // page] * page + positions % page
            write_pages(*pages, keys[positions].float(), values[positions], rows)
        exact.append(attend_by_definition(query[sequence], keys, values, **scoring))
    monkeypatch.setattr(paged, "_WORTH_A_CALL", 2**30)
    for few in (0, len(lengths)):
        monkeypatch.setattr(paged, "_FEW_SEQUENCES", few)
        found = attend_pages(query, *pages, table, torch.tensor(lengths, device=device).int(), kernels, **scoring)
        torch.testing.assert_close(found.float(), torch.stack(exact), atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("softcap", [None, 1.5])
def test_on_the_cpu_one_long_sequence_does_not_lengthen_the_others(monkeypatch, softcap):
    gather = paged._gather
    attend = paged.scaled_dot_product_attention
    keys = []
    monkeypatch.setattr(paged, "_gather", lambda *given: keys.append(given[3].numel()) or gather(*given))
    monkeypatch.setattr(
        paged,
        "scaled_dot_product_attention",
        lambda *given, scale: keys.append(given[1].shape[2]) or attend(*given, scale=scale),
    )
    lengths = torch.tensor([9] * 19 + [2000])
    pages = torch.zeros(1, 16, 2, 16)
    table = torch.zeros(20, 125, dtype=torch.int32)
    attend_pages(torch.zeros(20, 4, 16), pages, pages, table, lengths, frozenset(), scaling=1.0, softcap=softcap)
    assert sum(keys) == lengths.sum()


def in_turns(run, by_token, size, way):
    """Three sequences of 80 tokens: their prompts together, and then steps. Returns the outputs."""
    device, kernels = way
    places = torch.tensor([3, 0, 2], device=device)
    states = torch.full((5, size), torch.nan, device=device)
    outputs = [[], [], []]

    def call(counts):
        sequences = [sequence for sequence, count in enumerate(counts) if count]
        done = [sum(map(len, output)) for output in outputs]
        tokens = [80 * each + done[each] + token for each in sequences for token in range(counts[each])]
        lengths = [counts[sequence] for sequence in sequences]
        documents = documents_of(lengths, device) if max(counts) > 1 else None
        output = run(HeldCall(states, places[sequences], kernels, documents), [x[tokens] for x in by_token])
        for sequence, part in zip(sequences, output.split(lengths), strict=True):
            outputs[sequence].append(part)

    call([70, 2, 1])
    for counts in ([1, 1, 1], [1, 0, 1], [1, 1, 1]):
        call(counts)
    assert states[[1, 4]].isnan().all() and states[places].isfinite().all()
    return [torch.cat(output) for output in outputs]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("taps", "dilation"), [(4, 1), (3, 3)])
def test_a_convolution_and_a_recurrence_go_on_from_their_places(monkeypatch, way, rule, taps, dilation):
    monkeypatch.setattr(steps, "_VALUES_AT_ONCE", 2**8)
    monkeypatch.setattr(held, "_VALUES_AT_ONCE", 2**8)
    device = way[0]
    torch.manual_seed(0)
    _, arguments, state = draw(rule, 240, device, strength=0.05)
    by_token, rates = (arguments[:4], arguments[4:]) if rule == "selective" else (arguments, [])
    inputs, weight, bias = (torch.randn(shape, device=device) for shape in ((240, 7), (7, taps), (7,)))
    reach = (taps - 1) * dilation

    def run(call, parts):
        convolved = call.convolve(parts[0], weight, bias, "silu", dilation)
        return torch.cat([convolved, call.recur(RULE_NAMES.get(rule, "delta rule"), parts[1:] + rates).flatten(1)], 1)

    found = in_turns(run, [inputs, *by_token], 7 * reach + state.numel(), way)
    padded = pad(inputs.view(3, 80, 7).mT.double(), (reach, 0))
    convolved = silu(conv1d(padded, weight[:, None].double(), bias.double(), dilation=dilation, groups=7)).mT.float()
    recurred, _ = by_definition(rule, arguments, torch.zeros_like(state), [0, 80, 160, 240])
    for ours, exact in zip(found, torch.cat([convolved, recurred.view(3, 80, -1)], 2), strict=True):
        torch.testing.assert_close(ours, exact[: len(ours)], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reads_prompts", [False, True])
def test_they_compile_whole(reads_prompts):
    torch.manual_seed(0)
    _, operands, state = draw("delta", 3, "cpu")
    inputs, weight, key = torch.randn(3, 5), torch.randn(5, 4), torch.randn(3, 2, 8)
    places = torch.tensor([2, 0, 1])
    documents = documents_of([1, 1, 1], "cpu") if reads_prompts else None

    def layer(states, key_pages, value_pages):
        call = HeldCall(states, places, frozenset(), documents)
        write_pages(key_pages, value_pages, key, -key, 4 * places)
        lengths = torch.ones_like(places)
        attended = attend_pages(key, key_pages, value_pages, places[:, None], lengths, frozenset(), scaling=1.0)
        return call.convolve(inputs, weight, None, "silu", 1), call.recur("delta rule", operands), attended

    buffers = [torch.randn(3, 15 + state.numel()), torch.zeros(3, 4, 2, 8), torch.zeros(3, 4, 2, 8)]
    copies = [buffer.clone() for buffer in buffers]
    found = torch.compile(layer, fullgraph=True, backend="aot_eager")(*copies)
    torch.testing.assert_close([*found, *copies], [*layer(*buffers), *buffers])
