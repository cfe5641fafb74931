"""How sequences that are being generated share the device: by which loop, and how many at a time."""

from collections.abc import Sequence
from statistics import fmean

from megatrain_cli.core.buffers import LAYER_SLOTS
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.generation.padded import PaddedBatch, padded_batch_of, padded_seconds, plan_padded_batches
from megatrain_cli.plan.generation.paged import PagedBatch, paged_batch_of, paged_batches, paged_seconds
from megatrain_cli.plan.job import Decoder

DecodeBatch = PagedBatch | PaddedBatch
UNLIMITED_BYTES = 2**62


def group_tokens_of(setting: int | str, on_gpu: bool) -> int:
    """The most tokens in one call of a layer, from resources.micro_batch_tokens."""
    if isinstance(setting, int):
        return setting
    return 16384 if on_gpu else 4096


def plan_decode_batches(
    job: Decoder, lengths: Sequence[int], device_bytes: int, host_bytes: int, weight_bytes: int = 0
) -> list[DecodeBatch]:
    """The fastest way that fits, or else the smallest: one paged batch for all the prompts, or padded ones in order.

    `weight_bytes` are the weights that stream for every token, as far as the batch leaves them none of `device_bytes`.
    """
    if job.decode_config.pages is None:
        return list(plan_padded_batches(job, lengths, device_bytes, host_bytes))
    prompt = fmean(lengths)

    def used(batches: Sequence[DecodeBatch]) -> int:
        return max(batch.device_bytes for batch in batches)

    def seconds(batches: Sequence[DecodeBatch]) -> float:
        streamed = max(0, weight_bytes + used(batches) - device_bytes)
        if streamed:  # weights are held a layer at a time, and slots take the room of some
            streamed += (LAYER_SLOTS + 1) * job.element_bytes * job.layout.layer_size
        return sum(seconds_to_generate(job, batch, prompt, streamed, job.assumed_rates) for batch in batches)

    ways: list[list[DecodeBatch]] = []
    for batch in paged_batches(job, lengths):
        ways.append([batch])
        if batch.device_bytes + weight_bytes <= device_bytes:  # fewer places would only be slower
            return min((way for way in ways if used(way) <= device_bytes), key=seconds)
    # Only the plain loop can keep a cache in RAM, which may let many more sequences share each upload.
    if host_bytes or used(ways[-1]) > device_bytes:
        padded = plan_padded_batches(job, lengths, device_bytes, host_bytes)
        if any(batch.host_bytes for batch in padded) or used(ways[-1]) > device_bytes:
            ways.append(list(padded))
    fitting = [way for way in ways if used(way) <= device_bytes]
    return min(fitting, key=seconds) if fitting else min(ways, key=used)


def least_device_bytes(job: Decoder, prompt: int) -> int:
    """What one sequence takes, with all of its cache on the device."""
    if job.decode_config.pages is None:
        return padded_batch_of(job, [prompt], range(1), UNLIMITED_BYTES).device_bytes
    return paged_batch_of(job, [prompt], 1).device_bytes


def seconds_to_generate(
    job: Decoder, batch: DecodeBatch, prompt: float, streamed_bytes: int, rates: Rates, dequantizing: float = 0.0
) -> float:
    """An estimate for one batch, if every sequence runs to its end.

    For each token, `streamed_bytes` cross the link, and quantised weights take `dequantizing` seconds.
    """
    if isinstance(batch, PagedBatch):
        return paged_seconds(job, batch, prompt, streamed_bytes, rates, dequantizing)
    return padded_seconds(job, batch, prompt, streamed_bytes, rates, dequantizing)
