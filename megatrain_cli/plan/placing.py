"""Given the batches and the state on the device: where the rest goes, and what spare memory keeps."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from megatrain_cli.core.buffers import SAVED_SLOTS
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.topology import MachineShard, machine_shards
from megatrain_cli.plan.cost.disk import ColdestUnits
from megatrain_cli.plan.cost.memory import (
    BYTES_MAPPED,
    KEPT,
    WORKING,
    bytes_beside_moments,
    device_memory,
    disk_memory,
    host_memory,
    input_bytes,
    kept_bytes,
    moment_bytes,
    output_bytes,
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


def plan_of(job: Job, budgets: Budgets, placement: Placement) -> Plan:
    return _plan_with(job, budgets, placement, device_memory(job, budgets, placement))


def _plan_with(job: Job, budgets: Budgets, placement: Placement, device: dict[str, int]) -> Plan:
    host = host_memory(job, budgets, placement, sum(device.values()))
    disk = disk_memory(job, placement)
    places = (device, budgets.device_bytes), (host, budgets.host_bytes), (disk, budgets.disk_bytes)
    fits = all(sum(sizes.values()) <= budget for sizes, budget in places)
    return Plan(placement, job.workload.most_tokens, fits, device, host, disk)


def margin_bytes(device: dict[str, int], budgets: Budgets) -> int:
    return int(max(_MARGIN_OF_WORKING * device[WORKING], _MARGIN_OF_BUDGET * budgets.device_bytes)) * budgets.on_gpu


def leaves_margin(plan: Plan, budgets: Budgets) -> bool:
    return _spare_device_bytes(plan, budgets) >= 0


def _spare_device_bytes(plan: Plan, budgets: Budgets) -> int:
    """What the device has left beyond the margin."""
    free = budgets.device_bytes - plan.device_bytes
    if budgets.unified:
        free = min(free, budgets.host_bytes - plan.host_bytes)
    return free - margin_bytes(plan.device_memory, budgets)


def with_outputs_kept(job: Job, budgets: Budgets, plans: list[Plan]) -> Iterator[Plan]:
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


def spare_ram(job: Job, plan: Plan, budgets: Budgets) -> int:
    """For each rank."""
    return max(0, int(_SPARE_RAM_UP_TO * budgets.host_bytes) - plan.host_bytes) // job.topology.per_machine


def _with_outputs_on_host(job: Job, budgets: Budgets, plan: Plan) -> Plan | None:
    """Those of as many layers as the spare RAM holds, once saved inputs have made room for their slots."""

    def with_layers(count: int) -> Plan:
        placement = replace(plan.placement, layers_saved_on_host=0, layers_kept_on_host=count)
        return with_saved_inputs(job, budgets, placement)[0]

    most = SAVED_SLOTS + spare_ram(job, with_layers(SAVED_SLOTS), budgets) // output_bytes(job, plan.placement)
    count = len(replace(plan.placement, layers_kept_on_host=most).kept_on_host(job.layout))
    if count <= SAVED_SLOTS:
        return None
    own = with_layers(count)
    return own if own.fits and leaves_margin(own, budgets) else None


def _with_layers_kept(job: Job, budgets: Budgets, plan: Plan) -> Iterator[Plan]:
    """As many as the spare memory holds, and as many as it would if saved inputs made room."""
    layout = job.layout
    placement = plan.placement
    counts = range(1, len(layout.backward_layers) + 1)
    spare = _spare_device_bytes(plan, budgets) + plan.device_memory[KEPT]
    leaving = len(layout.layers) - max(placement.inputs_on_host(layout).stop, SAVED_SLOTS)
    freed = min(max(0, leaving) * input_bytes(job, placement.pass_tokens), spare_ram(job, plan, budgets))
    if budgets.unified:  # saved inputs that go to the host make no room
        freed = 0

    def keeping(count: int) -> Placement:
        own = replace(placement, kept_layers=count)
        return replace(own, layers_kept_on_host=len(own.kept_on_host(layout)))

    def most_within(room: int) -> int:
        return bisect_right(counts, room, key=lambda count: kept_bytes(job, replace(placement, kept_layers=count)))

    fewest = most_within(spare)
    most = most_within(spare + freed)
    if fewest:
        yield plan_of(job, budgets, keeping(fewest))
    for count in range(most, fewest, -1):
        own = with_saved_inputs(job, budgets, replace(keeping(count), layers_saved_on_host=0))[0]
        if own.fits and leaves_margin(own, budgets):
            yield own
            return


def with_saved_inputs(job: Job, budgets: Budgets, placement: Placement) -> list[Plan]:
    """With as few of them on the host as leave the margin free, and as few as fit at all."""
    depth = len(job.layout.layers)
    each = input_bytes(job, placement.pass_tokens)
    freed_by_each = each - each // BYTES_MAPPED * budgets.on_gpu
    all_on_device = device_memory(job, budgets, placement)

    def fewest(limit: int) -> int:
        excess = sum(all_on_device.values()) - limit
        if excess <= 0 or depth <= SAVED_SLOTS:
            return 0
        # The first to leave only pay for the slots that they pass through.
        unsaved = job.layout.backward_layers.start
        return min(depth, unsaved + math.ceil((excess + max(0, SAVED_SLOTS - unsaved) * each) / freed_by_each))

    counts = fewest(budgets.device_bytes - margin_bytes(all_on_device, budgets)), fewest(budgets.device_bytes)
    in_ram = (replace(placement, layers_saved_on_host=own, moments_on_disk=0, weights_on_disk=0) for own in counts)
    return [_with_state_on_disk(job, budgets, plan_of(job, budgets, own)) for own in dict.fromkeys(in_ram)]


def _with_state_on_disk(job: Job, budgets: Budgets, plan: Plan) -> Plan:
    """As little as makes the rest fit in RAM, or else as much as the disk takes. Moments go first."""
    if not budgets.disk_bytes:
        return plan
    plan = _spilled(
        job, budgets, plan, lambda placement, count: replace(placement, moments_on_disk=count), moment_bytes
    )
    weight_bytes = partial(bytes_beside_moments, job, plan.placement)
    return _spilled(
        job, budgets, plan, lambda placement, count: replace(placement, weights_on_disk=count), weight_bytes
    )


def _spilled(
    job: Job,
    budgets: Budgets,
    plan: Plan,
    spilling: Callable[[Placement, int], Placement],
    size_of: Callable[[MachineShard, ColdestUnits, int], int],
) -> Plan:
    """The plan with one kind of state on disk, if RAM is short."""
    if plan.host_bytes <= budgets.host_bytes:
        return plan
    coldest = ColdestUnits(job.layout, plan.placement)
    shards = machine_shards(job.layout, job.topology.machines)

    def by_machine(count: int) -> list[int]:
        return [size_of(shard, coldest, count) for shard in shards]

    counts = range(1, len(coldest) + 1)
    room = budgets.disk_bytes - plan.disk_bytes
    most = len(counts)
    if max(by_machine(most)) > room:
        most = bisect_right(counts, room, key=lambda count: max(by_machine(count)))
    if not most:
        return plan
    # With one unit there, the disk's buffers are counted.
    with_one = host_memory(job, budgets, spilling(plan.placement, 1), plan.device_bytes)
    target = budgets.host_bytes - min(_FREE_RAM_SHARE * budgets.host_bytes, _FREE_RAM_BYTES)
    excess = sum(with_one.values()) + min(by_machine(1)) - target
    count = min(most, 1 + bisect_left(counts, excess, key=lambda count: min(by_machine(count))))
    spilled = _plan_with(job, budgets, spilling(plan.placement, count), plan.device_memory)
    return spilled if spilled.host_bytes < plan.host_bytes else plan
