"""Attention that also gives each softmax's log-sum-exp (lse), and whose backward takes it.

torch's public functions do neither, so this calls the kernels behind them. Tensors are [tokens, heads, head size], and
the lse [heads, tokens]. Each backward takes the output's gradient, then query, key, value and output.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_aten = torch.ops.aten


def in_rows(packed: Tensor, rows: int = 1) -> Tensor:
    """A view as [rows, heads, columns, head size]."""
    return packed.view(rows, -1, *packed.shape[1:]).transpose(1, 2)


def packed(rows: Tensor) -> Tensor:
    return rows.transpose(1, 2).flatten(0, 1)


def cudnn_takes(inputs: Sequence[Tensor], rows: int, causal: bool) -> bool:
    """Whether cuDNN runs these inputs, both forward and backward."""
    query, key, value = (in_rows(part, rows).detach().requires_grad_() for part in inputs)
    with torch.enable_grad():
        request = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, causal, True)
        return torch.backends.cuda.can_use_cudnn_attention(request)


def cudnn_forward(inputs: Sequence[Tensor], rows: int, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    parts = (in_rows(part, rows) for part in inputs)
    output, lse, *_ = _aten._scaled_dot_product_cudnn_attention(*parts, None, True, 0.0, causal, scale=scale)
    return packed(output), lse.transpose(0, 1).flatten(1)


def cudnn_backward(tensors: Sequence[Tensor], lse: Tensor, rows: int, causal: bool, scale: float) -> list[Tensor]:
    parts = [in_rows(part, rows) for part in tensors]
    lse = lse.view(len(lse), rows, -1, 1).transpose(0, 1).clone(memory_format=torch.contiguous_format)
    no_dropout = lse.new_empty(2, dtype=torch.int64)
    no_mask_or_lengths = (None, None, None)
    columns = parts[1].shape[2], parts[2].shape[2]
    gradients = _aten._scaled_dot_product_cudnn_attention_backward(
        *parts, lse, *no_dropout, *no_mask_or_lengths, *columns, 0.0, causal, scale=scale
    )
    return [packed(part) for part in gradients]


# The documents' boundaries among the queries and among the keys, then the most of each in a document.
Boundaries = tuple[Tensor, Tensor, int, int]


def flash_forward(
    inputs: Sequence[Tensor], boundaries: Boundaries, causal: bool, reach: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and lse. If `causal`, the last query is at the last key, and sees `reach` before it (-1: all)."""
    window = {"window_size_left": reach, "window_size_right": 0 if causal else -1}
    output, lse, *_ = _aten._flash_attention_forward(*inputs, *boundaries, 0.0, causal, False, scale=scale, **window)
    return output, lse


def flash_backward(
    tensors: Sequence[Tensor], lse: Tensor, boundaries: Boundaries, causal: bool, reach: int, scale: float
) -> list[Tensor]:
    no_dropout = lse.new_empty(2, dtype=torch.int64).view(torch.uint64), tensors[0].new_empty(0)
    window = {"window_size_left": reach, "window_size_right": 0 if causal else -1}
    return list(
        _aten._flash_attention_backward(*tensors, lse, *boundaries, 0.0, causal, *no_dropout, scale=scale, **window)
    )
