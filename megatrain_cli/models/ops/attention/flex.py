"""Attention with a soft-cap on its scores, which no fused kernel has, or with sinks where none takes its heads."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

LEAST_FLEX_HEAD = 16  # the kernel takes no smaller head
_BLOCK = 128
# Compute capabilities with 163 KiB of shared memory or more, for which torch chooses its blocks: A100, H100, B200.
_LARGE_SHARED_MEMORY = ((8, 0), (9, 0), (10, 0), (10, 3))


def in_full(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    visible: Tensor,
    scaling: float,
    dropout: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Attention for one document, as [1, heads, tokens, head size]. It holds the square of scores."""
    key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    scores = query @ key.mT * scaling
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : key.shape[2]].to(value.dtype)
    return torch.nn.functional.dropout(weights, dropout) @ value


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    window: int | None,
    scaling: float,
    softcap: float | None,
    sinks: Tensor | None,
    small_blocks: bool,
) -> Tensor:
    """Attention for documents end to end, as [tokens, heads, head size]. Only compiled does it avoid the square.

    `starts` has, for each token, where its document starts.
    """

    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert softcap is not None
        return torch.tanh(score / softcap) * softcap

    options: Any = {"BACKEND": "TRITON"}  # the kernel for decoding, which short rows would get, has no backward
    if small_blocks:
        options.update(small_block_options(max(query.shape[-1], value.shape[-1]), query.dtype))
    output, extra = flex_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=None if softcap is None else capped,
        block_mask=_block_mask(starts, query.shape[0], window),
        scale=scaling,
        enable_gqa=True,
        kernel_options=options,
        return_aux=AuxRequest(lse=True),
    )
    if sinks is not None:  # a sink adds to the softmax's denominator alone
        assert extra.lse is not None
        output = (output * torch.sigmoid(extra.lse - sinks[:, None])[..., None]).to(value.dtype)
    packed: Tensor = output[0].transpose(0, 1)
    return packed


def needs_small_blocks(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) not in _LARGE_SHARED_MEMORY


def small_block_options(head_size: int, dtype: torch.dtype) -> dict[str, int]:
    """Kernel options under which flex attention's blocks fit the 99 KiB of shared memory that RTX cards have."""
    if dtype == torch.float32 or head_size > 256:
        outer, inner = (32, 16) if head_size <= 64 else (16, 16)
    elif head_size > 128:
        outer = 32
        inner = 16
    elif head_size > 64:
        outer = 64
        inner = 32
    else:
        return {}
    # Each kernel holds an outer block and loops over inner ones. Every further stage would hold another inner block.
    return {
        "BLOCK_M": outer,
        "BLOCK_N": inner,
        "BLOCK_N1": outer,
        "BLOCK_M1": inner,
        "BLOCK_M2": outer,
        "BLOCK_N2": inner,
        "num_stages": 1,
        "num_warps": 4,
    }


def _block_mask(starts: Tensor, tokens: int, window: int | None) -> BlockMask:
    """The blocks to visit. A query sees keys from some first one, which never moves back, up to itself."""

    # torch 2.11 fails to compile this if it reads a tensor that was made within the graph.
    def sees(_row: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_document = (key <= query) & (key >= starts[query])
        return in_document if window is None else in_document & (query - key < window)

    count = (tokens + _BLOCK - 1) // _BLOCK
    blocks = torch.arange(count, dtype=torch.int32, device=starts.device)
    first = starts[blocks * _BLOCK]
    lowest = (first if window is None else torch.maximum(first, blocks * _BLOCK - (window - 1))) // _BLOCK
    readers = (lowest[None] <= blocks[:, None]).sum(1, dtype=torch.int32) - blocks
    return BlockMask(
        seq_lengths=(tokens, tokens),
        kv_num_blocks=(blocks - lowest + 1)[None, None],
        kv_indices=(lowest[:, None] + blocks).clamp(max=count - 1)[None, None],
        q_num_blocks=readers[None, None],
        q_indices=(blocks[:, None] + blocks).clamp(max=count - 1)[None, None],
        full_kv_num_blocks=None,
        full_kv_indices=None,
        full_q_num_blocks=None,
        full_q_indices=None,
        BLOCK_SIZE=(_BLOCK, _BLOCK),
        mask_mod=sees,
    )
