"""The kinds of layer for which the cost model has only a guess, and what it expects of one that is measured."""

from dataclasses import replace

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layer_kind import LayerKind, Rule
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.compute import keeping_of, with_keeping
from megatrain_cli.plan.cost.layer_memory import layer_bytes
from megatrain_cli.plan.cost.layer_time import Speeds, layer_seconds, summing_bytes_of_a_pass
from megatrain_cli.plan.job import Job
from megatrain_cli.plan.measured import Cost, Excess

# The rules whose time and memory in the cost model are fitted to whole layers on a GPU.
_TIMED_RULES = (Rule.DELTA, Rule.MAMBA2)
ADAPTED_EXPERTS = "experts with adapters"


def unmodelled_kinds(job: Job) -> dict[LayerKind, str]:
    """Each such kind, with the part of it that the cost model was not fitted to."""
    reasons = {kind: _unmodelled_part(job, kind) for kind in job.layout.layers_by_kind}
    return {kind: reason for kind, reason in reasons.items() if reason is not None}


def guessed_kinds(job: Job) -> dict[LayerKind, str]:
    """The unmodelled kinds that have not been measured."""
    return {kind: reason for kind, reason in unmodelled_kinds(job).items() if kind not in job.measured}


def without_guesses(job: Job) -> Job:
    """The job with nothing counted for its unmodelled parts. If this does not fit, there is no use in measuring."""
    return replace(job, measured=dict.fromkeys(unmodelled_kinds(job), Excess()))


def _unmodelled_part(job: Job, kind: LayerKind) -> str | None:
    if kind.unknown is not None:
        return kind.unknown
    if kind.attention is not None and job.model_masks:
        return "the model's own attention"
    if job.selects_keys(kind):
        return "sparse attention"
    if kind.attention is not None and job.device.replaced & {Kernel.FLASH_ATTENTION, Kernel.FLEX_ATTENTION}:
        return "attention in plain PyTorch"
    if kind.convolved and not job.runs_our_mixer(kind):
        return "the model's own recurrences"
    if kind.recurrence is not None and not job.has_rule_kernel(kind):
        return f"{kind.recurrence.rule} in plain PyTorch"
    if kind.recurrence is not None and kind.recurrence.rule not in _TIMED_RULES:
        return str(kind.recurrence.rule)
    if kind.convolved and Kernel.CONVOLUTION not in job.capabilities.kernels:
        return "convolutions in plain PyTorch"
    if kind.convolved and Kernel.CONVOLUTION in job.device.replaced:
        return "a convolution in plain PyTorch"
    if kind.experts is not None and not job.has_experts_kernel(kind):
        return "experts in plain PyTorch"
    # Of uncompiled layers, only the dense ones of an uncompiled run were timed.
    if not job.compiles(kind) and (job.compiled or kind.experts is not None or kind.convolved):
        return "such a layer uncompiled"
    if job.layout.in_fp8:
        return "matmuls in FP8"
    if kind.adapters.has_dropout:
        return "adapters with dropout"
    if kind.experts is not None and kind.experts.adapters.count:  # last, so that it says that the rest is modelled
        return ADAPTED_EXPERTS
    return None


def leaves_out_experts(layout: ModelLayout, placement: Placement, index: int) -> bool:
    """Whether a measurement of this layer leaves out its experts. Those that travel in groups may not fit at once."""
    return placement.experts_in_group > 0 and layout.layers[index] in layout.expert_blocks


def expected_cost(job: Job, placement: Placement, rates: Rates, index: int, tokens: int) -> Cost:
    """What the cost model expects of one layer: its seconds for these tokens, and its peaks for a full micro-batch.

    It leaves out what a pass does once, which is to make the gradient's sum and to send it off.
    """
    kind = job.layout.kinds[index]
    speeds = Speeds.of(rates)
    stubbed = leaves_out_experts(job.layout, placement, index)
    seconds = layer_seconds(job, kind, rates, tokens, placement.micro_batch_tokens, stubbed=stubbed)
    keeping = keeping_of(job.layout, placement, [index])
    forward, backward = with_keeping(job, seconds, keeping, speeds, tokens, layers=1, reached=1)
    backward -= summing_bytes_of_a_pass(job, kind, stubbed) * speeds.byte
    return Cost(forward, backward, *layer_bytes(job, kind, placement.micro_batch_tokens, stubbed=stubbed))
