"""Taps the routers' logits, for the loss that balances the experts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from megatrain_cli.errors import UnsupportedError

COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class Balancing:
    """The settings of the loss that balances the experts."""

    coefficient: float
    experts_per_token: int


def tap_routers(model: Any, layers: Iterable[nn.Module], note: Callable[[Tensor], None]) -> Balancing:
    """From now on `note` gets the logits of each router that runs. The model declares where they come from."""
    config = model.config.get_text_config()
    recorder: Any = model.get_decoder().can_record_outputs.get("router_logits")
    coefficient = next((getattr(config, name) for name in COEFFICIENTS if hasattr(config, name)), None)
    if getattr(recorder, "target_class", None) is None or coefficient is None:
        raise UnsupportedError("its balancing loss is of an unknown kind. Set output_router_logits=false to do without")
    index = recorder.index
    part = (recorder.layer_name or "").strip(".")

    def tap(_module: nn.Module, _inputs: Any, output: Any) -> None:
        note(output[index] if isinstance(output, tuple) else output)

    for layer in layers:
        for name, module in layer.named_modules():
            if isinstance(module, recorder.target_class) and (not part or f".{part}." in f".{name}."):
                module.register_forward_hook(tap)
    return Balancing(coefficient, config.num_experts_per_tok)
