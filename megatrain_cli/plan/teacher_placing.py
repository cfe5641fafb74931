"""Where a teacher's weights live. Each way is tried with the best plan for the student beside it."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace

from megatrain_cli.core.expert_groups import group_choices
from megatrain_cli.core.placement import TeacherPlacement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan import placing
from megatrain_cli.plan.cost.step_time import NOTICEABLE_WAIT, step_time
from megatrain_cli.plan.job import Budgets, Job, Plan

PlanBeside = Callable[[TeacherPlacement], Plan]

# A smaller gain is not worth more of the device's memory.
_FASTER = 1.005
_FREE_RAM_SHARE = 0.05


def plan_with_teacher(
    job: Job, budgets: Budgets, rates: Rates | None, plan_beside: PlanBeside, is_cramped: Callable[[Plan], bool]
) -> Plan:
    """The fastest plan, or without rates the first. If none fits, the one that comes closest.

    Layers travel whole where that leaves the student room, and otherwise with their experts in groups.
    """
    teacher = job.teacher_job
    groups = group_choices(teacher.layout, teacher.state_format) if teacher.shards_experts else ()
    plans = []
    for experts_in_group in (0, *groups):
        given = TeacherPlacement(experts_in_group=experts_in_group)
        plans.append(_within_ram(job, budgets, rates, given, plan_beside))
        if plans[-1].fits and (rates is None or not is_cramped(plans[-1])):
            break
    fitting = [plan for plan in plans if plan.fits]
    if not fitting:
        return min(plans, key=lambda plan: (max(plan.device_bytes, budgets.device_bytes), plan.host_bytes))
    if rates is None:
        return fitting[0]

    def seconds(plan: Plan) -> float:
        return step_time(job, plan.placement, rates).seconds

    best = min(fitting, key=seconds)
    step = step_time(job, best.placement, rates)
    if not budgets.on_gpu or step.link_wait + step.disk_wait <= NOTICEABLE_WAIT * step.seconds / 10:
        return best
    # The device waits, as it does in small steps. It may have room for some of the teacher, or for all of it.
    residents = [_with_spare_memory(job, budgets, best)]
    if teacher.state_bytes < budgets.device_bytes:
        residents.append(plan_beside(TeacherPlacement(len(teacher.layout.layers), resident_ends=True)))
    faster = [plan for plan in residents if plan.fits and _FASTER * seconds(plan) < step.seconds]
    return min(faster, key=seconds, default=best)


def _within_ram(
    job: Job, budgets: Budgets, rates: Rates | None, given: TeacherPlacement, plan_beside: PlanBeside
) -> Plan:
    """With all the weights in RAM, or else as few as must be in the teacher's files, or failing those on disk."""
    in_ram = plan_beside(given)
    teacher = job.teacher_job
    has_files = teacher.state_format.frozen.has_files
    # A pass reads the teacher once. The student's state is also written, and its base is read for every sampled token.
    displaces_student = in_ram.disk_bytes > 0 or (has_files and in_ram.placement.frozen_in_files > 0)
    shortens_passes = has_files and job.splits_steps(in_ram.placement)
    if (in_ram.fits and not displaces_student and not shortens_passes) or not (has_files or budgets.disk_bytes):
        return in_ram

    def without(count: int) -> TeacherPlacement:
        return replace(given, frozen_in_files=count) if has_files else replace(given, weights_on_disk=count)

    counts = range(1, len(teacher.layout.units) + 1)
    least = plan_beside(without(counts[-1]))
    if not least.fits:
        return in_ram if in_ram.fits or in_ram.host_bytes <= least.host_bytes else least

    def plan_without(count: int) -> Plan:
        return placing.plan_of(job, budgets, replace(least.placement, teacher=without(count)))

    def leaves_ram(count: int) -> bool:
        return plan_without(count).host_bytes <= (1 - _FREE_RAM_SHARE) * budgets.host_bytes

    streaming = plan_without(counts[bisect_left(counts, True, hi=len(counts) - 1, key=leaves_ram)])
    if not in_ram.fits or displaces_student:
        return streaming
    if rates is None:
        return streaming if streaming.placement.pass_tokens > in_ram.placement.pass_tokens else in_ram
    if rates.files_gb_per_s is None:
        return in_ram
    return min(in_ram, streaming, key=lambda plan: step_time(job, plan.placement, rates).seconds)


def _with_spare_memory(job: Job, budgets: Budgets, plan: Plan) -> Plan:
    """The plan, with as many of the teacher's layers on the device as leave the margin free."""
    given = plan.placement.teacher
    assert given is not None
    if given.experts_in_group:  # such layers are too large to stay there
        return plan

    def holding(count: int) -> Plan:
        return placing.plan_of(job, budgets, replace(plan.placement, teacher=replace(given, resident_layers=count)))

    def too_many(count: int) -> bool:
        return not placing.leaves_margin(holding(count), budgets)

    return holding(bisect_left(range(1, len(job.teacher_job.layout.layers) + 1), True, key=too_many))
