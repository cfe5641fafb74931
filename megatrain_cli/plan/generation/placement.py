"""Where a model's weights live while it generates, with no training beside it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from megatrain_cli.core.buffers import Buffer
from megatrain_cli.core.expert_groups import group_choices, group_experts
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.shards import Shards
from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.plan.buffer_list import decode_buffers, weight_slots
from megatrain_cli.plan.cost.memory import BYTES_MAPPED, DEVICE_RUNTIME_GROWTH, library_bytes
from megatrain_cli.plan.generation.batches import UNLIMITED_BYTES, DecodeBatch, plan_decode_batches
from megatrain_cli.plan.generation.holding import Holding, Traffic, bytes_less_experts, hold_layers, taking_turns
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.job import Budgets, Decoder
from megatrain_cli.quantities import MIB, counted, format_bytes

USE_SHORTER = "Or use shorter prompts, or a lower --max-new-tokens."
_USED_SHARE = 0.97
_LOADING_BYTES = 512 * MIB
_SMALLEST_GROUP = 256
_LAYER_SLOTS = 2  # one uploading and one computing: nothing comes back
_DISK_GB_PER_S = 3  # assumed, of a disk that weights are read from for each token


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
    held_less_experts: Sequence[Unit] = ()  # streamed layers of which only the groups of experts come again

    def groups_of(self, unit: Unit) -> Shards | None:
        return None if self._is_whole(unit) else group_experts(self.decoder.layout, unit, self.experts_in_group)

    def _is_whole(self, unit: Unit) -> bool:
        """A resident layer has groups only if it must be decoded, which then takes room for just one."""
        return unit in self.resident and not self.decoder.frozen.decoded_size(unit, self.decoder.element_bytes)

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        """The slots through which the units that are not resident pass, and the buffers for decoding."""
        job = self.decoder
        return *_slots(job, self.resident, self.experts_in_group), *_decode_buffers(job, self.experts_in_group)

    @property
    def device_bytes(self) -> int:
        """The most that the process takes of a GPU."""
        job = self.decoder
        weights = job.weight_bytes(self.resident) + bytes_less_experts(
            job, self.held_less_experts, self.experts_in_group
        )
        buffers = sum(buffer.byte_count for buffer in self.buffers) + job.frozen.eager_decode_bytes
        return self.runtime_bytes + weights + buffers + max(batch.device_bytes for batch in self.decode_batches)

    @property
    def traffic(self) -> Traffic:
        job = self.decoder
        staying = {*self.resident, *self.held_less_experts}
        streamed = taking_turns([layer for layer in job.layout.calls_of if layer not in staying], _LAYER_SLOTS)
        streamed += taking_turns([end for end in job.layout.ends if end not in staying], 1)
        blocks = job.layout.expert_blocks if self.experts_in_group else ()
        in_groups = {layer: layer not in self.resident for layer in blocks if not self._is_whole(layer)}
        return Traffic(job, self.experts_in_group, streamed, in_groups)

    def seconds(self, prompt: float, rates: Rates) -> float:
        """An estimate, for prompts of this mean length, if every sequence runs to its end."""
        job = self.decoder
        traffic = self.traffic
        seconds = sum(traffic.seconds(batch, prompt, rates) for batch in self.decode_batches)
        off_device = [unit for unit in job.layout.device_units if unit not in self.resident]
        if stored := [unit for unit in off_device if unit in self.on_disk or unit in self.in_files]:
            share = job.weight_bytes(stored) / job.weight_bytes(off_device)
            seconds += share * sum(map(traffic.bytes_in_all, self.decode_batches)) / (_DISK_GB_PER_S * 1e9)
        return seconds


def _slots(job: Decoder, resident: Sequence[Unit], experts_in_group: int) -> tuple[Buffer, ...]:
    layout = job.layout
    layers = min(_LAYER_SLOTS, sum(layer not in resident for layer in layout.layers))
    ends = tuple(end for end in layout.ends if end not in resident)
    return weight_slots(layout, job.element_bytes, layers, ends, 0, job.state_format, experts_in_group)


def _decode_buffers(job: Decoder, experts_in_group: int) -> tuple[Buffer, ...]:
    return decode_buffers(job.layout, job.element_bytes, job.frozen, 0, experts_in_group)


def _holding_within(job: Decoder, room: int, experts_in_group: int) -> Holding:
    """Fills the room with weights, and slots for the others. The ends come first, since they then need no slot."""
    layout = job.layout
    if job.weight_bytes(layout.device_units) <= room:
        return Holding(layout.device_units)

    def left_beside(ends: Sequence[Unit]) -> int:
        return room - job.weight_bytes(ends) - sum(slot.byte_count for slot in _slots(job, ends, experts_in_group))

    ends = layout.ends if left_beside(layout.ends) >= 0 else ()
    whole, less_experts = hold_layers(job, list(layout.calls_of), left_beside(ends), experts_in_group)
    return Holding([*ends, *whole], less_experts)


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
    with_files = replace(budgets, host_bytes_in_use=budgets.host_bytes_in_use + not_frozen, disk_bytes=UNLIMITED_BYTES)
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
    """Layers travel whole, or with their experts in groups if only those fit, or if few enough are in use."""
    *larger, smallest = [0, *group_choices(job.layout)] if job.decode_config.shards_experts else [0]
    plans = []
    for experts_in_group in (*larger, smallest):
        try:
            plans.append(_plan_with_groups(job, lengths, budgets, experts_in_group))
        except DoesNotFitError:
            if experts_in_group == smallest and not plans:
                raise

    def seconds(plan: GenerationPlan) -> float:
        answering = replace(plan.decoder, max_new_tokens=job.answer_tokens or job.max_new_tokens)
        return replace(plan, decoder=answering).seconds(fmean(lengths), job.assumed_rates)

    return min(plans, key=seconds)


def _plan_with_groups(job: Decoder, lengths: Sequence[int], budgets: Budgets, experts_in_group: int) -> GenerationPlan:
    """The cache gets what pays for the weights that it displaces. On the CPU, the device is all of RAM."""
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
        resident, less_experts = _holding_within(job, device - used, experts_in_group)
        streamed = [unit for unit in layout.device_units if unit not in resident]
        on_disk = []
        while disk and streamed and bytes_of(streamed) + cached > host:
            on_disk.append(streamed.pop())
        if used <= room and bytes_of(streamed) + cached <= host and bytes_of(on_disk) <= disk:
            plan = GenerationPlan(decoder, decode_batches, list(resident), on_disk, runtime, experts_in_group)
            return replace(plan, held_less_experts=less_experts)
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
        weights += f", with the experts in use in groups of {plan.experts_in_group}"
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
