"""Applies a state's update rule to its planes, on the host or on the device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.core.buffers import UPDATE_PIECE_SIZE
from megatrain_cli.core.layout import ALIGNMENT, Unit
from megatrain_cli.core.state_format import span_in_groups
from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.optim.rules import Hyperparameters, rule_of
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import DeviceState, UnitState

_COMPILED_PIECE_SIZE = 2**30  # within the 32-bit indices that the kernel is compiled with


def hyperparameters(settings: OptimizerSettings, step: int, lr: float, gradient_scale: float) -> Hyperparameters:
    return Hyperparameters(step, lr, settings.betas, settings.eps, settings.weight_decay, gradient_scale)


def on_host(
    state: UnitState,
    start: int,
    gradient: NDArray[Any],
    hyper: Hyperparameters,
    *,
    weights: bool = True,
    moments: bool = True,
) -> None:
    """Updates the state from `start` that this piece of gradient covers. The weights must go before the moments."""
    stop = start + len(gradient)
    assert start % ALIGNMENT == stop % ALIGNMENT == 0 and stop <= state.unit.trained_size, "kernels check no bounds"
    rule = rule_of(state.state_format)
    unread = gradient[:0]  # of the weights' dtype
    for span, span_hyper in _by_decay(state.unit, start, stop, hyper):
        working = state.working[span] if weights else unread
        remainder = None
        if state.remainder is not None:
            remainder = state.remainder[span] if weights else unread
        held = {plane: values[span_in_groups(span, plane.group)] for plane, values in state.moments.items()}
        piece = gradient[span.start - start : span.stop - start]
        coefficients = rule.coefficients(span_hyper)
        rule.on_host(working, remainder, tuple(held.values()), piece, coefficients, weights, moments, 0)
        # What came from the disk is a copy. numpy skips an assignment of memory to itself.
        if weights:
            state.working[span] = working
            if state.remainder is not None and remainder is not None:
                state.remainder[span] = remainder
        if moments:
            for plane, values in state.moments.items():
                values[span_in_groups(span, plane.group)] = held[plane]


def on_device(state: DeviceState, gradient: Tensor, hyper: Hyperparameters, compiler: Compiler) -> None:
    rule = rule_of(state.state_format)

    def update_span(span: slice, coefficients: Tensor, kernel: Callable[..., None]) -> None:
        # Uncompiled, each operation makes a temporary.
        size = UPDATE_PIECE_SIZE if kernel is rule.on_device else _COMPILED_PIECE_SIZE
        for start in range(span.start, span.stop, size):
            cut = partial(_cut, slice(start, min(start + size, span.stop)))
            remainder = None if state.remainder is None else cut(state.remainder.tensor)
            moments = tuple(cut(values.tensor, plane.group) for plane, values in state.moments.items())
            position = torch.full((), 0, dtype=torch.int64, device=gradient.device)
            kernel(cut(state.working.tensor), remainder, moments, cut(gradient), coefficients, position)

    for span, span_hyper in _by_decay(state.unit, 0, state.unit.trained_size, hyper):
        # As a tensor, or each step's values would be compiled in.
        coefficients = torch.from_numpy(np.array(rule.coefficients(span_hyper))).to(gradient.device, non_blocking=True)
        compiler.run(rule.on_device, partial(update_span, span, coefficients))


def _cut(span: slice, whole: Tensor, group: int = 1) -> Tensor:
    # Detached, or the compiler would also look at the size of the tensor that it is a view of.
    return vary(whole[span_in_groups(span, group)].detach(), 0)


def _by_decay(unit: Unit, start: int, stop: int, hyper: Hyperparameters) -> Iterator[tuple[slice, Hyperparameters]]:
    """Cuts a span where the unit's weight decay ends."""
    boundary = min(max(unit.decayed_size, start), stop)
    if start < boundary:
        yield slice(start, boundary), hyper
    if boundary < stop:
        yield slice(boundary, stop), hyper._replace(weight_decay=0.0)
