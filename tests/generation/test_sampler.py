"""The sampler, against transformers' distributions and a running sum in fp64."""

from collections import Counter

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopPLogitsWarper

from megatrain_cli.generation.sampler import Sampler


@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.6, 1.0), (1.5, 0.7), (1.0, 0.01)])
def test_draws_follow_transformers_distribution(device, temperature, top_p):
    logits = torch.tensor([[0.3, 2.0, -torch.inf, 1.1, -0.5, 1.9, 0.0]])
    count = 20_000
    warped = TopPLogitsWarper(top_p)(None, TemperatureLogitsWarper(temperature)(None, logits)).softmax(-1)[0]
    drawn = Counter(Sampler(temperature, top_p, [3])(logits.to(device).expand(count, -1), range(count)).tolist())
    assert set(drawn) == set(warped.nonzero().flatten().tolist())
    assert [drawn[token] / count for token in range(7)] == pytest.approx(warped.tolist(), abs=0.012)


def in_fp64(logits, temperature, top_p, draws):
    weights = (logits.double() / temperature).softmax(-1)
    order = torch.arange(logits.shape[1]).expand_as(logits)
    if top_p < 1:
        weights, order = weights.sort(descending=True, stable=True)
        weights = weights.masked_fill(weights.cumsum(-1) - weights >= top_p, 0)
    reached = weights.cumsum(-1)
    return order.gather(1, torch.searchsorted(reached, draws[:, None] * reached[:, -1:]))[:, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("temperature", "top_p"), [(1.0, 1.0), (0.5, 1.0), (1.3, 0.9)])
def test_each_draw_falls_where_it_would_in_fp64(device, dtype, temperature, top_p):
    logits = 3 * torch.randn(300, 1111, generator=torch.Generator().manual_seed(0)).to(dtype)
    logits[:, 200:700] = -torch.inf
    twin = Sampler(temperature, top_p, [5])
    draws = torch.tensor([twin._draw(row) for row in range(300)], dtype=torch.float64)
    tokens = Sampler(temperature, top_p, [5])(logits.to(device), range(300)).cpu()
    assert torch.equal(tokens, in_fp64(logits, temperature, top_p, draws))


def drawing(monkeypatch, draws, logits, temperature=1.0):
    monkeypatch.setattr(Sampler, "_draw", lambda _, row: draws[row])
    return Sampler(temperature, 1.0, [0])(logits.expand(len(draws), -1), range(len(draws))).tolist()


def test_rare_tokens_after_a_likely_one_each_have_their_share(monkeypatch):
    """Each is a billionth of the whole, which a running sum in fp32 would not notice."""
    logits = torch.full((1, 150_000), -20.0)
    logits[0, 0] = 0
    rare = [256, 1000, 77_777, 149_999]
    reached = logits.double().softmax(-1)[0].cumsum(0)
    drawn = drawing(monkeypatch, [float(reached[token - 1 : token + 1].mean()) for token in rare], logits)
    assert drawn == pytest.approx(rare, abs=30) and len(set(drawn)) == len(rare)


@pytest.mark.parametrize("temperature", [1e-300, 1.0, 1e300])
def test_the_extreme_draws_fall_on_possible_tokens(monkeypatch, temperature):
    logits = torch.full((1, 1000), -torch.inf)
    logits[0, [300, 600]] = 1
    assert drawing(monkeypatch, [2**-53, 0.5, 1.0], logits, temperature) == [300, 300, 600]


@pytest.mark.parametrize(("temperature", "top_p"), [(0.0, 1.0), (1.0, 1.0), (1.0, 0.5)])
def test_logits_that_give_no_distribution_get_no_token(device, temperature, top_p):
    logits = torch.tensor([[0, torch.nan], [torch.inf, 0], [-torch.inf, -torch.inf], [-torch.inf, 0]], device=device)
    assert Sampler(temperature, top_p, [0])(logits, range(4)).tolist() == [-1, -1, -1, 1]
