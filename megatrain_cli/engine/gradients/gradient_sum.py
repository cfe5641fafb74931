"""A unit's gradient, summed in fp32 over a step's micro-batches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain_cli.core.layout import ALIGNMENT, Unit


def gradients_of(pairs: Sequence[tuple[Tensor, Tensor | None]], inputs: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """The inputs' gradients, from pairs of outputs and theirs. An input that none of them depends on gets None."""
    pairs = [(output, grad_output) for output, grad_output in pairs if output.requires_grad]
    if not pairs:
        return (None,) * len(inputs)
    outputs, grad_outputs = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grad_outputs, allow_unused=True)


def tensors_in(flat: Tensor, unit: Unit) -> list[Tensor]:
    return [flat[tensor.offset : tensor.offset + tensor.size].view(tensor.shape) for tensor in unit.trained_tensors]


class GradientSum:
    """The sum, both flat and as a view for each trained tensor."""

    def __init__(self, unit: Unit, device: torch.device) -> None:
        self.unit = unit
        self.flat = torch.zeros(unit.trained_size, dtype=torch.float32, device=device)
        self.tensors = tensors_in(self.flat, unit)

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        for total, gradient in zip(self.tensors, gradients, strict=True):
            if gradient is not None:
                total.add_(gradient)


def add_rows(total: Tensor, ids: Tensor, rows: Tensor) -> None:
    # Each device gets the call that adds in a fixed order on it.
    if ids.is_cuda:
        total.index_put_((ids,), rows, accumulate=True)
    else:
        total.index_add_(0, ids, rows)


def squared_norm(flat: Tensor) -> Tensor:
    # In two stages: over hundreds of millions of values, one fp32 sum loses digits.
    row_norms: Tensor = torch.linalg.vector_norm(flat.view(-1, ALIGNMENT), dim=1)
    return row_norms.double().square().sum()
