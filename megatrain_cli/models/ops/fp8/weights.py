"""Chooses the weights whose matmuls run in FP8, and casts them once for each visit of their unit."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatrain_cli.core.capabilities import FP8_WIDTH_MULTIPLE
from megatrain_cli.core.layout import TensorLayout, Unit
from megatrain_cli.models import hf_patches
from megatrain_cli.models.lora.targets import routers_in
from megatrain_cli.models.ops.experts.block import STACKS
from megatrain_cli.models.ops.experts.fp8 import cast_stack
from megatrain_cli.models.ops.fp8.casts import FP8, CastWeight
from megatrain_cli.models.ops.fp8.linear import LatestInput, take_over_in_fp8
from megatrain_cli.models.ops.fp8.matmuls import matmuls_of
from megatrain_cli.models.ops.linear import plain_linears

# A matrix that is narrower than this for its length gives a recurrence's gates or decays. It would be no faster.
_THINNEST = 1 / 32


def weights_in_fp8(layers: Sequence[nn.Module], width_multiple: int) -> set[Tensor]:
    """The weights of the layers that FP8 takes."""
    matrices = {linear.weight for layer in layers for linear in _linears_in_fp8(layer, width_multiple)}
    return matrices | {stack for layer in layers for stack in _stacks_in_fp8(layer, width_multiple)}


def has_fp8_widths(shape: Sequence[int], multiple: int = FP8_WIDTH_MULTIPLE) -> bool:
    return all(width % multiple == 0 for width in shape[-2:])


def _stacks_in_fp8(layer: nn.Module, width_multiple: int) -> Iterator[Tensor]:
    """Those of the experts that run our matmuls, and not the model's own code."""
    for block in filter(hf_patches.runs_experts_backend, layer.modules()):
        for name, stack in block.named_parameters():
            if name in STACKS and has_fp8_widths(stack.shape, width_multiple):
                yield stack


def _linears_in_fp8(layer: nn.Module, width_multiple: int) -> Iterator[nn.Linear]:
    """Its plain linear modules, but for those that pick experts or keys, where rounding would change the picks."""
    routers = tuple(routers_in(layer))
    for name, linear in plain_linears(layer).items():
        narrow, wide = sorted(linear.weight.shape)
        picks = f"{name}.".startswith(routers) or re.search(r"\bindexer\.", name)
        if not picks and has_fp8_widths(linear.weight.shape, width_multiple) and narrow >= _THINNEST * wide:
            yield linear


class Fp8Weights:
    """Lends each owner of such a weight its cast, as `NAME_fp8`. A module computes in FP8 only while it has that."""

    def __init__(self, model: nn.Module, weights: set[Tensor]) -> None:
        self._model = model
        self._room: Tensor | None = None  # the part of the buffer that no bound unit has
        self._headroom = 1.0
        self.latest_input = LatestInput()
        for linear in plain_linears(model).values():
            if linear.weight in weights:
                take_over_in_fp8(linear, self.latest_input)

    @contextmanager
    def casting_into(self, buffer: Tensor, seed: Sequence[int] | None) -> Iterator[None]:
        """Has the units that are bound meanwhile compute in FP8. The buffer holds their `fp8_bytes`.

        A weight moves so slowly that it would round the same way for a whole run, and the model would learn to make up
        for errors that its export does not have. So `seed` draws a factor from 1 to 2 for the scales, which shifts the
        codes' values by up to one binade. Over the steps, each weight's errors then cancel.
        """
        self._room = buffer
        self._headroom = 1.0 if seed is None else 2 ** np.random.default_rng(seed).random()
        try:
            yield
        finally:
            self._room = None

    @contextmanager
    def lent(self, unit: Unit, weights: Sequence[Tensor], *, backward: bool) -> Iterator[None]:
        room = self._room
        if room is None:
            yield
            return
        owners = []
        try:
            for tensor, weight in zip(unit.tensors, weights, strict=True):
                if tensor.in_fp8:
                    cast = self._cast(tensor, weight.detach(), backward)
                    for path, _, parameter in (name.rpartition(".") for name in tensor.names):
                        owners.append((self._model.get_submodule(path), f"{parameter}_fp8"))
                        setattr(*owners[-1], cast)
            yield
        finally:
            self._room = room
            for owner, attribute in owners:
                setattr(owner, attribute, None)

    def _cast(self, tensor: TensorLayout, weight: Tensor, backward: bool) -> CastWeight:
        if weight.ndim == 2:
            cast = self._empty_cast(tensor, weight.shape, backward)
            matmuls_of(weight.device).cast_weight(weight, cast, self._headroom)
            return cast
        block: Any = self._model.get_submodule(tensor.names[0].rpartition(".")[0])
        stack = weight.mT if block.is_transposed else weight
        cast = self._empty_cast(tensor, stack.shape, backward)
        cast_stack(stack, cast, block.fast, self._headroom)
        return cast

    def _empty_cast(self, tensor: TensorLayout, shape: torch.Size, backward: bool) -> CastWeight:
        assert self._room is not None
        codes, transposed, scales = (part.data for part in self._room[: sum(tensor.fp8_bytes)].split(tensor.fp8_bytes))
        self._room = self._room[sum(tensor.fp8_bytes) :]
        *stacked, height, width = shape
        return CastWeight(
            codes.view(FP8)[: tensor.size].view(shape),
            transposed.view(FP8)[: tensor.size].view(*stacked, width, height) if backward else None,
            scales.view(torch.float32)[: tensor.shape[0]],
        )
