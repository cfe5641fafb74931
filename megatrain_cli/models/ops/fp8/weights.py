"""Chooses the weights whose matmuls run in FP8, and casts them once for each visit of their unit."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from megatrain_cli.core.layout import TensorLayout, Unit
from megatrain_cli.models.lora.targets import routers_in
from megatrain_cli.models.ops.fp8.casts import FP8, CastWeight
from megatrain_cli.models.ops.fp8.linear import LatestInput, take_over_in_fp8
from megatrain_cli.models.ops.fp8.matmuls import matmuls_of
from megatrain_cli.models.ops.linear import plain_linears

WIDTH_MULTIPLE = 16  # which the GPU's FP8 matmuls need
# A matrix that is narrower than this for its length gives a recurrence's gates or decays. It would be no faster.
_THINNEST = 1 / 32


def weights_in_fp8(layers: Sequence[nn.Module]) -> set[Tensor]:
    """The weights of the layers that FP8 takes."""
    return {linear.weight for layer in layers for linear in _linears_in_fp8(layer)}


def _linears_in_fp8(layer: nn.Module) -> Iterator[nn.Linear]:
    """Its plain linear modules, but for those that pick experts or keys, where rounding would change the picks."""
    routers = tuple(routers_in(layer))
    for name, linear in plain_linears(layer).items():
        narrow, wide = sorted(linear.weight.shape)
        picks = f"{name}.".startswith(routers) or re.search(r"\bindexer\.", name)
        if not picks and narrow % WIDTH_MULTIPLE == 0 and wide % WIDTH_MULTIPLE == 0 and narrow >= _THINNEST * wide:
            yield linear


class Fp8Weights:
    """Lends each owner of such a weight its cast, as `NAME_fp8`. A module computes in FP8 only while it has that."""

    def __init__(self, model: nn.Module, layers: Sequence[nn.Module]) -> None:
        self._model = model
        self._room: Tensor | None = None  # the part of the buffer that no bound unit has
        self.latest_input = LatestInput()
        for layer in layers:
            for linear in _linears_in_fp8(layer):
                take_over_in_fp8(linear, self.latest_input)

    @contextmanager
    def casting_into(self, buffer: Tensor) -> Iterator[None]:
        """Has the units that are bound meanwhile compute in FP8. The buffer holds their `fp8_bytes`."""
        self._room = buffer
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
                    cast = self._empty_cast(tensor, backward)
                    _cast_into(cast, weight.detach())
                    for path, _, parameter in (name.rpartition(".") for name in tensor.names):
                        owners.append((self._model.get_submodule(path), f"{parameter}_fp8"))
                        setattr(*owners[-1], cast)
            yield
        finally:
            self._room = room
            for owner, attribute in owners:
                setattr(owner, attribute, None)

    def _empty_cast(self, tensor: TensorLayout, backward: bool) -> CastWeight:
        assert self._room is not None
        codes, transposed, scales = (part.data for part in self._room[: sum(tensor.fp8_bytes)].split(tensor.fp8_bytes))
        self._room = self._room[sum(tensor.fp8_bytes) :]
        *stacked, height, width = tensor.shape
        return CastWeight(
            codes.view(FP8).view(tensor.shape),
            transposed.view(FP8).view(*stacked, width, height) if backward else None,
            scales.view(torch.float32)[: tensor.shape[0]],
        )


def _cast_into(cast: CastWeight, weight: Tensor) -> None:
    matmuls_of(weight.device).cast_weight(weight, cast)
