"""AdamW in one vectorised pass over memory, with the arithmetic of torch.optim.AdamW. numba compiles it in memory."""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.extending import intrinsic

from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.store.state import UnitState

# numpy's error model drops the check for division by zero, which would keep the loops from being vectorised.
_compile = numba.njit(nogil=True, error_model="numpy")


class Coefficients(NamedTuple):
    """Worked out in double precision and rounded once, as torch does."""

    gradient_scale: np.float32
    decay: np.float32
    one_less_beta1: np.float32
    beta2: np.float32
    one_less_beta2: np.float32
    second_correction: np.float32
    eps: np.float32
    step_size: np.float32


def coefficients(settings: OptimizerSettings, step: int, lr: float, gradient_scale: float) -> Coefficients:
    beta1, beta2 = settings.betas
    values = (
        gradient_scale,
        1 - lr * settings.weight_decay,
        1 - beta1,
        beta2,
        1 - beta2,
        1 / math.sqrt(1 - beta2**step),
        settings.eps,
        lr / (1 - beta1**step),
    )
    return Coefficients(*np.array(values, np.float32))


def _bitcast(source: Any, target: Any) -> Any:
    def typer(_context: Any, _value: Any) -> Any:
        def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return intrinsic(typer)


_as_float = _bitcast(numba.int32, numba.float32)
_as_bits = _bitcast(numba.float32, numba.int32)


@numba.njit(inline="always")
def _adamw(weight: Any, gradient: Any, first: Any, second: Any, c: Coefficients) -> tuple[Any, Any, Any]:
    gradient = gradient * c.gradient_scale
    first = first + (gradient - first) * c.one_less_beta1
    second = second * c.beta2 + c.one_less_beta2 * gradient * gradient
    weight = weight * c.decay - c.step_size * first / (np.sqrt(second) * c.second_correction + c.eps)
    return weight, first, second


@_compile
def _update_words(weights: Any, gradients: Any, firsts: Any, seconds: Any, c: Coefficients) -> None:
    for i in range(len(gradients)):
        weights[i], firsts[i], seconds[i] = _adamw(weights[i], gradients[i], firsts[i], seconds[i], c)


@_compile
def _update_planes(rounded: Any, remainders: Any, gradients: Any, firsts: Any, seconds: Any, c: Coefficients) -> None:
    """Joins and splits the two planes as UnitState does."""
    for i in range(len(gradients)):
        weight = _as_float(np.int32((rounded[i] << 16) + remainders[i]))
        gradient = _as_float(np.int32(gradients[i] << 16))
        weight, firsts[i], seconds[i] = _adamw(weight, gradient, firsts[i], seconds[i], c)
        bits = _as_bits(weight)
        rounded[i] = np.int32(bits + 0x8000) >> 16
        remainders[i] = bits


def update(state: UnitState, start: int, gradient: torch.Tensor, c: Coefficients) -> None:
    """Update the weights from `start` that this piece of gradient covers."""
    stop = start + len(gradient)
    boundary = min(max(state.unit.decayed_size, start), stop)
    for span, span_c in ((slice(start, boundary), c), (slice(boundary, stop), c._replace(decay=np.float32(1)))):
        if span.start == span.stop:
            continue
        part = _array(gradient)[span.start - start : span.stop - start]
        moments = _array(state.first_moment)[span], _array(state.second_moment)[span]
        if state.remainder is None:
            _update_words(_array(state.working)[span], part, *moments, span_c)
        else:
            _update_planes(_array(state.working)[span], _array(state.remainder)[span], part, *moments, span_c)


def _array(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
