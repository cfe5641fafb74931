"""Where a model's weights live while it generates, alone or within a training step."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from megatrain_cli.core.buffers import LAYER_SLOTS, Buffer
from megatrain_cli.core.expert_groups import group_choices, group_experts, unlike_parts
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.shards import Shards
from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.plan.buffer_list import decode_buffers, weight_slots
from megatrain_cli.plan.cost.memory import BYTES_MAPPED, DEVICE_RUNTIME_GROWTH, bytes_in_files, library_bytes
from megatrain_cli.plan.generation.batches import (
    DecodeBatch,
    least_device_bytes,
    plan_decode_batches,
    seconds_to_generate,
)
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.job import Budgets, Decoder, Job
from megatrain_cli.quantities import MIB, counted, format_bytes

USE_SHORTER = "Or use shorter prompts, or a lower --max-new-tokens."
_USED_SHARE = 0.97
_LOADING_BYTES = 512 * MIB
_SMALLEST_GROUP = 256
_ROOMS_TRIED = 6
_ANYTHING = 2**62
# Other steps pad their prompts otherwise, and a few sequences left over would cost a whole further batch.
_HEADROOM = 1.25


@dataclass(frozen=True)
class GenerationPlan:
    """The batches of prompts, and where the weights live. Those in no list are streamed from RAM."""

    decoder: Decoder
    decode_batches: list[DecodeBatch]
    resident: list[Unit]
    on_disk: list[Unit]
    runtime_bytes: int  # on the GPU, outside torch's allocator
    experts_in_group: int = 0  # if the layers' experts come in groups, as `groups_of` says
    in_files: Sequence[Unit] = ()  # whose frozen matrices stay in the source's files. The rest of them is in RAM

    def groups_of(self, unit: Unit) -> Shards | None:
        """A resident layer has them only if it must be decoded, which then takes room for just one group."""
        job = self.decoder
        is_whole = unit in self.resident and not job.frozen.decoded_size(unit, job.element_bytes)
        return None if is_whole else group_experts(job.layout, unit, self.experts_in_group)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The slots through which the units that are not resident pass, and the buffers for decoding."""
        job = self.decoder
        return *_slots(job, self.resident, self.experts_in_group), *_decode_buffers(job, self.experts_in_group)


def _slots(job: Decoder, resident: Sequence[Unit], experts_in_group: int) -> tuple[Buffer, ...]:
    layout = job.layout
    layers = min(LAYER_SLOTS, sum(layer not in resident for layer in layout.layers))
    ends = tuple(end for end in layout.ends if end not in resident)
    return weight_slots(layout, job.element_bytes, layers, ends, 0, job.state_format, experts_in_group)


def _decode_buffers(job: Decoder, experts_in_group: int) -> tuple[Buffer, ...]:
    return decode_buffers(job.layout, job.element_bytes, job.frozen, 0, experts_in_group)


def units_within(job: Decoder, candidates: Sequence[Unit], room: int) -> list[Unit]:
    """Chooses what to hold: the ends, and then layers evenly spaced, so that the link is busy while these compute."""
    chosen = []
    for unit in reversed(job.layout.ends):
        if unit in candidates and job.weight_bytes([unit]) <= room:
            chosen.append(unit)
            room -= job.weight_bytes([unit])
    layers = [unit for unit in candidates if unit not in job.layout.ends]
    largest = max((job.weight_bytes([unit]) for unit in layers), default=1)
    count = len(layers) if job.weight_bytes(layers) <= room else max(0, room) // largest
    return chosen + [layers[number * len(layers) // count] for number in range(count)]


def plan_generation(job: Decoder, lengths: Sequence[int], budgets: Budgets) -> GenerationPlan:
    """What memory has no room for stays in the source's files, or where those cannot serve, goes to the disk."""
    in_memory = replace(budgets, disk_bytes=0)
    if (plan := _with_floats_converted(job, lengths, in_memory)) is not None:
        return plan
    if not job.frozen.has_files:
        return _plan_all_units(job, lengths, budgets)
    with suppress(DoesNotFitError):
        return _plan_all_units(job, lengths, in_memory)
    units = job.layout.units
    not_frozen = job.weight_bytes(units) - sum(job.frozen.byte_count(unit, job.element_bytes) for unit in units)
    with_files = replace(budgets, host_bytes_in_use=budgets.host_bytes_in_use + not_frozen, disk_bytes=_ANYTHING)
    plan = _plan_all_units(job, lengths, with_files)
    return replace(plan, on_disk=[], in_files=plan.on_disk)


def _with_floats_converted(job: Decoder, lengths: Sequence[int], budgets: Budgets) -> GenerationPlan | None:
    """Where the device has room for all of them so, floats are converted as they are loaded, not for each token."""
    plain = replace(job, frozen=job.frozen.in_plain_floats(job.element_bytes))
    units = job.layout.device_units
    if plain.frozen.stored == job.frozen.stored or plain.weight_bytes(units) > budgets.device_bytes:
        return None
    try:
        plan = _plan_all_units(plain, lengths, budgets)
    except DoesNotFitError:
        return None
    return plan if len(plan.resident) == len(units) else None


def _plan_all_units(job: Decoder, lengths: Sequence[int], budgets: Budgets) -> GenerationPlan:
    """The tables on the host stay in RAM if all fits. Otherwise they go to disk first, since few rows are read."""
    tables = job.layout.host_units
    if not tables:
        return _plan_device_units(job, lengths, budgets)
    size = job.weight_bytes(tables)
    beside_tables = replace(budgets, host_bytes_in_use=budgets.host_bytes_in_use + size)
    if size > budgets.disk_bytes:
        if size > budgets.host_bytes - budgets.host_bytes_in_use:
            raise DoesNotFitError(
                f"The model's lookup tables alone take {format_bytes(size)}, and RAM has no room for them. Raise "
                "resources.host_memory, on a machine that has it, or give a resources.disk_dir with that much room."
            )
        return _plan_device_units(job, lengths, beside_tables)
    with suppress(DoesNotFitError):
        return _plan_device_units(job, lengths, replace(beside_tables, disk_bytes=0))
    plan = _plan_device_units(job, lengths, replace(budgets, disk_bytes=budgets.disk_bytes - size))
    return replace(plan, on_disk=[*plan.on_disk, *tables])


def _plan_device_units(job: Decoder, lengths: Sequence[int], budgets: Budgets) -> GenerationPlan:
    """Layers travel whole if they can, and otherwise with their experts in the largest groups that fit."""
    *larger, smallest = [0, *group_choices(job.layout)] if job.decode_config.shards_experts else [0]
    for experts_in_group in larger:
        with suppress(DoesNotFitError):
            return _plan_with_groups(job, lengths, budgets, experts_in_group)
    return _plan_with_groups(job, lengths, budgets, smallest)


def _plan_with_groups(job: Decoder, lengths: Sequence[int], budgets: Budgets, experts_in_group: int) -> GenerationPlan:
    """The cache comes first on the device, and the weights take what is left. On the CPU, the device is all of RAM."""
    layout = job.layout
    bytes_of = job.weight_bytes
    weights = bytes_of(layout.device_units)
    program = budgets.host_bytes_in_use + library_bytes(budgets) + _LOADING_BYTES + weights // BYTES_MAPPED
    ram = int(_USED_SHARE * budgets.host_bytes) - program
    runtime = budgets.device_bytes_in_use + DEVICE_RUNTIME_GROWTH + 2 * weights // BYTES_MAPPED
    device = int(_USED_SHARE * budgets.device_bytes) - runtime - budgets.device_reserve
    host = ram
    if not budgets.on_gpu:
        device = ram
        host = 0
    elif budgets.unified:
        device = min(device, ram - runtime - budgets.device_reserve)
        host = ram - runtime - budgets.device_reserve - device
    largest = max(bytes_of([unit]) for unit in layout.device_units)
    slots = sum(buffer.byte_count for buffer in _slots(job, (), experts_in_group))
    device -= (
        sum(buffer.byte_count for buffer in _decode_buffers(job, experts_in_group)) + job.frozen.eager_decode_bytes
    )
    overflow = min(weights, weights - host + largest) if weights > host else 0
    # Each is the device's room for the batches, and the room on disk.
    ways = [(max(device - slots - overflow, device - weights), 0)]
    if budgets.disk_bytes:
        ways.append((device - slots, budgets.disk_bytes))
    for room, disk in ways:
        decoder = job
        competing = max(0, weights - (device - room))
        while True:
            decode_batches = plan_decode_batches(decoder, lengths, room, max(0, host - weights), competing)
            used = max(decode_batch.device_bytes for decode_batch in decode_batches)
            cached = max(decode_batch.host_bytes for decode_batch in decode_batches)
            if used <= room or decoder.group_tokens <= _SMALLEST_GROUP:
                break
            decoder = replace(decoder, group_tokens=decoder.group_tokens // 2)
        resident = list(layout.device_units)
        if weights > device - used:
            resident = units_within(job, resident, device - used - slots)
        streamed = [unit for unit in layout.device_units if unit not in resident]
        on_disk = []
        while disk and streamed and bytes_of(streamed) + cached > host:
            on_disk.append(streamed.pop())
        if used <= room and bytes_of(streamed) + cached <= host and bytes_of(on_disk) <= disk:
            return GenerationPlan(decoder, decode_batches, resident, on_disk, runtime, experts_in_group)
    raise DoesNotFitError(_shortage(budgets, weights, device - slots - used, host + device - used))


def describe_generation(plan: GenerationPlan, on_gpu: bool) -> str:
    bytes_of = plan.decoder.weight_bytes
    elsewhere = {*plan.resident, *plan.on_disk, *plan.in_files}
    streamed = [unit for unit in plan.decoder.layout.device_units if unit not in elsewhere]
    places = {
        "on the GPU" if on_gpu else "in RAM": plan.resident,
        "streamed from RAM": streamed,
        "looked up in RAM": [unit for unit in plan.decoder.layout.host_units if unit not in elsewhere],
        "on disk": plan.on_disk,
        "read from the model's files for each token": plan.in_files,
    }
    weights = ", ".join(f"{format_bytes(bytes_of(units))} {place}" for place, units in places.items() if units)
    most = max(decode_batch.sequences for decode_batch in plan.decode_batches)
    cached = max(decode_batch.host_bytes for decode_batch in plan.decode_batches)
    cache = f", with {format_bytes(cached)} of cache in RAM" if cached else ""
    if plan.decoder.decode_config.pages is not None and not isinstance(plan.decode_batches[0], PagedBatch):
        cache += ", by the plain decoding loop, since the paged cache would need more memory"
    if plan.experts_in_group:
        weights += f", with the experts in groups of {plan.experts_in_group}"
    return f"Weights: {weights}. Up to {counted(most, 'sequence')} at a time{cache}."


def _shortage(budgets: Budgets, weights: int, spare: int, room_for_weights: int) -> str:
    if spare < 0 or room_for_weights < 0:
        on_gpu = not budgets.device_is_ram and spare < 0
        name = "GPU memory" if on_gpu else "RAM"
        key = "device" if on_gpu else "host"
        budget = budgets.device_bytes if on_gpu else budgets.host_bytes
        lacking = format_bytes(-(spare if spare < 0 else room_for_weights))
        return (
            f"Even before the weights, generating needs {lacking} more {name} than the {format_bytes(budget)} that it "
            f"may take. Raise resources.{key}_memory, on a machine that has it. {USE_SHORTER}"
        )
    where = "RAM" if budgets.device_is_ram else "GPU memory and RAM"
    return (
        f"The weights take {format_bytes(weights)}, and beside the sequences, {where} have room for "
        f"{format_bytes(room_for_weights)}, less what their buffers take. Raise resources.host_memory, on a "
        f"machine that has it, or give a resources.disk_dir with room for the rest, which is slow. {USE_SHORTER}"
    )


def sampling_rooms(job: Job, device_bytes: int) -> list[int]:
    """Device memory to leave for sampling: from all that it could use, down to what one sequence takes."""
    assert job.sampling is not None
    longest = job.workload.longest_example - job.sampling.max_new_tokens
    least = least_device_bytes(job.sampling, longest)
    decode_batches = _decode_batches(job.sampling, job.workload.prompts, _ANYTHING, 0)
    largest = max(decode_batch.device_bytes for decode_batch in decode_batches)
    wanted = int(_HEADROOM * largest) + job.sampling.weight_bytes(job.layout.device_units)
    most = max(least, min(wanted + least, device_bytes))
    return list(dict.fromkeys(least + (most - least) * step // _ROOMS_TRIED for step in range(_ROOMS_TRIED, -1, -1)))


def with_cache_on_host(job: Job, placement: Placement, spare_ram: int) -> Placement:
    decode_batches = decode_batches_of(job, replace(placement, sampling_host_bytes=spare_ram))
    if isinstance(decode_batches[0], PagedBatch):
        return replace(placement, sampling_host_bytes=0)
    largest = max(decode_batch.host_bytes + decode_batch.device_bytes for decode_batch in decode_batches)
    wanted = int(_HEADROOM * largest) - placement.sampling_bytes
    return replace(placement, sampling_host_bytes=max(0, min(spare_ram, wanted)))


def sampling_seconds(job: Job, placement: Placement, rates: Rates) -> float:
    assert job.sampling is not None
    decode_batches = decode_batches_of(job, placement)
    prompt = max(1.0, job.workload.example_length - job.sampling.max_new_tokens)
    held = placement.sampling_bytes - max(decode_batch.device_bytes for decode_batch in decode_batches)
    layout = job.layout
    # Groups of experts are never held, and they come again for each call of their layer.
    rests = [next(iter(unlike_parts(layout, layer, placement.experts_in_group))) for layer in layout.expert_blocks]
    in_groups = sum(map(job.link_size, layout.expert_blocks)) - sum(map(job.link_size, rests))
    if placement.resident_adapters:
        in_groups -= sum(layer.trained_size for layer in layout.expert_blocks) - sum(
            rest.trained_size for rest in rests
        )
    others = job.streamed_size(placement) - in_groups
    once = max(0, job.element_bytes * others - max(0, held))
    seconds = 0.0
    for decode_batch in decode_batches:
        streamed = once + decode_batch.calls * job.element_bytes * in_groups
        seconds += seconds_to_generate(job.sampling, decode_batch, prompt, streamed, rates)
    if placement.frozen_in_files and rates.files_gb_per_s is not None:
        share_not_held = (once / job.element_bytes + in_groups) / job.streamed_size(placement)
        a_token = job.topology.per_machine * share_not_held * bytes_in_files(job, placement)
        waves = sum(decode_batch.waves for decode_batch in decode_batches)
        seconds += waves * job.sampling.max_new_tokens * a_token / (rates.files_gb_per_s * 1e9)
    return seconds


def decode_batches_of(job: Job, placement: Placement) -> list[DecodeBatch]:
    rooms = placement.sampling_bytes, placement.sampling_host_bytes
    return _decode_batches(job.sampling, job.workload.prompts, *rooms, job.element_bytes * job.streamed_size(placement))


_decode_batches = lru_cache(64)(plan_decode_batches)
