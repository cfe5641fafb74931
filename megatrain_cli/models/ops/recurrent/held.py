"""A recurrent layer's calls in generation, where each sequence's states wait in a row of one buffer: its place."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.shards import runs_of
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.documents import Documents, describe_documents
from megatrain_cli.models.ops.recurrent.convolution import convolve
from megatrain_cli.models.ops.recurrent.rules import RULES, kernel_of, state_shape
from megatrain_cli.models.ops.recurrent.steps import step_convolution, step_recurrence
from megatrain_cli.models.ops.recurrent.twins import Rule

_VALUES_AT_ONCE = 2**25  # of the states of the prompts that one call of a kernel reads


@dataclass
class HeldCall:
    """A call with a token for each of `places`, or with `documents`, a prompt. Padding needs a spare place."""

    states: Tensor  # fp32, [places, the layer's carried size]
    places: Tensor
    kernels: frozenset[Kernel]
    documents: Documents | None = None
    _sizes: list[int] = field(default_factory=list, init=False)  # of the states of the operations so far

    def restart(self) -> None:
        self._sizes.clear()

    def convolve(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int
    ) -> Tensor:
        channels, taps = weight.shape
        reach = (taps - 1) * dilation
        start = self._take(reach * channels)
        if self.documents is None:
            by_kernel = Kernel.RECURRENT_STEP in self.kernels
            sums: Tensor = step_convolution(inputs, weight, dilation, self.states, start, self.places, by_kernel)
            if bias is not None:
                sums = sums + bias
            if activation is not None:
                sums = hf_patches.activation_named(activation)(sums)
            return sums.to(inputs.dtype)
        output, _ = convolve(inputs, weight, bias, activation, dilation, self.documents)
        boundaries = self.documents.boundaries[:, None]
        tokens = boundaries[1:] + torch.arange(-reach, 0, device=inputs.device)
        latest = inputs[tokens.clamp(min=0)].float().where((tokens >= boundaries[:-1])[..., None], 0)
        _keep(latest.reshape(len(self.places), reach * channels), self.states, start, self.places)
        return output

    def recur(self, rule: Rule, operands: list[Tensor]) -> Tensor:
        start = self._take(math.prod(state_shape(rule, operands)))
        output: Tensor
        if self.documents is None:
            output = step_recurrence(
                rule, operands, self.states, start, self.places, Kernel.RECURRENT_STEP in self.kernels
            )
        else:
            by_kernel = kernel_of(rule, operands[3]) in self.kernels
            boundaries = self.documents.boundaries_on_host
            output = _read_prompts(rule, operands, self.states, start, self.places, boundaries, by_kernel)
        return output

    def _take(self, size: int) -> int:
        """Where the next operation's state starts."""
        start = sum(self._sizes)
        self._sizes.append(size)
        return start


# An operator, since the compiler may copy the whole buffer in order to write to a view of it.
@torch.library.custom_op("megatrain::keep_states", mutates_args=["states"])
def _keep(latest: Tensor, states: Tensor, start: int, places: Tensor) -> None:
    states[places, start : start + latest.shape[1]] = latest


@torch.library.custom_op("megatrain::read_prompts", mutates_args=["states"])
def _read_prompts(
    rule: str,
    operands: list[Tensor],
    states: Tensor,
    start: int,
    places: Tensor,
    boundaries_on_host: Tensor,
    by_kernel: bool,
) -> Tensor:
    """Runs a recurrence over prompts that lie end to end, and leaves each one's last state in its place."""
    shape = state_shape(rule, operands)
    size = math.prod(shape)
    held = states[:, start : start + size]
    is_scan = rule == "selective scan"
    by_token, weights = (operands[:4], operands[4:]) if is_scan else (operands, [])
    kernels = frozenset([kernel_of(rule, operands[3])] if by_kernel else [])
    offsets = boundaries_on_host.tolist()
    lengths = boundaries_on_host.diff().tolist()
    output = operands[2].new_empty(operands[2].shape)
    # Only fla's kernels return a state for each document.
    for run in runs_of(len(lengths), max(1, _VALUES_AT_ONCE // size) if by_kernel and not is_scan else 1):
        prompts = slice(run.start, run.stop)
        tokens = slice(offsets[run.start], offsets[run.stop])
        documents = describe_documents(
            lengths[prompts], False, states.device, widest_flash_head=0, reference=False, kernels=kernels
        )
        first = states.new_zeros(len(run), size)
        inputs = (operand[tokens] for operand in by_token)
        output[tokens], last = RULES[rule](*inputs, *weights, documents, first.view(-1, *shape[1:]))
        assert last is not None
        held[places[prompts]] = last.reshape(len(run), size)
    return output


@_read_prompts.register_fake
def _shape_of_output(rule: str, operands: list[Tensor], *_: Any) -> Tensor:
    return operands[2].new_empty(operands[2].shape)
