"""Mixtures of experts: their shape, how their experts run, and the routers' logits for the balancing loss."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from megatrain_cli.core.layout import TensorLayout
from megatrain_cli.errors import UnsupportedError
from megatrain_cli.models import hf_patches
from megatrain_cli.models.config_settings import read_settings

# What the families call these settings.
EXPERT_COUNT = r"(moe_)?num_(local_|routed_)?experts|n_routed_experts"
EXPERTS_PER_TOKEN = r"(num_)?experts_per_tok(en)?|top_k_experts|moe_(k|top_?k)|num_selected_experts"
COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class ExpertSpec:
    """The shape of a model's mixture of experts. A dense model has one expert."""

    count: int
    per_token: int
    grouped: bool  # they take `experts_forward`. Otherwise all of them may run on every token

    @classmethod
    def of(cls, text_config: Any, layers: Sequence[nn.Module]) -> "ExpertSpec":
        settings = read_settings(text_config)
        # transformers gives this attribute to each block of experts whose forward can be chosen.
        grouped = any(hasattr(module, "is_transposed") for layer in layers for module in layer.modules())
        return cls(settings.first(EXPERT_COUNT) or 1, settings.first(EXPERTS_PER_TOKEN) or 1, grouped)

    def is_stack(self, tensor: TensorLayout) -> bool:
        """Whether the tensor holds a matrix for each expert."""
        return len(tensor.shape) == 3 and tensor.shape[0] == self.count

    def share_of_tokens(self, matrix: TensorLayout) -> float:
        """The share that passes through a matrix, which is less than all if it is one numbered expert's."""
        return self.per_token / self.count if re.search(r"experts\.\d+\.", matrix.names[0]) else 1


def is_in_an_expert(module_name: str) -> bool:
    return "expert" in module_name


def experts_forward() -> Callable[..., Tensor]:
    """The function that runs every block of stacked experts, on any device, in training and generation alike.

    Left to itself, transformers would choose one anew at each call, in code that the compiler is slow to trace.
    """
    return hf_patches.grouped_mm_experts()


@dataclass(frozen=True)
class Balancing:
    """The settings of the loss that balances the experts."""

    coefficient: float
    experts_per_token: int


def tap_routers(model: Any, layers: Sequence[nn.Module], note: Callable[[Tensor], None]) -> Balancing:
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
