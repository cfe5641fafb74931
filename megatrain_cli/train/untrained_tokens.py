"""Warns when the data uses added tokens whose embeddings the starting model never trained."""

from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.special_tokens import special_tokens_used
from megatrain_cli.data.tokenizer import load_tokenizer
from megatrain_cli.events import Notice, Report
from megatrain_cli.models.units import weights_of
from megatrain_cli.store.state import Store
from megatrain_cli.train.setup import Setup

Rows = NDArray[np.float32]

_SAMPLE = 1024  # leaves the sample's mean about 0.03 of the spread from the table's
_MOST_NAMED = 8
# Both are shares of the spread: the median distance of a row from the mean.
_ZERO = 1e-3
# SmolLM2-135M's chat tokens are up to 0.03 from its unused rows in the base model, and 0.17 or more in the chat model.
_NEAR = 0.07


def warn_of_untrained_tokens(setup: Setup, store: Store, report: Report) -> None:
    folder, trusted = setup.source.folder, setup.recipe.model.trust_remote_code
    used = special_tokens_used(setup.examples, folder, trusted)
    if not used:
        return
    model, unit = setup.skeleton.model, setup.skeleton.layout.embedding
    embedding = model.get_input_embeddings()
    name = weights_of(model)[embedding.weight][0]
    table = next(tensor for tensor in unit.tensors if name in tensor.names)
    height, width = table.shape
    if len(table.names) == 1:
        # This row is zero by design, and gets no gradient. Where it is the EOS too, the head still predicts it.
        used.pop(getattr(embedding, "padding_idx", -1), None)

    def read(ids: Sequence[int]) -> Rows:
        starts = (table.offset + id_ * width for id_ in ids)
        return np.stack([store[unit].read(start, start + width) for start in starts])

    added = sorted(id_ for id_ in load_tokenizer(folder, trusted).added_tokens_decoder if id_ < height)
    if untrained := untrained_rows(read, height, list(used), added):
        report(Notice(_warning([used[id_] for id_ in untrained], None if table.trained else name), warning=True))


def untrained_rows(
    read: Callable[[Sequence[int]], Rows], height: int, used: Sequence[int], added: Sequence[int]
) -> list[int]:
    """Those of `used` that are zero, or nearly equal to the table's mean or to another row."""
    sample_ids = _spaced(range(height))
    # An untrained row's twins are mostly other added tokens, which a sample of the whole table would miss.
    other_ids = [*sample_ids, *_spaced(added)]
    others = read(other_ids)
    mean = others[: len(sample_ids)].mean(axis=0)
    spread = np.median(np.linalg.norm(others[: len(sample_ids)] - mean, axis=1))
    others, other_ids = np.vstack([others, mean]), [*other_ids, -1]
    found: list[int] = []
    for start in range(0, len(used), _SAMPLE):
        ids = used[start : start + _SAMPLE]
        rows = read(ids)
        norms = np.linalg.norm(rows, axis=1)
        squared_gaps = norms[:, None] ** 2 + np.square(others).sum(axis=1) - 2 * rows @ others.T
        squared_gaps[np.equal.outer(ids, other_ids)] = np.inf
        # A row tuned from zero may still be short. The first norm layer scales it up, so it is no twin of zero.
        has_twin = squared_gaps.min(axis=1) <= (_NEAR * np.minimum(norms, spread)) ** 2
        found += compress(ids, has_twin | (norms <= _ZERO * spread))
    return found


def _spaced(ids: Sequence[int]) -> list[int]:
    return [ids[int(index)] for index in np.linspace(0, len(ids) - 1, min(len(ids), _SAMPLE)).round()]


def _warning(tokens: list[str], frozen_table: str | None) -> str:
    named = ", ".join(tokens[:_MOST_NAMED])
    if len(tokens) > _MOST_NAMED:
        named += f" and {len(tokens) - _MOST_NAMED:,} more"
    fact = f"The data uses special tokens whose embeddings look untrained (zero, average or like another's): {named}."
    otherwise = "start from the model's chat version, or give a data.chat_template that does without them."
    if frozen_table:
        return (
            f"{fact} model.freeze covers {frozen_table}, so they will stay that way, and the model is unlikely to "
            f"learn to write them or to stop at one. Take it out of model.freeze, {otherwise}"
        )
    return (
        f"{fact} A short run may not teach the model to write them, or to stop at one. "
        f"Check that the result stops; if not, train longer, {otherwise}"
    )
