"""Applies a state's update rules to its planes, on the host or on the device."""

from collections.abc import Callable, Collection, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.core.buffers import UPDATE_PIECE_SIZE
from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layout import ALIGNMENT
from megatrain_cli.core.state_format import COMPACT_ENCODING, FP32_ENCODING, Encoding, span_in_groups
from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.optim.rules import Hyperparameters, rule_of
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import DeviceState, UnitState
from megatrain_cli.state.values import Values


class _Run(NamedTuple):
    """Parameters of a unit that one call of a rule can update."""

    span: slice
    encoding: Encoding
    hyper: Hyperparameters
    position: int  # of the first, among all of the model's values


def hyperparameters(
    settings: OptimizerSettings, step: int, lr: float, gradient_scale: float, seed: int = 0
) -> Hyperparameters:
    return Hyperparameters(step, lr, settings.betas, settings.eps, settings.weight_decay, gradient_scale, seed)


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
    for span, encoding, span_hyper, position in _runs(state, start, stop, hyper):
        rule = rule_of(encoding)
        remainders = state.short_remainder if encoding.is_short else state.remainder
        working = _read(state.working, span, weights)
        remainder = None if remainders is None else _read(remainders, span, weights)
        held = {plane: state.moments[plane][span_in_groups(span, plane.group)] for plane in encoding.moments}
        piece = gradient[span.start - start : span.stop - start]
        coefficients = rule.coefficients(span_hyper)
        rule.on_host(working, remainder, tuple(held.values()), piece, coefficients, weights, moments, position)
        # What came from the disk is a copy. numpy skips an assignment of memory to itself.
        if weights:
            state.working[span] = working
            if remainders is not None and remainder is not None:
                remainders[span] = remainder
        if moments:
            for plane, values in held.items():
                state.moments[plane][span_in_groups(span, plane.group)] = values


def _read(values: Values, span: slice, wanted: bool) -> NDArray[Any]:
    return values[span] if wanted else np.empty(0, values.dtype)


def on_device(
    state: DeviceState, gradient: Tensor, hyper: Hyperparameters, compiler: Compiler, kernels: Collection[Kernel] = ()
) -> None:
    for run in _runs(state, 0, state.unit.trained_size, hyper):
        # As a tensor, or each step's values would be compiled in.
        values = np.array(rule_of(run.encoding).coefficients(run.hyper))
        coefficients = torch.from_numpy(values).to(gradient.device, non_blocking=True)
        if run.encoding == COMPACT_ENCODING and Kernel.COMPACT_UPDATE in kernels:
            _update_by_kernel(state, run, gradient, coefficients)
        else:
            _update_in_pieces(state, run, gradient, coefficients, compiler)


def _update_by_kernel(state: DeviceState, run: _Run, gradient: Tensor, coefficients: Tensor) -> None:
    from megatrain_cli.optim.rules import triton_compact

    assert state.short_remainder is not None, "only bf16 has kernels"
    weights = state.working.part(run.span), state.short_remainder.part(run.span)
    moments = _moments_in(state, run.encoding, run.span)
    triton_compact.update(*weights, moments, gradient[run.span], coefficients, run.position)


def _moments_in(state: DeviceState, encoding: Encoding, span: slice) -> tuple[Tensor, ...]:
    return tuple(state.moments[plane].part(span_in_groups(span, plane.group)) for plane in encoding.moments)


def _update_in_pieces(
    state: DeviceState, run: _Run, gradient: Tensor, coefficients: Tensor, compiler: Compiler
) -> None:
    rule = rule_of(run.encoding)
    remainders = state.short_remainder if run.encoding.is_short else state.remainder
    start = run.span.start

    def update(kernel: Callable[..., None]) -> None:
        nonlocal start  # if a later piece fails to compile, the eager attempt must not update the earlier ones again
        # Uncompiled, each operation makes a temporary.
        size = UPDATE_PIECE_SIZE if kernel is rule.on_device else rule.COMPILED_PIECE_SIZE
        while start < run.span.stop:
            span = slice(start, min(start + size, run.span.stop))
            working = _alone(state.working.part(span))
            remainder = None if remainders is None else _alone(remainders.part(span))
            planes = _moments_in(state, run.encoding, span)
            position = torch.full((), run.position + start - run.span.start, dtype=torch.int64, device=gradient.device)
            kernel(working, remainder, tuple(map(_alone, planes)), _alone(gradient[span]), coefficients, position)
            start = span.stop

    compiler.run(rule.on_device, update)


def _alone(part: Tensor) -> Tensor:
    # Detached, or the compiler would also look at the size of the tensor that it is a view of.
    return vary(part.detach(), 0)


def _runs(state: UnitState, start: int, stop: int, hyper: Hyperparameters) -> Iterator[_Run]:
    """Cuts a span where the unit's matrices end, and where a shard goes on from another place in the model."""
    matrices_end = state.unit.decayed_size
    cuts = {cut for cut in (matrices_end, *(origin.offset for origin in state.origins)) if start < cut < stop}
    for first, last in pairwise(sorted({start, *cuts, stop})):
        origin = max(origin for origin in state.origins if origin.offset <= first)
        position = origin.position + first - origin.offset
        if first < matrices_end:
            yield _Run(slice(first, last), state.state_format.matrices, hyper, position)
        else:
            yield _Run(slice(first, last), FP32_ENCODING, hyper._replace(weight_decay=0.0), position)
