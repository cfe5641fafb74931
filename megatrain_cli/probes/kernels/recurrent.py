"""Trials of the recurrences' kernels and of the convolution's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from megatrain_cli.core.capabilities import Capabilities, Kernel
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.documents import Documents, describe_documents
from megatrain_cli.models.ops.recurrent import rules
from megatrain_cli.models.ops.recurrent.convolution import convolve
from megatrain_cli.probes.kernels.calls import ConvolutionCall, RecurrenceCall
from megatrain_cli.probes.kernels.trial import RAGGED, Draws, Results, Trial, Use, with_gradients

_RULES: dict[Kernel, Callable[..., tuple[Tensor, Tensor | None]]] = {
    Kernel.DELTA_RULE: rules.delta_rule,
    Kernel.CHANNEL_DELTA_RULE: rules.delta_rule,
    Kernel.DECAYED_ATTENTION: rules.decayed_attention,
    Kernel.SELECTIVE_SCAN: rules.selective_scan,
}
_ONE_DOCUMENT = (150,)
TUNING_TOKENS = 4096
_FLA_CHUNK = 64  # tokens
# With a decay for each channel, fla chooses among kernels by the chunks times the heads. One count from each range.
_CHUNK_COUNTS = (1024, 2048, 4096, 4352)
# Short documents leave chunks part empty, so a micro-batch may have as many as this many times its tokens would fill.
_MOST_CHUNK_PADDING = 4
_WEAK_DECAY = 0.06  # of the logarithm, at most. So weak that a state which leaks is still there many tokens later
# One head forgets this many times faster, as some real ones do. A kernel that divides by a decay then overflows.
_FORGETFUL = 200


def recurrence_trials(call: RecurrenceCall, use: Use) -> Iterator[Trial]:
    """The large calls come first, since fla tunes a kernel on the first inputs that it gets."""
    forms: list[tuple[tuple[int, ...], bool]] = [(RAGGED, False)]  # the lengths, and whether a state is carried
    sizes = [TUNING_TOKENS]  # even for a small run: Triton keeps the outcome for later ones
    if call.kernel is Kernel.SELECTIVE_SCAN:  # it is not tuned
        sizes = []
    elif call.kernel is Kernel.CHANNEL_DELTA_RULE:
        heads = call.state_shape[1]
        sizes = [count // heads * _FLA_CHUNK for count in _CHUNK_COUNTS]
        sizes = [min(size, _MOST_CHUNK_PADDING * use.most_tokens) for size in sizes]
        forms.append((_ONE_DOCUMENT, False))  # its backward also chooses by the number of documents
    if use.chunked_rows:
        forms.append((_ONE_DOCUMENT, True))
    for lengths, carries_state in forms:
        in_chunks = sum(-(-length // _FLA_CHUNK) * _FLA_CHUNK for length in lengths)
        for filler in dict.fromkeys([*(max(0, size - in_chunks) for size in sizes), 0]):
            yield _RecurrenceTrial(call, lengths, carries_state, filler)


def convolution_trials(call: ConvolutionCall, use: Use) -> Iterator[Trial]:
    yield _ConvolutionTrial(call, RAGGED, carries_state=False)
    if use.chunked_rows:
        yield _ConvolutionTrial(call, _ONE_DOCUMENT, carries_state=True)


def draw_operands(call: RecurrenceCall, draws: Draws, tokens: int) -> dict[str, Tensor]:
    """Those with an axis of tokens."""
    query, key, value, decay, *beta = ((tokens, *operand.shape) for operand in call.operands)
    inputs = {
        "queries": normalize(draws.normal(*query), dim=-1),
        "keys": normalize(draws.normal(*key), dim=-1),
        "values": draws.normal(*value),
    }
    if call.kernel is Kernel.SELECTIVE_SCAN:
        inputs["time steps"] = draws.uniform(*decay)
    else:
        inputs["decays"] = -_WEAK_DECAY * draws.uniform(*decay)
        inputs["decays"][:, 1:2] *= _FORGETFUL
    if beta:
        inputs["betas"] = draws.uniform(*beta[0])
    return {name: inputs[name].to(operand.dtype) for name, operand in zip(inputs, call.operands, strict=True)}


def draw_rates(call: RecurrenceCall, draws: Draws) -> Tensor:
    """Those of the selective scan."""
    rates = -draws.uniform(*call.state_shape)
    rates[1:2] *= _FORGETFUL
    return rates


def _documents(lengths: Sequence[int], device: Device, kernels: frozenset[Kernel]) -> Documents:
    return describe_documents(list(lengths), False, device.torch, widest_flash_head=0, reference=False, kernels=kernels)


@dataclass(frozen=True)
class _RecurrenceTrial(Trial):
    """For the kernel alone, the last document goes on for `filler` more tokens, which no earlier one's results see."""

    call: RecurrenceCall
    lengths: tuple[int, ...]
    carries_state: bool
    filler: int

    @property
    def is_optional(self) -> bool:
        return self.filler > 0

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, capabilities.kernels, self.filler)

    def by_twin(self, device: Device) -> Results:
        return self._run(device, frozenset(), 0)

    def _run(self, device: Device, kernels: frozenset[Kernel], filler: int) -> Results:
        draws = Draws(device)
        tokens = sum(self.lengths)
        inputs = {name: part.requires_grad_() for name, part in draw_operands(self.call, draws, tokens).items()}
        further = draw_operands(self.call, Draws(device, seed=1), filler)
        arguments = [torch.cat([inputs[name], further.pop(name)]) for name in inputs]
        if self.call.kernel is Kernel.SELECTIVE_SCAN:
            inputs["rates"] = draw_rates(self.call, draws)
            arguments.append(inputs["rates"].requires_grad_())
        if self.carries_state:
            inputs["first state"] = draws.normal(*self.call.state_shape).requires_grad_()
        documents = _documents([*self.lengths[:-1], self.lengths[-1] + filler], device, kernels)
        output, last_state = _RULES[self.call.kernel](*arguments, documents, inputs.get("first state"))
        outputs = {"output": output[:tokens]}
        if last_state is not None and not self.filler:
            outputs["last state"] = last_state
        return with_gradients(outputs, inputs, draws)


@dataclass(frozen=True)
class _ConvolutionTrial(Trial):
    call: ConvolutionCall
    lengths: tuple[int, ...]
    carries_state: bool

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, capabilities.kernels)

    def by_twin(self, device: Device) -> Results:
        return self._run(device, frozenset())

    def _run(self, device: Device, kernels: frozenset[Kernel]) -> Results:
        call = self.call
        draws = Draws(device)
        matrix = draws.normal(sum(self.lengths), call.matrix_width, dtype=call.dtype)
        inputs = {
            "inputs": matrix[:, call.first_column : call.first_column + call.channels],
            "taps": draws.normal(call.channels, call.taps),
            "bias": draws.normal(call.channels),
        }
        if self.carries_state:
            inputs["earlier inputs"] = draws.normal((call.taps - 1) * call.dilation, call.channels)
        columns, taps, bias, *earlier = (part.requires_grad_() for part in inputs.values())
        documents = _documents(self.lengths, device, kernels)
        output, _ = convolve(columns, taps, bias, "silu", call.dilation, documents, *earlier)
        return with_gradients({"output": output}, inputs, draws)
