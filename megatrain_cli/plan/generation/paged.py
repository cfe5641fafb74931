"""The fast loop's memory and time. Its cache is in pages on the device, and the sequences take turns in its places."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from megatrain_cli.core.buffers import PAGE_TOKENS
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.generation.working_memory import (
    SCORE_BYTES,
    bytes_between_layers,
    bytes_in_a_layer,
    choosing_bytes,
    expert_padding_bytes,
)
from megatrain_cli.plan.job import CachedKeys, Decoder

_MOST_PLACES = 1024  # by then the matmuls run at their full rate
# The tokens of prompts in one call of a layer, and in one pass, whose arithmetic then outlasts the weights' upload.
_CALL_TOKENS = 4096
_PASS_TOKENS = 16384
# The numbers of rows that a step is padded to. A capture takes time, and up to 16 rows cost a GPU no more than one.
_BUCKETS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)
_CAPTURED_BUCKETS = (16, 64, 128, 192, 256, 384, 512, 768)
_SPARE_PAGES = 1.25  # over the average wave's, where prompts are of unequal lengths
_FRAGMENTATION = 1.1
_GATHERED_VALUES = 2**23  # by attention's twin at once, each of which takes 16 bytes
_PREFILL_OVERHEAD = 1.35  # over its matmuls alone. It is not compiled
_FEW_ROWS_OVERHEAD = 1.2  # likewise for a step's, whose tiles do not fill the device evenly
_LOGIT_TRAFFIC = 32  # bytes read and written for each logit, as a token is drawn
# A layer's operations: as launched one by one, and as kernels of a graph, with the seconds that each adds there.
_LAUNCHES_A_LAYER = 100
_KERNELS_A_LAYER = 18
_KERNEL_SECONDS = 2.5e-6
_ADAPTER_KERNELS = 1 / 6  # of a layer's, for each adapter: two narrow matmuls and a scale
_CAPTURE_SECONDS = 4e-3  # for a layer


@dataclass(frozen=True)
class PagedBatch:
    """Room for some sequences at a time, through which all of them pass in order."""

    sequences: int  # the places
    pages: int
    longest: int  # a prompt with its new tokens
    call_tokens: int  # of prompts, unless a single one has more
    pass_tokens: int
    page_size: int = PAGE_TOKENS
    prompts: int = 1  # in all
    waves: int = 1  # the times that the places fill, if no sequence stops early
    device_bytes: int = 0
    host_bytes = 0
    calls = 1  # of each layer, for each token

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def ring_of(self, keys: CachedKeys) -> int:
        """The pages that each place has to itself and writes round and round, or 0 where the shared ones take less."""
        reach = keys.window or keys.chunk
        ring = self.pages_for(reach) + 1 if reach else 0
        return ring if ring * (self.sequences + 1) <= self.pages else 0

    def pages_of(self, keys: CachedKeys) -> int:
        """All that hold these keys. Padding has a place and a page of its own."""
        return self.ring_of(keys) * (self.sequences + 1) or self.pages + 1

    def rows_for(self, sequences: int, *, captured: bool) -> int:
        """The rows of a step, with their padding."""
        buckets = _CAPTURED_BUCKETS if captured else _BUCKETS
        return min(rows for rows in (*buckets, self.sequences) if rows >= sequences)


def paged_batch_of(job: Decoder, lengths: Sequence[int], places: int, page_size: int = PAGE_TOKENS) -> PagedBatch:
    """Room for so many of these prompts at a time. A group shares the pages that its prompt fills."""
    group = job.group_size if places >= job.group_size else 1
    prompts = np.array(lengths[::group])
    at_a_time = min(places // group, len(prompts))
    shared = prompts // page_size
    needs = shared + group * (-(-(prompts + job.max_new_tokens) // page_size) - shared)
    heaviest_wave = np.add.reduceat(needs, np.arange(0, len(needs), at_a_time)).max()
    pages = int(min(heaviest_wave, _SPARE_PAGES * at_a_time * needs.mean() + needs.max()))
    reached = np.concatenate([[0], needs.cumsum()])
    # For a wave that starts at each group, the group that starts the next.
    following = (reached.searchsorted(reached + pages, "right") - 1).clip(max=np.arange(len(reached)) + at_a_time)
    waves = 0
    start = 0
    while start < len(needs):
        start = following[start]
        waves += 1
    longest = int(prompts.max()) + job.max_new_tokens
    pass_tokens = min(_PASS_TOKENS, at_a_time * int(prompts.max()))
    call_tokens = min(job.group_tokens, _CALL_TOKENS, pass_tokens)
    batch = PagedBatch(at_a_time * group, pages, longest, call_tokens, pass_tokens, page_size, len(lengths), waves)
    return replace(batch, device_bytes=cache_bytes(job, batch) + int(_FRAGMENTATION * _working_bytes(job, batch)))


def paged_batches(job: Decoder, lengths: Sequence[int]) -> Iterator[PagedBatch]:
    """The choices worth weighing, from the most places to one. Each has as few as its number of waves allows."""
    for group in dict.fromkeys((job.group_size, 1)):
        count = -(-len(lengths) // group)
        most = _MOST_PLACES if group == job.group_size else min(_MOST_PLACES, job.group_size - 1)
        at_a_time = min(count, most // group)
        while at_a_time:
            at_a_time = -(-count // -(-count // at_a_time))
            yield paged_batch_of(job, lengths, at_a_time * group)
            at_a_time = at_a_time * 7 // 8


def cache_bytes(job: Decoder, batch: PagedBatch) -> int:
    """The pages, the recurrent states and the page tables, exactly."""
    every = _distinct_keys(job.decode_config.pages)
    pages = sum(keys.width * batch.pages_of(keys) for keys in every) * batch.page_size * job.element_bytes
    tables = len({0, *map(batch.ring_of, every)}) * (batch.pages_for(batch.longest) + 1)
    return pages + 4 * (batch.sequences + 1) * (sum(job.layout.carried_sizes) + tables)


@lru_cache(8)
def _distinct_keys(by_layer: tuple[tuple[CachedKeys, ...], ...]) -> tuple[CachedKeys, ...]:
    return tuple(dict.fromkeys(keys for layer in by_layer for keys in layer))


def _working_bytes(job: Decoder, batch: PagedBatch) -> int:
    """The steps' fixed buffers, their graphs' own memory, and the most that anything else takes at once."""
    layout = job.layout
    places = batch.sequences
    every = _distinct_keys(job.decode_config.pages)
    widest_keys = max((keys.width for keys in every), default=0)
    between = bytes_between_layers(job) + job.element_bytes * layout.widths.shared
    in_layer = bytes_in_a_layer(job) + 2 * job.element_bytes * layout.widths.query
    logits = places * layout.vocab_size
    all_rows = places + sum(rows for rows in _BUCKETS if rows < places)
    fixed = all_rows * (between + 8 * batch.pages_for(batch.longest)) + FP32_BYTES * logits

    gathered = 16 * min(_GATHERED_VALUES, places * batch.longest * widest_keys)
    head = job.element_bytes * logits * (3 if layout.edits_logits else 1)
    step = max(places * (in_layer + between) + gathered + expert_padding_bytes(job), head)

    prompt = batch.longest - job.max_new_tokens
    # With no kernel for them, edited scores are all there at once.
    is_square = layout.caps_scores or (layout.edits_scores and job.element_bytes == FP32_BYTES)
    scores = SCORE_BYTES * layout.attention_heads * prompt**2 if is_square else 0
    in_call = max(batch.call_tokens, prompt) * in_layer + scores + expert_padding_bytes(job)
    rings = max((batch.ring_of(keys) * keys.width for keys in every), default=0)
    # Of one layer: what a group's first sequence gives the others, or what a capture puts aside.
    copied = places * max(
        FP32_BYTES * max(layout.carried_sizes), job.element_bytes * batch.page_size * max(rings, widest_keys)
    )
    prefill = max(batch.pass_tokens, prompt) * between + max(in_call, copied)
    checking = step + max(copied, 3 * job.element_bytes * logits)
    return fixed + step + max(prefill, checking, choosing_bytes(job, places))


def paged_seconds(
    job: Decoder, batch: PagedBatch, prompt: float, streamed_bytes: int, rates: Rates, dequantizing: float
) -> float:
    """An estimate for all the waves, if every sequence runs to its end."""
    layout = job.layout
    adapters = sum(len(layers) * kind.adapters.count for kind, layers in layout.layers_by_kind.items())
    depth = len(layout.layers) + _ADAPTER_KERNELS * adapters  # in layers' worth of kernels
    rows = batch.prompts / batch.waves
    on_gpu = rates.link is not None
    bandwidth = 2e9 * rates.device_copy_gb_per_s
    upload = streamed_bytes / 1e9 / (rates.link.h2d_gb_per_s if rates.link else rates.device_copy_gb_per_s)
    in_layers = 2 * layout.active_size / rates.matmul_tflops / 1e12
    head = layout.vocab_size * layout.hidden_size
    launches = depth * _LAUNCHES_A_LAYER * rates.launch_seconds

    group = job.group_size if batch.sequences >= job.group_size else 1
    tokens = rows / group * prompt
    reading = _PREFILL_OVERHEAD * tokens * in_layers
    calls = math.ceil(tokens / max(batch.call_tokens, prompt))
    passes = math.ceil(tokens / max(batch.pass_tokens, prompt))
    prefill = max(reading, calls * launches) if on_gpu else reading + calls * launches
    prefill = max(prefill, passes * upload)

    padded = batch.rows_for(math.ceil(rows), captured=on_gpu)
    arithmetic = _FEW_ROWS_OVERHEAD * padded * (in_layers + 2 * head / rates.matmul_tflops / 1e12)
    weights = job.element_bytes * (head + _weights_read(job, rows)) / bandwidth
    length = prompt + job.max_new_tokens / 2
    every = (keys for layer in job.decode_config.pages or () for keys in layer)
    seen = sum(keys.width * min(length, keys.window or keys.chunk or length) for keys in every)
    a_row = job.element_bytes * seen + 2 * FP32_BYTES * sum(layout.carried_sizes) + _LOGIT_TRAFFIC * layout.vocab_size
    overhead = depth * _KERNELS_A_LAYER * _KERNEL_SECONDS if on_gpu else launches
    step = math.hypot(arithmetic, weights) + rows * a_row / bandwidth + overhead + dequantizing
    capturing = depth * _CAPTURE_SECONDS if on_gpu else 0
    return capturing + batch.waves * (prefill + (job.max_new_tokens - 1) * max(step, upload))


def _weights_read(job: Decoder, rows: float) -> float:
    """The layers' weights that some row of a step passes through, if experts are chosen evenly."""
    size = 0.0
    for kind, layers in job.layout.layers_by_kind.items():
        size += len(layers) * kind.matrix_size
        if (experts := kind.experts) is not None:
            size += len(layers) * experts.size * experts.count * (1 - (1 - experts.per_token / experts.count) ** rows)
    return size
