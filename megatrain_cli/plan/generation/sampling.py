"""Sampling within a training run, in the memory that the passes leave idle meanwhile."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from megatrain_cli.core.buffers import LAYER_SLOTS
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.memory import bytes_in_files
from megatrain_cli.plan.generation.batches import UNLIMITED_BYTES, DecodeBatch, least_device_bytes, plan_decode_batches
from megatrain_cli.plan.generation.holding import Holding, Traffic, hold_layers, taking_turns
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.job import Decoder, Job

_ROOMS_TRIED = 6
# Other steps have other prompts, and a few sequences left over would cost a whole further wave.
_HEADROOM = 1.25


@dataclass(frozen=True)
class RoundPlan:
    """How one round of prompts shares the placement's `sampling_bytes` with the weights."""

    batches: list[DecodeBatch]
    holding: Holding
    traffic: Traffic


def plan_round(job: Decoder, lengths: Sequence[int], placement: Placement) -> RoundPlan:
    # The planner asks about thousands of placements, which differ only in what does not matter here.
    what_matters = Placement(
        0,
        resident_layers=placement.resident_layers,
        resident_embedding=placement.resident_embedding,
        resident_head=placement.resident_head,
        part_size=placement.part_size,
        experts_in_group=placement.experts_in_group,
        sampling_bytes=placement.sampling_bytes,
        sampling_host_bytes=placement.sampling_host_bytes,
    )
    return _plan_round(job, tuple(lengths), what_matters)


@lru_cache(256)
def _plan_round(job: Decoder, lengths: tuple[int, ...], placement: Placement) -> RoundPlan:
    """The training's slots hold weights too: a unit that is left alone in one crosses the link only once."""
    layout = job.layout
    bytes_of = job.weight_bytes
    layers = layout.layers_first_called_from[placement.resident_layers]
    in_groups = [layer for layer in layers if placement.experts_in_group and layer in layout.expert_blocks]
    ends = sorted(placement.streamed_ends(layout), key=lambda end: bytes_of([end]))
    needing_room = ends if placement.part_size else ends[:-1]
    in_slots = [] if in_groups else sorted(layers, key=lambda layer: bytes_of([layer]))[:LAYER_SLOTS]
    competing = bytes_of([*needing_room, *layers]) - bytes_of(in_slots)
    batches = plan_decode_batches(job, lengths, placement.sampling_bytes, placement.sampling_host_bytes, competing)

    room = placement.sampling_bytes - max(batch.device_bytes for batch in batches)
    held_ends = []
    for end in needing_room:
        if bytes_of([end]) <= room:
            held_ends.append(end)
            room -= bytes_of([end])
    whole, less_experts = hold_layers(job, layers, room, placement.experts_in_group)

    streamed = taking_turns([layer for layer in layers if layer not in (*whole, *less_experts)], LAYER_SLOTS)
    if held_ends != needing_room:
        streamed += [end for end in ends if end not in held_ends]
    traffic = Traffic(job, placement.experts_in_group, streamed, {layer: layer not in whole for layer in in_groups})
    return RoundPlan(batches, Holding([*held_ends, *whole], less_experts), traffic)


def _batches_of(job: Job, placement: Placement) -> list[DecodeBatch]:
    assert job.sampling is not None
    return plan_round(job.sampling, job.workload.prompts, placement).batches


def most_sampling_bytes(job: Job, resident: Collection[Unit] = ()) -> int:
    """The device memory that sampling could use: for the largest batch, and the weights that are not there."""
    assert job.sampling is not None
    batches = _batches_of(job, Placement(0, sampling_bytes=UNLIMITED_BYTES))
    largest = max(batch.device_bytes for batch in batches)
    weights = job.sampling.weight_bytes([unit for unit in job.layout.device_units if unit not in resident])
    return int(_HEADROOM * largest) + _least_bytes(job) + weights


def _least_bytes(job: Job) -> int:
    assert job.sampling is not None
    return least_device_bytes(job.sampling, job.workload.longest_example - job.sampling.max_new_tokens)


def sampling_rooms(job: Job, device_bytes: int) -> list[int]:
    """Device memory to leave for sampling: from all that it could use, down to what one sequence takes."""
    least = _least_bytes(job)
    most = max(least, min(most_sampling_bytes(job), device_bytes))
    return list(dict.fromkeys(least + (most - least) * step // _ROOMS_TRIED for step in range(_ROOMS_TRIED, -1, -1)))


def with_cache_on_host(job: Job, placement: Placement, spare_ram: int) -> Placement:
    decode_batches = _batches_of(job, replace(placement, sampling_host_bytes=spare_ram))
    if isinstance(decode_batches[0], PagedBatch):
        return replace(placement, sampling_host_bytes=0)
    largest = max(decode_batch.host_bytes + decode_batch.device_bytes for decode_batch in decode_batches)
    wanted = int(_HEADROOM * largest) - placement.sampling_bytes
    return replace(placement, sampling_host_bytes=max(0, min(spare_ram, wanted)))


def sampling_seconds(job: Job, placement: Placement, rates: Rates) -> float:
    """An estimate for a round, if every sequence runs to its end."""
    assert job.sampling is not None
    plan = plan_round(job.sampling, job.workload.prompts, placement)
    prompt = max(1.0, job.workload.example_length - job.sampling.max_new_tokens)
    seconds = sum(plan.traffic.seconds(batch, prompt, rates) for batch in plan.batches)
    if rates.link is not None:  # the weights that then stay have to come first
        seconds += job.sampling.weight_bytes(plan.holding.whole) / (rates.link.h2d_gb_per_s * 1e9)
    if placement.frozen_in_files and rates.files_gb_per_s is not None:
        share_in_files = bytes_in_files(job, placement) / (job.element_bytes * job.streamed_size(placement))
        read = job.topology.per_machine * share_in_files * sum(map(plan.traffic.bytes_in_all, plan.batches))
        seconds += read / (rates.files_gb_per_s * 1e9)
    return seconds
