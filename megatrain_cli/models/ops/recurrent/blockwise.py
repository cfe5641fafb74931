"""The recurrences in plain fp32: in parallel within a block of tokens, and in turn from block to block.

A token's tensors come as [blocks, tokens of a block, ...]. No block holds two documents, and padding is zeros, which
leave the state as it is. `fresh` says which blocks start from zeros. Each function returns the output and the last
state. Their arguments are described in rules.py.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def delta_rule(
    value: Tensor, query: Tensor, key: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, *, fresh: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    value, query, key, log_decay, beta = _by_head(value, query, key, log_decay, beta)
    between, since_start = _decays(log_decay)
    # What a token writes depends on what the earlier ones of its block wrote, which makes a triangular system.
    system = beta * _scores(key, key, between)
    known = beta * torch.cat([value, key * since_start], -1)
    solved = torch.linalg.solve_triangular(system, known, upper=False, unitriangular=True)
    from_values, from_state = solved.split([value.shape[-1], key.shape[-1]], -1)
    keys_at_end = (key * between[:, :, -1]).mT
    first_states = []
    written = []
    state = state[0]
    blocks = zip(fresh, from_values, from_state, keys_at_end, since_start[:, :, -1, :, None], strict=True)
    for is_fresh, block_values, block_reads, block_keys, block_decay in blocks:
        if is_fresh:
            state = torch.zeros_like(state)
        first_states.append(state)
        written.append(torch.baddbmm(block_values, block_reads, state, alpha=-1))
        state = torch.baddbmm(block_decay * state, block_keys, written[-1])
    output = (query * since_start) @ torch.stack(first_states) + _scores(query, key, between) @ torch.stack(written)
    return output.transpose(1, 2), state[None]


def decayed_attention(
    value: Tensor, query: Tensor, key: Tensor, log_decay: Tensor, state: Tensor, *, fresh: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    value, query, key, log_decay = _by_head(value, query, key, log_decay)
    between, since_start = _decays(log_decay)
    added = (key * between[:, :, -1]).mT @ value
    first_states, state = _across_blocks(state[0], since_start[:, :, -1, :, None], added, fresh)
    output = (query * since_start) @ first_states + _scores(query, key, between) @ value
    return output.transpose(1, 2), state[None]


def selective_scan(
    value: Tensor, query: Tensor, key: Tensor, time_step: Tensor, rates: Tensor, state: Tensor, *, fresh: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    decay = (time_step[..., None] * rates).exp()
    added = (time_step * value)[..., None] * key[:, :, None]
    # Each round doubles how many tokens an entry sums up, until that is all of its block so far.
    span = 1
    while span < value.shape[1]:
        added = torch.cat([added[:, :span], torch.addcmul(added[:, span:], decay[:, span:], added[:, :-span])], 1)
        decay = torch.cat([decay[:, :span], decay[:, span:] * decay[:, :-span]], 1)
        span *= 2
    first_states, state = _across_blocks(state, decay[:, -1], added[:, -1], fresh)
    states = torch.addcmul(added, decay, first_states[:, None])
    return (states @ query[..., None]).squeeze(-1), state


def _by_head(value: Tensor, *others: Tensor) -> list[Tensor]:
    """Each as [blocks, value heads, tokens, size]. One number for a head has a size of 1."""
    heads = value.shape[2]
    sized = (part if part.ndim == 4 else part[..., None] for part in (value, *others))
    grouped = (part.transpose(1, 2)[:, :, None].expand(-1, -1, heads // part.shape[2], -1, -1) for part in sized)
    return [part.flatten(1, 2) for part in grouped]


def _decays(log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """The decay to each token: from each token of its block, with 0 from later ones, and from the block's start.

    Each is summed apart. Differences of one running sum would lose digits after a strong decay, and could overflow.
    """
    tokens = torch.arange(log_decay.shape[2], device=log_decay.device)
    behind = (tokens[:, None] - tokens)[..., None]
    sums = log_decay[:, :, :, None].where(behind > 0, 0).cumsum(2)
    return sums.where(behind >= 0, -torch.inf).exp(), log_decay.cumsum(2).exp()


def _scores(query: Tensor, key: Tensor, between: Tensor) -> Tensor:
    """Each query's product with each key of its block, decayed."""
    if between.shape[-1] == 1:
        return (query @ key.mT) * between.squeeze(-1)
    return ((between * key[:, :, None]) @ query[..., None]).squeeze(-1)


def _across_blocks(state: Tensor, decays: Tensor, added: Tensor, fresh: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """The state before each block, and after the last, where a block decays it and adds to it."""
    first_states = []
    for is_fresh, block_decay, block_added in zip(fresh, decays, added, strict=True):
        if is_fresh:
            state = torch.zeros_like(state)
        first_states.append(state)
        state = torch.addcmul(block_added, block_decay, state)
    return torch.stack(first_states), state
