"""How long the average step takes under a placement. docs/guides/memory.md gives its accuracy."""

import math
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.expert_groups import unlike_parts
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import DiskRates, ExchangeRates, Rates
from megatrain_cli.core.vocabulary_shards import end_sizes
from megatrain_cli.plan.cost.compute import Work, work_of
from megatrain_cli.plan.cost.expert_groups import link_delays
from megatrain_cli.plan.cost.host_tables import row_seconds
from megatrain_cli.plan.cost.memory import bytes_in_files, totals_of
from megatrain_cli.plan.generation.sampling import sampling_seconds
from megatrain_cli.plan.job import Job

# A step that idles for more of its time than this is limited by what it waits for.
NOTICEABLE_WAIT = 0.1
# With clipping the host updates the weights and then the moments. By the rule, each pass takes about this share of a
# single one's time. Compact state's are bound by arithmetic, less of which is done twice.
_PASS_SHARES = {"adamw": 0.8, "compact": 0.65}


@dataclass(frozen=True)
class Traffic:
    """Bytes to and from the disk."""

    read: float = 0.0
    written: float = 0.0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.read + other.read, self.written + other.written)

    def seconds(self, rates: DiskRates) -> float:
        return (self.read / rates.read_gb_per_s + self.written / rates.write_gb_per_s) / 1e9


@dataclass(frozen=True)
class StepTime:
    """The seconds of the average step."""

    compute: float
    # The device idle, by cause.
    link_wait: float
    optimizer_wait: float
    link_busy: float  # in the busier direction, hidden or not
    disk_wait: float = 0.0  # for the state that lives there, and for the source's files
    disk_traffic: Traffic = field(default_factory=Traffic)
    sampling: float = 0.0
    forward: float = 0.0  # no part of the step: what its tokens would take by forward passes alone
    rank_wait: float = 0.0  # for the exchange of gradients and weights

    @property
    def seconds(self) -> float:
        return self.compute + self.link_wait + self.optimizer_wait + self.disk_wait + self.rank_wait + self.sampling

    @property
    def idle_share(self) -> float:
        return 1 - (self.compute + self.sampling) / self.seconds


def step_time(job: Job, placement: Placement, rates: Rates) -> StepTime:
    """Predicts the average step. With no rates for the disk, no time is counted for it."""
    passes = math.ceil(job.workload.tokens / placement.pass_tokens)
    work = work_of(job, placement, rates, job.workload.tokens / passes)
    step = _without_disk(job, placement, _over_all_machines(job, placement, rates), work, passes)
    if rates.exchange is not None:
        wait = _exchange_wait(job, placement, rates.exchange, work, passes, step.optimizer_wait)
        step = replace(step, rank_wait=wait)
    if job.layout.host_tables:
        step = _with_host_tables(job, placement, rates, passes, step)
    if placement.uses_disk:
        step = _with_disk(job, placement, rates.disk, work, passes, step)
    if placement.frozen_in_files:
        step = _with_files(job, placement, rates.files_gb_per_s, work, passes, step)
    if job.teacher is not None:
        step = _with_teacher(job, placement, rates, passes, step)
    if job.sampling is not None:
        step = _with_sampling(job, placement, rates, step)
    return step


def _pass_share(job: Job) -> float:
    return _PASS_SHARES[job.state_format.matrices.rule] if job.clipping else 1


def _with_sampling(job: Job, placement: Placement, rates: Rates, step: StepTime) -> StepTime:
    """The step with its share of a round. The first token needs all the new weights, so nothing hides their update."""
    steps = job.workload.round_steps
    wait = step.optimizer_wait
    if job.clipping and rates.link is not None:
        on_host = (job.layout.trained_size - placement.resident_trained_size(job.layout)) / job.topology.machines
        wait += max(0.0, _pass_share(job) * on_host / (rates.optimizer_gparams_per_second * 1e9) - wait) / steps
    return replace(step, optimizer_wait=wait, sampling=sampling_seconds(job, placement, rates) / steps)


def _with_teacher(job: Job, placement: Placement, rates: Rates, passes: int, step: StepTime) -> StepTime:
    """The step with the teacher's passes. With clipping, the host updates the student during the first of them."""
    teaching = _teaching(job.teacher_job, job.teacher_placement(placement), rates, passes)
    hidden = teaching.seconds / passes if job.clipping and rates.link is not None else 0.0
    return replace(
        step,
        compute=step.compute + teaching.compute,
        link_wait=step.link_wait + teaching.link_wait,
        optimizer_wait=max(0.0, step.optimizer_wait - hidden),
        link_busy=step.link_busy + teaching.link_busy,
        disk_wait=step.disk_wait + teaching.disk_wait,
        disk_traffic=step.disk_traffic + teaching.disk_traffic,
        forward=step.forward + teaching.seconds,
    )


@lru_cache(64)  # many of the student's placements share it
def _teaching(teacher: Job, placement: Placement, rates: Rates, passes: int) -> StepTime:
    """The teacher's own part of a step."""
    layout = teacher.layout
    work = work_of(teacher, placement, rates, teacher.workload.tokens / passes)
    if placement.part_size:  # the logits are made again
        work = replace(work, forward_ends=2 * work.forward_ends)
    compute = passes * (len(layout.layers) * work.forward + work.forward_ends)
    uploaded = passes * teacher.element_bytes * teacher.streamed_size(placement) / 1e9
    rows = row_seconds(teacher, rates, passes).link
    if rates.link is None:  # the same cores copy each unit in
        step = StepTime(compute + uploaded / rates.device_copy_gb_per_s + rows, 0.0, 0.0, 0.0)
    else:
        wait = max(0.0, _Pipeline(teacher, placement, rates, work, passes).forward_alone() - compute)
        step = StepTime(compute, wait + rows, 0.0, uploaded / rates.link.h2d_gb_per_s)
    if placement.weights_on_disk:  # each pass reads them, as it would from files
        from_disk = replace(placement, frozen_in_files=placement.weights_on_disk)
        return _with_files(teacher, from_disk, rates.disk.read_gb_per_s if rates.disk else None, work, passes, step)
    return _with_files(teacher, placement, rates.files_gb_per_s, work, passes, step)


def _with_host_tables(job: Job, placement: Placement, rates: Rates, passes: int, step: StepTime) -> StepTime:
    """The step with the journeys of those tables' rows, and their update, which comes before the first layer."""
    layout = job.layout
    rows = row_seconds(job, rates, passes)
    if rates.link is None:  # the update is counted already
        return replace(step, compute=step.compute + rows.link, rank_wait=step.rank_wait + rows.ranks)
    pace = _pass_share(job) / (rates.optimizer_gparams_per_second * 1e9)
    wait = pace * (layout.trained_size - layout.device_trained_size)
    if job.clipping:  # the moments are written behind the step, if it is long enough
        on_host = (layout.trained_size - placement.resident_trained_size(layout)) / job.topology.machines
        wait = max(wait, 2 * pace * on_host - step.seconds)
    return replace(
        step,
        link_wait=step.link_wait + rows.link,
        optimizer_wait=step.optimizer_wait + wait,
        rank_wait=step.rank_wait + rows.ranks,
    )


def _over_all_machines(job: Job, placement: Placement, rates: Rates) -> Rates:
    """The rates of all machines' optimizers together. The one that owns the most sets the pace."""
    if job.topology.machines == 1:
        return rates
    machines = totals_of(job, placement, placement.coldest_units(job.layout), job.topology.machines)
    shares = [totals.updated_size for totals in machines]
    gain = sum(shares) / max(shares) if any(shares) else 1
    return replace(
        rates,
        optimizer_gparams_per_second=gain * rates.optimizer_gparams_per_second,
        optimizer_gparams_per_second_link_busy=gain * rates.optimizer_gparams_per_second_link_busy,
    )


def _without_disk(job: Job, placement: Placement, rates: Rates, work: Work, passes: int) -> StepTime:
    layout = job.layout
    compute = work.between_steps + passes * (work.ends + len(layout.layers) * (work.forward + work.backward))
    if job.balancing:  # its loss needs the whole step's routing first
        compute += (passes - 1) * len(layout.layers) * work.forward
    forward = passes * (len(layout.layers) * work.forward + work.forward_ends)
    compute += job.scoring_passes * forward
    if rates.link is None:
        # The same cores copy each unit in, twice, copy its gradient out and update it.
        size = job.link_size_before[-1] + sum(map(job.link_size, layout.ends))
        copies = (2 * passes + 1) * size * job.element_bytes / (rates.device_copy_gb_per_s * 1e9)
        updated = layout.trained_size * (2 * _pass_share(job) if job.clipping else 1)
        optimizer_wait = updated / (rates.optimizer_gparams_per_second * 1e9)
        return StepTime(compute + copies, 0.0, optimizer_wait, 0.0, forward=forward)
    pipeline = _Pipeline(job, placement, rates, work, passes)
    streamed = max(compute, pipeline.seconds(with_optimizer=False))
    updated = max(streamed, pipeline.seconds(with_optimizer=True))
    forward = pipeline.forward_alone()
    return StepTime(compute, streamed - compute, updated - streamed, pipeline.link_busy(), forward=forward)


class _Run(NamedTuple):
    """Consecutive layers that are placed alike. All but their number is of the average one."""

    layers: int
    is_reached: bool  # by the backward
    streamed: float  # the size on the link
    saved: float  # bytes that go to the host, and come back for the backward
    forward: float
    backward: float


def _uploaded_size(job: Job, placement: Placement, start: int, stop: int) -> int:
    """The values that a forward pass uploads for these layers, which are all resident or all past those."""
    layout = job.layout
    resident = placement.resident_layers
    if start < resident:
        return 0
    if not layout.repeated:
        return job.link_size_of_layers(placement, start, stop)
    firsts = (layout.calls_of[unit][0] for unit in layout.layers[start:stop])
    return sum(job.link_size_of_layers(placement, first, first + 1) for first in firsts if first >= resident)


class _Pipeline:
    """A layer takes as long as the slowest of its arithmetic, its upload, its download and its update.

    Layers of unequal size count as their average, since the three slots let a large one travel while others compute.
    """

    def __init__(self, job: Job, placement: Placement, rates: Rates, work: Work, passes: int) -> None:
        assert rates.link is not None
        layout = job.layout
        self._job = job
        self._value_bytes = job.element_bytes
        self._rates = rates
        self._link = rates.link
        self._work = work
        self._passes = passes
        ends = placement.streamed_ends(layout)
        self._embedding = job.link_size(layout.embedding) if layout.embedding in ends else 0
        self._head = job.link_size(layout.head) if layout.head in ends else 0
        self._ends = sum(map(job.link_size, ends))
        # In shards, nothing hides the embedding's second upload, nor the sum that a tied head leaves for it.
        waiting_sum = FP32_BYTES * end_sizes(layout, placement.part_size).waiting_sum
        self._embedding_again = self._embedding if layout.embedding_trains else 0
        self._in_shards = job.element_bytes * self._embedding_again + waiting_sum if placement.part_size else 0
        depth = len(layout.layers)
        resident = placement.resident_layers
        # Only this share of what is streamed has a gradient and an update.
        streamed = job.streamed_size(placement)
        self._trained = (layout.device_trained_size - placement.resident_trained_size(layout)) / max(1, streamed)
        self._parameters = streamed
        self._in_groups = placement.experts_in_group > 0
        first_layer, *_ = unlike_parts(layout, layout.layers[0], placement.experts_in_group)
        self._first_layer = 0 if resident else job.link_size(first_layer)
        self._last_layer = job.link_size(layout.layers[-1]) if resident < depth else 0
        self._last_forward, _ = work.mean_of(depth - 1, depth)
        inputs = placement.inputs_on_host(layout)
        keeping = placement.kept_on_host(layout)
        kept = range(keeping[0], keeping[-1] + 1) if keeping else range(0)
        tokens = job.workload.tokens / passes
        self._delays = link_delays(job, rates, tokens, placement.micro_batch_tokens, placement.experts_in_group)
        each_input = job.input_bytes(int(tokens))
        each_kept = tokens * placement.kept_width(layout) * job.element_bytes * len(keeping) / max(1, len(kept))
        self._runs = [
            _Run(
                stop - start,
                start in layout.backward_layers,
                _uploaded_size(job, placement, start, stop) / (stop - start),
                (each_input if start in inputs else 0) + (each_kept if start in kept else 0),
                *work.mean_of(start, stop),
            )
            for start, stop in pairwise(sorted({0, depth, resident, inputs.start, inputs.stop, kept.start, kept.stop}))
        ]
        # Of the layers' uploads, what is of a unit that has come before. Its sum then waits between the calls.
        uploaded = _uploaded_size(job, placement, resident, depth)
        self._again = uploaded - job.link_size_of_layers(placement, resident, depth)
        self._share_again = self._again / max(1, uploaded)
        self._saved = sum(run.layers * run.saved for run in self._runs)

    def seconds(self, with_optimizer: bool) -> float:
        work = self._work
        update = self._update if with_optimizer else lambda *_: 0.0
        forward = sum(
            run.layers
            * max(run.forward, self._crossing(self._value_bytes * run.streamed, run.saved) + self._delays.forward)
            for run in self._runs
        )
        # Nothing hides the first upload of a pass, nor the last download.
        first_upload = self._crossing(self._value_bytes * self._embedding, 0)
        start = max(work.between_steps, update(self._embedding + self._first_layer, 0))
        first_forward = start + first_upload + forward
        if self._job.clipping:
            paced = update(self._parameters, self._value_bytes * self._parameters + self._saved)
            first_forward = max(first_forward, paced + self._crossing(self._value_bytes * self._head, 0))
            if self._job.layout.has_experts and not self._in_groups:
                # The last layer still has to travel and compute after its update. A dense one is too quick to count.
                updated = paced - update(0 if self._job.layout.tied else self._head, 0)
                last = self._crossing(self._value_bytes * self._last_layer, 0) + self._last_forward
                first_forward = max(first_forward, updated + last)
        total = first_forward + (self._passes - 1) * (first_upload + forward) + self._passes * work.ends
        # Whether a pass is the step's first, whether it is its last, and how many there are of that kind.
        several = [(True, False, 1), (False, False, self._passes - 2), (False, True, 1)]
        for first, last, count in several if self._passes > 1 else [(True, True, 1)]:
            backward = self._backward(first, last, with_optimizer and last and not self._job.clipping)
            if first and self._job.clipping:  # the moments follow the weights, and must be ahead of the first downloads
                moments = update(self._parameters, 2 * self._value_bytes * self._parameters + self._saved)
                backward = max(backward, paced + moments - first_forward - work.ends)
            total += count * backward
        total += self._passes * self._crossing(self._in_shards, 0)
        if self._job.scoring_passes:
            total += self._job.scoring_passes * self.forward_alone()
        return total + self._crossing(0, self._value_bytes * self._embedding_again * self._trained)

    def forward_alone(self) -> float:
        """The seconds of the step's tokens in passes that save nothing, as an evaluation's or the reference's do."""
        layers = sum(
            run.layers * max(run.forward, self._crossing(self._value_bytes * run.streamed, 0) + self._delays.forward)
            for run in self._runs
        )
        ends = self._crossing(self._value_bytes * self._embedding, 0) + self._work.forward_ends
        return self._passes * (ends + layers)

    def _backward(self, first: bool, last: bool, updating: bool) -> float:
        # The sum that one pass leaves to the next goes both ways through a single slot.
        sum_up = 0 if first else FP32_BYTES * self._trained
        sum_down = 0 if last else FP32_BYTES * self._trained
        total = self._crossing(sum_up * self._ends, 0) + self._crossing(0, sum_down * self._ends)
        between_calls = FP32_BYTES * self._trained * self._share_again
        sum_up = max(sum_up, between_calls)
        sum_down = max(sum_down, between_calls)
        gradient = self._value_bytes * self._trained * (1 - self._share_again) if last else 0
        for count, is_reached, size, saved, _, backward in self._runs:
            if not is_reached:
                continue
            up = (self._value_bytes + sum_up) * size + saved
            down = (sum_down + gradient) * size
            in_turn = self._crossing(sum_up * size, 0) + self._crossing(0, sum_down * size)
            total += count * max(backward, max(self._crossing(up, down), in_turn) + self._delays.backward)
        if updating:
            parameters = self._parameters - self._embedding
            total = max(total, self._update(parameters, 2 * self._value_bytes * parameters + self._saved))
        return total

    def _crossing(self, up: float, down: float) -> float:
        both = min(up, down)
        link = self._link
        return (both / link.duplex_gb_per_s + (up - both) / link.h2d_gb_per_s + (down - both) / link.d2h_gb_per_s) / 1e9

    def _update(self, parameters: float, bytes_crossing: float) -> float:
        """The seconds of an update, while these bytes cross the link and compete for the host's memory."""
        alone = self._rates.optimizer_gparams_per_second
        shared = self._rates.optimizer_gparams_per_second_link_busy
        link_seconds = bytes_crossing / (2e9 * self._link.duplex_gb_per_s)
        parameters *= _pass_share(self._job)
        return self._trained * parameters / (alone * 1e9) + link_seconds * max(0.0, 1 - shared / alone)

    def link_busy(self) -> float:
        passes = self._passes
        both_ways = passes * self._saved + FP32_BYTES * (passes - 1) * self._parameters * self._trained
        both_ways += passes * FP32_BYTES * self._again * self._trained
        forward = self._parameters + self._again
        backward = sum(run.layers * run.streamed for run in self._runs if run.is_reached)
        uploads = forward + backward + (0 if self._job.layout.tied else self._embedding_again)
        if self._in_groups and not self._job.adds_experts:
            uploads += backward
        up = passes * self._value_bytes * (uploads + self._job.scoring_passes * forward) + both_ways
        down = self._value_bytes * self._parameters * self._trained + both_ways
        return max(self._crossing(up, 0), self._crossing(0, down))


def _with_disk(
    job: Job, placement: Placement, rates: DiskRates | None, work: Work, passes: int, step: StepTime
) -> StepTime:
    """The step with its traffic to and from the average machine's disk, and its wait for that."""
    machines = job.topology.machines
    coldest = placement.coldest_units(job.layout)
    (with_weights,) = totals_of(job, placement, coldest[: placement.weights_on_disk], machines=1)
    (with_moments,) = totals_of(job, placement, coldest[: placement.moments_on_disk], machines=1)
    updated = with_weights.updated_size // machines
    weights = job.state_format.matrices.weight_bytes(updated, job.element_bytes)
    moments = with_moments.moments // machines
    gradients = job.element_bytes * updated if job.clipping else 0
    sums = FP32_BYTES * updated * (passes - 1)
    # Each rank reads the weights for itself, and those from other machines are written first.
    frozen = with_weights.frozen - bytes_in_files(job, placement, slice(placement.weights_on_disk))
    uploads = (job.element_bytes * with_weights.front_size + frozen) * job.topology.per_machine
    received = job.element_bytes * updated * (machines - 1)

    # By the part of the step that it falls in. The first uploads follow the update.
    update = Traffic(moments + gradients + weights, weights) + Traffic(uploads + received, received)
    second_pass = Traffic()
    if placement.rereads_moments:
        second_pass = Traffic(moments + gradients, moments)
    else:
        update += Traffic(written=moments)
    transfers = Traffic((2 * passes - 1) * uploads + sums, gradients + sums)

    wait = 0.0
    if rates is not None:
        # Of the step's first pass.
        forward = len(job.layout.layers) * work.forward + (step.optimizer_wait if job.clipping else 0)
        backward = work.ends + len(job.layout.layers) * work.backward
        # A transfer runs one unit ahead, so only the arithmetic of the units on disk hides it.
        wait += max(0.0, transfers.seconds(rates) - (step.seconds - forward) * (with_weights.size / job.layout.size))
        # With clipping, the disk works from the step's start towards its last units. Without, it paces their backward.
        moments_share = with_moments.updated_size / machines / job.layout.trained_size
        wait += max(0.0, update.seconds(rates) - (forward if job.clipping else backward * moments_share))
        wait += max(0.0, second_pass.seconds(rates) - max(0.0, backward - transfers.seconds(rates) / passes))
    return replace(step, disk_wait=wait, disk_traffic=update + second_pass + transfers)


def _with_files(
    job: Job, placement: Placement, gb_per_s: float | None, work: Work, passes: int, step: StepTime
) -> StepTime:
    """The step with its reads of the source's files, which each rank makes for itself, and its wait for those.

    A read runs one unit ahead, so only the arithmetic of the layers that are in the files hides it.
    """
    layout = job.layout
    units = set(placement.units_in_files(layout))
    calls = [index for index, layer in enumerate(layout.layers) if layer in units]
    returning = [index for index in calls if index in layout.backward_layers]
    # A tied unit comes twice. A table on the host is counted whole, since rows that lie near each other are read too.
    others = sum(
        job.frozen_bytes(unit) for unit in (layout.embedding, *layout.host_units, layout.head) if unit in units
    )
    forward = others + sum(job.frozen_bytes(layout.layers[index]) for index in calls)
    backward = sum(job.frozen_bytes(layout.layers[index]) for index in returning)
    if placement.experts_in_group and not job.adds_experts:
        backward *= 2
    forwards = passes * (1 + job.scoring_passes) + (passes - 1 if job.balancing else 0)
    ranks = job.topology.per_machine
    pace = ranks * _pace(gb_per_s)
    wait = forwards * max(0.0, pace * forward - len(calls) * work.forward)
    wait += passes * max(0.0, pace * backward - len(returning) * work.backward)
    traffic = Traffic(read=ranks * (forwards * forward + passes * backward))
    return replace(step, disk_wait=step.disk_wait + wait, disk_traffic=step.disk_traffic + traffic)


def _exchange_wait(
    job: Job, placement: Placement, rates: ExchangeRates, work: Work, passes: int, update: float
) -> float:
    """Seconds a step, which no run on several GPUs has checked. `update` is the wait for the optimizer."""
    layout = job.layout
    # Seconds for one parameter.
    within_a_machine = (1 - 1 / job.topology.per_machine) * _pace(rates.gpu_link_gb_per_s)
    summing = FP32_BYTES * (within_a_machine + _pace(rates.network_gb_per_s))
    sending = job.element_bytes * job.topology.broadcast_rounds * _pace(rates.weights_gb_per_s)

    # A sum that every GPU needs goes out and comes back.
    depth = len(layout.layers)
    resident = depth if placement.resident_adapters else placement.resident_layers
    streamed = placement.streamed_ends(layout)
    layer = summing * layout.trained_size_before[-1] / depth
    ends = summing * sum(unit.trained_size * (1 if unit in streamed else 2) for unit in layout.ends)
    # The next layer's backward hides a layer's. Nothing hides the last one's, or those of the ends.
    beyond = resident * max(0.0, 2 * layer - work.backward) + (depth - resident) * max(0.0, layer - work.backward)
    wait = passes * (ends + beyond + min(work.backward, layer * (2 if resident else 1)))

    first = sending * layout.embedding.trained_size if layout.embedding in streamed else 0
    rest = sending * (layout.trained_size - placement.resident_trained_size(layout)) - first
    # The update hides as much of the weights' journey. Without clipping, they set out during the backward pass.
    return wait + first + max(0.0, rest - update - depth * (work.forward if job.clipping else work.backward))


def _pace(gb_per_s: float | None) -> float:
    return 1e-9 / gb_per_s if gb_per_s else 0.0
