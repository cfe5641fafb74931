"""What sampling a step's completions adds to a training plan."""

import math
from dataclasses import replace

from megatrain_cli.plan.generation import weight_bytes
from megatrain_cli.plan.job import Job, Placement, Rates
from megatrain_cli.plan.waves import Wave, seconds_to_generate, wave_of, waves_of_like_prompts

_ROOMS_TRIED = 6


def sampling_rooms(job: Job, device_bytes: int) -> list[int]:
    """Device memory to leave for sampling: from all that it could use, down to what one sequence takes."""
    if job.sampling is None:
        return [0]
    longest, anything = job.workload.longest_example - job.sampling.max_new_tokens, 2**62
    least = wave_of(job.sampling, [longest], range(1), anything).device_bytes
    waves = _waves(job, replace(Placement(0, 0, 0, 0, 0, False, False), sampling_bytes=anything))
    wanted = max(wave.device_bytes for wave in waves) + weight_bytes(job.layout.units, job.element_bytes)
    most = max(least, min(wanted + least, device_bytes))
    return list(dict.fromkeys(least + (most - least) * step // _ROOMS_TRIED for step in range(_ROOMS_TRIED, -1, -1)))


def with_cache_on_host(job: Job, placement: Placement, spare_ram: int) -> Placement:
    waves = _waves(job, replace(placement, sampling_host_bytes=spare_ram))
    return replace(placement, sampling_host_bytes=max(wave.host_bytes for wave in waves))


def sampling_seconds(job: Job, placement: Placement, rates: Rates) -> float:
    if job.sampling is None:
        return 0.0
    waves = _waves(job, placement)
    held = placement.sampling_bytes - max(wave.device_bytes for wave in waves)
    streamed = max(0, job.element_bytes * (job.layout.size - placement.resident_size(job.layout)) - max(0, held))
    return sum(seconds_to_generate(job.sampling, wave, _prompt_length(job), streamed, rates) for wave in waves)


def _prompt_length(job: Job) -> int:
    assert job.sampling is not None
    return max(1, math.ceil(job.workload.example_length) - job.sampling.max_new_tokens)


def _waves(job: Job, placement: Placement) -> list[Wave]:
    """Of the average step."""
    count = math.ceil(job.workload.tokens / job.workload.example_length)
    rooms = placement.sampling_bytes, placement.sampling_host_bytes
    return waves_of_like_prompts(job.sampling, count, _prompt_length(job), *rooms)
