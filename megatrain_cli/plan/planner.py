"""Chooses a placement. A pure function of the sizes, the budgets and the rates."""

from collections.abc import Iterator
from dataclasses import replace

from megatrain_cli.plan.batch_sizes import batch_sizes, walk_sizes
from megatrain_cli.plan.buffers import PART_SIZE
from megatrain_cli.plan.job import Budgets, Job, Placement, Plan, Rates
from megatrain_cli.plan.memory import IN_TRANSIT, WORKING
from megatrain_cli.plan.placing import leaves_margin, plan_of, spare_ram, with_outputs_kept, with_saved_inputs
from megatrain_cli.plan.sampling import sampling_rooms, with_cache_on_host
from megatrain_cli.plan.timing import step_time

# Below this micro-batch, or a quarter of it in the head, memory serves larger batches better than anything else.
_SMALL_BATCH = 4096
# The margin stays free unless smaller batches would cost more speed than this.
_WORTH_THE_MARGIN = 1.05
# Once the working memory is below this share of the budget, smaller batches would free too little to be faster.
_NOT_WORTH_SHRINKING = 0.1
# Plans this close in speed count as equal, so that noise in the rates seldom changes the choice.
_AS_FAST = 1.005


def make_plan(job: Job, budgets: Budgets, rates: Rates | None = None) -> Plan:
    """The fastest plan within the budgets, or without rates the first. If none fits, the one that comes closest.

    The rates never decide whether a job fits. The disk is used only where no plan fits without it.
    """
    plan = _with_room_to_sample(job, replace(budgets, disk_bytes=0), rates)
    return plan if plan.fits or not budgets.disk_bytes else _with_room_to_sample(job, budgets, rates)


def _with_room_to_sample(job: Job, budgets: Budgets, rates: Rates | None) -> Plan:
    if job.sampling is None:
        return _best_plan(job, budgets, rates, 0)
    fitting, ram = [], budgets.host_bytes // job.team.per_machine
    for room in sampling_rooms(job, budgets.device_bytes if budgets.on_gpu else min(budgets.device_bytes, ram)):
        if (plan := _best_plan(job, budgets, rates, room)).fits:
            if rates is None:
                return plan
            # The activations' memory is idle meanwhile.
            roomier = replace(plan.placement, sampling_bytes=max(room, plan.device_memory[WORKING]))
            with_cache = plan_of(job, budgets, with_cache_on_host(job, roomier, spare_ram(job, plan, budgets)))
            fitting.append(with_cache if with_cache.fits else plan_of(job, budgets, roomier))
    if not fitting or rates is None:
        return plan
    return min(fitting, key=lambda plan: step_time(job, plan.placement, rates).seconds)


def _best_plan(job: Job, budgets: Budgets, rates: Rates | None, sampling_bytes: int) -> Plan:
    plans: list[Plan] = []
    for part_size in (0, PART_SIZE)[: 1 + job.dividing]:
        for plan in _plans(
            job, budgets, Placement(0, 0, 0, 0, 0, False, False, part_size=part_size, sampling_bytes=sampling_bytes)
        ):
            if plan.fits and rates is None:
                return plan
            plans.append(plan)
        if any(plan.fits and not _is_cramped(job, plan.placement) for plan in plans):
            break
    if not (fitting := [plan for plan in plans if plan.fits]):
        return min(plans, key=lambda plan: _shortfall(plan, budgets))
    assert rates is not None
    if job.clipping and budgets.disk_bytes:
        fitting += [replace(plan, placement=replace(plan.placement, rereads_moments=True)) for plan in fitting]
    seconds = [
        step_time(job, plan.placement, rates).seconds * (1 if leaves_margin(plan, budgets) else _WORTH_THE_MARGIN)
        for plan in fitting
    ]
    limit = _AS_FAST * min(seconds)
    return next(plan for plan, own in zip(fitting, seconds, strict=True) if own <= limit)


def _is_cramped(job: Job, placement: Placement) -> bool:
    wanted = min(job.micro_batch_tokens or job.workload.most_tokens, _SMALL_BATCH)
    return min(placement.micro_batch_tokens, 4 * placement.head_chunk_tokens) < wanted


def _shortfall(plan: Plan, budgets: Budgets) -> tuple[int, int]:
    """RAM is the easier to add. On the CPU there is nothing else."""
    device, host = max(0, plan.device_bytes - budgets.device_bytes), max(0, plan.host_bytes - budgets.host_bytes)
    return (device, host) if budgets.on_gpu else (host, device)


def _plans(job: Job, budgets: Budgets, given: Placement) -> Iterator[Plan]:
    """Of `given`, the part size and the room for sampling count."""
    kept: set[tuple[int, int, int]] = set()
    for walk_tokens in walk_sizes(job):
        sizes = batch_sizes(job, budgets, walk_tokens, given.part_size)
        for plan in _plans_of_a_walk(job, budgets, replace(given, walk_tokens=walk_tokens), sizes):
            yield plan
            if plan.fits:
                own = plan.placement
                kept.add((own.micro_batch_tokens, own.head_chunk_tokens, own.kept_layers))
        # Shorter walks cost transfers, and can only pay by making room: for larger batches, for more to be kept, or
        # for state that would be on disk.
        counts = [count for *batch, count in kept if tuple(batch) == sizes[0]]
        could_keep_more = budgets.on_gpu and walk_tokens > sizes[0][0] and len(job.layout.backward_layers) not in counts
        if counts and not could_keep_more and not budgets.disk_bytes:
            return


def _plans_of_a_walk(job: Job, budgets: Budgets, given: Placement, sizes: list[tuple[int, int]]) -> Iterator[Plan]:
    """In order of preference: larger batches, then nothing kept, nothing kept in RAM, and more state on the device."""
    # On the CPU, state that moves to the "device" saves nothing.
    ends = [(False, False), (True, False), (True, True)][
        : 1 + len(job.layout.ends) * (budgets.on_gpu and not given.part_size)
    ]
    longest = job.workload.longest_example
    for micro_batch, chunk in sizes:
        plans: list[Plan] = []
        sized = replace(
            given,
            micro_batch_tokens=micro_batch,
            head_chunk_tokens=chunk,
            longest_cut_row=longest * (longest > micro_batch),
        )
        for embedding, head in ends:
            for layers in range(len(job.layout.layers) * budgets.on_gpu + 1):
                own = replace(sized, resident_layers=layers, resident_embedding=embedding, resident_head=head)
                plans += with_saved_inputs(job, budgets, own)
                # Each further layer takes more, but for the slots that the last few free.
                if plans[-1].device_bytes - plans[-1].device_memory[IN_TRANSIT] > budgets.device_bytes:
                    break
        fitting = [plan for plan in plans if plan.fits]
        if roomy := [plan for plan in fitting if leaves_margin(plan, budgets)]:
            roomy.sort(key=lambda plan: -plan.placement.resident_size(job.layout))
            yield from roomy
            if budgets.on_gpu and micro_batch >= min(job.micro_batch_tokens or given.walk_tokens, _SMALL_BATCH):
                yield from with_outputs_kept(job, budgets, roomy)
            if roomy[0].device_memory[WORKING] < _NOT_WORTH_SHRINKING * budgets.device_bytes:
                return
        else:
            yield from sorted(fitting, key=lambda plan: plan.device_bytes)[:1] or plans
