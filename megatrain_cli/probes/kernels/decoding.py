"""Trials of the kernels as generation calls them: forward only, on a cache that is updated in place."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megatrain_cli.core.buffers import PAGE_TOKENS
from megatrain_cli.core.capabilities import Capabilities, Kernel
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.attention.paged import attend_pages
from megatrain_cli.models.ops.documents import describe_documents
from megatrain_cli.models.ops.recurrent.held import HeldCall
from megatrain_cli.models.ops.recurrent.twins import Rule
from megatrain_cli.probes.kernels.calls import AttentionCall, Call, ConvolutionCall, RecurrenceCall
from megatrain_cli.probes.kernels.recurrent import TUNING_TOKENS, draw_operands, draw_rates
from megatrain_cli.probes.kernels.trial import RAGGED, Draws, Results, Trial, Use

_RULES: dict[Kernel, Rule] = {
    Kernel.DELTA_RULE: "delta rule",
    Kernel.CHANNEL_DELTA_RULE: "delta rule",
    Kernel.DECAYED_ATTENTION: "decayed attention",
    Kernel.SELECTIVE_SCAN: "selective scan",
}
_PAGES = 64  # which the sequences share at random
_LONG = 700  # keys, past any window's
_WIDEST_WINDOW = 8192
_SHORT_LENGTHS = (0, 1, 16, 17, 65, 100)


def decoding_trials(kernel: Kernel, call: Call, use: Use) -> Iterator[Trial]:
    if isinstance(call, AttentionCall) and kernel is Kernel.PAGED_ATTENTION:
        # The keys of long sequences are split among programs, and those of short ones are not.
        long = _LONG + min(call.window or 0, _WIDEST_WINDOW)
        for lengths in (_SHORT_LENGTHS, (long, 0, 130)):
            yield _PagedTrial(call, use.dtype, lengths)
    elif isinstance(call, ConvolutionCall | RecurrenceCall) and kernel is Kernel.RECURRENT_STEP:
        yield _HeldTrial(call, kernel, (1, 1, 1))
    elif isinstance(call, RecurrenceCall) and kernel is call.kernel:
        # Prompts. They are long, since fla tunes a kernel on the first inputs that it gets.
        yield _HeldTrial(call, kernel, (*RAGGED, TUNING_TOKENS - sum(RAGGED)))


@dataclass(frozen=True)
class _PagedTrial(Trial):
    call: AttentionCall
    dtype: torch.dtype
    lengths: tuple[int, ...]

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, capabilities.kernels)

    def by_twin(self, device: Device) -> Results:
        return self._run(device, frozenset())

    def _run(self, device: Device, kernels: frozenset[Kernel]) -> Results:
        call = self.call
        draws = Draws(device)
        # Small scores would not reach a soft-cap.
        deviation = max(1.0, (call.softcap or 0) / 2)
        query = draws.normal(len(self.lengths), call.heads, call.head_size, dtype=self.dtype, deviation=deviation)
        keys, values = (
            draws.normal(_PAGES, PAGE_TOKENS, call.key_heads, size, dtype=self.dtype)
            for size in (call.head_size, call.value_size)
        )
        table = (_PAGES * draws.uniform(len(self.lengths), -(-max(self.lengths) // PAGE_TOKENS))).int() % _PAGES
        lengths = torch.tensor(self.lengths, dtype=torch.int32, device=device.torch)
        output = attend_pages(
            query,
            keys,
            values,
            table,
            lengths,
            kernels,
            scaling=call.head_size**-0.5,
            window=call.window,
            softcap=call.softcap,
            sinks=2 + draws.normal(call.heads) if call.has_sinks else None,
        )
        # Each apart, since the mean of many values is small beside one value.
        return {f"output at a length of {length}": row for length, row in zip(self.lengths, output, strict=True)}


@dataclass(frozen=True)
class _HeldTrial(Trial):
    """A step for each sequence, or a prompt. Every other place belongs to none of them."""

    call: ConvolutionCall | RecurrenceCall
    kernel: Kernel
    lengths: tuple[int, ...]

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, capabilities.kernels)

    def by_twin(self, device: Device) -> Results:
        return self._run(device, frozenset())

    def _run(self, device: Device, kernels: frozenset[Kernel]) -> Results:
        call = self.call
        draws = Draws(device)
        tokens = sum(self.lengths)
        places = 2 * torch.arange(len(self.lengths), device=device.torch).flip(0)
        documents = None
        if self.kernel is not Kernel.RECURRENT_STEP:
            documents = describe_documents(
                list(self.lengths), False, device.torch, widest_flash_head=0, reference=False, kernels=kernels
            )
        if isinstance(call, ConvolutionCall):
            states = draws.normal(2 * len(places), (call.taps - 1) * call.dilation * call.channels)
            inputs = draws.normal(tokens, call.channels, dtype=call.dtype)
            weight = draws.normal(call.channels, call.taps, dtype=call.dtype)
            output = HeldCall(states, places, kernels).convolve(inputs, weight, None, None, call.dilation)
        else:
            states = draws.normal(2 * len(places), math.prod(call.state_shape))
            operands = list(draw_operands(call, draws, tokens).values())
            if call.kernel is Kernel.SELECTIVE_SCAN:
                operands.append(draw_rates(call, draws))
            output = HeldCall(states, places, kernels, documents).recur(_RULES[call.kernel], operands)
        return {"output": output, "last state": states[places], "state of another sequence": states[1::2]}
