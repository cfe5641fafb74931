"""The plans that fit, compared by the time of a step."""

import math
from dataclasses import replace

from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.placing import leaves_margin

# The margin stays free unless smaller batches would cost more speed than this.
_WORTH_THE_MARGIN = 1.05
# Plans this close in speed count as equal, so that noise in the rates seldom changes the choice.
_AS_FAST = 1.005
# Keeping outputs saves only the recompute, which takes no longer than the forward or the backward.
_MOST_RECOMPUTE_SHARE = 1 / 3
# The search tries every number of resident layers for this many plans, if they are this close to the fastest.
_MOST_FINALISTS = 4
_NEARLY_AS_FAST = 1.05
_MUCH_SLOWER = 1.25


class Ranking:
    """Times each plan that it is given, and tells the search which are worth pursuing."""

    def __init__(self, job: Job, budgets: Budgets, rates: Rates) -> None:
        self._job = job
        self._budgets = budgets
        self._rates = rates
        self._plans: dict[Placement, Plan] = {}
        self._seconds: dict[Placement, float] = {}
        self._seconds_with_all_kept: dict[Placement, float] = {}  # at the least
        self._fastest = math.inf

    def add(self, plan: Plan) -> None:
        if plan.placement in self._plans:
            return
        variants = [plan]
        if self._job.clipping and self._budgets.disk_bytes:
            variants.append(replace(plan, placement=replace(plan.placement, rereads_moments=True)))
        penalty = 1 if leaves_margin(plan, self._budgets) else _WORTH_THE_MARGIN
        steps = [step_time(self._job, variant.placement, self._rates) for variant in variants]
        for variant, step in zip(variants, steps, strict=True):
            self._plans[variant.placement] = variant
            self._seconds[variant.placement] = penalty * step.seconds
            self._fastest = min(self._fastest, penalty * step.seconds)
        self._seconds_with_all_kept[plan.placement] = min(
            step.seconds - _MOST_RECOMPUTE_SHARE * step.compute for step in steps
        )

    def could_win_by_keeping(self, plan: Plan) -> bool:
        """Whether a plan that has been added could be among the fastest if it kept its layers' outputs."""
        return self._seconds_with_all_kept[plan.placement] <= _AS_FAST * self._fastest

    def passes_are_too_short(self, part_size: int) -> bool:
        """Whether the shortest pass so far is much slower than the one before, so that none shorter can win."""
        by_pass: dict[int, float] = {}
        for placement, seconds in self._seconds.items():
            # A whole step is no measure for split ones, which all pay for their sums in fp32.
            if placement.part_size == part_size and self._job.splits_steps(placement):
                by_pass[placement.pass_tokens] = min(seconds, by_pass.get(placement.pass_tokens, math.inf))
        times = [by_pass[tokens] for tokens in sorted(by_pass)]
        return len(times) > 1 and times[0] > _MUCH_SLOWER * times[1]

    def finalists(self) -> list[Placement]:
        """The preferred placement and the fastest few, no two of which have the same batches and resident ends."""
        close = [
            placement for placement, seconds in self._seconds.items() if seconds <= _NEARLY_AS_FAST * self._fastest
        ]
        by_kind: dict[tuple[int, ...], Placement] = {}
        for placement in sorted(close, key=self._seconds.__getitem__):
            by_kind.setdefault((*_batches(placement), placement.resident_embedding, placement.resident_head), placement)
        return list(dict.fromkeys([self.preferred().placement, *by_kind.values()]))[:_MOST_FINALISTS]

    def preferred(self) -> Plan:
        """Among the fastest plans: whole tables, larger batches, nothing kept, and then more state on the device."""

        def order(placement: Placement) -> tuple[int, ...]:
            in_ram = placement.layers_kept_on_host > 0
            kept = in_ram, in_ram or placement.kept_layers > 0, placement.keeps_attention
            return placement.rereads_moments, *_batches(placement), *kept, -placement.resident_size(self._job.layout)

        as_fast = [placement for placement, seconds in self._seconds.items() if seconds <= _AS_FAST * self._fastest]
        return self._plans[min(as_fast, key=order)]


def _batches(placement: Placement) -> tuple[int, int, int, int]:
    """A key that puts whole tables and larger batches first."""
    return placement.part_size, -placement.pass_tokens, -placement.micro_batch_tokens, -placement.head_chunk_tokens
