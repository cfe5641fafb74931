"""The shape of a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from megatrain_cli.models import hf_patches
from megatrain_cli.models.config_settings import read_settings

# What the families call these settings.
EXPERT_COUNT = r"(moe_)?num_(local_|routed_)?experts|n_routed_experts"
EXPERTS_PER_TOKEN = r"(num_)?experts_per_tok(en)?|top_k_experts|moe_(k|top_?k)|num_selected_experts"


@dataclass(frozen=True)
class ExpertSpec:
    """The shape of a model's mixture of experts. A dense model has one expert."""

    count: int
    per_token: int
    grouped: bool  # they take `run_experts`. Otherwise all of them may run on every token

    @classmethod
    def of(cls, text_config: Any, layers: Sequence[nn.Module]) -> "ExpertSpec":
        settings = read_settings(text_config)
        grouped = any(hf_patches.is_experts_block(module) for layer in layers for module in layer.modules())
        return cls(settings.first(EXPERT_COUNT) or 1, settings.first(EXPERTS_PER_TOKEN) or 1, grouped)


def is_in_an_expert(module_name: str) -> bool:
    return "expert" in module_name
