"""Attention that leaves its output in a buffer, from which backward works without computing it again.

Backward also needs each softmax's log-sum-exp, and the very queries, keys and values that gave it: recomputed ones may
be rounded otherwise, which with large keys would put a gradient out many times over. Tensors are [tokens, heads, head
size].

Sinks take this way too, kept or not. A sink only adds to the softmax's denominator, so once the output and the
log-sum-exp are corrected for it, the fused kernels' backward is right as it stands.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain_cli.models.ops.attention import kernels
from megatrain_cli.models.ops.attention.kernels import in_rows, packed

_aten = torch.ops.aten


class AttentionBuffer:
    """Holds a buffer for the next call of attention alone, which writes it, or if `filled` reads it."""

    def __init__(self) -> None:
        self.buffer: Tensor | None = None
        self.filled = False

    def take(self, tokens: int, heads: int, key_heads: int, head_size: int) -> Tensor | None:
        buffer = self.buffer
        self.buffer = None
        size = _buffer_size(tokens, heads, key_heads, head_size)
        return buffer if buffer is not None and buffer.numel() >= size else None


def _buffer_size(tokens: int, heads: int, key_heads: int, head_size: int) -> int:
    return 2 * tokens * ((heads + key_heads) * head_size + heads)


def attend_keeping(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    buffer: Tensor | None,
    boundaries: Tensor,
    *,
    filled: bool,
    longest: int,
    whole_rows: bool,
    window: int | None,
    scaling: float,
) -> Tensor:
    """Attends through a buffer, which is `filled` by an earlier call or by this one. Without any, it makes one."""
    settings = longest, whole_rows, -1 if window is None else window - 1, scaling
    if buffer is None:
        buffer = query.new_empty(_buffer_size(query.shape[0], query.shape[1], key.shape[1], query.shape[2]))
        filled = False
    if not filled:
        inputs = (part if part is None else part.detach() for part in (query, key, value, sinks))
        _attention_into(buffer, *inputs, boundaries, *settings)
    output: Tensor = _Known.apply(query, key, value, sinks, buffer, boundaries, *settings)
    return output


class _Known(torch.autograd.Function):
    """Attention whose output is in the buffer already."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, *others: Any) -> Tensor:
        sinks, buffer, boundaries, *settings = others
        context.save_for_backward(sinks, buffer, boundaries)
        context.settings = key.shape[1], *settings
        return _output_in(buffer, query).clone()  # the model may change it in place. The compiler leaves the copy out

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        sinks, buffer, boundaries = context.saved_tensors
        *gradients, lse = _attention_gradients(grad_output.contiguous(), buffer, boundaries, *context.settings)
        grad_sinks = (
            None if sinks is None else kernels.sink_gradient(sinks, lse, _output_in(buffer, grad_output), grad_output)
        )
        return *gradients, grad_sinks, *[None] * (1 + len(context.settings))


def _output_in(buffer: Tensor, query: Tensor) -> Tensor:
    return buffer.view(-1)[: query.numel()].view(query.shape)


class KeptAttention(NamedTuple):
    """Views of a buffer."""

    output: Tensor
    query: Tensor
    key: Tensor
    value: Tensor
    lse: Tensor  # [heads, tokens]


def contents_of(buffer: Tensor, like_query: Tensor, key_heads: int) -> KeptAttention:
    tokens, heads, head_size = like_query.shape
    sizes = [tokens * count * head_size for count in (heads, heads, key_heads, key_heads)]
    sizes.append(heads * tokens * 4 // buffer.itemsize)
    *parts, lse = buffer.view(-1)[: sum(sizes)].split(sizes)
    output, query, key, value = (part.view(tokens, -1, head_size) for part in parts)
    return KeptAttention(output, query, key, value, lse.view(torch.float32).view(heads, tokens))


@torch.library.custom_op("megatrain::attention_into", mutates_args=("buffer",))
def _attention_into(
    buffer: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    boundaries: Tensor,
    longest: int,
    whole_rows: bool,
    reach: int,
    scale: float,
) -> None:
    """Fills the buffer. A query sees `reach` keys before its own, or with -1 all of its document's."""
    output, *inputs, lse = contents_of(buffer, query, key.shape[1])
    for kept, given in zip(inputs, (query, key, value), strict=True):
        kept.copy_(given)
    if not query.is_cuda:
        by_document = [
            _aten._scaled_dot_product_flash_attention_for_cpu(
                *(in_rows(part[span]) for part in inputs), is_causal=mask is None, attn_mask=mask, scale=scale
            )
            for span, mask in _documents(boundaries, reach, query.dtype)
        ]
        result = torch.cat([packed(part) for part, _ in by_document])
        result_lse = torch.cat([part[0] for _, part in by_document], dim=1)
    elif whole_rows and kernels.cudnn_takes([query, key, value], len(query) // longest, True):
        result, result_lse = kernels.cudnn_forward([query, key, value], len(query) // longest, True, scale)
    else:
        sizes = boundaries, boundaries, longest, longest
        result, result_lse = kernels.flash_forward([query, key, value], sizes, True, reach, scale)
    if sinks is None:
        output.copy_(result)
        lse.copy_(result_lse)
    else:
        torch.logaddexp(result_lse, sinks.float()[:, None], out=lse)
        torch.mul(result, (result_lse - lse).exp_().t()[..., None], out=output)


@torch.library.custom_op("megatrain::attention_gradients", mutates_args=())
def _attention_gradients(
    grad_output: Tensor,
    buffer: Tensor,
    boundaries: Tensor,
    key_heads: int,
    longest: int,
    whole_rows: bool,
    reach: int,
    scale: float,
) -> list[Tensor]:
    """The gradients of query, key and value, and then the log-sum-exp."""
    output, query, key, value, lse = contents_of(buffer, grad_output, key_heads)
    tensors = grad_output, query, key, value, output
    if not query.is_cuda:
        by_document = (
            _aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *(in_rows(part[span]) for part in tensors),
                lse[None, :, span],
                0.0,
                mask is None,
                attn_mask=mask,
                scale=scale,
            )
            for span, mask in _documents(boundaries, reach, query.dtype)
        )
        gradients = [torch.cat([packed(part) for part in parts]) for parts in zip(*by_document, strict=True)]
    elif whole_rows and kernels.cudnn_takes(tensors[1:4], len(query) // longest, True):
        gradients = kernels.cudnn_backward(tensors, lse, len(query) // longest, True, scale)
    else:
        sizes = boundaries, boundaries, longest, longest
        gradients = kernels.flash_backward(tensors, lse, sizes, True, reach, scale)
    return [*(gradient.contiguous() for gradient in gradients), lse.clone()]


@_attention_gradients.register_fake
def _shapes_of_gradients(
    grad_output: Tensor, buffer: Tensor, boundaries: Tensor, key_heads: int, *_: Any
) -> list[Tensor]:
    tokens, heads, head_size = grad_output.shape
    gradients = [grad_output.new_empty(tokens, count, head_size) for count in (heads, key_heads, key_heads)]
    return [*gradients, grad_output.new_empty(heads, tokens, dtype=torch.float32)]


def _documents(boundaries: Tensor, reach: int, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor | None]]:
    """Each document's span, with a mask if it is longer than the window."""
    for start, stop in pairwise(boundaries.tolist()):
        mask = None
        if 0 <= reach < stop - start:
            visible = torch.ones(stop - start, stop - start, dtype=torch.bool).tril_().triu_(-reach)
            mask = torch.where(visible, 0.0, -torch.inf).to(dtype)
        yield slice(start, stop), mask
