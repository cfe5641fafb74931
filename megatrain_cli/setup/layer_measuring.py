"""Measures one layer of each kind that the planner has no model of, so that the plan need not rest on a guess."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from megatrain_cli.core.buffers import SHORTEST_CUT
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.layer_kind import LayerKind
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.data.packing import whole_row_length
from megatrain_cli.data.steps import short_lengths
from megatrain_cli.errors import MegatrainError, one_line
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.plan.cost.memory import DEVICE_RUNTIME_GROWTH
from megatrain_cli.plan.cost.unmodelled import (
    ADAPTED_EXPERTS,
    expected_cost,
    guessed_kinds,
    leaves_out_experts,
    unmodelled_kinds,
    without_guesses,
)
from megatrain_cli.plan.job import Budgets, Job
from megatrain_cli.plan.measured import Cost, Excess
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.probes.layer import LayerProbe, Measurement, Meter
from megatrain_cli.quantities import counted
from megatrain_cli.runtime import Runtime
from megatrain_cli.setup.run_setup import Setup

_TASK = "Measuring the model"
# A second micro-batch, this many times smaller, tells what a call costs from what a token does.
_SMALLER = 4


def with_layers_measured(
    setup: Setup, job: Job, budgets: Budgets, rates: Rates, compiler: Compiler, report: Report, meter: Meter
) -> Job:
    """The job, with a measurement for each unmodelled kind that allows one. All ranks call it, and get the same."""
    kinds = unmodelled_kinds(job)
    if not kinds:
        return job
    hopeful = without_guesses(job)
    plan = make_plan(hopeful, budgets, rates)
    # The ranks' rates may differ, but whether a job fits does not depend on them.
    if not plan.fits:
        return job
    if in_reach := [part for kind, part in kinds.items() if _is_in_reach(hopeful, plan.placement, kind, part)]:
        parts = " or ".join(dict.fromkeys(in_reach))
        report(Notice(f"The planner has no model of {parts}, so it measures {counted(len(in_reach), 'layer')} first."))
    found = _measure_kinds(setup, hopeful, budgets, plan.placement, rates, compiler, report, meter)
    every_found, compiling = zip(*setup.ranks.main.gather((found, compiler.enabled)), strict=True)
    if job.compiled and not all(compiling):  # it failed on one of these layers, and the others then differ too
        compiler.enabled = False
        return with_layers_measured(setup, replace(job, compiled=False), budgets, rates, compiler, report, meter)
    measured = {}
    for kind in kinds:
        if excesses := [of_a_rank[kind] for of_a_rank in every_found if kind in of_a_rank]:
            measured[kind] = max(excesses, key=lambda excess: excess.at(job.workload.most_tokens).backward_bytes)
    return replace(job, measured=measured)


def warn_of_guesses(job: Job, report: Report) -> None:
    for each in job.with_teacher:
        if kinds := guessed_kinds(each):
            layers = counted(sum(len(each.layout.layers_by_kind[kind]) for kind in kinds), "layer")
            layers += "" if each is job else " of the teacher"
            parts = " or ".join(dict.fromkeys(kinds.values()))
            report(Notice(f"The time and memory of {layers} are a guess: the planner has no model of {parts}."))


def layer_to_measure(job: Job, kind: LayerKind) -> int:
    """The first of the kind that backward comes to, or else the first. Early layers read the least of others."""
    layers = job.layout.layers_by_kind[kind]
    return next((index for index in layers if index in job.layout.backward_layers), layers[0])


def expected_of(job: Job, placement: Placement, rates: Rates, index: int, measurement: Measurement) -> Cost:
    """What the cost model expects of the very examples that were measured."""
    lengths = np.array(measurement.lengths)
    workload = replace(
        job.workload,
        longest_example=min(job.workload.longest_example, placement.micro_batch_tokens),
        example_length=float(np.square(lengths).sum() / lengths.sum()),
        short_lengths=short_lengths(lengths),
        most_tokens=int(lengths.sum()),
    )
    return expected_cost(replace(job, workload=workload), placement, rates, index, int(lengths.sum()))


def _is_in_reach(job: Job, placement: Placement, kind: LayerKind, part: str) -> bool:
    """A measurement leaves out experts that travel in groups, so it is of no use where they are the unmodelled part."""
    is_of_experts = part == ADAPTED_EXPERTS or not job.has_experts_kernel(kind)
    return not (is_of_experts and leaves_out_experts(job.layout, placement, layer_to_measure(job, kind)))


def _measure_kinds(
    setup: Setup,
    job: Job,
    budgets: Budgets,
    placement: Placement,
    rates: Rates,
    compiler: Compiler,
    report: Report,
    meter: Meter,
) -> dict[LayerKind, Excess]:
    """This rank's measurements, of the kinds that `job.measured` lists."""
    device = setup.device
    room: int | None = budgets.device_bytes - budgets.device_bytes_in_use - DEVICE_RUNTIME_GROWTH
    if device.memory is not None and room is not None:
        device.memory.cap(room)
        if budgets.device_bytes > device.memory.bytes_possible():  # `profile` is sizing a larger card than this
            room = None
    whole_row = None if setup.sampling else whole_row_length(setup.data.train.lengths)
    parts = unmodelled_kinds(job)
    found = {}
    with ExitStack() as cleanup:
        runtime = Runtime(device, None, compiler, setup.ranks, lambda _: None, cleanup)
        probe = LayerProbe(setup.streamed_model, setup.source.config, job, runtime, setup.lengths.ravel(), whole_row)
        for done, kind in enumerate(job.measured):
            report(Progress(_TASK, done, len(job.measured), unit="layers"))
            if not _is_in_reach(job, placement, kind, parts[kind]):
                continue
            index = layer_to_measure(job, kind)
            try:
                excess = _excess(partial(probe.measure, index, meter=meter), job, placement, rates, index, room)
                if excess.points:
                    found[kind] = replace(excess, is_of_experts=parts[kind] == ADAPTED_EXPERTS)
            except MegatrainError:
                raise
            except Exception as error:  # the model's own code, on weights and arguments that no run would give it
                report(Notice(f"Layer {index} could not be measured ({one_line(error)}).", warning=True))
    gc.collect()
    device.free_cache()
    if device.is_gpu:  # the peak that a run reports is to be compared with the plan that comes next
        torch.cuda.reset_peak_memory_stats()
    report(Progress(_TASK, len(job.measured), len(job.measured), unit="layers"))
    return found


def _excess(
    measure: Callable[..., Measurement],
    job: Job,
    placement: Placement,
    rates: Rates,
    index: int,
    room: int | None,
) -> Excess:
    """Measures the largest micro-batch that fits, up to the placement's, and then a smaller one.

    The large one comes first, since the compiler and the tuners choose kernels for the first size that they see.
    """
    longest = job.workload.longest_example
    least = min(longest, SHORTEST_CUT) if job.chunks_sequences else longest
    points: list[tuple[float, Cost]] = []
    too_large = None
    frugal = False
    size = placement.micro_batch_tokens
    while len(points) < 2:
        sized = replace(placement, micro_batch_tokens=size)
        measurement = _if_it_fits(partial(measure, sized, frugal=frugal))
        if measurement is not None:
            points.insert(0, (size, _beyond(measurement, expected_of(job, sized, rates, index, measurement), size)))
            smaller = max(size // _SMALLER, 2 * least)  # one row alone would be compiled apart
        elif not frugal:  # perhaps only the other micro-batches lacked room, and a plan can do without those
            frugal = True
            continue
        else:
            too_large = sized
            smaller = max(size // 2, least)
        if smaller >= size:
            break
        size = smaller
    if too_large is not None and room is not None and (not points or too_large.micro_batch_tokens > points[-1][0]):
        points.append(_ruled_out(Excess(tuple(points)), job, too_large, rates, index, room))
    return Excess(tuple(points))


def _if_it_fits(measure: Callable[[], Measurement]) -> Measurement | None:
    with suppress(torch.OutOfMemoryError):
        return measure()
    gc.collect()  # the failure's frames hold its tensors
    return None


def _beyond(measurement: Measurement, expected: Cost, size: int) -> Cost:
    """The excess of a measurement, with its seconds for one micro-batch of this size."""
    excess = Cost(*(found - foreseen for found, foreseen in zip(measurement.cost, expected, strict=True)))
    share = size / sum(measurement.lengths)
    return excess._replace(
        forward_seconds=share * excess.forward_seconds, backward_seconds=share * excess.backward_seconds
    )


def _ruled_out(
    smaller: Excess, job: Job, placement: Placement, rates: Rates, index: int, room: int
) -> tuple[float, Cost]:
    """The point for a micro-batch that ran out of memory. It takes more than the room, so no plan will have it."""
    size = placement.micro_batch_tokens
    least = room - expected_cost(job, placement, rates, index, size).backward_bytes
    if not leaves_out_experts(job.layout, placement, index):
        least -= FP32_BYTES * job.layout.kinds[index].trained_size  # the plan counts the sum beside this
    return size, smaller.at(size)._replace(backward_bytes=max(least, smaller.at(size).backward_bytes))
