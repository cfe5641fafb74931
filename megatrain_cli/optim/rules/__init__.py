"""Update rules. Each is a module with the functions of `UpdateRule`, which an `Encoding` names as its `rule`."""

from importlib import import_module
from typing import Any, NamedTuple, Protocol, cast

from torch import Tensor

from megatrain_cli.core.state_format import Encoding


class Hyperparameters(NamedTuple):
    """The settings of one update."""

    step: int  # counts updates, from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    gradient_scale: float  # from clipping
    seed: int = 0  # of a rule that rounds at random


class UpdateRule(Protocol):
    """Updates planes in place, for a run of whole blocks of ALIGNMENT parameters.

    `working` and `remainder` are the weights, as in `UnitState`. `moments` are in the encoding's order. Planes of bf16
    come as int16. Zeros with a gradient of zero must stay zeros, since they fill the gaps between tensors.
    `position` is the index of the run's first value among all of the model's, whatever the plan, ranks and threads.
    """

    COMPILED_PIECE_SIZE: int  # the most parameters that one compiled call of `on_device` may get

    def coefficients(self, hyper: Hyperparameters) -> Any:
        """A NamedTuple of np.float32, which the other two functions get as `c`."""

    def on_host(
        self,
        working: Any,
        remainder: Any,
        moments: Any,
        gradient: Any,
        c: Any,
        of_weights: bool,
        of_moments: bool,
        position: int,
    ) -> None:
        """Takes numpy arrays, on many threads at once. A bf16 gradient comes as int16 too.

        It writes the weights, the moments or both. The weights and then the moments must give the bits of both at once.
        """

    def on_device(
        self,
        working: Tensor,
        remainder: Tensor | None,
        moments: tuple[Tensor, ...],
        gradient: Tensor,
        c: Tensor,
        position: Tensor,
    ) -> None:
        """The same in torch, which may be compiled. `position` is an int64 scalar, or it would be compiled in."""


def rule_of(encoding: Encoding) -> UpdateRule:
    return cast(UpdateRule, import_module(f"{__name__}.{encoding.rule}"))
