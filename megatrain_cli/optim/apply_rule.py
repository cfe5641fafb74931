"""AdamW with the arithmetic of torch.optim.AdamW, vectorised by numba, which compiles it in memory.

It is one pass over memory, or two that give the same bits: first the weights, which are wanted soon, then the moments.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from megatrain_cli.core.layout import ALIGNMENT, Unit
from megatrain_cli.optim.intrinsics import as_bits, as_float, prefetch
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import UnitState

# numpy's error model drops the check for division by zero, which would keep the loops from being vectorised.
_compile = numba.njit(nogil=True, error_model="numpy")
# In elements.
_BLOCK = ALIGNMENT // 2
_LOOK_AHEAD = 1024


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


def hyperparameters(settings: OptimizerSettings, step: int, lr: float, gradient_scale: float) -> Coefficients:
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


@numba.njit(inline="always")
def _fetch_ahead(array: Any, start: int) -> None:
    """Five streams a core are more than the hardware's prefetcher keeps up with. Asking gains about 15% on a Xeon."""
    address = np.intp(array.ctypes.data) + (start + _LOOK_AHEAD) * array.itemsize
    for line in range(0, _BLOCK * array.itemsize, 64):
        prefetch(address + line)


@numba.njit(inline="always")
def _moments(gradient: Any, first: Any, second: Any, c: Coefficients) -> tuple[Any, Any]:
    gradient = gradient * c.gradient_scale
    return first + (gradient - first) * c.one_less_beta1, second * c.beta2 + c.one_less_beta2 * gradient * gradient


@cache
def _kernel(in_planes: bool, of_weights: bool, of_moments: bool) -> Callable[..., None]:
    """The flags are constants to the compiler. Planes are joined and split as UnitState does it."""

    def run(working: Any, remainders: Any, gradients: Any, firsts: Any, seconds: Any, c: Coefficients) -> None:
        for start in range(0, len(gradients), _BLOCK):
            if of_weights:
                _fetch_ahead(working, start)
                if in_planes:
                    _fetch_ahead(remainders, start)
            _fetch_ahead(gradients, start)
            _fetch_ahead(firsts, start)
            _fetch_ahead(seconds, start)
            for offset in range(_BLOCK):
                i = np.uintp(start + offset)  # unsigned, or numba checks it for Python's negative indexing
                gradient = as_float(np.int32(gradients[i] << 16)) if in_planes else gradients[i]
                first, second = _moments(gradient, firsts[i], seconds[i], c)
                if of_moments:
                    firsts[i] = first
                    seconds[i] = second
                if of_weights:
                    change = c.step_size * first / (np.sqrt(second) * c.second_correction + c.eps)
                    if in_planes:
                        bits = as_bits(as_float(np.int32((working[i] << 16) + remainders[i])) * c.decay - change)
                        working[i] = np.int32(bits + 0x8000) >> 16
                        remainders[i] = bits
                    else:
                        working[i] = working[i] * c.decay - change

    compiled: Callable[..., None] = _compile(run)
    return compiled


def on_host(
    state: UnitState, start: int, gradient: np.ndarray, c: Coefficients, *, weights: bool = True, moments: bool = True
) -> None:
    """Update the state from `start` that this piece of gradient covers. The weights must go before the moments."""
    stop = start + len(gradient)
    assert start % _BLOCK == stop % _BLOCK == 0 and stop <= state.unit.trained_size, "the kernels check no bounds"
    kernel = _kernel(state.remainder is not None, weights, moments)
    for span, span_c in by_decay(state.unit, start, stop, c):
        working = state.working_array[span] if weights else gradient[:0]  # not read, and of the same dtype
        remainder = None if state.remainder is None else state.remainder[span] if weights else working
        first = state.first_moment[span]
        second = state.second_moment[span]
        kernel(working, remainder, gradient[span.start - start : span.stop - start], first, second, span_c)
        # What came from the disk is a copy. numpy skips an assignment of memory to itself.
        if weights:
            state.working_array[span] = working
            if state.remainder is not None and remainder is not None:
                state.remainder[span] = remainder
        if moments:
            state.first_moment[span] = first
            state.second_moment[span] = second


def by_decay(unit: Unit, start: int, stop: int, c: Coefficients) -> Iterator[tuple[slice, Coefficients]]:
    """Cuts a span where the unit's weight decay ends."""
    boundary = min(max(unit.decayed_size, start), stop)
    if start < boundary:
        yield slice(start, boundary), c
    if boundary < stop:
        yield slice(boundary, stop), c._replace(decay=np.float32(1))
