"""What the trials of all kernels share: inputs that can be drawn again, gradients, and the comparison."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.hardware.device import Device

# Of documents end to end. Some fill no block and some several, and they are many, so that a leak between them shows.
RAGGED = (70, 1, 130, 3, 45, 17, 64, 9)
# Of the norm. Rounding to bf16 moves a result by about 0.5%.
_TOLERANCE = 0.03

Results = dict[str, Tensor]  # each by the words that a notice has for it


@dataclass(frozen=True, kw_only=True)
class Use:
    """How a run will call the kernels, as far as is known before its plan."""

    dtype: torch.dtype
    decoding: bool = False  # it only generates
    samples: bool = False  # it trains, and also generates
    compiled: bool = False
    longest_example: int = 0
    most_tokens: int = 0  # in a micro-batch
    whole_rows: bool = False
    chunked_rows: bool = False
    expert_groups: bool = False
    compact_state: bool = False
    quantized: bool = False  # so frozen stacks may be lent as transposed views. Only the model's files tell

    @property
    def decodes(self) -> bool:
        return self.decoding or self.samples


class Trial(ABC):
    """One use of a kernel, which its twin repeats on the same inputs. The repr of a trial must tell it from others."""

    @abstractmethod
    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results: ...

    @abstractmethod
    def by_twin(self, device: Device) -> Results: ...

    @property
    def is_optional(self) -> bool:
        """Whether a run that lacks the memory for this trial cannot make such a call either."""
        return False


class Draws:
    """Random tensors that are the same each time. They take nothing from torch's own generators."""

    def __init__(self, device: Device, seed: int = 0) -> None:
        self._device = device.torch
        self._generator = torch.Generator(device.torch).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, deviation: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device).normal_(std=deviation, generator=self._generator)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, device=self._device, generator=self._generator)


def with_gradients(outputs: Mapping[str, Tensor], inputs: Mapping[str, Tensor], draws: Draws) -> Results:
    """The outputs, and the gradients that random ones of theirs give the inputs."""
    grad_outputs = [draws.normal(*output.shape).to(output.dtype) for output in outputs.values()]
    gradients = torch.autograd.grad(list(outputs.values()), list(inputs.values()), grad_outputs)
    results = {name: output.detach() for name, output in outputs.items()}
    return results | {f"gradient of the {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def disagreement(found: Results, expected: Results) -> str | None:
    """The first way in which a kernel's results differ from its twin's by more than rounding."""
    for name, right in expected.items():
        if not found[name].isfinite().all():
            return f"its {name} is not finite"
        error = (found[name].float() - right.float()).norm()
        size = right.float().norm()
        if error > _TOLERANCE * size:
            return f"its {name} is off by {float(error / size):.0%}"
    return None
