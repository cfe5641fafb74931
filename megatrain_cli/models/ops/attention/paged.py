"""Keys and values in pages, and the attention of each sequence's latest token to them.

Pages are [pages, page size, key heads, size]. A sequence's row of the page table lists its pages in order. Nothing here
waits for the device, and no shape depends on a tensor's values, so all of it can be captured in a CUDA graph.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.shards import runs_of

_VALUES_AT_ONCE = 2**23  # of the keys that the twin gathers
# On the CPU, sequences are taken one by one if they are few, or if one has keys enough to outweigh a call's own cost.
# Together, each would take as long as the longest.
_FEW_SEQUENCES = 4
_WORTH_A_CALL = 2**13  # values


def write_pages(key_pages: Tensor, value_pages: Tensor, key: Tensor, value: Tensor, rows: Tensor) -> None:
    """Stores [tokens, key heads, size]. A token's row is its page times the page size, plus its offset there."""
    write = _write_as_operator if torch.compiler.is_compiling() else _write
    write(key_pages, value_pages, key, value, rows)


def _write(key_pages: Tensor, value_pages: Tensor, key: Tensor, value: Tensor, rows: Tensor) -> None:
    for pages, written in ((key_pages, key), (value_pages, value)):
        pages.view(-1, *pages.shape[2:])[rows] = written.to(pages.dtype)


# The compiler may copy all the pages in order to write to a view. Uncompiled, an operator costs more than the write.
_write_as_operator = torch.library.custom_op(
    "megatrain::write_pages", _write, mutates_args=["key_pages", "value_pages"]
)


def attend_pages(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    kernels: frozenset[Kernel],
    *,
    scaling: float,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Takes and returns [sequences, heads, size]. `lengths` count the query's own token, and a length of 0 gives zeros.

    A query sees the last `window` keys, or those of its own `chunk`. What other keys and their pages hold does not
    matter, so a window's pages may come round again in the table.
    """
    by_kernel = Kernel.PAGED_ATTENTION in kernels
    scoring = scaling, window or 0, chunk or 0, softcap or 0.0
    output: Tensor = _attend(
        query.to(key_pages.dtype), key_pages, value_pages, page_table, lengths, sinks, *scoring, by_kernel
    )
    return output


@torch.library.custom_op("megatrain::attend_pages", mutates_args=())
def _attend(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
    scaling: float,
    window: int,
    chunk: int,
    softcap: float,
    by_kernel: bool,
) -> Tensor:
    """A `window`, `chunk` or `softcap` of 0 is none."""
    # The most keys that a query can see.
    span = min(filter(None, (page_table.shape[1] * key_pages.shape[1], window, chunk)))
    if by_kernel:
        from megatrain_cli.models.ops.attention import triton_paged  # a CPU's torch comes without Triton

        scoring = scaling, window, chunk, softcap
        return triton_paged.attend(query, key_pages, value_pages, page_table, lengths, sinks, span, *scoring)
    key_width = key_pages.shape[2] * key_pages.shape[3]
    one_by_one = False
    if query.is_cpu:  # where looking costs no wait
        span = max(1, min(span, int(lengths.max())))
        one_by_one = len(query) <= _FEW_SEQUENCES or span * key_width >= _WORTH_A_CALL
    if one_by_one and sinks is None and not softcap:
        with torch.autocast("cpu", enabled=False):
            return _each_sequence(query, key_pages, value_pages, page_table, lengths.tolist(), scaling, window, chunk)
    firsts = torch.zeros_like(lengths)
    if window:
        firsts = (lengths - window).clamp(min=0)
    if chunk:
        firsts = firsts.maximum((lengths - 1) // chunk * chunk)
    keys_at_once = max(1, _VALUES_AT_ONCE // key_width)
    output = query.new_empty(*query.shape[:2], value_pages.shape[3])
    with torch.autocast(query.device.type, enabled=False):
        for run in runs_of(len(query), 1 if one_by_one else max(1, keys_at_once // span)):
            rows = slice(run.start, run.stop)
            if one_by_one:
                span = max(1, int(lengths[rows] - firsts[rows]))
            softmax = _RunningSoftmax(query[rows].float() * scaling, key_pages.shape[2], softcap, sinks)
            for keys in runs_of(span, keys_at_once):
                positions = firsts[rows, None] + torch.arange(keys.start, keys.stop, device=query.device)
                visible = positions < lengths[rows, None]
                key, value = _gather(key_pages, value_pages, page_table[rows], positions, visible)
                softmax.add(key, value, visible)
            output[rows] = softmax.output()
    return output


@_attend.register_fake
def _shape_of_output(query: Tensor, key_pages: Tensor, value_pages: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value_pages.shape[3])


def _each_sequence(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    lengths: list[int],
    scaling: float,
    window: int,
    chunk: int,
) -> Tensor:
    """For the CPU, with few operations for each sequence."""
    _, page_size, key_heads, value_size = value_pages.shape
    output = query.new_zeros(*query.shape[:2], value_size)
    for sequence, length in enumerate(lengths):
        if not length:
            continue
        first = max(0, length - window if window else 0, (length - 1) // chunk * chunk if chunk else 0)
        pages = page_table[sequence, first // page_size : -(-length // page_size)]
        key, value = (
            part.index_select(0, pages).flatten(0, 1).narrow(0, first % page_size, length - first).transpose(0, 1)[None]
            for part in (key_pages, value_pages)
        )
        queries = query[sequence].reshape(1, key_heads, -1, query.shape[2])  # a key head's, as if they were tokens
        output[sequence] = scaled_dot_product_attention(queries, key, value, scale=scaling).reshape(-1, value_size)
    return output


def _gather(
    key_pages: Tensor, value_pages: Tensor, page_table: Tensor, positions: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor]:
    """The keys and values at the positions, in fp32, as [sequences, key heads, positions, size]."""
    _, page_size, key_heads, _ = key_pages.shape
    pages = page_table.gather(1, (positions // page_size).where(visible, 0)).long()
    rows = (pages * page_size + positions % page_size).where(visible, 0)
    heads = rows[:, None] * key_heads + torch.arange(key_heads, device=rows.device)[:, None]
    key, value = (
        part.flatten(0, 2).index_select(0, heads.flatten()).view(*heads.shape, -1).float()
        for part in (key_pages, value_pages)
    )
    return key, value.masked_fill_(~visible[:, None, :, None], 0)  # a weight of zero would not hide a NaN


class _RunningSoftmax:
    """Attention that takes its keys a block at a time. Its tensors are [sequences, key heads, heads of each, ...]."""

    def __init__(self, query: Tensor, key_heads: int, softcap: float, sinks: Tensor | None) -> None:
        self._query = query.unflatten(1, (key_heads, -1))
        self._softcap = softcap
        self._highest = query.new_full((), torch.finfo(torch.float32).min)
        self._total = query.new_zeros(())
        self._sums = query.new_zeros(())
        if sinks is not None:  # each is a score with a value of zero
            self._highest = sinks.float().view(key_heads, -1, 1)
            self._total = query.new_ones(())

    def add(self, key: Tensor, value: Tensor, visible: Tensor) -> None:
        scores = self._query @ key.mT
        if self._softcap:
            scores = (scores / self._softcap).tanh() * self._softcap
        scores.masked_fill_(~visible[:, None, None], -torch.inf)
        highest = scores.amax(-1, keepdim=True).maximum(self._highest)
        weights = (scores - highest).exp()
        fading = (self._highest - highest).exp()
        self._total = self._total * fading + weights.sum(-1, keepdim=True)
        self._sums = self._sums * fading + weights @ value
        self._highest = highest

    def output(self) -> Tensor:
        # The highest score has a weight of 1, so the total is less only where there was none.
        return (self._sums / self._total.clamp(min=1)).flatten(1, 2)
