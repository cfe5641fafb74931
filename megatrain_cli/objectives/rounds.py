"""A round of GRPO: the completions of several steps, which one state of the weights has sampled."""

import io
import json
import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.objectives.batcher import Indices
from megatrain_cli.plan.job import Workload

_LEAST_SPREAD = 1e-4
_NOTES = ("fingerprint", "logged")
_BYTES_A_TOKEN = 8  # its id and its log-probability


@dataclass(frozen=True)
class Share:
    """One step's part of a round, on all ranks. Sequences go prompt by prompt, and tokens sequence by sequence."""

    fingerprint: str  # of the training data, into which `rows` point
    rows: Indices
    lengths: Indices  # of the completions
    tokens: NDArray[np.int32]
    scores: NDArray[np.float64]  # [rewards, prompts, completions]
    advantages: NDArray[np.float64]  # [prompts, completions]
    # Under the weights that sampled. It is empty in a round's first step, which still has those weights.
    log_probabilities: NDArray[np.float32]
    logged: dict[str, list[Any]]  # what the rewards have logged of the first group

    @property
    def starts(self) -> Indices:
        """Where each completion begins in `tokens`."""
        return np.cumsum(self.lengths) - self.lengths

    def completions(self) -> list[NDArray[np.int32]]:
        return np.split(self.tokens, self.starts[1:])


def advantages_of(rewards: NDArray[np.float64], scale: str = "group") -> NDArray[np.float64]:
    """Normalizes rewards of [prompts, completions], of which a NaN takes no part and gets 0.

    Equal ones give exact zeros, whatever their mean rounds to.
    """
    scored = np.ma.masked_invalid(rewards)
    centred = np.where(are_equal(rewards)[:, None], 0, (scored - scored.mean(1, keepdims=True)).filled(0))
    if scale == "none":
        return centred
    return centred / (deviations(rewards if scale == "group" else rewards.reshape(1, -1))[:, None] + _LEAST_SPREAD)


def deviations(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each row's sample standard deviation, without its NaNs. It is 0 for fewer than two rewards."""
    return np.asarray(np.ma.masked_invalid(rewards).std(1, ddof=1).filled(0))


def are_equal(rewards: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray(~(np.fmax.reduce(rewards, axis=1) > np.fmin.reduce(rewards, axis=1)))


def most_round_bytes(workload: Workload) -> int:
    """About the size of round.npz at its largest. The prompts' tokens stand in for all but the completions."""
    return math.ceil(_BYTES_A_TOKEN * (workload.round_steps - 1) * workload.all_tokens)


def encode_shares(shares: dict[int, Share]) -> bytes:
    """The content of a checkpoint's round.npz. The keys are steps."""
    arrays: dict[str, Any] = {}
    for step, share in shares.items():
        for name, value in vars(share).items():
            arrays[f"{step}.{name}"] = np.frombuffer(json.dumps(value).encode(), np.uint8) if name in _NOTES else value
    content = io.BytesIO()
    np.savez(content, **arrays)
    return content.getvalue()


def decode_shares(content: bytes) -> dict[int, Share]:
    shares = {}
    with np.load(io.BytesIO(content)) as arrays:
        for step in sorted({int(name.partition(".")[0]) for name in arrays.files}):
            values = {field.name: arrays[f"{step}.{field.name}"] for field in fields(Share)}
            shares[step] = Share(**values | {name: json.loads(values[name].tobytes()) for name in _NOTES})
    return shares
