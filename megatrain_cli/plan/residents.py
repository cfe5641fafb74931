"""The numbers of layers with their state on the device that the planner tries.

Trying every number makes a deep model take minutes. So a few are sampled, and the rest are tried only for
the batches that turn out best.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace

from megatrain_cli.core.placement import Placement
from megatrain_cli.plan.buffer_list import IN_TRANSIT
from megatrain_cli.plan.cost.memory import device_memory
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.placing import margin_bytes, with_saved_inputs

# The samples lie this many strides apart, from no layer to the most that the device holds.
_STRIDES = 5
# A number between two samples saves less RAM than this for each of the model's parameters, and one saved input.
_NEAR_MISS_BYTES = 2


def sampled_plans(job: Job, budgets: Budgets, placement: Placement) -> list[Plan]:
    """Plans with some numbers of resident layers. If any number fits, one of these does."""
    if not budgets.on_gpu:  # state that moves to the "device" saves nothing
        return with_saved_inputs(job, budgets, placement)
    every = range(len(job.layout.layers) + 1)
    most = _most_layers(job, budgets, placement, with_margin=False)
    if most <= _STRIDES:
        return _plans_with(job, budgets, placement, every)
    with_margin = _most_layers(job, budgets, placement, with_margin=True)
    samples = {*range(0, most, math.ceil(most / _STRIDES)), with_margin, most, every[-1]}
    plans = _plans_with(job, budgets, placement, sorted(samples))
    missing = min(plan.host_bytes for plan in plans if plan.device_bytes <= budgets.device_bytes) - budgets.host_bytes
    if 0 < missing <= _NEAR_MISS_BYTES * job.layout.size + job.input_bytes(placement.pass_tokens):
        return _plans_with(job, budgets, placement, every)
    return plans


def all_plans_like(job: Job, budgets: Budgets, chosen: Placement) -> list[Plan]:
    """Plans with the batches and the resident ends of `chosen` and nothing kept, for each number of resident layers."""
    return _plans_with(job, budgets, bare(chosen), range(len(job.layout.layers) + 1))


def bare(placement: Placement) -> Placement:
    """The placement without the choices that follow from its batches and its resident ends."""
    return replace(
        placement,
        resident_layers=0,
        layers_saved_on_host=0,
        kept_layers=0,
        keeps_attention=False,
        layers_kept_on_host=0,
        moments_on_disk=0,
        weights_on_disk=0,
        rereads_moments=False,
    )


def _most_layers(job: Job, budgets: Budgets, placement: Placement, *, with_margin: bool) -> int:
    """The most layers whose state the device holds while all saved inputs are on the host, or 0."""
    depth = len(job.layout.layers)

    def too_many(count: int) -> bool:
        device = device_memory(job, budgets, replace(placement, resident_layers=count, layers_saved_on_host=depth))
        margin = margin_bytes(device, budgets) if with_margin else 0
        return sum(device.values()) + margin > budgets.device_bytes

    if too_many(1):
        return 0
    return bisect_left(range(1, depth + 1), True, key=too_many)


def _plans_with(job: Job, budgets: Budgets, placement: Placement, counts: Iterable[int]) -> list[Plan]:
    """Plans for these rising numbers of resident layers, up to the first that the device cannot hold."""
    plans: list[Plan] = []
    for count in counts:
        plans += with_saved_inputs(job, budgets, replace(placement, resident_layers=count))
        # Each further layer takes more, but for the slots that the last few free.
        if plans[-1].device_bytes - plans[-1].device_memory[IN_TRANSIT] > budgets.device_bytes:
            break
    return plans
