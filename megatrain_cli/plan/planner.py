"""Chooses a placement. A pure function of the sizes, the budgets and the rates."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

from megatrain_cli.core.buffers import PART_SIZE
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.batch_sizes import batch_sizes, pass_sizes
from megatrain_cli.plan.cost.memory import WORKING
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.sampling import sampling_rooms, with_cache_on_host
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.placing import leaves_margin, plan_of, spare_ram, with_outputs_kept
from megatrain_cli.plan.ranking import Ranking
from megatrain_cli.plan.residents import all_plans_like, bare, sampled_plans

# Below this micro-batch, or a quarter of it in the head, memory serves larger batches better than anything else.
_SMALL_BATCH = 4096
# Once the working memory is below this share of the budget, smaller batches would free too little to be faster.
_NOT_WORTH_SHRINKING = 0.1


def make_plan(job: Job, budgets: Budgets, rates: Rates | None = None, *, roughly: bool = False) -> Plan:
    """The fastest plan within the budgets, or without rates the first. If none fits, the one that comes closest.

    The rates never decide whether a job fits. The disk is used only where no plan fits without it. `roughly` is
    quicker, and its plan may be a few percent slower.
    """
    if budgets.disk_bytes and _needs_the_disk(job, budgets):
        return _with_room_to_sample(job, budgets, rates, roughly)
    plan = _with_room_to_sample(job, replace(budgets, disk_bytes=0), rates, roughly)
    return plan if plan.fits or not budgets.disk_bytes else _with_room_to_sample(job, budgets, rates, roughly)


def _needs_the_disk(job: Job, budgets: Budgets) -> bool:
    """Whether the weights and moments alone are more than the devices and the RAM hold, so that no search can help."""
    on_device = budgets.device_bytes if budgets.on_gpu else 0
    return job.state_bytes > on_device + job.topology.machines * budgets.host_bytes


def _with_room_to_sample(job: Job, budgets: Budgets, rates: Rates | None, roughly: bool) -> Plan:
    if job.sampling is None:
        return _best_plan(job, budgets, rates, 0, roughly)
    fitting = []
    ram = budgets.host_bytes // job.topology.per_machine
    for room in sampling_rooms(job, budgets.device_bytes if budgets.on_gpu else min(budgets.device_bytes, ram)):
        if (plan := _best_plan(job, budgets, rates, room, roughly)).fits:
            if rates is None:
                return plan
            # The activations' memory is idle meanwhile.
            roomier = replace(plan.placement, sampling_bytes=max(room, plan.device_memory[WORKING]))
            with_cache = plan_of(job, budgets, with_cache_on_host(job, roomier, spare_ram(job, plan, budgets)))
            fitting.append(with_cache if with_cache.fits else plan_of(job, budgets, roomier))
    if not fitting or rates is None:
        return plan
    return min(fitting, key=lambda plan: step_time(job, plan.placement, rates).seconds)


def _best_plan(job: Job, budgets: Budgets, rates: Rates | None, sampling_bytes: int, roughly: bool) -> Plan:
    plans: list[Plan] = []
    ranking = Ranking(job, budgets, rates) if rates else None
    for part_size in (0, PART_SIZE) if job.shards_vocabulary else (0,):
        given = Placement(0, 0, 0, 0, 0, False, False, part_size=part_size, sampling_bytes=sampling_bytes)
        for plan in _plans(job, budgets, given, ranking):
            if plan.fits:
                if ranking is None:
                    return plan
                ranking.add(plan)
            plans.append(plan)
        if any(plan.fits and not _is_cramped(job, plan.placement) for plan in plans):
            break
    if ranking is None or not any(plan.fits for plan in plans):
        return _closest(job, budgets, plans)
    if budgets.on_gpu and not roughly:
        for finalist in ranking.finalists():
            for plan in _choices(job, budgets, all_plans_like(job, budgets, finalist), ranking):
                if plan.fits:
                    ranking.add(plan)
    return ranking.preferred()


def _may_keep_outputs(job: Job, placement: Placement) -> bool:
    return placement.micro_batch_tokens >= min(job.micro_batch_tokens or placement.pass_tokens, _SMALL_BATCH)


def _is_cramped(job: Job, placement: Placement) -> bool:
    wanted = min(job.micro_batch_tokens or job.workload.most_tokens, _SMALL_BATCH)
    return min(placement.micro_batch_tokens, 4 * placement.head_chunk_tokens) < wanted


def _closest(job: Job, budgets: Budgets, plans: list[Plan]) -> Plan:
    """The plan that lacks the least, with the largest batches at which it lacks no more."""
    lacking = partial(_shortfall, budgets=budgets)
    closest = min(plans, key=lacking)
    given = bare(replace(closest.placement, resident_embedding=False, resident_head=False))
    for size in batch_sizes(job, budgets, given.pass_tokens, given.part_size):
        plan = min(_plans_with_batches(job, budgets, given, *size), key=lacking)
        if lacking(plan) <= lacking(closest):
            return plan
    return closest


def _shortfall(plan: Plan, budgets: Budgets) -> tuple[int, int]:
    """The bytes that a plan lacks, the worse kind first. RAM is the easier to add. On the CPU there is nothing else."""
    device = max(0, plan.device_bytes - budgets.device_bytes)
    host = max(0, plan.host_bytes - budgets.host_bytes)
    return (device, host) if budgets.on_gpu else (host, device)


def _plans(job: Job, budgets: Budgets, given: Placement, ranking: Ranking | None) -> Iterator[Plan]:
    """The plans worth trying with the shard size and the room for sampling of `given`."""
    kept: set[tuple[int, int, int]] = set()
    for pass_tokens in pass_sizes(job):
        sizes = batch_sizes(job, budgets, pass_tokens, given.part_size)
        for plan in _plans_of_a_pass(job, budgets, replace(given, pass_tokens=pass_tokens), sizes, ranking):
            yield plan
            if plan.fits:
                placement = plan.placement
                kept.add((placement.micro_batch_tokens, placement.head_chunk_tokens, placement.kept_layers))
        if budgets.disk_bytes and ranking is not None and ranking.passes_are_too_short(given.part_size):
            return
        # Shorter passes cost transfers, and can only pay by making room: for larger batches, for more to be kept, or
        # for state that would be on disk.
        counts = [count for *batch, count in kept if tuple(batch) == sizes[0]]
        could_keep_more = budgets.on_gpu and pass_tokens > sizes[0][0] and len(job.layout.backward_layers) not in counts
        if counts and not could_keep_more and not budgets.disk_bytes:
            return


def _plans_of_a_pass(
    job: Job, budgets: Budgets, given: Placement, sizes: list[tuple[int, int]], ranking: Ranking | None
) -> Iterator[Plan]:
    """Plans in order of preference: larger batches, then nothing kept, nothing kept in RAM, and more resident."""
    plans_with = cache(partial(_plans_with_batches, job, budgets, given))
    # Smaller batches take less memory, but for the step from whole rows to chunks. If these do not fit, none does.
    whole = [size for size in sizes if size[0] >= job.workload.longest_example]
    extremes = list(dict.fromkeys([sizes[0], *whole[-1:], sizes[-1]]))
    some_fit = any(plan.fits for size in extremes for plan in plans_with(*size))
    for size in sizes if some_fit else extremes:
        plans = plans_with(*size)
        yield from _choices(job, budgets, plans, ranking)
        roomy = _roomy(job, budgets, plans)
        if roomy and roomy[0].device_memory[WORKING] < _NOT_WORTH_SHRINKING * budgets.device_bytes:
            return


def _plans_with_batches(job: Job, budgets: Budgets, given: Placement, micro_batch: int, chunk: int) -> list[Plan]:
    longest = job.workload.longest_example
    cut_row = longest if longest > micro_batch else 0
    sized = replace(given, micro_batch_tokens=micro_batch, head_chunk_tokens=chunk, longest_cut_row=cut_row)
    placements = [sized]
    if budgets.on_gpu and not given.part_size:
        placements.append(replace(sized, resident_embedding=True))
        if not job.layout.tied:
            placements.append(replace(sized, resident_embedding=True, resident_head=True))
    return [plan for placement in placements for plan in sampled_plans(job, budgets, placement)]


def _choices(job: Job, budgets: Budgets, plans: list[Plan], ranking: Ranking | None) -> Iterator[Plan]:
    """Of plans with the same batches: those that leave the margin, and what these can keep. Or else the closest."""
    roomy = _roomy(job, budgets, plans)
    if not roomy:
        fitting = [plan for plan in plans if plan.fits]
        yield from sorted(fitting, key=lambda plan: plan.device_bytes)[:1] or plans
        return
    yield from roomy
    if ranking is not None and budgets.on_gpu and _may_keep_outputs(job, roomy[0].placement):
        # Without a disk, what these keep also decides whether shorter passes are tried.
        hopeful = [plan for plan in roomy if not budgets.disk_bytes or ranking.could_win_by_keeping(plan)]
        yield from with_outputs_kept(job, budgets, hopeful)


def _roomy(job: Job, budgets: Budgets, plans: list[Plan]) -> list[Plan]:
    """The plans that fit and leave the margin, from the one with the most state on the device."""
    roomy = [plan for plan in plans if plan.fits and leaves_margin(plan, budgets)]
    return sorted(roomy, key=lambda plan: -plan.placement.resident_size(job.layout))
