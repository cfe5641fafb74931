"""What plain transformers gives for a few examples, on random weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.data.examples import Example
from megatrain_cli.models.build import build
from megatrain_cli.models.refusal import UnsupportedError
from megatrain_cli.models.shrink import LONGEST_PROBE
from megatrain_cli.models.units import weights_of

_FIRST_ID, _LAST_ID = 8, 100  # clear of the special tokens of a shrunken config
_COMMON_START = 10


@dataclass(frozen=True)
class Results:
    loss: float
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Plain:
    weights: dict[str, Tensor]
    # Groups of examples that could share a micro-batch. Each was run alone, and all but its last token has logits.
    unequal: list[list[Example]]
    logits: Tensor
    # Examples of one length, so that the model's own loss can take them as one batch with no padding.
    equal: list[Example]
    results: Results
    balancing: bool


def run_plainly(config: PreTrainedConfig, seed: int) -> Plain:
    torch.default_generator.manual_seed(seed)
    model = build(config, "eager", "eager")
    weights = _randomise(model)
    ids = torch.randint(_FIRST_ID, _LAST_ID, (4, LONGEST_PROBE))
    ids[1, :_COMMON_START] = ids[0, :_COMMON_START]
    # From the longest, as they are packed. Of a length that the config sets, one in the second group is on each side.
    groups = [[ids[0], ids[1], ids[2, :17]], [ids[3, :14], ids[2, -7:]]]
    with torch.no_grad():
        logits = [model.eval()(input_ids=row[None], use_cache=False).logits[0, :-1] for rows in groups for row in rows]
    if not all(own.isfinite().all() for own in logits):
        raise UnsupportedError("shrunk for the self-check, it gives values that are not finite")
    if (logits[0] - logits[1])[:_COMMON_START].norm() > 1e-3 * logits[0][:_COMMON_START].norm():
        raise UnsupportedError("its tokens see later ones, so it is not a causal language model")
    output = model.train()(input_ids=ids[2:], labels=ids[2:], use_cache=False)
    output.loss.backward()
    for weight, names in weights_of(model).items():
        if not torch.equal(weight, weights[names[0]]):
            raise UnsupportedError(f"its forward pass changes {names[0]}")
    gradients = {name: own.grad for name, own in model.named_parameters() if own.grad is not None}
    return Plain(
        weights=weights,
        unequal=[[_example(row) for row in rows] for rows in groups],
        logits=torch.cat(logits),
        equal=[_example(row) for row in ids[2:]],
        results=Results(output.loss.item(), gradients),
        balancing=isinstance(getattr(output, "aux_loss", None), Tensor),
    )


@torch.no_grad()
def _randomise(model: Any) -> dict[str, Tensor]:
    """As built, matrices are too small for a cap to bite, and scales of one and biases of zero hide mix-ups."""
    for weight in weights_of(model):
        if weight.is_floating_point() and weight.ndim >= 2:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        elif weight.is_floating_point():
            weight += 0.1 * torch.randn_like(weight)
    return {names[0]: weight.detach().clone() for weight, names in weights_of(model).items()}


def _example(row: Tensor) -> Example:
    ids = row.numpy().astype(np.int32)
    return Example(ids, ids)
