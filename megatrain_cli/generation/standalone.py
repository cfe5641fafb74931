"""A generator with weights of its own, and no training beside it."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import torch
from transformers import PreTrainedConfig

from megatrain_cli.engine.slots import SlotMaker
from megatrain_cli.engine.weights import Weights
from megatrain_cli.events import Report
from megatrain_cli.generation.generator import Generator
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Transform
from megatrain_cli.plan.generation.placement import GenerationPlan
from megatrain_cli.plan.job import DecodeConfig
from megatrain_cli.state.allocate import allocate_buffers
from megatrain_cli.state.unit_state import ModelState, WeightsOnly


def decoding_model(
    config: PreTrainedConfig, decode_config: DecodeConfig, device: Device, transforms: tuple[Transform, ...] = ()
) -> StreamedModel:
    execution = ExecutionConfig(decode_config.attention, decode_config.reference, transforms=transforms)
    return StreamedModel(config, device.torch, execution)


def open_generator(
    streamed_model: StreamedModel,
    plan: GenerationPlan,
    dtype: torch.dtype,
    device: Device,
    fill: Callable[[ModelState], object],
    report: Report,
    cleanup: ExitStack,
    disk: DiskMemory | None = None,
) -> Generator:
    memory = cleanup.enter_context(closing(HostMemory(device, report)))
    places = dict.fromkeys(plan.resident, device) | dict.fromkeys(plan.on_disk, disk)
    model_state: ModelState = {
        unit: WeightsOnly(unit, dtype, places.get(unit) or memory) for unit in plan.decoder.layout.units
    }
    fill(model_state)
    slots = SlotMaker(dtype, device, cleanup.enter_context(closing(CopyEngine(device, memory))), timed=False)
    ram = memory.zeros(max(decode_batch.host_bytes for decode_batch in plan.decode_batches), torch.uint8, pin_from=0)
    weights = Weights(plan.decoder.layout, model_state, None, slots, allocate_buffers(plan.slots, device, memory))
    return Generator(plan.decoder, streamed_model, model_state, weights, slots, ram)
