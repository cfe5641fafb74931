"""Puts a run to the check of its kernels, which comes before its plan."""

from dataclasses import replace

from megatrain_cli.core.capabilities import Capabilities, Kernel
from megatrain_cli.data.packing import whole_row_length
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.block import expert_blocks
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.cost.memory import DEVICE_RUNTIME_GROWTH
from megatrain_cli.plan.job import Budgets
from megatrain_cli.probes.kernels.check import check_kernels
from megatrain_cli.probes.kernels.trial import Use
from megatrain_cli.recipe.schema import ResourceSettings
from megatrain_cli.setup.planning import budgets_of
from megatrain_cli.setup.run_setup import Setup


def check_for_training(setup: Setup, compiled: bool, budgets: Budgets, report: Report) -> Budgets:
    """Checks the kernels of a run, its sampling and its teacher. All ranks call it. Returns the budgets after it."""
    execution = setup.streamed_model.execution
    micro_batch = setup.recipe.resources.micro_batch_tokens
    most_tokens = setup.workload.most_tokens
    longest = setup.workload.longest_example
    use = Use(
        dtype=setup.dtype,
        samples=setup.sampling is not None,
        compiled=compiled,
        longest_example=longest,
        most_tokens=most_tokens if micro_batch == "auto" else min(most_tokens, max(micro_batch, longest)),
        whole_rows=setup.sampling is None and whole_row_length(setup.data.train.lengths) is not None,
        chunked_rows=execution.why_not_chunked is None,
        expert_groups=execution.shards_experts,
        compact_state=setup.recipe.optimizer.state == "compact",
        quantized=setup.source.quantization is not None,
    )
    budgets = check_within(budgets, setup.streamed_model, use, setup.device, setup.ranks, report)
    if (teacher := setup.teacher) is None:
        return budgets
    model = teacher.streamed_model
    quantized = teacher.source.quantization is not None
    in_groups = model.execution.shards_experts
    use = replace(use, samples=False, expert_groups=in_groups, compact_state=False, quantized=quantized)
    return check_within(budgets, model, use, setup.device, setup.ranks, report)


def check_within(
    budgets: Budgets, model: StreamedModel, use: Use, device: Device, ranks: Ranks, report: Report
) -> Budgets:
    """Checks a model's kernels. The budgets that it returns count the libraries that this has loaded."""
    if not _may_use_kernels(model, use, device):
        return budgets
    room = budgets.device_bytes - budgets.device_bytes_in_use - DEVICE_RUNTIME_GROWTH
    check_kernels(model, use, device, room, ranks, report)
    now = budgets_of(ResourceSettings(), device, lambda _: None, ranks)
    return replace(budgets, device_bytes_in_use=now.device_bytes_in_use, host_bytes_in_use=now.host_bytes_in_use)


def _may_use_kernels(model: StreamedModel, use: Use, device: Device) -> bool:
    kernels = Capabilities.resolve(device.features, model.layout, use.dtype.itemsize).kernels
    if use.decoding and model.execution.attention != hf_patches.BACKEND:  # it runs the model's own mixers too
        return Kernel.EXPERTS in kernels and any(True for _ in expert_blocks(model.model))
    if not (use.compiled and model.layout.edits_scores):
        kernels -= {Kernel.FLEX_ATTENTION}
    return bool(kernels)
