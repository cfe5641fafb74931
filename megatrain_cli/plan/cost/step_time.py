"""How long the average step takes under a placement. docs/guides/memory.md gives its accuracy."""

import math
from dataclasses import dataclass, field, replace
from itertools import pairwise

from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.topology import machine_shards
from megatrain_cli.plan.cost.compute import Work, work_of
from megatrain_cli.plan.cost.disk import DiskSteps, Traffic
from megatrain_cli.plan.cost.memory import input_bytes
from megatrain_cli.plan.cost.network import exchange_wait
from megatrain_cli.plan.generation.sampling import sampling_seconds
from megatrain_cli.plan.job import Job

# A step that idles for more of its time than this is limited by what it waits for.
NOTICEABLE_WAIT = 0.1
# With clipping the host updates in two passes, each of which takes about this share of a single one's time.
_PASS_SHARE = 0.8


@dataclass(frozen=True)
class StepTime:
    compute: float
    # The device idle, by cause.
    link_wait: float
    optimizer_wait: float
    link_busy: float  # in the busier direction, hidden or not
    disk_wait: float = 0.0  # for the state that lives there
    disk_traffic: Traffic = field(default_factory=Traffic)
    sampling: float = 0.0
    rank_wait: float = 0.0  # for the exchange of gradients and weights

    @property
    def seconds(self) -> float:
        return self.compute + self.link_wait + self.optimizer_wait + self.disk_wait + self.rank_wait + self.sampling

    @property
    def idle_share(self) -> float:
        return 1 - (self.compute + self.sampling) / self.seconds


def step_time(job: Job, placement: Placement, rates: Rates) -> StepTime:
    """With no rates for the disk, no time is counted for it."""
    passes = math.ceil(job.workload.tokens / placement.pass_tokens)
    work = work_of(job, placement, rates, job.workload.tokens / passes)
    step = _without_disk(job, placement, _over_all_machines(job, placement, rates), work, passes)
    if rates.exchange is not None:
        step = replace(step, rank_wait=exchange_wait(job, placement, rates.exchange, work, passes, step.optimizer_wait))
    sampling = sampling_seconds(job, placement, rates)
    if not placement.moments_on_disk + placement.weights_on_disk:
        return replace(step, sampling=sampling) if sampling else step
    disk = DiskSteps(job, placement, passes)
    depth = len(job.layout.layers)
    forward = depth * work.forward + step.optimizer_wait * job.clipping
    wait = disk.wait(rates.disk, step.seconds, forward, work.ends + depth * work.backward) if rates.disk else 0.0
    return replace(step, disk_wait=wait, disk_traffic=disk.traffic, sampling=sampling)


def _over_all_machines(job: Job, placement: Placement, rates: Rates) -> Rates:
    """Each updates the units that it keeps, and the one with the most sets the pace."""
    if job.topology.machines == 1:
        return rates
    ends = placement.streamed_ends(job.layout)
    shards = machine_shards(job.layout, job.topology.machines)
    shares = [own.sizes(placement.resident_layers, ends)[1] for own in shards]
    gain = sum(shares) / max(shares) if any(shares) else 1
    return replace(
        rates,
        optimizer_gparams_per_second=gain * rates.optimizer_gparams_per_second,
        optimizer_gparams_per_second_link_busy=gain * rates.optimizer_gparams_per_second_link_busy,
    )


def _without_disk(job: Job, placement: Placement, rates: Rates, work: Work, passes: int) -> StepTime:
    layout = job.layout
    tokens = job.workload.tokens / passes
    compute = work.between_steps + passes * (work.ends + len(layout.layers) * (work.forward + work.backward))
    # The balancing loss needs the whole step's routing first.
    compute += (passes - 1) * len(layout.layers) * work.forward * job.balancing
    compute += passes * (len(layout.layers) * work.forward + work.ends / 3) * job.reference_copy
    if rates.link is None:
        # The same cores copy each unit in, twice, copy its gradient out and update it.
        copies = (2 * passes + 1) * layout.size * job.element_bytes / (rates.device_copy_gb_per_s * 1e9)
        updated = layout.trained_size * (2 * _PASS_SHARE if job.clipping else 1)
        return StepTime(compute + copies, 0.0, updated / (rates.optimizer_gparams_per_second * 1e9), 0.0)
    pipeline = _Pipeline(job, placement, rates, work, tokens, passes)
    streamed = max(compute, pipeline.seconds(with_optimizer=False))
    updated = max(streamed, pipeline.seconds(with_optimizer=True))
    return StepTime(compute, streamed - compute, updated - streamed, pipeline.link_busy())


class _Pipeline:
    """A layer takes as long as the slowest of its arithmetic, its upload, its download and its update."""

    def __init__(self, job: Job, placement: Placement, rates: Rates, work: Work, tokens: float, passes: int) -> None:
        assert rates.link is not None
        layout = job.layout
        self._job = job
        self._rates = rates
        self._link = rates.link
        self._work = work
        self._passes = passes
        self._layer = layout.size_before[-1] / len(layout.layers)
        ends = placement.streamed_ends(layout)
        self._embedding, self._head = (unit.size * (unit in ends) for unit in (layout.embedding, layout.head))
        self._ends = sum(unit.size for unit in ends)
        # In parts, nothing hides the embedding's second upload, nor the sum that a tied head leaves for it.
        self._in_parts = (job.element_bytes * self._embedding + 4 * placement.end_sizes(layout).waiting_sum) * bool(
            placement.part_size
        )
        depth = len(layout.layers)
        resident = placement.resident_layers
        # Only this share of what is streamed has a gradient and an update.
        streamed = layout.size - placement.resident_size(layout)
        self._trained = (layout.trained_size - placement.resident_trained_size(layout)) / max(1, streamed)
        self._streamed = depth - resident
        self._starts_streamed = resident == 0
        inputs = placement.inputs_on_host(layout)
        keeping = placement.kept_on_host(layout)
        kept = range(keeping[0], keeping[-1] + 1) if keeping else range(0)
        each_input = input_bytes(job, int(tokens))
        each_kept = tokens * placement.kept_width(layout) * job.element_bytes * len(keeping) / max(1, len(kept))
        # Runs of layers that are alike: how many, the parameters that each streams, and the bytes that each saves.
        self._kinds = [
            (
                stop - start,
                self._layer * (start >= resident),
                each_input * (start in inputs) + each_kept * (start in kept),
            )
            for start, stop in pairwise(sorted({0, depth, resident, inputs.start, inputs.stop, kept.start, kept.stop}))
        ]
        self._saved = sum(count * saved for count, _, saved in self._kinds)

    def seconds(self, with_optimizer: bool) -> float:
        job = self._job
        work = self._work
        e = self._job.element_bytes
        update = self._update if with_optimizer else lambda *_: 0.0
        forward = sum(count * max(work.forward, self._crossing(e * size, saved)) for count, size, saved in self._kinds)
        # Nothing hides the first upload of a walk, nor the last download.
        first_upload = self._crossing(e * self._embedding, 0)
        start = max(work.between_steps, update(self._embedding + self._layer * self._starts_streamed, 0))
        first_forward = start + first_upload + forward
        if job.clipping:
            parameters = self._streamed * self._layer + self._ends
            paced = update(parameters, e * parameters + self._saved)
            first_forward = max(first_forward, paced + self._crossing(e * self._head, 0))
        total = first_forward + (self._passes - 1) * (first_upload + forward) + self._passes * work.ends
        for first, last, count in self._pass_kinds():
            backward = self._backward(first, last, with_optimizer and last and not job.clipping)
            if first and job.clipping:  # the moments follow the weights, and must be ahead of the first downloads
                moments = update(parameters, 2 * e * parameters + self._saved)
                backward = max(backward, paced + moments - first_forward - work.ends)
            total += count * backward
        total += self._passes * self._crossing(self._in_parts, 0)
        return total + self._crossing(0, e * self._embedding * self._trained)

    def _pass_kinds(self) -> list[tuple[bool, bool, int]]:
        """Whether a walk is the step's first, whether it is its last, and how many there are of that kind."""
        if self._passes == 1:
            return [(True, True, 1)]
        return [(True, False, 1), (False, False, self._passes - 2), (False, True, 1)]

    def _backward(self, first: bool, last: bool, updating: bool) -> float:
        e = self._job.element_bytes
        # The sum that one walk leaves to the next goes both ways through a single slot.
        sum_up = 4 * self._trained * (not first)
        sum_down = 4 * self._trained * (not last)
        total = self._crossing(sum_up * self._ends, 0) + self._crossing(0, sum_down * self._ends)
        for count, size, saved in self._kinds:
            up = (e + sum_up) * size + saved
            down = (sum_down or e * self._trained) * size
            in_turn = self._crossing(sum_up * size, 0) + self._crossing(0, sum_down * size)
            total += count * max(self._work.backward, self._crossing(up, down), in_turn)
        if updating:
            parameters = self._streamed * self._layer + self._ends - self._embedding
            total = max(total, self._update(parameters, 2 * e * parameters + self._saved))
        return total

    def _crossing(self, up: float, down: float) -> float:
        both = min(up, down)
        link = self._link
        return (both / link.duplex_gb_per_s + (up - both) / link.h2d_gb_per_s + (down - both) / link.d2h_gb_per_s) / 1e9

    def _update(self, parameters: float, bytes_crossing: float) -> float:
        """The link and the optimizer share the host's memory."""
        alone = self._rates.optimizer_gparams_per_second
        shared = self._rates.optimizer_gparams_per_second_link_busy
        link_seconds = bytes_crossing / (2e9 * self._link.duplex_gb_per_s)
        parameters *= _PASS_SHARE if self._job.clipping else 1
        return self._trained * parameters / (alone * 1e9) + link_seconds * max(0.0, 1 - shared / alone)

    def link_busy(self) -> float:
        e = self._job.element_bytes
        passes = self._passes
        parameters = self._streamed * self._layer + self._ends
        both_ways = passes * self._saved + 4 * (passes - 1) * parameters * self._trained
        uploads = 2 * self._streamed * self._layer + self._ends + self._embedding * (not self._job.layout.tied)
        up = passes * e * uploads + both_ways
        down = e * parameters * self._trained + both_ways
        return max(self._crossing(up, 0), self._crossing(0, down))
