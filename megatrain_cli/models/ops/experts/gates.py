"""The gates between an expert's two projections that the kernels can compute, and how to tell that a block has one."""

from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatrain_cli.models import hf_patches

_NO_LIMIT = torch.finfo(torch.float32).max


class Gate(NamedTuple):
    """SwiGLU and its variants: gate x sigmoid(slope x gate) x (up + shift), with both inputs clamped to a limit."""

    interleaved: bool  # the gate's and the up projection's outputs alternate, where otherwise each has a half
    slope: float = 1.0
    limit: float = _NO_LIMIT  # the gate is clamped from above only
    shift: float = 0.0

    def __call__(self, rows: Tensor) -> Tensor:
        gate, up = self._parts(rows)
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(self.slope * gate) * (up.clamp(-self.limit, self.limit) + self.shift)

    def input_gradient(self, rows: Tensor, grad_output: Tensor) -> Tensor:
        gate, up = self._parts(rows)
        clamped = gate.clamp(max=self.limit)
        sigmoid = torch.sigmoid(self.slope * clamped)
        grad_gate = (
            sigmoid * (1 + self.slope * clamped * (1 - sigmoid)) * (up.clamp(-self.limit, self.limit) + self.shift)
        )
        grad_gate = (grad_output * grad_gate).where(gate <= self.limit, 0)
        grad_up = (grad_output * clamped * sigmoid).where(up.abs() <= self.limit, 0)
        return torch.stack([grad_gate, grad_up], dim=2 if self.interleaved else 1).flatten(1)

    def _parts(self, rows: Tensor) -> tuple[Tensor, ...]:
        return (rows[:, ::2], rows[:, 1::2]) if self.interleaved else rows.chunk(2, dim=1)


def recognize_gate(block: Any) -> Gate | None:
    """The gate that gives what the block's code does, over inputs from tiny to huge. Families name it in many ways."""
    if not block.has_gate or any(name.count(".") for name, _ in block.named_parameters()):
        return None
    draws = torch.randn(64, 16, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
    rows = draws * torch.logspace(-2, 6, len(draws), dtype=torch.float64, device="cpu")[:, None]
    expected = hf_patches.activate_experts(block, rows)
    slope = getattr(block, "swiglu_alpha", None) or getattr(block, "alpha", None) or 1
    limit = getattr(block, "swiglu_limit", None) or getattr(block, "limit", None) or _NO_LIMIT
    for interleaved, shift in product((False, True), (0.0, 1.0)):
        gate = Gate(interleaved, float(slope), min(float(limit), _NO_LIMIT), shift)
        if torch.allclose(gate(rows), expected.double(), rtol=1e-5, atol=1e-9):
            return gate
    return None
