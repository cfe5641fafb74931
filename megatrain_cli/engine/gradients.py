"""A unit's gradient, summed in fp32 over a step's micro-batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatrain_cli.plan.layout import ALIGNMENT, Unit


def gradients_of(pairs: Sequence[tuple[Tensor, Tensor | None]], inputs: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """From outputs and their gradients. An input that none of them depends on gets None."""
    pairs = [(output, upstream) for output, upstream in pairs if output.requires_grad]
    if not pairs:
        return (None,) * len(inputs)
    outputs, upstreams = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, upstreams, allow_unused=True)


def tensors_in(flat: Tensor, unit: Unit) -> list[Tensor]:
    return [flat[t.offset : t.offset + t.size].view(t.shape) for t in unit.trained_tensors]


class GradientSum:
    def __init__(self, unit: Unit, device: torch.device) -> None:
        self.unit = unit
        self.flat = torch.zeros(unit.trained_size, dtype=torch.float32, device=device)
        self.tensors = tensors_in(self.flat, unit)

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        for total, gradient in zip(self.tensors, gradients, strict=True):
            if gradient is not None:
                total.add_(gradient)

    def squared_norm(self) -> Tensor:
        # In two stages: over hundreds of millions of values, one fp32 sum loses digits.
        row_norms: Tensor = torch.linalg.vector_norm(self.flat.view(-1, ALIGNMENT), dim=1)
        return row_norms.double().square().sum()


class RowLookups(TorchFunctionMode):
    """Ends the autograd graph at each embedding lookup, so that its gradient can be added row by row.

    torch's own backward would make a dense table for each micro-batch, and on the CPU sum a token's rows in bf16.
    """

    def __init__(self) -> None:
        super().__init__()
        self._lookups: list[tuple[Tensor, Tensor, int | None, Tensor]] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.nn.functional.embedding:
            return result
        ids, table = args
        if not isinstance(table, torch.nn.Parameter) or not result.requires_grad:
            return result.float()
        rows = result.detach().float().requires_grad_()
        self._lookups.append((table, ids, kwargs["padding_idx"], rows))
        return rows.clone()  # some models scale it in place, which a leaf does not allow

    def backward(self, pairs: Sequence[tuple[Tensor, Tensor]], weights: Sequence[Tensor], total: GradientSum) -> None:
        """`pairs` are outputs and their gradients. `weights` are the bound ones of the unit that `total` belongs to."""
        sums = dict(zip(weights, total.tensors, strict=True))
        gradients = gradients_of(pairs, [*weights, *(rows for *_, rows in self._lookups)])
        total.add(gradients[: len(weights)])
        for (table, ids, padding_id, _), gradient in zip(self._lookups, gradients[len(weights) :], strict=True):
            if gradient is None:
                continue
            ids, gradient = ids.flatten(), gradient.flatten(0, -2)
            if padding_id is not None:
                gradient = gradient.masked_fill((ids == padding_id)[:, None], 0)
            # Each device gets the call that adds in a fixed order on it.
            if ids.is_cuda:
                sums[table].index_put_((ids,), gradient, accumulate=True)
            else:
                sums[table].index_add_(0, ids, gradient)
