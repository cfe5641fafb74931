"""Chooses a placement. A pure function of the sizes, the budgets and the rates."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import product

from megatrain_cli.core.buffers import SHARD_SIZE, SHORTEST_CUT
from megatrain_cli.core.expert_groups import group_choices
from megatrain_cli.core.placement import Placement, TeacherPlacement
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.vocabulary_shards import end_sizes
from megatrain_cli.plan import placing
from megatrain_cli.plan.buffer_list import SAMPLING, WORKING
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.cost.working_memory import backward_bytes, head_bytes, teaching_bytes
from megatrain_cli.plan.generation.sampling import most_sampling_bytes, sampling_rooms, with_cache_on_host
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.teacher_placing import plan_with_teacher

# Larger micro-batches are no faster, but for experts, each of which sees only a share of the tokens.
_BEST_GPU_MICRO_BATCH = 16384
_BEST_CPU_MICRO_BATCH = 2048
_BEST_EXPERTS_MICRO_BATCH = 65536
_MOST_VALUES = 2**31 - 1  # in a tensor, for kernels with 32-bit indices
_SMALLEST_HEAD_CHUNK = 128
# The margin stays free unless smaller batches would cost more speed than this.
_WORTH_THE_MARGIN = 1.05
# Plans this close in speed count as equal, so that noise in the rates seldom changes the choice.
_AS_FAST = 1.005
# A smaller micro-batch makes room for more state on the device, and so shortens the wait for the host's update. It must
# gain this much, since its further launches compete with that update for the host, which the cost model leaves out.
_WORTH_MORE_LAUNCHES = 1.05
# Adapters leave the device, and a base crosses the link more than twice a step, only to gain more than this.
_WORTH_MORE_TRAFFIC = 1.02
# Keeping outputs saves only the recompute, which takes no longer than the forward or the backward.
_MOST_RECOMPUTE_SHARE = 1 / 3
# The search tries every number of resident layers for this many plans, if they are this close to the fastest.
_MOST_FINALISTS = 4
_NEARLY_AS_FAST = 1.05
_MUCH_SLOWER = 1.25
# Below this micro-batch, or a quarter of it in the head, memory serves larger batches better than anything else.
_SMALL_BATCH = 4096
# Once the working memory is below this share of the budget, smaller batches would free too little to be faster.
_NOT_WORTH_SHRINKING = 0.1


def pass_sizes(job: Job) -> Iterator[int]:
    """The whole step, then powers of two times the smallest micro-batch, so that micro-batches fill them."""
    load = job.workload
    yield load.most_tokens
    smallest = max(load.longest_example, load.least_pass, job.micro_batch_tokens or 0)
    sizes = (smallest << shift for shift in reversed(range(load.most_tokens.bit_length())))
    yield from (size for size in sizes if size < load.most_tokens)


def batch_sizes(
    job: Job, budgets: Budgets, pass_tokens: int, part_size: int, experts_in_group: int = 0
) -> list[tuple[int, int]]:
    """Pairs of micro-batch and head chunk, from the largest. Whichever takes more memory shrinks first."""
    best = _BEST_GPU_MICRO_BATCH if budgets.on_gpu else _BEST_CPU_MICRO_BATCH
    longest = job.workload.longest_example
    unbroken = (job.micro_batch_tokens or min(longest, SHORTEST_CUT)) if job.chunks_sequences else longest
    smallest = min(max(job.micro_batch_tokens or 2 * _SMALLEST_HEAD_CHUNK, unbroken), pass_tokens)
    # A row goes whole where it can, but for one whose widest tensor would be past 32-bit indices.
    whole = longest if longest * _widest(job) <= _MOST_VALUES else 0
    has_experts = any(each.layout.has_experts for each in job.with_teacher)
    largest = _largest_for_experts(job) if budgets.on_gpu and has_experts and not experts_in_group else best
    micro_batch = smallest if job.micro_batch_tokens else min(max(largest, smallest, whole), pass_tokens)
    if longest <= micro_batch and pass_tokens < job.workload.most_tokens:  # whole micro-batches must fill a pass
        halves = (pass_tokens >> shift for shift in range(pass_tokens.bit_length()))
        micro_batch = max(smallest, next(half for half in halves if half <= micro_batch))
    chunk = min(best // 2, pass_tokens)
    pairs = [(micro_batch, chunk)]
    ends = end_sizes(job.layout, part_size)
    while micro_batch > smallest or chunk > _SMALLEST_HEAD_CHUNK:
        in_a_layer = backward_bytes(job, micro_batch, ends, experts_in_group)
        if job.teacher is not None:
            in_a_layer = max(in_a_layer, teaching_bytes(job.teacher_job, micro_batch, 0))
        head_is_larger = head_bytes(job, chunk, ends) > in_a_layer
        if micro_batch == smallest or (head_is_larger and chunk > _SMALLEST_HEAD_CHUNK):
            chunk = max(chunk // 2, _SMALLEST_HEAD_CHUNK)
        elif micro_batch > longest:
            micro_batch = max(micro_batch // 2, smallest, longest)
        else:  # chunks of a row, in a power of two
            micro_batch = max(min(best, 1 << (micro_batch - 1).bit_length() - 1), smallest)
        pairs.append((micro_batch, chunk))
    return pairs


def _widest(job: Job) -> int:
    return max(each.layout.widths.widest for each in job.with_teacher)


def _largest_for_experts(job: Job) -> int:
    """A power of two, up to the size from which an expert's share of a micro-batch is as good as any."""
    kinds = (kind for each in job.with_teacher for kind in each.layout.layers_by_kind)
    experts = [kind.experts for kind in kinds if kind.experts is not None]
    filling = _BEST_GPU_MICRO_BATCH * max(each.count // each.per_token for each in experts)
    most = min(_BEST_EXPERTS_MICRO_BATCH, max(filling, _BEST_GPU_MICRO_BATCH), _MOST_VALUES // _widest(job))
    return 1 << most.bit_length() - 1


class Ranking:
    """Times each plan that it is given, and tells the search which are worth pursuing."""

    def __init__(self, job: Job, budgets: Budgets, rates: Rates) -> None:
        self._job = job
        self._budgets = budgets
        self._rates = rates
        self._plans: dict[Placement, Plan] = {}
        self._seconds: dict[Placement, float] = {}
        self._seconds_with_all_kept: dict[Placement, float] = {}  # at the least
        self._optimizer_waits: dict[Placement, float] = {}
        self._fastest = math.inf

    def add(self, plan: Plan) -> None:
        if plan.placement in self._plans:
            return
        variants = [plan]
        if self._job.clipping and self._budgets.disk_bytes:
            variants.append(replace(plan, placement=replace(plan.placement, rereads_moments=True)))
        penalty = 1 if placing.leaves_margin(plan, self._budgets) else _WORTH_THE_MARGIN
        steps = [step_time(self._job, variant.placement, self._rates) for variant in variants]
        for variant, step in zip(variants, steps, strict=True):
            self._plans[variant.placement] = variant
            self._seconds[variant.placement] = penalty * step.seconds
            self._optimizer_waits[variant.placement] = step.optimizer_wait
            self._fastest = min(self._fastest, penalty * step.seconds)
        self._seconds_with_all_kept[plan.placement] = min(
            step.seconds - _MOST_RECOMPUTE_SHARE * step.compute for step in steps
        )

    def could_win_by_keeping(self, plan: Plan) -> bool:
        """Whether a plan that has been added could be among the fastest if it kept its layers' outputs."""
        return self._seconds_with_all_kept[plan.placement] <= _AS_FAST * self._fastest

    def passes_are_too_short(self, given: Placement) -> bool:
        """Whether the shortest pass so far is much slower than the one before, so that none shorter can win."""
        by_pass: dict[int, float] = {}
        for placement, seconds in self._seconds.items():
            # A whole step is no measure for split ones, which all pay for their sums in fp32.
            if _parts(placement) == _parts(given) and self._job.splits_steps(placement):
                by_pass[placement.pass_tokens] = min(seconds, by_pass.get(placement.pass_tokens, math.inf))
        times = [by_pass[tokens] for tokens in sorted(by_pass)]
        return len(times) > 1 and times[0] > _MUCH_SLOWER * times[1]

    def finalists(self) -> list[Placement]:
        """The preferred placement and the fastest few, no two of which have the same batches and resident ends."""
        by_kind: dict[tuple[int, ...], Placement] = {}
        for placement in sorted(self._within(_NEARLY_AS_FAST), key=self._seconds.__getitem__):
            residents = placement.resident_embedding, placement.resident_head, placement.resident_adapters
            by_kind.setdefault((*_batches(placement), *residents), placement)
        return list(dict.fromkeys([self.preferred().placement, *by_kind.values()]))[:_MOST_FINALISTS]

    def preferred(self) -> Plan:
        """Among the fastest plans: whole units, resident adapters, larger batches, nothing kept, and more resident."""

        def order(placement: Placement) -> tuple[int, ...]:
            in_ram = placement.layers_kept_on_host > 0
            kept = in_ram, in_ram or placement.kept_layers > 0, placement.keeps_attention
            spilled = placement.frozen_in_files, placement.rereads_moments
            first = *spilled, *_parts(placement), not placement.resident_adapters
            return *first, *_batches(placement), *kept, -placement.resident_size(self._job.layout)

        fastest = self._with_least_traffic() if self._job.layout.has_adapters else self._with_fewest_launches()
        return self._plans[min(fastest, key=order)]

    def _with_fewest_launches(self) -> list[Placement]:
        """The fastest placements, or those with larger micro-batches that only wait a little longer for the host."""

        def without_the_wait(placement: Placement) -> float:
            return self._seconds[placement] - self._optimizer_waits[placement]

        fastest = self._within(_AS_FAST)
        most = max(map(without_the_wait, fastest))
        near = [placement for placement in self._within(_WORTH_MORE_LAUNCHES) if without_the_wait(placement) <= most]
        largest = max(placement.micro_batch_tokens for placement in near)
        if any(placement.micro_batch_tokens == largest for placement in fastest):
            return fastest
        return self._fastest_of([placement for placement in near if placement.micro_batch_tokens == largest])

    def _with_least_traffic(self) -> list[Placement]:
        """Under LoRA: the fastest placements with resident adapters, and in one pass, as far as those cost little."""

        def traffic(placement: Placement) -> tuple[bool, bool]:
            return not placement.resident_adapters, self._job.splits_steps(placement)

        near = self._within(_WORTH_MORE_TRAFFIC)
        least = min(map(traffic, near))
        return self._fastest_of([placement for placement in near if traffic(placement) == least])

    def _fastest_of(self, placements: list[Placement]) -> list[Placement]:
        limit = _AS_FAST * min(self._seconds[placement] for placement in placements)
        return [placement for placement in placements if self._seconds[placement] <= limit]

    def _within(self, factor: float) -> list[Placement]:
        return [placement for placement, seconds in self._seconds.items() if seconds <= factor * self._fastest]


def _parts(placement: Placement) -> tuple[int, ...]:
    """A key that puts whole layers first, then larger groups of experts, and whole tables."""
    return placement.experts_in_group > 0, -placement.experts_in_group, placement.part_size


def _batches(placement: Placement) -> tuple[int, ...]:
    """A key that puts whole units and larger batches first."""
    return *_parts(placement), -placement.pass_tokens, -placement.micro_batch_tokens, -placement.head_chunk_tokens


def make_plan(job: Job, budgets: Budgets, rates: Rates | None = None, *, roughly: bool = False) -> Plan:
    """The fastest plan within the budgets, or without rates the first. If none fits, the one that comes closest.

    The rates never decide whether a job fits. The disk is used only where no plan fits without it, and so are the
    source's files, unless they make a cramped plan much faster. `roughly` is quicker, and its plan may be a few percent
    slower.
    """
    plan_beside = partial(_plan_beside, job, budgets, rates, roughly)
    if job.teacher is None:
        return plan_beside(None)
    return plan_with_teacher(job, budgets, rates, plan_beside, lambda plan: _is_cramped(job, plan.placement))


def _plan_beside(
    job: Job, budgets: Budgets, rates: Rates | None, roughly: bool, teacher: TeacherPlacement | None
) -> Plan:
    """As `make_plan`, with any teacher's weights placed already."""
    within = partial(_with_room_to_sample, job, rates=rates, roughly=roughly, teacher=teacher)
    # Where the weights and moments alone are more than this, no search that keeps them all in memory can help.
    memory = job.topology.machines * budgets.host_bytes + (budgets.device_bytes if budgets.on_gpu else 0)
    has_files = job.state_format.frozen.has_files
    in_memory = replace(budgets, disk_bytes=0)
    with_files = replace(in_memory, reads_files=True)
    if job.state_bytes <= memory or not (has_files or budgets.disk_bytes):
        plan = within(in_memory)
        if plan.fits and has_files and rates is not None and rates.files_gb_per_s is not None:
            return _or_from_files(job, with_files, rates, roughly, plan)
        if plan.fits or not (has_files or budgets.disk_bytes):
            return plan
    if has_files:
        plan = within(with_files)
        if plan.fits or not budgets.disk_bytes:
            return plan
    return within(replace(budgets, reads_files=has_files))


def may_read_files(job: Job, budgets: Budgets, plan: Plan) -> bool:
    """Whether the rate of the source's files is worth measuring. `plan` was made without rates."""
    fills_ram = job.state_bytes > budgets.host_bytes / 2
    return plan.placement.reads_files or (job.state_format.frozen.has_files and budgets.on_gpu and fills_ram)


def _or_from_files(job: Job, with_files: Budgets, rates: Rates, roughly: bool, in_memory: Plan) -> Plan:
    """A base that only just fits in RAM leaves no room for saved inputs, and each further pass uploads it all again."""
    if not job.splits_steps(in_memory.placement) and not _is_cramped(job, in_memory.placement):
        return in_memory
    streaming = _with_room_to_sample(job, with_files, rates, roughly, in_memory.placement.teacher)
    seconds, otherwise = (step_time(job, plan.placement, rates).seconds for plan in (streaming, in_memory))
    return streaming if streaming.fits and _MUCH_SLOWER * seconds < otherwise else in_memory


def _with_room_to_sample(
    job: Job, budgets: Budgets, rates: Rates | None, roughly: bool, teacher: TeacherPlacement | None
) -> Plan:
    given = Placement(0, teacher=teacher)
    if job.sampling is None:
        return _best_plan(job, budgets, rates, given, roughly)
    fitting = []
    ram = budgets.host_bytes // job.topology.per_machine
    for room in sampling_rooms(job, budgets.device_bytes if budgets.on_gpu else min(budgets.device_bytes, ram)):
        if (plan := _best_plan(job, budgets, rates, replace(given, sampling_bytes=room), roughly)).fits:
            if rates is None:
                return plan
            useful = most_sampling_bytes(job, plan.placement.resident_units(job.layout))
            idle = placing.room_to_sample(plan, budgets)
            roomier = replace(plan.placement, sampling_bytes=min(max(room, idle), useful))
            spare_ram = placing.spare_ram(job, plan, budgets)
            with_cache = placing.plan_of(job, budgets, with_cache_on_host(job, roomier, spare_ram))
            fitting.append(with_cache if with_cache.fits else placing.plan_of(job, budgets, roomier))
            if not plan.device_memory[SAMPLING]:  # this room costs the passes nothing, so less would not help them
                break
    if not fitting or rates is None:
        return plan
    return min(fitting, key=lambda plan: step_time(job, plan.placement, rates).seconds)


def _best_plan(job: Job, budgets: Budgets, rates: Rates | None, beside: Placement, roughly: bool) -> Plan:
    """`beside` has the room for sampling and the teacher's place."""
    plans: list[Plan] = []
    ranking = Ranking(job, budgets, rates) if rates else None
    group_sizes = (0, *group_choices(job.layout, job.state_format)) if job.shards_experts else (0,)
    # Both heads are cut at the same rows, so the wider one decides.
    shard_size = SHARD_SIZE * job.head_width // max(each.head_width for each in job.with_teacher)
    part_sizes = (0, shard_size) if job.shards_vocabulary else (0,)
    for experts_in_group, part_size in product(group_sizes, part_sizes):
        given = replace(beside, part_size=part_size, experts_in_group=experts_in_group)
        for plan in _plans(job, budgets, given, ranking):
            if plan.fits:
                if ranking is None:
                    return plan
                ranking.add(plan)
            plans.append(plan)
        if ranking is not None and _has_room(job, budgets, plans, ranking):
            break
    if ranking is None or not any(plan.fits for plan in plans):
        return _closest(job, budgets, plans)
    if budgets.on_gpu and not roughly:
        for finalist in (placement for placement in ranking.finalists() if not placement.experts_in_group):
            bare = replace(finalist, kept_layers=0, keeps_attention=False, layers_kept_on_host=0, rereads_moments=False)
            for plan in _choices(job, budgets, placing.with_residents(job, budgets, bare), ranking):
                if plan.fits:
                    ranking.add(plan)
    return ranking.preferred()


def _has_room(job: Job, budgets: Budgets, plans: list[Plan], ranking: Ranking) -> bool:
    """Whether the plans so far are good enough that smaller parts need not be tried."""
    if not any(plan.fits and not _is_cramped(job, plan.placement) for plan in plans):
        return False
    # A mixture that has to give up the margin is short of memory, whatever its batches.
    return not job.shards_experts or placing.leaves_margin(ranking.preferred(), budgets)


def _is_cramped(job: Job, placement: Placement) -> bool:
    """Whether units that travel in smaller parts might leave room for a faster plan."""
    if job.shards_experts and job.splits_steps(placement):  # each further pass carries all the experts' sums
        return True
    wanted = min(job.micro_batch_tokens or job.workload.most_tokens, _SMALL_BATCH)
    return min(placement.micro_batch_tokens, 4 * placement.head_chunk_tokens) < wanted


def _closest(job: Job, budgets: Budgets, plans: list[Plan]) -> Plan:
    """The plan that lacks the least, with the largest batches at which it lacks no more."""

    def lacking(plan: Plan) -> tuple[int, int]:
        """The worse kind of memory first. RAM is the easier to add. On the CPU there is nothing else."""
        device = max(0, plan.device_bytes - budgets.device_bytes)
        host = max(0, plan.host_bytes - budgets.host_bytes)
        return (device, host) if budgets.on_gpu else (host, device)

    closest = min(plans, key=lacking)
    given = replace(closest.placement, resident_embedding=False, resident_head=False, resident_adapters=False)
    for size in batch_sizes(job, budgets, given.pass_tokens, given.part_size, given.experts_in_group):
        plan = min(_plans_with_batches(job, budgets, given, *size), key=lacking)
        if lacking(plan) <= lacking(closest):
            return plan
    return closest


def _plans(job: Job, budgets: Budgets, given: Placement, ranking: Ranking | None) -> Iterator[Plan]:
    """The plans worth trying with the shard size and the room for sampling of `given`."""
    kept: dict[tuple[int, int], set[int]] = defaultdict(set)  # by the batches: the numbers of kept layers that fit
    for pass_tokens in pass_sizes(job):
        sizes = batch_sizes(job, budgets, pass_tokens, given.part_size, given.experts_in_group)
        for plan in _plans_of_a_pass(job, budgets, replace(given, pass_tokens=pass_tokens), sizes, ranking):
            yield plan
            if plan.fits:
                placement = plan.placement
                kept[placement.micro_batch_tokens, placement.head_chunk_tokens].add(placement.kept_layers)
        if budgets.spills and ranking is not None and ranking.passes_are_too_short(given):
            return
        # Shorter passes cost transfers, and can only pay by making room: for larger batches, for more to be kept, or
        # for state that would be on disk.
        counts = kept[sizes[0]]
        could_keep_more = budgets.on_gpu and pass_tokens > sizes[0][0] and len(job.layout.backward_layers) not in counts
        if counts and not could_keep_more and not budgets.spills:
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
    if budgets.on_gpu and job.layout.has_adapters:
        placements += [replace(placement, resident_adapters=True) for placement in placements]
    return [plan for placement in placements for plan in placing.sampled_plans(job, budgets, placement)]


def _choices(job: Job, budgets: Budgets, plans: list[Plan], ranking: Ranking | None) -> Iterator[Plan]:
    """Of plans with the same batches: those that leave the margin, and what these can keep. Or else the closest."""
    roomy = _roomy(job, budgets, plans)
    if not roomy:
        fitting = [plan for plan in plans if plan.fits]
        yield from sorted(fitting, key=lambda plan: plan.device_bytes)[:1] or plans
        return
    yield from roomy
    sizes = roomy[0].placement
    is_small = sizes.micro_batch_tokens < min(job.micro_batch_tokens or sizes.pass_tokens, _SMALL_BATCH)
    if ranking is not None and budgets.on_gpu and not is_small:
        # Without a disk, what these keep also decides whether shorter passes are tried.
        hopeful = [plan for plan in roomy if not budgets.spills or ranking.could_win_by_keeping(plan)]
        yield from placing.with_outputs_kept(job, budgets, hopeful)


def _roomy(job: Job, budgets: Budgets, plans: list[Plan]) -> list[Plan]:
    """The plans that fit and leave the margin, from those with adapters and then the most state on the device."""
    roomy = [plan for plan in plans if plan.fits and placing.leaves_margin(plan, budgets)]
    roomy.sort(key=lambda plan: -plan.placement.resident_size(job.layout))
    return sorted(roomy, key=lambda plan: not plan.placement.resident_adapters)
