"""What sampling a step's completions adds to a training plan."""

from dataclasses import replace
from functools import lru_cache

from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.generation.batches import DecodeBatch, decode_batch_of, plan_decode_batches, seconds_to_generate
from megatrain_cli.plan.generation.placement import weight_bytes
from megatrain_cli.plan.job import Job

_ROOMS_TRIED = 6
_ANYTHING = 2**62
# Other steps pad their prompts otherwise, and a few sequences left over would cost a whole further batch.
_HEADROOM = 1.25


def sampling_rooms(job: Job, device_bytes: int) -> list[int]:
    """Device memory to leave for sampling: from all that it could use, down to what one sequence takes."""
    assert job.sampling is not None
    longest = job.workload.longest_example - job.sampling.max_new_tokens
    least = decode_batch_of(job.sampling, [longest], range(1), _ANYTHING).device_bytes
    largest = max(
        decode_batch.device_bytes for decode_batch in _decode_batches(job.sampling, job.workload.prompts, _ANYTHING, 0)
    )
    wanted = int(_HEADROOM * largest) + weight_bytes(job.layout.units, job.element_bytes)
    most = max(least, min(wanted + least, device_bytes))
    return list(dict.fromkeys(least + (most - least) * step // _ROOMS_TRIED for step in range(_ROOMS_TRIED, -1, -1)))


def with_cache_on_host(job: Job, placement: Placement, spare_ram: int) -> Placement:
    decode_batches = decode_batches_of(job, replace(placement, sampling_host_bytes=spare_ram))
    largest = max(decode_batches, key=lambda decode_batch: decode_batch.host_bytes + decode_batch.device_bytes)
    wanted = int(_HEADROOM * (largest.host_bytes + largest.device_bytes)) - placement.sampling_bytes
    return replace(placement, sampling_host_bytes=max(0, min(spare_ram, wanted)))


def sampling_seconds(job: Job, placement: Placement, rates: Rates) -> float:
    if job.sampling is None:
        return 0.0
    decode_batches = decode_batches_of(job, placement)
    prompt = max(1.0, job.workload.example_length - job.sampling.max_new_tokens)
    held = placement.sampling_bytes - max(decode_batch.device_bytes for decode_batch in decode_batches)
    streamed = max(0, job.element_bytes * (job.layout.size - placement.resident_size(job.layout)) - max(0, held))
    return sum(
        seconds_to_generate(job.sampling, decode_batch, prompt, streamed, rates) for decode_batch in decode_batches
    )


def decode_batches_of(job: Job, placement: Placement) -> list[DecodeBatch]:
    return _decode_batches(job.sampling, job.workload.prompts, placement.sampling_bytes, placement.sampling_host_bytes)


_decode_batches = lru_cache(64)(plan_decode_batches)
