"""How a model is to be run. The self-check finds the fastest way that is exact."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Method:
    # Ours keeps the documents of a row apart. The other two are the model's own, with its own masks.
    attention: Literal["megatrain", "sdpa", "eager"] = "eager"
    reference: bool = False  # the recipe asks for the model's reference arithmetic
    packing: bool = False
    padding: bool = True  # rows of unequal length may share a micro-batch
    balancing: bool = False  # the loss has a term that balances the experts
    idle: frozenset[str] = frozenset()  # parameters that get no gradient from text, which torch.optim leaves alone
