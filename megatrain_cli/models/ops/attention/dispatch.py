"""Causal attention in which no document sees another. transformers calls it in place of its own, with no mask."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention

from megatrain_cli.core.buffers import WINDOW_BLOCK
from megatrain_cli.core.capabilities import Kernel, flash_takes, keeping_kernel_takes
from megatrain_cli.hardware.compiler import vary
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention.cached import CachedCall
from megatrain_cli.models.ops.attention.chunked import Scoring, attend_in_chunks
from megatrain_cli.models.ops.attention.flex import LEAST_FLEX_HEAD, flex, in_full
from megatrain_cli.models.ops.attention.kernels import sdpa_backends
from megatrain_cli.models.ops.attention.saved import attend_keeping
from megatrain_cli.models.ops.attention.sparse.selection import attend_selected
from megatrain_cli.models.ops.attention.sparse.take_over import selection_of
from megatrain_cli.models.ops.documents import Documents

# torch 2.11 takes grouped queries as they come. Later versions must be told.
_GROUPED_QUERIES: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}
)


class CurrentCall:
    """The documents of the layer's call that is under way. Some layers hand no keywords down to their attention."""

    documents: Documents | None = None
    cached: CachedCall | None = None  # in generation


CURRENT_CALL = CurrentCall()


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    documents: Documents | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Picks the fastest kernel that takes these inputs, and runs it.

    Takes [rows, heads, columns, head size], and returns [rows, columns, heads, head size]. `s_aux` is the sinks.
    """
    if documents is None:
        documents = CURRENT_CALL.documents
    assert documents is not None, "the model hands no keywords down to its layers"
    selection = selection_of(module, attention_mask, documents, others)
    rows, heads, columns, head_size = query.shape
    value_size = value.shape[-1]
    window = sliding_window
    scaling = head_size**-0.5 if scaling is None else scaling
    # A rotation or a norm leaves them in fp32.
    dtype = torch.get_autocast_dtype(query.device.type) if torch.is_autocast_enabled(query.device.type) else value.dtype
    query = query.to(dtype)
    key = key.to(dtype)
    value = value.to(dtype)
    if CURRENT_CALL.cached is not None:
        assert selection is None, "a cache in pages cannot serve sparse attention"
        scoring = {"scaling": scaling, "window": window, "softcap": softcap, "sinks": s_aux}
        from_cache = CURRENT_CALL.cached.attend(query, key, value, documents.kernels, **scoring)
        if from_cache is not None:
            return from_cache, None
    if selection is not None:
        return attend_selected(module, (query, key, value), selection, documents, scaling, dropout, s_aux), None
    fusable = flash_takes(head_size, value_size, documents.widest_flash_head)
    cudnn = Kernel.CUDNN_ATTENTION in documents.kernels
    if documents.chunk is not None:
        assert dropout == 0 and not documents.reference
        return _in_chunks(query, key, value, s_aux, documents, window, scaling, softcap, fusable, cudnn), None
    plain = softcap is None and s_aux is None and not documents.reference
    flash = plain and fusable
    buffer = documents.kept.take(rows * columns, heads, key.shape[1], head_size)
    keepable = keeping_kernel_takes(head_size, value_size, documents.widest_flash_head, on_gpu=query.is_cuda)
    keepable = keepable and not dropout and softcap is None and not documents.reference
    through_buffer = keepable and (buffer is not None or s_aux is not None)
    if (flash or through_buffer) and value_size < head_size:
        value = pad(value, (0, head_size - value_size))
    whole_rows = documents.whole_rows and (window is None or window >= columns)
    if plain and whole_rows and not through_buffer:
        with sdpa_kernel(sdpa_backends(documents.kernels, query.device, recurs=True), set_priority=True):
            output = _fused(query, key, value, None, scaling, dropout, flash)
        return output.transpose(1, 2)[..., :value_size].contiguous(), None
    query, key, value = (part.transpose(1, 2).flatten(0, 1).contiguous() for part in (query, key, value))
    flex_runs = Kernel.FLEX_ATTENTION in documents.kernels and torch.compiler.is_compiling()
    packed: Any
    if through_buffer:
        packed = attend_keeping(
            query,
            key,
            value,
            s_aux,
            buffer,
            documents.boundaries,
            filled=documents.kept.filled,
            longest=documents.longest.shape[0],
            whole_rows=whole_rows and cudnn,
            window=window,
            scaling=scaling,
        )
    elif documents.reference:
        others |= {"scaling": scaling, "dropout": dropout, "sliding_window": window, "softcap": softcap, "s_aux": s_aux}
        packed = _each_document(_reference, query, key, value, documents, module, window, others)
    elif flash and dropout == 0:
        bounds = documents.boundaries
        longest = documents.longest.shape[0]
        reach = (-1 if window is None else window - 1, 0)
        packed = varlen_attn(
            query, key, value, bounds, bounds, longest, longest, scale=scaling, window_size=reach, **_GROUPED_QUERIES
        )
    elif plain:
        packed = _each_document(
            _plain, query, key, value, documents, window, scaling, dropout, flash, documents.kernels
        )
    elif flex_runs and dropout == 0 and min(head_size, value_size) >= LEAST_FLEX_HEAD:
        packed = flex(query, key, value, documents.starts, window, scaling, softcap, s_aux, documents.small_blocks)
    else:
        packed = _each_document(_edited, query, key, value, documents, window, scaling, dropout, softcap, s_aux)
    return packed[..., :value_size].contiguous().view(rows, columns, heads, value_size), None


# Its time is all in a few large kernels, and compiled it would be traced again for every chunk.
@torch.compiler.disable
def _in_chunks(
    query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, documents: Documents, *scoring: Any
) -> Tensor:
    assert documents.chunk is not None
    _, heads, tokens, head_size = query.shape
    value_size = value.shape[-1]
    buffer = documents.kept.take(tokens, heads, key.shape[1], head_size)
    if value_size < head_size:
        value = pad(value, (0, head_size - value_size))
    elif value_size > head_size or head_size % 2:
        buffer = None
    inputs = [part[0].transpose(0, 1).contiguous() for part in (query, key, value)]
    output = attend_in_chunks(inputs, sinks, documents.chunk, Scoring(*scoring), buffer, documents.kept.filled)
    return vary(output[None, ..., :value_size].contiguous(), 1)


# Compiled, this loop would be traced again for every list of lengths.
@torch.compiler.disable
def _each_document(
    attention: Callable[..., Tensor], queries: Tensor, keys: Tensor, values: Tensor, documents: Documents, *rest: Any
) -> Tensor:
    """Runs `attention` on each document. It takes and returns [1, heads, tokens, head size]."""
    outputs = []
    lengths = documents.boundaries_on_host.diff().tolist()
    for parts in zip(*(part.split(lengths) for part in (queries, keys, values)), strict=True):
        outputs.append(attention(*(part.transpose(0, 1)[None] for part in parts), *rest)[0].transpose(0, 1))
    return torch.cat(outputs)


def _reference(
    query: Tensor, key: Tensor, value: Tensor, module: nn.Module, window: int | None, arguments: dict[str, Any]
) -> Tensor:
    length = query.shape[2]
    visible = _visible(length, length, window, query.device)
    mask = query.new_zeros(1, 1, length, length).masked_fill_(~visible, torch.finfo(query.dtype).min)
    output: Tensor = hf_patches.eager_attention_of(module)(module, query, key, value, mask, **arguments)[0]
    return output.transpose(1, 2)


def _edited(query: Tensor, key: Tensor, value: Tensor, window: int | None, *rest: Any) -> Tensor:
    return in_full(query, key, value, _visible(query.shape[2], query.shape[2], window, query.device), *rest)


def _plain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: int | None,
    scaling: float,
    dropout: float,
    has_flash: bool,
    kernels: frozenset[Kernel],
) -> Tensor:
    with sdpa_kernel(sdpa_backends(kernels, query.device)):
        if window is None or window >= query.shape[2]:
            return _fused(query, key, value, None, scaling, dropout, has_flash)
        return _windowed(query, key, value, window, scaling, dropout)


def _windowed(query: Tensor, key: Tensor, value: Tensor, window: int, scaling: float, dropout: float) -> Tensor:
    """Attends a block of queries at a time, so that the mask does not grow with the square of the length."""
    outputs = []
    for start in range(0, query.shape[2], WINDOW_BLOCK):
        stop = min(start + WINDOW_BLOCK, query.shape[2])
        keys = slice(max(0, start - window + 1), stop)
        mask = _visible(stop - start, stop - keys.start, window, query.device)
        block = query[:, :, start:stop], key[:, :, keys], value[:, :, keys]
        outputs.append(_fused(*block, mask, scaling, dropout, has_flash=False))
    return torch.cat(outputs, dim=2)


def _visible(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """Which keys each query sees. The last query stands at the last key."""
    causal = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return causal if window is None else causal.triu_(keys - queries + 1 - window)


def _fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float, dropout: float, has_flash: bool
) -> Tensor:
    # Only flash and cuDNN take grouped queries. For the others torch would fall back to a square score matrix.
    if not has_flash:
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], dim=1) for part in (key, value))
    return scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=has_flash
    )
