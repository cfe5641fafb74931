"""Everything that is settled before a weight is read: the model's shape, the data, the device and the plan."""

from dataclasses import dataclass
from typing import Literal

import torch

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import load_examples
from megatrain_cli.data.packing import most_packed_tokens
from megatrain_cli.data.steps import step_indices
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware import host
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.models.source import ModelSource, locate_model
from megatrain_cli.plan.planner import Budgets, Job, Plan, make_plan
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.recipe.schema import Recipe, ResourceSettings

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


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

    @property
    def compile(self) -> bool | Literal["auto"]:
        wanted = self.recipe.resources.compile
        return False if wanted == "auto" and not self.device.is_gpu else wanted


def set_up(recipe: Recipe, report: Report) -> Setup:
    source = locate_model(recipe.model)
    device, why_no_gpu = open_device(recipe.resources.device)
    skeleton = Skeleton(source.config, device.torch)
    if why_no_gpu is not None:
        report(Notice(f"Training on the CPU: {why_no_gpu}."))
    precision = recipe.train.precision
    if precision == "auto":
        precision = "bf16" if device.native_bf16 else "fp32"
        if device.is_gpu and not device.native_bf16:
            report(Notice(f"{device.name} has no native bf16, so the arithmetic is fp32."))
    examples = load_examples(recipe.data, source.folder, skeleton.layout.vocab_size, report)
    lengths = examples.lengths
    steps = step_indices(lengths, recipe.train, recipe.data.shuffle)
    step_tokens = [most_packed_tokens(lengths[step], recipe.data.packing) for step in steps]
    return Setup(recipe, source, skeleton, examples, device, precision, len(step_tokens), max(step_tokens))


def plan_run(setup: Setup, report: Report) -> tuple[Plan, Budgets]:
    recipe, layout = setup.recipe, setup.skeleton.layout
    micro_batch = recipe.resources.micro_batch_tokens
    drops_on_cpu = setup.source.config.attention_dropout and not setup.device.is_gpu
    job = Job(
        layout=layout,
        element_bytes=DTYPES[setup.precision].itemsize,
        clipping=recipe.optimizer.max_grad_norm is not None,
        compiled=bool(setup.compile),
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
