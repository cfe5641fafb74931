"""The plain loop's memory and time. It takes the sequences in batches, whose groups each make one call of a layer."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.layer_kind import LayerKind
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.generation.working_memory import (
    SCORE_BYTES,
    bytes_between_layers,
    bytes_in_a_layer,
    choosing_bytes,
    expert_padding_bytes,
)
from megatrain_cli.plan.job import Decoder

# More would be no faster: the host could not launch their kernels in the time that an upload takes.
_MOST_SEQUENCES = 1024
CACHE_SLOTS = 2  # each way
# A cache is copied whenever it grows, which leaves holes.
_FRAGMENTATION = 1.15
_CACHE_PADDING_BYTES = 4096  # for aligning a cache's tensors
_LAUNCHES_A_LAYER = 150
_PREFILL_OVERHEAD = 1.3  # over its matmuls alone


@dataclass(frozen=True)
class PaddedBatch:
    """Sequences that go through the model together, and so share each upload."""

    groups: list[list[int]]  # each from its longest prompt
    layers_on_host: int  # the first layers, whose cache waits in RAM
    cache_bytes: list[list[int]]  # at the most, for each layer and group
    device_bytes: int

    @property
    def sequences(self) -> int:
        return sum(map(len, self.groups))

    @property
    def waves(self) -> int:
        return 1

    @property
    def calls(self) -> int:
        """Of each layer, for each token."""
        return len(self.groups)

    @property
    def host_bytes(self) -> int:
        return sum(map(sum, self.cache_bytes[: self.layers_on_host]))

    @property
    def slot_bytes(self) -> int:
        return max(map(max, self.cache_bytes[: self.layers_on_host]), default=0)


def plan_padded_batches(job: Decoder, lengths: Sequence[int], device_bytes: int, host_bytes: int) -> list[PaddedBatch]:
    """Cuts the prompts into batches, in order. A sequence that does not fit even alone gets a batch all the same."""
    # Much past the size of the weights, a cache that crosses the link costs more than a further batch would.
    weights = job.element_bytes * job.layout.device_size
    batches = []
    start = 0

    def too_many(count: int) -> bool:
        batch = padded_batch_of(job, lengths, range(start, start + count), device_bytes)
        worth_sending = min(host_bytes, weights * (4 if start + count == len(lengths) else 2))
        return batch.device_bytes > device_bytes or batch.host_bytes > worth_sending

    while start < len(lengths):
        count = min(len(lengths) - start, _MOST_SEQUENCES)
        if too_many(count):
            count = max(1, bisect_left(range(1, count), True, key=too_many))
        batches.append(padded_batch_of(job, lengths, range(start, start + count), device_bytes))
        start += count
    return batches


def padded_batch_of(job: Decoder, lengths: Sequence[int], sequences: range, device_bytes: int) -> PaddedBatch:
    """A batch with as little of its cache on the host as makes it fit, or else with whatever takes the least."""
    groups = _groups(job, lengths, sequences)
    shapes = [(len(group), lengths[group[0]]) for group in groups]
    by_kind = {
        kind: [_cache_bytes(job, kind, rows, width) for rows, width in shapes] for kind in job.layout.layers_by_kind
    }
    cache: list[list[int]] = [[]] * len(job.layout.layers)
    for kind, sizes in by_kind.items():
        for index in job.layout.layers_by_kind[kind]:
            cache[index] = sizes
    slots = 2 * CACHE_SLOTS * max(map(max, by_kind.values()))
    working = _working_bytes(job, shapes)
    staying = list(accumulate(map(sum, reversed(cache)), initial=0))[::-1]
    needs = [int(_FRAGMENTATION * (working + size)) + (slots if count else 0) for count, size in enumerate(staying)]
    if not job.layout.calls_in_order:  # its cache cannot leave the device
        needs = needs[:1]
    on_host = next((count for count, need in enumerate(needs) if need <= device_bytes), needs.index(min(needs)))
    return PaddedBatch(groups, on_host, cache, needs[on_host])


def _groups(job: Decoder, lengths: Sequence[int], sequences: range) -> list[list[int]]:
    groups: list[list[int]] = []
    for sequence in sorted(sequences, key=lambda sequence: -lengths[sequence]):
        group = groups[-1] if groups else []
        new = job.max_new_tokens
        width = lengths[group[0]] if group else 0
        rows = len(group) + 1
        length = lengths[sequence]
        alike = 2 * (length + new) >= width + new if job.decode_config.padding else length == width
        small = rows * _fed(job, width) <= job.group_tokens and rows * (width + new) <= 4 * job.group_tokens
        if group and alike and small:
            group.append(sequence)
        else:
            groups.append([sequence])
    return groups


def _fed(job: Decoder, prompt: int) -> int:
    """The most tokens of a sequence that enter a layer at once."""
    return prompt if job.cached else prompt + job.max_new_tokens


def _cache_bytes(job: Decoder, kind: LayerKind, rows: int, prompt: int) -> int:
    if not job.cached:
        return 0
    length = prompt + job.max_new_tokens
    keys = length if kind.window is None else min(length, kind.window)
    a_row = 2 * job.layout.widths.widest_key * job.element_bytes * keys + FP32_BYTES * kind.cached_state
    return rows * a_row + _CACHE_PADDING_BYTES


def _working_bytes(job: Decoder, shapes: list[tuple[int, int]]) -> int:
    """What all the groups hold between layers, and the most that one takes in a layer or that choosing takes."""
    layout = job.layout
    widths = layout.widths
    eager = job.decode_config.attention == "eager"
    scores = SCORE_BYTES * layout.attention_heads
    a_token = bytes_in_a_layer(job)
    held = 0
    passing = 0
    for rows, prompt in shapes:
        fed = _fed(job, prompt)
        length = prompt + job.max_new_tokens
        arguments = bytes_between_layers(job)
        a_pair = scores if eager else 0
        # An unpadded prompt within every window needs no mask.
        if eager or rows > 1 or any(window and window < fed for window in layout.layers_by_window):
            arguments += len(layout.layers_by_window) * fed * (FP32_BYTES if eager else 1)
            a_pair += job.element_bytes
        held += rows * (fed * arguments + job.element_bytes * (length * widths.shared + 2 * layout.vocab_size))
        prefill = fed * (a_token + fed * a_pair)
        # With a mask, the keys and values are repeated for each query head.
        decoding = a_token + length * (2 * job.element_bytes * (widths.query + 2 * widths.widest_key) + scores)
        passing = max(passing, rows * max(prefill, decoding))
    choosing = choosing_bytes(job, sum(rows for rows, _ in shapes))
    return held + max(passing + expert_padding_bytes(job), choosing)


def padded_seconds(
    job: Decoder, batch: PaddedBatch, prompt: float, streamed_bytes: int, rates: Rates, dequantizing: float
) -> float:
    """An estimate for one batch, if every sequence runs to its end."""
    layout = job.layout
    new = job.max_new_tokens
    sequences = batch.sequences
    depth = len(layout.layers)
    a_token = 2 * (layout.active_size + layout.vocab_size * layout.hidden_size) / rates.matmul_tflops
    filled = (prompt + new / 2) / (prompt + new)
    repeated = 2 + 2 * layout.widths.query / layout.widths.widest_key
    weights = job.element_bytes * layout.device_size
    read = len(batch.groups) * weights + repeated * filled * sum(map(sum, batch.cache_bytes))
    arithmetic = sequences * (1 if job.cached else prompt + new / 2) * a_token / 1e12
    link = rates.link.h2d_gb_per_s if rates.link else rates.device_copy_gb_per_s
    return _PREFILL_OVERHEAD * sequences * prompt * a_token / 1e12 + new * max(
        (streamed_bytes + filled * batch.host_bytes) / link / 1e9,
        len(batch.groups) * depth * _LAUNCHES_A_LAYER * rates.launch_seconds,
        dequantizing + arithmetic + read / (2e9 * rates.device_copy_gb_per_s),
    )
