"""Given the batches: where the state and the saved inputs go, and what spare memory keeps."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import accumulate

from megatrain_cli.core.buffers import SAVED_SLOTS
from megatrain_cli.core.placement import Placement
from megatrain_cli.plan.buffer_list import IN_TRANSIT, KEPT, SAMPLING, WORKING, host_buffers, kept_buffers
from megatrain_cli.plan.cost.memory import (
    BYTES_MAPPED,
    bytes_in_files,
    device_memory,
    disk_memory,
    host_memory,
    idle_while_sampling,
    totals_of,
)
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.quantities import GIB

# The working memory is the one part that is estimated. The larger of these shares, of it and of the budget, stays free.
_MARGIN_OF_WORKING = 0.15
_MARGIN_OF_BUDGET = 0.03
# RAM that only makes a run faster is taken up to this share of the budget.
_SPARE_RAM_UP_TO = 0.9
# State goes to disk until this much RAM is free: the lesser of a share of the budget and a size.
_FREE_RAM_SHARE = 0.05
_FREE_RAM_BYTES = 4 * GIB
# Numbers of resident layers are sampled this many strides apart, from none to the most that the device holds.
_STRIDES = 5
# A number between two samples saves less RAM than this for each of the model's parameters, and one saved input.
_NEAR_MISS_BYTES = 2
# What CUDA takes varies a little from one start to the next, and that should seldom change sampling's batches.
_SAMPLING_ROOM_STEP = GIB // 8


def plan_of(job: Job, budgets: Budgets, placement: Placement, device: dict[str, int] | None = None) -> Plan:
    """What a placement takes. `device` is its device memory, where that is known already."""
    device = device or device_memory(job, budgets, placement)
    host = host_memory(job, budgets, placement, sum(device.values()))
    disk = disk_memory(job, placement)
    places = (device, budgets.device_bytes), (host, budgets.host_bytes), (disk, budgets.disk_bytes)
    fits = all(sum(sizes.values()) <= budget for sizes, budget in places)
    return Plan(placement, fits, device, host, disk)


def _margin_bytes(device: dict[str, int], budgets: Budgets) -> int:
    margin = max(_MARGIN_OF_WORKING * device[WORKING], _MARGIN_OF_BUDGET * budgets.device_bytes)
    return int(margin) if budgets.on_gpu else 0


def leaves_margin(plan: Plan, budgets: Budgets) -> bool:
    return _spare_device_bytes(plan, budgets) >= 0


def _spare_device_bytes(plan: Plan, budgets: Budgets) -> int:
    """What the device has left beyond the margin."""
    free = budgets.device_bytes - plan.device_bytes
    if budgets.unified:
        free = min(free, budgets.host_bytes - plan.host_bytes)
    return free - _margin_bytes(plan.device_memory, budgets)


def room_to_sample(plan: Plan, budgets: Budgets) -> int:
    """All the device memory that sampling could have beside this plan's state."""
    memory = plan.device_memory
    if not budgets.on_gpu:
        return memory[WORKING]
    room = idle_while_sampling(memory) + memory[SAMPLING] + max(0, _spare_device_bytes(plan, budgets))
    return room // _SAMPLING_ROOM_STEP * _SAMPLING_ROOM_STEP


def with_outputs_kept(job: Job, budgets: Budgets, plans: list[Plan]) -> Iterator[Plan]:
    """The variants of these plans that spend spare memory on less recompute."""
    kinds = [
        replace(plan, placement=replace(plan.placement, keeps_attention=attention))
        for attention in ((False, True) if job.capabilities.can_keep_attention else (False,))
        for plan in plans
    ]
    for plan in kinds:
        yield from _with_layers_kept(job, budgets, plan)
    for plan in kinds:
        if using_ram := _with_outputs_on_host(job, budgets, plan):
            yield using_ram
            yield from _with_layers_kept(job, budgets, using_ram)


def spare_ram(job: Job, plan: Plan, budgets: Budgets) -> int:
    """The RAM that each rank may still take to be faster."""
    return max(0, int(_SPARE_RAM_UP_TO * budgets.host_bytes) - plan.host_bytes) // job.topology.per_machine


def _with_outputs_on_host(job: Job, budgets: Budgets, plan: Plan) -> Plan | None:
    """Keeps an output of as many layers as the spare RAM holds, once saved inputs have made room for their slots."""

    def with_layers(count: int) -> Plan:
        return _with_saved_inputs(job, budgets, replace(plan.placement, layers_kept_on_host=count))[0]

    least = with_layers(SAVED_SLOTS)
    outputs = next(buffer for buffer in host_buffers(job, least.placement) if buffer.purpose == KEPT)
    most = SAVED_SLOTS + spare_ram(job, least, budgets) // outputs.bytes_each
    count = len(replace(plan.placement, layers_kept_on_host=most).kept_on_host(job.layout))
    if count <= SAVED_SLOTS:
        return None
    fullest = with_layers(count)
    return fullest if fullest.fits and leaves_margin(fullest, budgets) else None


def _with_layers_kept(job: Job, budgets: Budgets, plan: Plan) -> Iterator[Plan]:
    """Keeps as many layers as the spare memory holds, and as many as it would if saved inputs made room."""
    layout = job.layout
    placement = plan.placement
    counts = range(1, len(layout.backward_layers) + 1)
    spare = _spare_device_bytes(plan, budgets) + plan.device_memory[KEPT] + plan.device_memory[SAMPLING]
    leaving = len(layout.layers) - max(placement.inputs_on_host(layout).stop, SAVED_SLOTS)
    freed = min(max(0, leaving) * job.input_bytes(placement.pass_tokens), spare_ram(job, plan, budgets))
    if budgets.unified:  # saved inputs that go to the host make no room
        freed = 0

    def keeping(count: int) -> Placement:
        kept = replace(placement, kept_layers=count)
        return replace(kept, layers_kept_on_host=len(kept.kept_on_host(layout)))

    @cache
    def kept_bytes(count: int) -> int:
        return sum(buffer.byte_count for buffer in kept_buffers(job, replace(placement, kept_layers=count)))

    fewest = bisect_right(counts, spare, key=kept_bytes)
    most = bisect_right(counts, spare + freed, key=kept_bytes)
    if fewest:
        yield plan_of(job, budgets, keeping(fewest))
    for count in range(most, fewest, -1):
        fuller = _with_saved_inputs(job, budgets, keeping(count))[0]
        if fuller.fits and leaves_margin(fuller, budgets):
            yield fuller
            return


def sampled_plans(job: Job, budgets: Budgets, placement: Placement) -> list[Plan]:
    """Plans with some numbers of resident layers. If any number fits, one of these does.

    Trying every number makes a deep model take minutes, so that is left for the batches that turn out best.
    """
    # On the CPU, state that moves to the "device" saves nothing. Layers that need groups are too large to stay there.
    if not budgets.on_gpu or placement.experts_in_group:
        return _with_saved_inputs(job, budgets, placement)
    depth = len(job.layout.layers)

    def most_layers(*, with_margin: bool) -> int:
        """The most whose state the device holds while all saved inputs are on the host, or 0."""

        def too_many(count: int) -> bool:
            device = device_memory(job, budgets, replace(placement, resident_layers=count, layers_saved_on_host=depth))
            margin = _margin_bytes(device, budgets) if with_margin else 0
            return sum(device.values()) + margin > budgets.device_bytes

        return 0 if too_many(1) else bisect_left(range(1, depth + 1), True, key=too_many)

    most = most_layers(with_margin=False)
    if most <= _STRIDES:
        return with_residents(job, budgets, placement)
    samples = {*range(0, most, math.ceil(most / _STRIDES)), most_layers(with_margin=True), most, depth}
    plans = with_residents(job, budgets, placement, sorted(samples))
    missing = min(plan.host_bytes for plan in plans if plan.device_bytes <= budgets.device_bytes) - budgets.host_bytes
    if 0 < missing <= _NEAR_MISS_BYTES * job.layout.size + job.input_bytes(placement.pass_tokens):
        return with_residents(job, budgets, placement)
    return plans


def with_residents(job: Job, budgets: Budgets, placement: Placement, counts: Iterable[int] = ()) -> list[Plan]:
    """Plans for these rising numbers of resident layers, or for every one, up to the first that is too many."""
    plans: list[Plan] = []
    for count in counts or range(len(job.layout.layers) + 1):
        plans += _with_saved_inputs(job, budgets, replace(placement, resident_layers=count))
        # Each further layer takes more, but for the slots that the last few free.
        if plans[-1].device_bytes - plans[-1].device_memory[IN_TRANSIT] > budgets.device_bytes:
            break
    return plans


def _with_saved_inputs(job: Job, budgets: Budgets, placement: Placement) -> list[Plan]:
    """Plans with as few saved inputs on the host as leave the margin free, and as few as fit at all."""
    depth = len(job.layout.layers)
    each = job.input_bytes(placement.pass_tokens)
    freed_by_each = each - each // BYTES_MAPPED if budgets.on_gpu else each
    if placement.layers_saved_on_host or placement.uses_disk or placement.frozen_in_files:
        placement = replace(placement, layers_saved_on_host=0, moments_on_disk=0, weights_on_disk=0, frozen_in_files=0)
    all_on_device = device_memory(job, budgets, placement)

    def fewest(limit: int) -> int:
        excess = sum(all_on_device.values()) - limit
        if excess <= 0 or depth <= SAVED_SLOTS:
            return 0
        # The first to leave only pay for the slots that they pass through.
        unsaved = job.layout.backward_layers.start
        return min(depth, unsaved + math.ceil((excess + max(0, SAVED_SLOTS - unsaved) * each) / freed_by_each))

    counts = fewest(budgets.device_bytes - _margin_bytes(all_on_device, budgets)), fewest(budgets.device_bytes)
    plans = []
    for count in dict.fromkeys(counts):
        if count:
            plan = plan_of(job, budgets, replace(placement, layers_saved_on_host=count))
        else:
            plan = plan_of(job, budgets, placement, all_on_device)
        plan = _left_in_files(job, budgets, plan)  # which takes no writing
        plan = _spilled(job, budgets, plan, weights=False)  # moments go before weights
        plans.append(_spilled(job, budgets, plan, weights=True))
    return plans


def _ram_target(budgets: Budgets) -> float:
    return budgets.host_bytes - min(_FREE_RAM_SHARE * budgets.host_bytes, _FREE_RAM_BYTES)


def _left_in_files(job: Job, budgets: Budgets, plan: Plan) -> Plan:
    """Leaves as few units' frozen matrices in the source's files as make the rest fit in RAM, or else all."""
    if not budgets.reads_files or plan.host_bytes <= budgets.host_bytes:
        return plan
    placement = plan.placement
    freed = list(accumulate(map(job.frozen_bytes, placement.coldest_units(job.layout))))
    if not any(freed):
        return plan
    # With one unit there, the buffers for reading are counted.
    with_one = host_memory(job, budgets, replace(placement, frozen_in_files=1), plan.device_bytes)
    excess = sum(with_one.values()) + freed[0] - _ram_target(budgets)
    count = min(len(freed), 1 + bisect_left(freed, excess))
    streaming = plan_of(job, budgets, replace(placement, frozen_in_files=count), plan.device_memory)
    return streaming if streaming.host_bytes < plan.host_bytes else plan


def _spilled(job: Job, budgets: Budgets, plan: Plan, *, weights: bool) -> Plan:
    """Puts as few units' weights, or moments, on disk as make the rest fit in RAM, or else as many as it holds."""
    if not budgets.disk_bytes or plan.host_bytes <= budgets.host_bytes:
        return plan
    placement = plan.placement
    coldest = placement.coldest_units(job.layout)

    def on_disk(count: int) -> Placement:
        return replace(placement, weights_on_disk=count) if weights else replace(placement, moments_on_disk=count)

    def by_machine(count: int) -> list[int]:
        machines = totals_of(job, placement, coldest[:count], job.topology.machines)
        if not weights:
            return [totals.moments for totals in machines]
        in_files = bytes_in_files(job, placement, slice(count))
        return [sum(totals.by_purpose(moments=0).values()) - in_files for totals in machines]

    counts = range(1, len(coldest) + 1)
    room = budgets.disk_bytes - plan.disk_bytes
    most = len(counts)
    if max(by_machine(most)) > room:
        most = bisect_right(counts, room, key=lambda count: max(by_machine(count)))
    if not most:
        return plan
    # With one unit there, the disk's buffers are counted.
    with_one = host_memory(job, budgets, on_disk(1), plan.device_bytes)
    excess = sum(with_one.values()) + min(by_machine(1)) - _ram_target(budgets)
    count = min(most, 1 + bisect_left(counts, excess, key=lambda count: min(by_machine(count))))
    spilled = plan_of(job, budgets, on_disk(count), plan.device_memory)
    return spilled if spilled.host_bytes < plan.host_bytes else plan
