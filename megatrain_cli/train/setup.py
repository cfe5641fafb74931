"""Everything that is settled before a weight is read: the model's shape, the data, the device and the plan."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import load_examples
from megatrain_cli.data.packing import MOST_PADDED, most_packed_tokens
from megatrain_cli.data.steps import step_indices
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware import host
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.models.source import ModelSource, locate_model
from megatrain_cli.plan.planner import Budgets, Job, Plan, make_plan
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.recipe.schema import Recipe, ResourceSettings
from megatrain_cli.store.source_weights import SourceWeights, match_weights, open_tensors

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
# Past this, going through the steps would delay the start, and the worst that could occur is taken instead.
_MOST_STEPS_LISTED = 20_000


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    source: ModelSource
    skeleton: Skeleton
    examples: Examples
    device: Device
    precision: Literal["bf16", "fp32"]
    total_steps: int
    step_tokens: int  # the most in any step, padding included

    def open_weights(self) -> SourceWeights:
        tensors = open_tensors(self.source.folder, self.source.fetch_weights)
        return match_weights(tensors, self.skeleton.layout, self.source.folder, bool(self.recipe.model.overrides))

    @property
    def compile(self) -> bool | Literal["auto"]:
        wanted = self.recipe.resources.compile
        return False if wanted == "auto" and not self.device.is_gpu else wanted


def set_up(recipe: Recipe, report: Report, earlier_precision: Literal["bf16", "fp32"] | None) -> Setup:
    source = locate_model(recipe.model)
    device, why_no_gpu = open_device(recipe.resources.device)
    skeleton = Skeleton(source.config, device.torch)
    if why_no_gpu is not None:
        report(Notice(f"Training on the CPU: {why_no_gpu}."))
    precision = recipe.train.precision
    if precision == "auto" and earlier_precision is not None:
        precision = earlier_precision
    elif precision == "auto":
        precision = "bf16" if device.native_bf16 else "fp32"
        if device.is_gpu and not device.native_bf16:
            report(Notice(f"{device.name} has no native bf16, so the arithmetic is fp32."))
    examples = load_examples(recipe.data, source.folder, skeleton.layout.vocab_size, report)
    total_steps, step_tokens = _measure_steps(examples.lengths, recipe)
    if recipe.optimizer.warmup_steps >= total_steps:
        text = (
            f"optimizer.warmup_steps covers all {counted(total_steps, 'step')}, so the rate never reaches optimizer.lr."
        )
        report(Notice(text, warning=True))
    return Setup(recipe, source, skeleton, examples, device, precision, total_steps, step_tokens)


def _measure_steps(lengths: NDArray[np.int64], recipe: Recipe) -> tuple[int, int]:
    """How many there are, and the most tokens in one."""
    settings, packing = recipe.train, recipe.data.packing
    if settings.max_steps is not None and settings.max_steps > _MOST_STEPS_LISTED:
        if settings.batch_tokens is None:
            return settings.max_steps, most_packed_tokens(np.sort(lengths)[-settings.batch_size :], packing)
        most = min(max(settings.batch_tokens, int(lengths.max())), int(lengths.sum()))
        return settings.max_steps, most * (1 if packing else MOST_PADDED)
    sizes = [
        most_packed_tokens(lengths[step], packing) for step in step_indices(lengths, settings, recipe.data.shuffle)
    ]
    return len(sizes), max(sizes)


def plan_run(setup: Setup, compiled: bool, report: Report) -> tuple[Plan, Budgets]:
    recipe, layout = setup.recipe, setup.skeleton.layout
    micro_batch = recipe.resources.micro_batch_tokens
    drops_on_cpu = setup.source.config.attention_dropout and not setup.device.is_gpu
    job = Job(
        layout=layout,
        element_bytes=DTYPES[setup.precision].itemsize,
        clipping=recipe.optimizer.max_grad_norm is not None,
        compiled=compiled,
        keeps_attention_scores=recipe.model.attention == "eager" or bool(drops_on_cpu),
        step_tokens=setup.step_tokens,
        longest_example=int(setup.examples.lengths.max()),
        micro_batch_tokens=None if micro_batch == "auto" else micro_batch,
    )
    budgets = _budgets(recipe.resources, setup.device, report)
    plan = make_plan(job, budgets)
    if job.micro_batch_tokens is not None and job.micro_batch_tokens < job.longest_example:
        report(Notice(f"resources.micro_batch_tokens is raised to the longest example, {job.longest_example:,}."))
    memory = f"{format_bytes(plan.device_bytes)} of GPU memory and " * budgets.on_gpu + format_bytes(plan.host_bytes)
    on_host = f", the inputs of {counted(plan.layers_saved_on_host, 'layer')} saved on the host"
    report(
        Notice(
            f"Plan: up to {memory} of RAM, micro-batches of {plan.micro_batch_tokens:,} tokens"
            f"{on_host if plan.layers_saved_on_host else ''}."
        )
    )
    return plan, budgets


def _budgets(settings: ResourceSettings, device: Device, report: Report) -> Budgets:
    def within(key: str, asked: int | Literal["auto"], possible: int) -> int:
        if asked != "auto" and asked > possible:
            report(Notice(f"resources.{key} is {format_bytes(asked)}, but only {format_bytes(possible)} is free."))
        return possible if asked == "auto" else min(asked, possible)

    host_possible = host.bytes_possible()
    device_possible = device.memory.bytes_possible() if device.memory else host_possible
    return Budgets(
        on_gpu=device.is_gpu,
        device_bytes=within("device_memory", settings.device_memory, device_possible),
        device_bytes_in_use=device.memory.bytes_in_use() if device.memory else 0,
        host_bytes=within("host_memory", settings.host_memory, host_possible),
        host_bytes_in_use=host.bytes_in_use(),
    )
