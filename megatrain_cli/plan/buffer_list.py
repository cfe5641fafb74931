"""The list of a run's fixed buffers. The planner sums it, and state/allocate.py allocates it.

A buffer that is added here is both counted and allocated. What comes and goes within a step is estimated instead, in
cost/working_memory.py.
"""

from functools import lru_cache

from megatrain_cli.core.buffers import LAYER_SLOTS, SAVED_SLOTS, SHARD_SLOTS, Buffer, Tier, Tiers
from megatrain_cli.core.expert_groups import sum_slot_size, unlike_parts
from megatrain_cli.core.frozen import PLAIN_FORMS, FrozenForms
from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.state_format import DEFAULT_FORMAT, StateFormat
from megatrain_cli.core.vocabulary_shards import end_sizes, shard_vocabulary
from megatrain_cli.plan.cost.host_tables import row_sums_size
from megatrain_cli.plan.job import Job

# The purposes. They are keys in users' JSON.
STATE = "weights and moments"
GRADIENTS = "gradients"
IN_TRANSIT = "units in transit"
SAVED_INPUTS = "saved layer inputs"
KEPT = "activations kept"
ROW_KEYS = "a long row's keys and values"
EXPERT_ROWS = "experts' inputs and outputs"
WORKING = "activations and gradient sums"  # no buffer's: cost/working_memory.py estimates it
REFERENCE = "the starting weights"
SAMPLING = "sampling"
TEACHER = "the teacher"  # all the buffers of its own job, where there is one
DEVICE_PURPOSES = STATE, GRADIENTS, IN_TRANSIT, SAVED_INPUTS, KEPT, ROW_KEYS, EXPERT_ROWS, WORKING, REFERENCE, SAMPLING
# Those of the device's buffers that hold nothing from one step to the next. Sampling may have their memory.
IDLE_BETWEEN_STEPS = SAVED_INPUTS, KEPT, ROW_KEYS, EXPERT_ROWS
HOST_PURPOSES = STATE, GRADIENTS, SAVED_INPUTS, KEPT, REFERENCE, SAMPLING


def device_buffers(job: Job, placement: Placement) -> list[Buffer]:
    """What the engine of each rank has on its device, in the order of allocation."""
    layout = job.layout
    dtype = PLAIN_FORMS[job.element_bytes]
    layer_slots = min(job.topology.layer_slots, len(layout.layers) - placement.resident_layers)
    ends = placement.streamed_ends(layout)
    # One more input than the layers: the last layer's output, which then carries the gradient back.
    passing = placement.inputs_on_host(layout).stop
    inputs = min(passing, SAVED_SLOTS) + len(layout.layers) + 1 - passing
    row_size = 2 * placement.longest_cut_row * layout.widths.widest_key  # with the values
    row_chunks = -(-placement.longest_cut_row // placement.micro_batch_tokens)
    buffers = [
        *weight_slots(
            layout,
            job.element_bytes,
            layer_slots,
            ends,
            placement.part_size,
            job.state_format,
            placement.experts_in_group,
            job.topology.layer_slots,
        ),
        *decode_buffers(
            layout,
            job.element_bytes,
            job.state_format.frozen,
            placement.part_size,
            placement.experts_in_group,
            layout.layers[: placement.resident_layers] if placement.experts_in_group else (),
        ),
        Buffer("input slots", SAVED_INPUTS, "device", placement.pass_tokens * layout.widths.state, dtype, inputs),
        *kept_buffers(job, placement),
        Buffer("row keys", ROW_KEYS, "device", row_size, dtype),
        Buffer("row key gradients", ROW_KEYS, "device", row_size, "F32"),
        *_expert_buffers(job, placement),
        Buffer("row states", ROW_KEYS, "device", row_chunks * max(layout.carried_sizes), "F32"),
    ]
    if layout.in_fp8:
        size = _fp8_bytes(layout, placement.experts_in_group, placement.resident_layers)
        buffers.append(Buffer("fp8 weights", IN_TRANSIT, "device", size, "U8"))
    carries_sums = job.splits_steps(placement) and placement.resident_trained_size(layout) < layout.device_trained_size
    repeats = any(unit.trained_size for unit in layout.repeated.difference(layout.layers[: placement.resident_layers]))
    repeats = repeats and not placement.resident_adapters
    if not job.only_evaluates and (carries_sums or repeats or end_sizes(layout, placement.part_size).waiting_sum):
        size = sum_slot_size(layout, placement.experts_in_group)
        buffers.append(Buffer("sum slot", IN_TRANSIT, "device", size, "F32"))
    return buffers


@lru_cache(64)
def weight_slots(
    layout: ModelLayout,
    element_bytes: int,
    layer_slots: int,
    streamed_ends: tuple[Unit, ...],
    part_size: int = 0,
    state_format: StateFormat = DEFAULT_FORMAT,
    experts_in_group: int = 0,
    group_slots: int = LAYER_SLOTS,
) -> tuple[Buffer, ...]:
    """Layers take turns in a few slots, and groups of experts in others. The ends share one, and their shards two."""

    def slots(name: str, units: tuple[Unit, ...], count: int) -> Buffer:
        size = max((state_format.slot_size(unit, element_bytes) for unit in units), default=0)
        return Buffer(name, IN_TRANSIT, "device", size, PLAIN_FORMS[element_bytes], min(count, len(units)))

    parts = [shard_vocabulary(layout, end, part_size).units if part_size else (end,) for end in streamed_ends]
    layers = [unlike_parts(layout, layer, experts_in_group) for layer in layout.layers]
    groups = [unit for units in layers for unit in list(units)[1:] for _ in range(min(units[unit], group_slots))]
    return (
        slots("layer slots", tuple(next(iter(units)) for units in layers), layer_slots),
        slots("group slots", tuple(groups), group_slots if layer_slots else 0),
        slots("end slots", tuple(units[0] for units in parts), 1),
        slots("shard slots", tuple(shard for units in parts for shard in units[1:]), SHARD_SLOTS),
    )


@lru_cache(64)
def decode_buffers(
    layout: ModelLayout,
    element_bytes: int,
    forms: FrozenForms,
    part_size: int,
    experts_in_group: int,
    whole_layers: tuple[Unit, ...] = (),
) -> tuple[Buffer, ...]:
    """For the frozen matrices that the device decodes: one for a layer or an end, and one for a group or a shard."""
    parts = [shard_vocabulary(layout, end, part_size).units if part_size else (end,) for end in layout.ends]
    parts += [tuple(unlike_parts(layout, layer, experts_in_group)) for layer in layout.calls_of]
    units_by_name = {
        "decoded": [*whole_layers, *(units[0] for units in parts)],
        "decoded shard": [shard for units in parts for shard in units[1:]],
    }
    buffers = []
    for name, units in units_by_name.items():
        size = max((forms.decoded_size(unit, element_bytes) for unit in units), default=0)
        buffers.append(Buffer(name, IN_TRANSIT, "device", size, PLAIN_FORMS[element_bytes]))
    return tuple(buffers)


@lru_cache(256)
def _fp8_bytes(layout: ModelLayout, experts_in_group: int, resident_layers: int) -> int:
    """The casts of the weights that are bound at once: a whole layer's, or those of its rest and of one group."""
    sizes = [layer.fp8_bytes for layer in layout.layers[:resident_layers]]
    for layer in layout.layers[resident_layers:]:
        rest, *groups = unlike_parts(layout, layer, experts_in_group)
        sizes.append(rest.fp8_bytes + max((group.fp8_bytes for group in groups), default=0))
    return max(sizes)


def _expert_buffers(job: Job, placement: Placement) -> list[Buffer]:
    """Where experts travel in groups: what passes between them and their layer, for all the tokens of a pass."""
    layout = job.layout
    if not placement.experts_in_group or not layout.expert_blocks:
        return []
    dtype = PLAIN_FORMS[job.element_bytes]
    size = placement.pass_tokens * max(block.width for block in layout.expert_blocks.values())
    buffers = [
        Buffer("expert inputs", EXPERT_ROWS, "device", size, dtype),
        Buffer("expert sums", EXPERT_ROWS, "device", size, "F32"),
    ]
    if not job.adds_experts:
        with_o_proj = max(size, placement.pass_tokens * layout.hidden_size)  # whose output the forward puts there
        buffers.append(Buffer("expert outputs", EXPERT_ROWS, "device", size, dtype))
        buffers.append(Buffer("expert output gradients", EXPERT_ROWS, "device", with_o_proj, dtype))
    return buffers


def kept_buffers(job: Job, placement: Placement) -> list[Buffer]:
    """Those of the device's buffers that hold outputs, so that backward need not recompute them."""
    if not placement.kept_layers + placement.layers_kept_on_host:
        return []
    layout = job.layout
    dtype = PLAIN_FORMS[job.element_bytes]
    tokens = placement.pass_tokens
    projections = [
        Buffer("kept projections", KEPT, "device", tokens * width, dtype, count)
        for (width, _), count in placement.kept_projections(layout).items()
    ]
    slots = min(len(placement.kept_on_host(layout)), SAVED_SLOTS) + len(placement.attention_on_device(layout))
    return [*projections, Buffer("kept slots", KEPT, "device", tokens * placement.kept_width(layout), dtype, slots)]


def host_buffers(job: Job, placement: Placement) -> list[Buffer]:
    """What the engine of each rank has in pinned RAM."""
    layout = job.layout
    dtype = PLAIN_FORMS[job.element_bytes]
    tokens = placement.pass_tokens
    inputs = len(placement.inputs_on_host(layout))
    buffers = [Buffer("inputs on host", SAVED_INPUTS, "host", tokens * layout.widths.state, dtype, inputs)]
    if placement.layers_kept_on_host:
        outputs = len(placement.kept_on_host(layout))
        buffers.append(Buffer("kept on host", KEPT, "host", tokens * placement.kept_width(layout), dtype, outputs))
    for table in layout.host_tables:
        if table.unit.trained_size:
            buffers.append(Buffer("row sums", GRADIENTS, "host", row_sums_size(job, table, tokens), "F32"))
    if job.sampling is not None:
        buffers.append(Buffer("sampling cache", SAMPLING, "host", placement.sampling_host_bytes, "U8"))
    return buffers


def holds_gradient(tier: Tier, clipping: bool) -> bool:
    """Whether a step's gradient waits for its update. Without clipping, the host applies each piece as it lands."""
    return clipping or tier == "device"


def unit_buffers(
    job: Job, unit: Unit, tiers: Tiers, splits_steps: bool, part_size: int, *, owned: bool
) -> dict[Unit, dict[str, Buffer]]:
    """What a machine holds of a unit, by the part that travels and by name. Of another's it has the weights alone."""
    dtype = PLAIN_FORMS[job.element_bytes]
    state_format = job.state_format
    tier = tiers.weights
    is_updated = owned and not job.only_evaluates
    shards = None
    if part_size and tier != "device" and unit in job.layout.ends:
        shards = shard_vocabulary(job.layout, unit, part_size)
    buffers = {}
    for part in shards.units if shards else (unit,):
        weights_only = Buffer("weights", STATE, tier, state_format.uploaded_size(part, job.element_bytes), dtype)
        listed = [weights_only]
        if is_updated:  # the format cuts these bytes into planes
            listed = [
                Buffer("weights", STATE, tier, state_format.weight_bytes(part, job.element_bytes), "U8"),
                Buffer("moments", STATE, tiers.moments, state_format.moment_bytes(part), "U8"),
            ]
        if is_updated and not unit.stays_on_host:  # such a table has the "row sums" instead
            if splits_steps or unit in job.layout.repeated or (shards and part in shards.tied_units):
                listed.append(Buffer("partial_sum", GRADIENTS, tier, part.trained_size, "F32"))
            elif holds_gradient(tier, job.clipping):
                listed.append(Buffer("gradient", GRADIENTS, tier, part.trained_size, dtype))
        if part.frozen_matrices:
            listed.append(Buffer("frozen", STATE, tiers.frozen, job.frozen_bytes(part), "U8"))
        if job.reference_copy:  # which shares the frozen matrices
            listed.append(weights_only._replace(name="reference", purpose=REFERENCE))
        buffers[part] = {buffer.name: buffer for buffer in listed}
    return buffers
