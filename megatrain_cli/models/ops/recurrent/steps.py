"""One token of the convolution or of a recurrence for each of some sequences, whose states are updated in place.

`states` is fp32 and [places, values]. An operation's state is the values from `start` on, in the shape that
convolution.py or rules.py gives it, and `places` has each sequence's row. Nothing here waits for the device.
"""

import math
from typing import Any

import torch
from torch import Tensor

from megatrain_cli.core.shards import runs_of
from megatrain_cli.models.ops.recurrent.rules import state_shape

_VALUES_AT_ONCE = 2**23  # of the states that a twin works on


@torch.library.custom_op("megatrain::step_convolution", mutates_args=["states"])
def step_convolution(
    inputs: Tensor, weight: Tensor, dilation: int, states: Tensor, start: int, places: Tensor, by_kernel: bool
) -> Tensor:
    """Convolves [sequences, channels] with [channels, taps]. The sums are in fp32, with no bias or activation."""
    if by_kernel:
        from megatrain_cli.models.ops.recurrent import triton_steps  # a CPU's torch comes without Triton

        return triton_steps.convolve(inputs, weight, dilation, states, start, places)
    channels, taps = weight.shape
    held = states[:, start : start + (taps - 1) * dilation * channels].unflatten(1, (-1, channels))
    window = torch.cat([held[places], inputs.float()[:, None]], 1)
    held[places] = window[:, 1:]
    return (window[:, ::dilation] * weight.float().t()).sum(1).contiguous()


@step_convolution.register_fake
def _shape_of_sums(inputs: Tensor, *_: Any) -> Tensor:
    return inputs.new_empty(inputs.shape, dtype=torch.float32)


@torch.library.custom_op("megatrain::step_recurrence", mutates_args=["states"])
def step_recurrence(
    rule: str, operands: list[Tensor], states: Tensor, start: int, places: Tensor, by_kernel: bool
) -> Tensor:
    """The output of a function in rules.py, given its arguments that come before the documents."""
    if by_kernel:
        from megatrain_cli.models.ops.recurrent import triton_steps

        step = triton_steps.scan if rule == "selective scan" else triton_steps.recur
        return step([operand.contiguous() for operand in operands], states, start, places)
    shape = state_shape(rule, operands)
    size = math.prod(shape)
    held = states[:, start : start + size]
    output = operands[2].new_empty(operands[2].shape)
    for run in runs_of(len(places), max(1, _VALUES_AT_ONCE // size)):
        rows = slice(run.start, run.stop)
        state = held[places[rows]]
        query, key, value, decay = (operand[rows].float() for operand in operands[:4])
        with torch.autocast(states.device.type, enabled=False):
            if rule == "selective scan":
                output[rows] = _scan(state.view(-1, *shape), query, key, value, decay, operands[4])
            else:
                beta = operands[4][rows].float() if rule == "delta rule" else None
                output[rows] = _recur(state.view(-1, *shape[1:]), query, key, value, decay, beta)
        held[places[rows]] = state
    return output


@step_recurrence.register_fake
def _shape_of_output(rule: str, operands: list[Tensor], *_: Any) -> Tensor:
    return operands[2].new_empty(operands[2].shape)


def _recur(state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> Tensor:
    """The delta rule, or with no `beta` decayed attention. It updates `state`."""
    query, key = (part.repeat_interleave(value.shape[1] // part.shape[1], 1)[:, :, None] for part in (query, key))
    state.mul_(log_decay.exp().reshape(*value.shape[:2], -1, 1))
    written = value[:, :, None]
    if beta is not None:
        written = beta[:, :, None, None] * (written - key @ state)
    return (query @ state.addcmul_(key.mT, written)).squeeze(2)


def _scan(state: Tensor, query: Tensor, key: Tensor, value: Tensor, time_step: Tensor, rates: Tensor) -> Tensor:
    """The selective scan. It updates `state`."""
    state.mul_((time_step[..., None] * rates).exp_())
    state.addcmul_((time_step * value)[..., None], key[:, None])
    return (state @ query[..., None]).squeeze(2)
