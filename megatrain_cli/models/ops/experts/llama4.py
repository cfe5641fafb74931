"""Llama 4 runs every expert on every token, and zeroes the inputs of those not chosen. This runs only the chosen."""

from typing import Any

from torch import Tensor, nn

from megatrain_cli.models import hf_patches


class ChosenExperts(nn.Module):
    """Stands for Llama 4's feed-forward block."""

    router: Any
    experts: Any
    shared_expert: Any

    def forward(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        tokens = hidden.flatten(0, -2)
        scores, logits = self.router(tokens)
        choices = logits.topk(self.router.top_k).indices
        routed = self.experts(tokens, choices, scores.gather(1, choices))
        return self.shared_expert(tokens) + routed, logits


class _StackedExperts(nn.Module):
    """Llama 4's experts, called as any other family's are."""

    def forward(self, hidden: Tensor, choices: Tensor, routing_weights: Tensor) -> Tensor:
        return hf_patches.call_experts_backend(self, hidden, choices, routing_weights)


def run_only_chosen_experts(model: nn.Module) -> None:
    """Makes a block like any other's of each of Llama 4's. Other models are left as they are."""
    for module in model.modules():
        if type(module).__name__ == "Llama4TextMoe":
            block = hf_patches.swap_class(module, ChosenExperts).experts
            hf_patches.swap_class(block, _StackedExperts)
            hf_patches.declare_experts_block(block, is_transposed=True)
            block.weighs_inputs = True
