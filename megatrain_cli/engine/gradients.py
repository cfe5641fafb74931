"""A unit's gradient, summed in fp32 over a step's micro-batches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatrain_cli.plan.layout import ALIGNMENT, Unit


class GradientSum:
    def __init__(self, unit: Unit, device: torch.device) -> None:
        self.unit = unit
        self.flat = torch.zeros(unit.size, dtype=torch.float32, device=device)
        self.tensors = [self.flat[t.offset : t.offset + t.size].view(t.shape) for t in unit.tensors]

    def add(self, gradients: Sequence[Tensor]) -> None:
        for total, gradient in zip(self.tensors, gradients, strict=True):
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
        rows = result.detach().float().requires_grad_()
        self._lookups.append((table, ids, kwargs["padding_idx"], rows))
        return rows

    def backward(self, output: Tensor, upstream: Tensor, tables: Sequence[Tensor], total: GradientSum) -> None:
        """`tables` are the bound parameters of the unit that `total` belongs to."""
        sums = dict(zip(tables, total.tensors, strict=True))
        gradients = torch.autograd.grad(output, [rows for *_, rows in self._lookups], upstream)
        for (table, ids, padding_id, _), gradient in zip(self._lookups, gradients, strict=True):
            ids, gradient = ids.flatten(), gradient.flatten(0, -2)
            if padding_id is not None:
                gradient = gradient.masked_fill((ids == padding_id)[:, None], 0)
            # Each device gets the call that adds in a fixed order on it.
            if ids.is_cuda:
                sums[table].index_put_((ids,), gradient, accumulate=True)
            else:
                sums[table].index_add_(0, ids, gradient)
