"""What FP8 changes in the time and the memory of a layer, counted from the code in models/ops/."""

from functools import lru_cache
from typing import NamedTuple

from megatrain_cli.core.capabilities import BF16_BYTES, Kernel
from megatrain_cli.core.layer_kind import Experts, LayerKind
from megatrain_cli.core.layout import Unit
from megatrain_cli.plan.job import Job

# Over bf16's rate, on an H200: between 1,149 TFLOPS with a scale a row and 1,201 with one scale, against 676.
FP8_SPEEDUP = 1.75
# What the casts add to a dense layer's launches and gaps, as a multiple of those.
FP8_KERNELS = 0.5


class _Traffic(NamedTuple):
    """The bytes that are read and written beyond bf16's, for each token and each value of a width."""

    forward_input: float
    backward_input: float
    output_gradient: float


# Compiled, an input's codes take the place of its bf16 values, and backward transposes them. A gradient is read once
# more, and written in both layouts. Uncompiled, each step of a cast is a pass of its own, in fp32.
_COMPILED = _Traffic(0.5, 1.5, 4)
_EAGER = _Traffic(25, 40, 10)
_WEIGHT_CAST_BYTES = 5.5  # it is read for its largest value, read again, and written in one layout or two
_SUM_BYTES = 6  # beyond those of a matmul that adds to the sum itself: the gradient is read, and nothing is hidden
# At once, for each token and each value of the widest matrix's side: a gradient's codes in both layouts.
_CODE_BYTES = 2
_EAGER_CAST_BYTES = 5
_EMULATION_BYTES = 6  # for each value of an operand: the cast in fp32, and the codes, as such or in bf16

# A guess, which a measurement corrects. The experts' weight gradient sums in registers, and so has smaller tiles.
_EXPERT_GRADIENT_SPEEDUP = 1.25
# For each of the experts' rows and each value of a width. The gate is a pass of its own, after the up projection.
_FORWARD_GATE_BYTES = 3.5
_BACKWARD_GATE_BYTES = 5  # in the recompute, and to cast its input's gradient
_COLUMN_CAST_BYTES = 5  # a value is read for its column's largest, read again, and written
_GATHERED_CAST_BYTES = 2  # the same where the cache has most tokens


class _Matrices(NamedTuple):
    """A layer's matrices that are cast, other than stacks of experts."""

    size: int
    trained_size: int
    inputs: int
    outputs: int
    largest: int
    widest: int


@lru_cache(64)
def _matrices_in(layer: Unit) -> _Matrices:
    cast = [tensor for tensor in layer.tensors if tensor.in_fp8 and len(tensor.shape) == 2]
    return _Matrices(
        size=sum(tensor.size for tensor in cast),
        trained_size=sum(tensor.size for tensor in cast if tensor.trained),
        inputs=sum(tensor.shape[1] for tensor in cast),
        outputs=sum(tensor.shape[0] for tensor in cast),
        largest=max((tensor.size for tensor in cast), default=0),
        widest=max((max(tensor.shape) for tensor in cast), default=0),
    )


def _matrices(job: Job, kind: LayerKind) -> _Matrices:
    return _matrices_in(job.layout.layers[job.layout.layers_by_kind[kind][0]])


def matmul_share(job: Job, kind: LayerKind) -> float:
    """The time of such a layer's matmuls outside its routed experts, as a share of their time in bf16."""
    if not job.layout.in_fp8 or Kernel.FP8_MATMUL not in job.capabilities.kernels:
        return 1
    in_fp8 = min(1, _matrices(job, kind).size / max(1, kind.matrix_size))
    return 1 - in_fp8 + in_fp8 / FP8_SPEEDUP


def cast_traffic(job: Job, kind: LayerKind, tokens: float, micro_batches: int) -> tuple[float, float]:
    """The bytes that the casts of inputs and gradients move in the forward, and in the backward with its recompute."""
    matrices = _matrices(job, kind)
    traffic = _COMPILED if job.compiles(kind) else _EAGER
    backward = tokens * (traffic.backward_input * matrices.inputs + traffic.output_gradient * matrices.outputs)
    backward += micro_batches * _SUM_BYTES * matrices.trained_size
    return tokens * traffic.forward_input * matrices.inputs, backward


def weight_cast_traffic(layer: Unit) -> float:
    """For one visit. The layer's `fp8_bytes` are two for each weight."""
    return _WEIGHT_CAST_BYTES * layer.fp8_bytes / 2


def cast_bytes(job: Job, kind: LayerKind, micro_batch: int) -> int:
    """What the casts add to a layer's peak, with one weight's gradient on its way to the sum."""
    matrices = _matrices(job, kind)
    a_value = _CODE_BYTES if job.compiles(kind) else _CODE_BYTES + _EAGER_CAST_BYTES
    total = micro_batch * a_value * matrices.widest + BF16_BYTES * min(matrices.largest, matrices.trained_size)
    if Kernel.FP8_MATMUL not in job.capabilities.kernels:
        total += _EMULATION_BYTES * (micro_batch * matrices.widest + matrices.largest)
    return total


class ExpertsChange(NamedTuple):
    """What FP8 changes for one row of the routed experts."""

    matmul_share: float = 1  # the time of the forward and of the input's gradient, as a share of that in bf16
    weight_gradient_share: float = 1
    forward_traffic: float = 0  # in bytes
    backward_traffic: float = 0
    peak_bytes: int = 0  # in the up projection's backward, which may then be the experts' peak


def experts_change(job: Job, kind: LayerKind, experts: Experts) -> ExpertsChange:
    if not job.layout.in_fp8 or not _casts_stacks(job.layout.layers[job.layout.layers_by_kind[kind][0]]):
        return ExpertsChange()
    backward_traffic = _BACKWARD_GATE_BYTES * experts.up
    if experts.trained_size:
        backward_traffic += _COLUMN_CAST_BYTES * (experts.up + experts.inner) + 2 * _GATHERED_CAST_BYTES * experts.outer
    peak_bytes = BF16_BYTES * (experts.up + experts.outer) + experts.up
    change = ExpertsChange(1, 1, _FORWARD_GATE_BYTES * experts.up, backward_traffic, peak_bytes)
    if not job.has_experts_kernel(kind):
        return change
    return change._replace(matmul_share=1 / FP8_SPEEDUP, weight_gradient_share=1 / _EXPERT_GRADIENT_SPEEDUP)


@lru_cache(64)
def _casts_stacks(layer: Unit) -> bool:
    return any(tensor.in_fp8 and len(tensor.shape) == 3 for tensor in layer.tensors)
