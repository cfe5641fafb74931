"""Attention that also gives each softmax's log-sum-exp (lse), and whose backward takes it.

torch's public functions do neither, so this calls the kernels behind them. Tensors are [tokens, heads, head size], and
the lse [heads, tokens]. Each backward takes the output's gradient, then query, key, value and output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from megatrain_cli.core.buffers import SCORE_TILE
from megatrain_cli.core.capabilities import Kernel

_aten = torch.ops.aten


def sdpa_backends(kernels: frozenset[Kernel], device: torch.device, *, recurs: bool = False) -> list[SDPBackend]:
    """Those among which torch's own attention may choose, the fastest first.

    cuDNN prepares anew for each shape, so it gets only one that `recurs`. The CPU's flash attention is always there.
    """
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if Kernel.FLASH_ATTENTION in kernels or device.type != "cuda":
        backends = [SDPBackend.FLASH_ATTENTION, *backends]
    if Kernel.CUDNN_ATTENTION in kernels and recurs:
        backends = [SDPBackend.CUDNN_ATTENTION, *backends]
    return backends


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


def sink_gradient(sinks: Tensor, lse: Tensor, output: Tensor, grad_output: Tensor) -> Tensor:
    """The gradient of each head's sink. The lse and the output must already count the sinks."""
    return -((sinks[:, None] - lse).exp() * (grad_output.float() * output).sum(-1).t()).sum(1)


@dataclass(frozen=True)
class Tiled:
    """The functions above in plain fp32, a tile of scores at a time, for where no kernel applies."""

    causal: bool
    reach: int
    scale: float
    softcap: float | None

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        query, key, value = inputs
        output = query.new_zeros(*query.shape[:2], value.shape[2], dtype=torch.float32)
        lse = output.new_full(query.shape[:2], -torch.inf)
        for queries, keys, unseen in self._tiles(query, key):
            scores = self._scores(_grouped(query[queries], key), key[keys].float(), unseen)
            before = _grouped(lse[queries], key)
            after = torch.logaddexp(before, scores.logsumexp(-1))
            part = torch.einsum("qhgk,khd->qhgd", scores.sub_(after[..., None]).exp_(), value[keys].float())
            _grouped(output[queries], key).mul_((before - after).exp()[..., None]).add_(part)
            before.copy_(after)
        return output, lse.t()

    def backward(self, tensors: Sequence[Tensor], lse: Tensor) -> list[Tensor]:
        grad_output, query, key, value, output = tensors
        grad_query, grad_key, grad_value = (torch.zeros_like(part, dtype=torch.float32) for part in (query, key, value))
        for queries, keys, unseen in self._tiles(query, key):
            tile_query, tile_grad, tile_output, tile_lse = (
                _grouped(part[queries], key) for part in (query, grad_output, output, lse.t())
            )
            tile_key = key[keys].float()
            scores = self._scores(tile_query, tile_key, unseen)
            weights = (scores - tile_lse[..., None]).exp_()
            grad_value[keys] += torch.einsum("qhgk,qhgd->khd", weights, tile_grad)
            grad_scores = torch.einsum("qhgd,khd->qhgk", tile_grad, value[keys].float())
            grad_scores.sub_((tile_grad * tile_output).sum(-1, keepdim=True)).mul_(weights).mul_(self.scale)
            if self.softcap is not None:  # the slope of tanh. An unseen score's weight is zero already
                grad_scores.mul_(scores.div_(self.softcap).clamp_(min=-1).square_().neg_().add_(1))
            grad_query[queries] += torch.einsum("qhgk,khd->qhgd", grad_scores, tile_key).flatten(1, 2)
            grad_key[keys] += torch.einsum("qhgk,qhgd->khd", grad_scores, tile_query)
        return [grad_query, grad_key, grad_value]

    def _scores(self, query: Tensor, key: Tensor, unseen: Tensor | None) -> Tensor:
        scores = torch.einsum("qhgd,khd->qhgk", query, key).mul_(self.scale)
        if self.softcap is not None:
            scores.div_(self.softcap).tanh_().mul_(self.softcap)
        return scores if unseen is None else scores.masked_fill_(unseen[:, None, None], -torch.inf)

    def _tiles(self, query: Tensor, key: Tensor) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Each tile's queries, keys and mask. From the diagonal back, so each query sees some of its first tile."""
        lead = len(key) - len(query)
        for start in range(0, len(query), SCORE_TILE):
            stop = min(start + SCORE_TILE, len(query))
            lowest = max(0, lead + start - self.reach) if self.reach >= 0 else 0
            for end in range(lead + stop if self.causal else len(key), lowest, -SCORE_TILE):
                first = max(lowest, end - SCORE_TILE)
                unseen = None
                if self.causal and (end > lead + start + 1 or 0 <= self.reach < lead + stop - 1 - first):
                    positions = torch.arange(lead + start, lead + stop, device=key.device)
                    behind = positions[:, None] - torch.arange(first, end, device=key.device)
                    unseen = (behind < 0) | (behind > self.reach) if self.reach >= 0 else behind < 0
                yield slice(start, stop), slice(first, end), unseen


def _grouped(by_head: Tensor, key: Tensor) -> Tensor:
    """The tensor in fp32, with the heads that share a key on an axis of their own."""
    grouped: Tensor = by_head.float().unflatten(1, (key.shape[1], -1))
    return grouped
