"""A sampler with weights of its own, and no training beside it."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import torch
from transformers import PreTrainedConfig

from megatrain_cli.engine.slots import SlotMaker
from megatrain_cli.engine.weights import Weights
from megatrain_cli.events import Report
from megatrain_cli.generation.generator import Sampler
from megatrain_cli.hardware.copy_engine import Link
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.execution import Method
from megatrain_cli.models.streamed import Skeleton
from megatrain_cli.plan.generation.placement import GenerationPlan
from megatrain_cli.plan.job import Decoding
from megatrain_cli.state.unit_state import Store
from megatrain_cli.state.weights_only import WeightsOnly


def decoding_skeleton(config: PreTrainedConfig, way: Decoding, device: Device) -> Skeleton:
    return Skeleton(config, device.torch, Method(way.attention, way.reference))


def open_sampler(
    skeleton: Skeleton,
    plan: GenerationPlan,
    dtype: torch.dtype,
    device: Device,
    fill: Callable[[Store], object],
    report: Report,
    cleanup: ExitStack,
    disk: DiskMemory | None = None,
) -> Sampler:
    memory = cleanup.enter_context(closing(HostMemory(device, report)))
    places = dict.fromkeys(plan.resident, device) | dict.fromkeys(plan.on_disk, disk)
    store: Store = {unit: WeightsOnly(unit, dtype, places.get(unit) or memory) for unit in plan.decoder.layout.units}
    fill(store)
    slots = SlotMaker(dtype, device, cleanup.enter_context(closing(Link(device, memory))), timed=False)
    ram = memory.zeros(max(wave.host_bytes for wave in plan.waves), torch.uint8, pin_from=0)
    return Sampler(plan.decoder, skeleton, store, Weights(plan.decoder.layout, store, None, slots), slots, ram)
