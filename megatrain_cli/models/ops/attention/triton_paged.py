"""Triton kernels for `attend_pages` in paged.py. Import this only where Triton is.

A program takes all the queries that share a key head through one sequence's keys, so that each key is read once. Where
that would leave processors idle, the keys are split among several programs, and a second kernel merges their results.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and knows no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

_LEAST_TILE = 16  # along each axis of a matmul
_MOST_QUERIES = 32  # of a program
_BLOCK_VALUES = 2**14  # of the keys and values of one block. So small that a processor runs four programs at once
_PROGRAMS_PER_PROCESSOR = 4
_SHORTEST_SPLIT = 128  # keys
_LONGEST_SPLIT = 4096  # keys. One long sequence among many short ones would otherwise hold up the call
_MOST_SPLITS = 64
_MOST_PARTIAL_VALUES = 2**23


@triton.jit
def _visible_keys(length, splits, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SHORTEST: tl.constexpr):
    """The first key that the query sees, and how many go to each split."""
    first = length * 0
    if WINDOW:
        first = tl.maximum(length - WINDOW, 0)
    if CHUNK:
        first = tl.maximum(first, tl.maximum(length - 1, 0) // CHUNK * CHUNK)
    return first, tl.maximum(tl.cdiv(length - first, splits * SHORTEST), 1) * SHORTEST


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    query, key_pages, value_pages, page_table, lengths, sinks, output, log_totals, table_stride, scaling,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    PAGE: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SOFTCAP: tl.constexpr, SHORTEST: tl.constexpr,
    QUERIES: tl.constexpr, BLOCK: tl.constexpr, KEY_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    """`output` is [sequences, heads, splits, value size]. `log_totals` lacks the last axis. One split has none."""
    tiles: tl.constexpr = (GROUP + QUERIES - 1) // QUERIES
    sequence = tl.program_id(0) // (KEY_HEADS * tiles)
    key_head = tl.program_id(0) // tiles % KEY_HEADS
    in_group = tl.program_id(0) % tiles * QUERIES + tl.arange(0, QUERIES)
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    length = tl.load(lengths + sequence).to(tl.int32)
    first, share = _visible_keys(length, splits, WINDOW, CHUNK, SHORTEST)
    start = first + split * share
    stop = tl.minimum(start + share, length)
    if (split > 0) & (start >= stop):
        return

    is_head = in_group < GROUP
    heads = key_head * GROUP + in_group
    rows = sequence.to(tl.int64) * (KEY_HEADS * GROUP) + heads
    key_columns = tl.arange(0, KEY_TILE)[None, :]
    value_columns = tl.arange(0, VALUE_TILE)[None, :]
    queries = tl.load(query + rows[:, None] * KEY_SIZE + key_columns, is_head[:, None] & (key_columns < KEY_SIZE), 0.0)
    highest = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    sums = tl.zeros((QUERIES, VALUE_TILE), tl.float32)
    if sinks is not None:  # each is a score with a value of zero, which the first split counts
        highest = tl.where(split == 0, tl.load(sinks + heads, is_head, 0.0).to(tl.float32), highest)
        total = tl.where(split == 0, total + 1.0, total)
    pages = page_table + sequence.to(tl.int64) * table_stride
    for block in range(start, stop, BLOCK):
        positions = block + tl.arange(0, BLOCK)
        visible = positions < stop
        page = tl.load(pages + positions // PAGE, visible, 0).to(tl.int64)
        cached = ((page * PAGE + positions % PAGE) * KEY_HEADS + key_head)[:, None]
        keys = tl.load(key_pages + cached * KEY_SIZE + key_columns, visible[:, None] & (key_columns < KEY_SIZE), 0.0)
        values = tl.load(
            value_pages + cached * VALUE_SIZE + value_columns, visible[:, None] & (value_columns < VALUE_SIZE), 0.0
        )
        scores = tl.dot(queries, tl.trans(keys)) * scaling
        if SOFTCAP > 0:
            scores = SOFTCAP * (2.0 * tl.sigmoid(scores * (2.0 / SOFTCAP)) - 1.0)  # tanh
        scores = tl.where(visible[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fading = tl.exp(highest - higher)
        total = total * fading + tl.sum(weights, 1)
        sums = tl.dot(weights.to(values.dtype), values, sums * fading[:, None])
        highest = higher

    total = tl.where(total == 0.0, 1.0, total)  # no key
    rows = rows * splits + split
    result = (sums / total[:, None]).to(output.dtype.element_ty)
    tl.store(
        output + rows[:, None] * VALUE_SIZE + value_columns, result, is_head[:, None] & (value_columns < VALUE_SIZE)
    )
    if log_totals is not None:
        tl.store(log_totals + rows, highest + tl.log(total), is_head)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    partial, log_totals, lengths, output, splits,
    HEADS: tl.constexpr, VALUE_SIZE: tl.constexpr, WINDOW: tl.constexpr, CHUNK: tl.constexpr, SHORTEST: tl.constexpr,
    SPLIT_TILE: tl.constexpr, VALUE_TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row // HEADS).to(tl.int32)
    first, share = _visible_keys(length, splits, WINDOW, CHUNK, SHORTEST)
    each = tl.arange(0, SPLIT_TILE)
    written = each < tl.maximum(tl.cdiv(length - first, share), 1)
    columns = tl.arange(0, VALUE_TILE)
    parts = row * splits + each
    logs = tl.load(log_totals + parts, written, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    inside = written[:, None] & (columns[None, :] < VALUE_SIZE)
    results = tl.load(partial + parts[:, None] * VALUE_SIZE + columns[None, :], inside, 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + row * VALUE_SIZE + columns, merged.to(output.dtype.element_ty), columns < VALUE_SIZE)


def _tile(size: int) -> int:
    return max(_LEAST_TILE, int(triton.next_power_of_2(size)))


def _splits(programs: int, span: int, output: Tensor) -> int:
    """How many programs share each sequence's keys. It follows from shapes alone, as a CUDA graph needs."""
    # Triton's interpreter runs on the CPU.
    processors = torch.cuda.get_device_properties(output.device).multi_processor_count if output.is_cuda else 16
    wanted = max(_PROGRAMS_PER_PROCESSOR * processors // programs, triton.cdiv(span, _LONGEST_SPLIT))
    most = min(_MOST_SPLITS, triton.cdiv(span, _SHORTEST_SPLIT), _MOST_PARTIAL_VALUES // output.numel())
    return int(max(1, min(wanted, most)))


def attend(
    query: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    sinks: Tensor | None,
    span: int,
    scaling: float,
    window: int,
    chunk: int,
    softcap: float,
) -> Tensor:
    """`span` is the most keys that a query can see. The pages are contiguous."""
    sequences, heads, key_size = query.shape
    _, page_size, key_heads, value_size = value_pages.shape
    group = heads // key_heads
    queries = min(_MOST_QUERIES, _tile(group))
    programs = sequences * key_heads * triton.cdiv(group, queries)
    output = query.new_empty(sequences, heads, value_size)
    splits = _splits(programs, span, output)
    partial = output
    log_totals = None
    if splits > 1:
        partial = query.new_empty(sequences, heads, splits, value_size, dtype=torch.float32)
        log_totals = query.new_empty(sequences, heads, splits, dtype=torch.float32)
    if page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    lengths = lengths.contiguous()
    shared = {"VALUE_SIZE": value_size, "VALUE_TILE": _tile(value_size), "WINDOW": window, "CHUNK": chunk}
    shared["SHORTEST"] = _SHORTEST_SPLIT
    block = min(_SHORTEST_SPLIT, _tile(_BLOCK_VALUES // (2 * _tile(max(key_size, value_size)))))
    _attend[programs, splits](
        query.contiguous(), key_pages, value_pages, page_table, lengths, sinks if sinks is None else sinks.contiguous(),
        partial, log_totals, page_table.stride(0), scaling,
        KEY_HEADS=key_heads, GROUP=group, KEY_SIZE=key_size, PAGE=page_size, SOFTCAP=softcap, QUERIES=queries,
        BLOCK=block, KEY_TILE=_tile(key_size), num_warps=4, num_stages=3, **shared,
    )  # fmt: skip
    if splits > 1:
        _merge[sequences * heads,](
            partial, log_totals, lengths, output, splits, HEADS=heads, SPLIT_TILE=_tile(splits), **shared
        )
    return output
