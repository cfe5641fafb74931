"""Chooses a placement. A pure function of the sizes, the budgets and the rates."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace

from megatrain_cli.plan.buffers import SAVED_SLOTS
from megatrain_cli.plan.job import Budgets, Job, Placement, Plan, Rates
from megatrain_cli.plan.memory import (
    BYTES_MAPPED,
    IN_TRANSIT,
    KEPT,
    WORKING,
    backward_bytes,
    device_memory,
    head_bytes,
    host_memory,
    input_bytes,
    kept_bytes,
    output_bytes,
)
from megatrain_cli.plan.timing import step_time

# Larger micro-batches are no faster.
_BEST_MICRO_BATCH = {True: 16384, False: 2048}  # on a GPU, on the CPU
_SMALLEST_HEAD_CHUNK = 128
_SMALLEST_BESIDE_KEPT = 4096
# The working memory is the one part that is estimated. The larger of these shares, of it and of the budget, stays free
# unless smaller batches would cost more speed than the margin is worth.
_MARGIN_OF_WORKING, _MARGIN_OF_BUDGET = 0.15, 0.03
_WORTH_THE_MARGIN = 1.05
# Once the working memory is below this share of the budget, smaller batches would free too little to be faster.
_NOT_WORTH_SHRINKING = 0.1
# RAM that only makes a run faster is taken up to this share of the budget.
_SPARE_RAM_UP_TO = 0.9
# Plans this close in speed count as equal, so that noise in the rates seldom changes the choice.
_AS_FAST = 1.005


def make_plan(job: Job, budgets: Budgets, rates: Rates | None = None) -> Plan:
    """The fastest plan within the budgets, or without rates the first. If none fits, the one that comes closest.

    The rates never decide whether a job fits.
    """
    fitting: list[Plan] = []
    closest: Plan | None = None
    for walk_tokens in _walk_sizes(job):
        for plan in _plans(job, budgets, walk_tokens):
            if plan.fits and rates is None:
                return plan
            if plan.fits:
                fitting.append(plan)
            elif closest is None or _shortfall(plan, budgets) < _shortfall(closest, budgets):
                closest = plan
        # Shorter walks cost transfers, and can only pay by making room for larger batches or for more to be kept.
        best = _batch_sizes(job, budgets, walk_tokens)[0]
        kept = [plan.placement.kept_layers for plan in fitting if _batch_of(plan.placement) == best]
        could_keep_more = budgets.on_gpu and walk_tokens > best[0] and len(job.layout.backward_layers) not in kept
        if kept and not could_keep_more:
            break
    if not fitting:
        assert closest is not None
        return closest
    assert rates is not None
    seconds = [
        step_time(job, plan.placement, rates).seconds * (1 if _leaves_margin(plan, budgets) else _WORTH_THE_MARGIN)
        for plan in fitting
    ]
    limit = _AS_FAST * min(seconds)
    return next(plan for plan, own in zip(fitting, seconds, strict=True) if own <= limit)


def plan_of(job: Job, budgets: Budgets, placement: Placement) -> Plan:
    device = device_memory(job, budgets, placement)
    host = host_memory(job, budgets, placement, sum(device.values()))
    fits = sum(device.values()) <= budgets.device_bytes and sum(host.values()) <= budgets.host_bytes
    return Plan(placement, job.workload.most_tokens, fits, device, host)


def _margin(device: dict[str, int], budgets: Budgets) -> int:
    return int(max(_MARGIN_OF_WORKING * device[WORKING], _MARGIN_OF_BUDGET * budgets.device_bytes)) * budgets.on_gpu


def _leaves_margin(plan: Plan, budgets: Budgets) -> bool:
    return plan.device_bytes + _margin(plan.device_memory, budgets) <= budgets.device_bytes


def _shortfall(plan: Plan, budgets: Budgets) -> tuple[int, int]:
    """RAM is the easier to add. On the CPU there is nothing else."""
    device, host = max(0, plan.device_bytes - budgets.device_bytes), max(0, plan.host_bytes - budgets.host_bytes)
    return (device, host) if budgets.on_gpu else (host, device)


def _batch_of(placement: Placement) -> tuple[int, int]:
    return placement.micro_batch_tokens, placement.head_chunk_tokens


def _walk_sizes(job: Job) -> Iterator[int]:
    """The whole step, then powers of two times the smallest micro-batch, so that micro-batches fill them."""
    load = job.workload
    yield load.most_tokens
    smallest = max(load.longest_example, job.micro_batch_tokens or 0)
    sizes = (smallest << shift for shift in reversed(range(load.most_tokens.bit_length())))
    yield from (size for size in sizes if size < load.most_tokens)


def _batch_sizes(job: Job, budgets: Budgets, walk_tokens: int) -> list[tuple[int, int]]:
    """Pairs of micro-batch and head chunk, from the largest. Whichever takes more memory shrinks first."""
    best = _BEST_MICRO_BATCH[budgets.on_gpu]
    smallest = min(max(job.micro_batch_tokens or 2 * _SMALLEST_HEAD_CHUNK, job.workload.longest_example), walk_tokens)
    micro_batch = smallest if job.micro_batch_tokens else min(max(best, smallest), walk_tokens)
    if walk_tokens < job.workload.most_tokens:  # whole micro-batches must fill a walk
        micro_batch = max(smallest, _largest_half(walk_tokens, micro_batch))
    chunk = min(best // 2, walk_tokens)
    pairs = [(micro_batch, chunk)]
    while micro_batch > smallest or chunk > _SMALLEST_HEAD_CHUNK:
        head_is_larger = head_bytes(job, chunk) > backward_bytes(job, micro_batch)
        if micro_batch == smallest or (head_is_larger and chunk > _SMALLEST_HEAD_CHUNK):
            chunk = max(chunk // 2, _SMALLEST_HEAD_CHUNK)
        else:
            micro_batch = max(micro_batch // 2, smallest)
        pairs.append((micro_batch, chunk))
    return pairs


def _largest_half(size: int, limit: int) -> int:
    while size > limit:
        size //= 2
    return size


def _plans(job: Job, budgets: Budgets, walk_tokens: int) -> Iterator[Plan]:
    """In order of preference: larger batches, then nothing kept, nothing kept in RAM, and more state on the device."""
    # On the CPU, state that moves to the "device" saves nothing.
    ends = [(False, False), (True, False), (True, True)][: 1 + len(job.layout.ends) * budgets.on_gpu]
    for micro_batch, chunk in _batch_sizes(job, budgets, walk_tokens):
        plans: list[Plan] = []
        for embedding, head in ends:
            for layers in range(len(job.layout.layers) * budgets.on_gpu + 1):
                plans += _with_saved_inputs(
                    job, budgets, Placement(walk_tokens, micro_batch, chunk, 0, layers, embedding, head)
                )
                # Each further layer takes more, but for the slots that the last few free.
                if plans[-1].device_bytes - plans[-1].device_memory[IN_TRANSIT] > budgets.device_bytes:
                    break
        fitting = [plan for plan in plans if plan.fits]
        if roomy := [plan for plan in fitting if _leaves_margin(plan, budgets)]:
            roomy.sort(key=lambda plan: -plan.placement.resident_size(job.layout))
            yield from roomy
            # Not beside small batches, which the memory would serve better.
            if budgets.on_gpu and micro_batch >= min(job.micro_batch_tokens or walk_tokens, _SMALLEST_BESIDE_KEPT):
                yield from _with_outputs_kept(job, budgets, roomy)
            if roomy[0].device_memory[WORKING] < _NOT_WORTH_SHRINKING * budgets.device_bytes:
                return
        else:
            yield from sorted(fitting, key=lambda plan: plan.device_bytes)[:1] or plans


def _with_outputs_kept(job: Job, budgets: Budgets, plans: list[Plan]) -> Iterator[Plan]:
    kinds = [
        replace(plan, placement=replace(plan.placement, keeps_attention=attention))
        for attention in (False, True)[: 1 + job.can_keep_attention]
        for plan in plans
    ]
    for plan in kinds:
        yield from _with_layers_kept(job, budgets, plan)
    for plan in kinds:
        if using_ram := _with_outputs_on_host(job, budgets, plan):
            yield using_ram
            yield from _with_layers_kept(job, budgets, using_ram)


def _spare_ram(plan: Plan, budgets: Budgets) -> int:
    return max(0, int(_SPARE_RAM_UP_TO * budgets.host_bytes) - plan.host_bytes)


def _with_outputs_on_host(job: Job, budgets: Budgets, plan: Plan) -> Plan | None:
    """Those of as many layers as the spare RAM holds, once saved inputs have made room for their slots."""

    def with_layers(count: int) -> Plan:
        placement = replace(plan.placement, layers_saved_on_host=0, layers_kept_on_host=count)
        return _with_saved_inputs(job, budgets, placement)[0]

    most = SAVED_SLOTS + _spare_ram(with_layers(SAVED_SLOTS), budgets) // output_bytes(job, plan.placement)
    count = len(replace(plan.placement, layers_kept_on_host=most).kept_on_host(job.layout))
    if count <= SAVED_SLOTS:
        return None
    own = with_layers(count)
    return own if own.fits and _leaves_margin(own, budgets) else None


def _with_layers_kept(job: Job, budgets: Budgets, plan: Plan) -> Iterator[Plan]:
    """As many as the spare memory holds, and as many as it would if saved inputs made room."""
    layout, placement = job.layout, plan.placement
    counts = range(1, len(layout.backward_layers) + 1)
    spare = budgets.device_bytes - plan.device_bytes - _margin(plan.device_memory, budgets) + plan.device_memory[KEPT]
    leaving = len(layout.layers) - max(placement.inputs_on_host(layout).stop, SAVED_SLOTS)
    freed = min(max(0, leaving) * input_bytes(job, placement.walk_tokens), _spare_ram(plan, budgets))

    def keeping(count: int) -> Placement:
        own = replace(placement, kept_layers=count)
        return replace(own, layers_kept_on_host=len(own.kept_on_host(layout)))

    def most_within(room: int) -> int:
        return bisect_right(counts, room, key=lambda count: kept_bytes(job, replace(placement, kept_layers=count)))

    fewest, most = most_within(spare), most_within(spare + freed)
    if fewest:
        yield plan_of(job, budgets, keeping(fewest))
    for count in range(most, fewest, -1):
        own = _with_saved_inputs(job, budgets, replace(keeping(count), layers_saved_on_host=0))[0]
        if own.fits and _leaves_margin(own, budgets):
            yield own
            return


def _with_saved_inputs(job: Job, budgets: Budgets, placement: Placement) -> list[Plan]:
    """With as few of them on the host as leave the margin free, and as few as fit at all."""
    depth, each = len(job.layout.layers), input_bytes(job, placement.walk_tokens)
    freed_by_each = each - each // BYTES_MAPPED * budgets.on_gpu
    all_on_device = device_memory(job, budgets, placement)

    def fewest(limit: int) -> int:
        excess = sum(all_on_device.values()) - limit
        if excess <= 0 or depth <= SAVED_SLOTS:
            return 0
        # The first to leave only pay for the slots that they pass through.
        unsaved = job.layout.backward_layers.start
        return min(depth, unsaved + math.ceil((excess + max(0, SAVED_SLOTS - unsaved) * each) / freed_by_each))

    counts = fewest(budgets.device_bytes - _margin(all_on_device, budgets)), fewest(budgets.device_bytes)
    return [plan_of(job, budgets, replace(placement, layers_saved_on_host=count)) for count in dict.fromkeys(counts)]
