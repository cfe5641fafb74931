"""Gives a new start to the added tokens whose rows, in the embedding or the head, the starting model never trained.

A row starts at the table's mean, where the model is neither drawn to the token nor misled by it. A stop token starts
between the end of a document and a line break, which the model already predicts where an answer is over. Each row then
moves a little in a direction of its own, so that the tokens can be told apart.
The values follow from the source's weights and the run's record.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.checkpoint.tensors import rows_at
from megatrain_cli.core.layout import TensorLayout
from megatrain_cli.data.examples import blocks
from megatrain_cli.data.tokenizer.load import load_tokenizer, special_tokens_used
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files
from megatrain_cli.models.units import weights_of
from megatrain_cli.quantities import some
from megatrain_cli.run_folder.records import NewRows
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.state.unit_state import ModelState

Rows = NDArray[np.float64]

# A resumed run makes its reference policy with these again, so they are part of the format (docs/reference/formats.md).
_SAMPLE = 1024  # leaves the sample's mean about 0.03 of the spread from the table's
_STEP = 0.3  # of a typical row's distance from the mean
_ROWS_MIXED = 32

# These are shares of the spread: the median distance of a row from the mean.
_ZERO = 1e-3
# SmolLM2-135M's chat tokens are up to 0.03 from its unused rows in the base model, and 0.17 or more in the chat model.
_NEAR = 0.07
# Fine-tuned, that base model stops as it should with its rows only 0.03 to 0.06 from the unused ones.
_UNMOVED = 0.01


def choose_new_rows(setup: Setup, weights: SourceWeights, report: Report) -> dict[str, NewRows]:
    """The rows that get a new start, by tensor name. Raises InputError if model.freeze covers one."""
    used = special_tokens_used(setup.data.train, setup.source.tokenizer_folder, setup.source.with_code)
    added_ids = set(setup.source.added_ids)
    if not used and not added_ids:
        return {}
    tokenizer = load_tokenizer(setup.source.tokenizer_folder, setup.source.with_code)
    document_ends = _document_ends(setup, tokenizer)
    # A model that needs no further stop id may have been fine-tuned on such data already.
    files_as_published = read_auxiliary_files(replace(setup.source, changed_files=None))
    # A teacher's stop ids say nothing of that, unless the data has them.
    needed_stops = _stop_ids(setup) if setup.teacher is None else _stop_ids(setup).intersection(used)
    may_be_tuned = needed_stops <= StopTokens(setup.source, files_as_published).stop_ids

    def untrained(table: TensorLayout, ids: Sequence[int]) -> list[int]:
        added = sorted(id_ for id_ in tokenizer.added_tokens_decoder if id_ < table.shape[0])
        read = partial(read_rows, weights, table)
        found = untrained_rows(read, table.shape[0], ids, added, document_ends, may_be_tuned=may_be_tuned)
        return [id_ for id_ in ids if id_ in found or id_ in added_ids]

    model = setup.streamed_model.model
    embedding = _tensor_of(setup, model.get_input_embeddings(), "weight")
    head = _tensor_of(setup, model.get_output_embeddings(), "weight")
    assert embedding is not None, "every model has an embedding"
    found = {embedding: untrained(embedding, list(used))}
    if head != embedding:
        # This row is zero by design, and gets no gradient.
        padding = getattr(model.get_input_embeddings(), "padding_idx", None)
        found[embedding] = [id_ for id_ in found[embedding] if id_ != padding]
        if head is not None:
            found[head] = _to_be_written(setup, untrained(head, list(used)))
    needed = sorted({id_ for ids in found.values() for id_ in ids})
    for table in found:
        # An added token gets its rows whether or not the data uses it, so that an adapter holds them all.
        if table.trained or setup.is_lora:
            found[table] = sorted(added_ids.union(found[table]))
    found = {table: ids for table, ids in found.items() if ids}
    if not found:
        return {}
    new_rows = {}
    line_break = tokenizer.encode("a\n", add_special_tokens=False)[-1:]
    for table, ids in found.items():
        if not table.trained and setup.recipe.lora.rank is None:
            raise InputError(
                f"{_describe(ids, used)} model.freeze covers {table.names[0]}, so the model could not learn to read or "
                "write them, or to stop at one. Take it out of model.freeze, start from the model's chat version, or "
                "give a data.chat_template that does without them."
            )
        candidates = [id_ for id_ in [*document_ends, *line_break] if id_ < table.shape[0]]
        unusable = untrained(table, candidates)
        usable = [id_ for id_ in candidates if id_ not in unusable]
        endings = [id_ for id_ in usable if id_ in document_ends][:1] + [id_ for id_ in line_break if id_ in usable]
        stop_ids = sorted(_stop_ids(setup).intersection(ids))
        new_rows[table.names[0]] = NewRows(ids=ids, stop_ids=stop_ids, endings=endings)
    bias = _tensor_of(setup, model.get_output_embeddings(), "bias")
    if head is not None and head in found and bias is not None and bias.trained:
        new_rows[bias.names[0]] = new_rows[head.names[0]]
    tables = " and ".join(table.names[0] for table in found)
    if published := [id_ for id_ in needed if id_ not in added_ids]:
        report(Notice(f"{_describe(published, used)} Their rows in {tables} get a new start, made from trained rows."))
    if added_ids:
        report(Notice(f"The added tokens' rows in {tables} are made from trained rows."))
    return new_rows


def untrained_rows(
    read: Callable[[Sequence[int]], NDArray[Any]],
    height: int,
    used: Sequence[int],
    added: Sequence[int],
    document_ends: Collection[int] = (),
    *,
    may_be_tuned: bool = False,
) -> list[int]:
    """Those of `used` that are zero, or nearly equal to the table's mean or to another row.

    With `may_be_tuned`, a row that has moved even a little from those like it counts as trained.
    """
    sample_ids = _spaced(range(height))
    # An untrained row's twins are mostly other added tokens, which a sample of the whole table would miss.
    other_ids = np.union1d(sample_ids, _spaced(added)).astype(int)
    others = read(other_ids.tolist()).astype(np.float64)
    sample = others[np.isin(other_ids, sample_ids)]
    mean = sample.mean(axis=0)
    spread = float(np.median(np.linalg.norm(sample - mean, axis=1)))
    found = []
    for start in range(0, len(used), _SAMPLE):
        ids = used[start : start + _SAMPLE]
        rows = read(ids).astype(np.float64)
        squared_gaps = np.square(rows).sum(axis=1)[:, None] + np.square(others).sum(axis=1) - 2 * rows @ others.T
        for id_, row, gaps in zip(ids, rows, np.sqrt(np.maximum(squared_gaps, 0)), strict=True):
            length = float(np.linalg.norm(row))
            # A row tuned from zero may still be short. The first norm layer scales it up, so it is no twin of zero.
            near = _NEAR * min(length, spread)
            twins = np.flatnonzero((gaps <= near) & (other_ids != id_))
            twins = twins[np.argsort(gaps[twins])]
            has_moved = may_be_tuned and len(twins) > 0 and gaps[twins[0]] > _UNMOVED * spread
            if has_moved:
                continue
            if length <= _ZERO * spread or np.linalg.norm(row - mean) <= near:
                found.append(id_)
            elif len(twins):
                # New tokens come last, and are often made as copies of a trained one, most often of the EOS.
                is_first = id_ < other_ids[twins].min()
                if not (is_first and (id_ in document_ends or np.array_equal(row, others[twins[0]]))):
                    found.append(id_)
    return found


def _tensor_of(setup: Setup, module: Any, parameter: str) -> TensorLayout | None:
    weight = getattr(module, parameter, None)
    if weight is None:
        return None
    name = weights_of(setup.streamed_model.model)[weight][0]
    return next((tensor for unit in setup.layout.ends for tensor in unit.tensors if name in tensor.names), None)


def _document_ends(setup: Setup, tokenizer: Any) -> list[int]:
    """The tokens that may have stood between documents in pretraining, the likeliest first."""
    config = setup.source.config.get_text_config()
    named = [getattr(holder, name, None) for name in ("eos_token_id", "bos_token_id") for holder in (config, tokenizer)]
    ids = [id_ for value in named for id_ in (value if isinstance(value, list) else [value])]
    return list(dict.fromkeys(id_ for id_ in ids if isinstance(id_, int) and id_ >= 0))


def _stop_ids(setup: Setup) -> frozenset[int]:
    return StopTokens(setup.source, setup.auxiliary_files).stop_ids


def _to_be_written(setup: Setup, ids: list[int]) -> list[int]:
    """Those that the model must learn to write. In a sound model too, the head's rows of the others are untrained."""
    if not ids:
        return []
    if setup.recipe.objective.spec.samples:
        return sorted(_stop_ids(setup).intersection(ids))
    examples = setup.data.train
    targets: set[int] = set()
    start = 0
    for labels in blocks(examples.labels):
        places = np.flatnonzero(np.isin(labels, ids))
        # An example's first token may have a label, though nothing comes before it to predict it from.
        is_first = examples.offsets[np.searchsorted(examples.offsets, start + places)] == start + places
        targets.update(np.unique(labels[places[~is_first]]).tolist())
        start += len(labels)
    return sorted(targets)


def _describe(ids: list[int], tokens: dict[int, str]) -> str:
    return f"The data uses special tokens whose embeddings look untrained: {some([tokens[id_] for id_ in ids])}."


def _spaced(ids: Sequence[int]) -> list[int]:
    return [ids[int(index)] for index in np.linspace(0, len(ids) - 1, min(len(ids), _SAMPLE)).round()]


def read_rows(weights: SourceWeights, tensor: TensorLayout, ids: Sequence[int]) -> Rows:
    """Reads rows from the files, since the state may hold them rounded. A bias has rows of one value."""
    blocks = weights.weight_map.copies[tensor.names[0]][0]
    block_bytes = max(weights.used[block.stored.name].array.block_bytes for block in blocks)
    return rows_at(weights.values(tensor), math.prod(tensor.shape[1:]), ids, block_bytes)


def write_new_rows(model_state: ModelState, weights: SourceWeights, new_rows: dict[str, NewRows]) -> None:
    """Gives the rows their new values. `new_rows` is by tensor name. Passes over what is frozen or absent."""
    for state in model_state.values():
        for tensor in state.to_fill:
            if tensor.trained and (rows := new_rows.get(tensor.names[0])) is not None:
                for id_, row in zip(rows["ids"], new_values(weights, tensor, rows), strict=True):
                    state.write(tensor.offset + id_ * len(row), row.astype(np.float32))


def new_values(weights: SourceWeights, tensor: TensorLayout, rows: NewRows) -> list[Rows]:
    """The rows' new values. No matrix product is used, since its rounding would differ between machines."""
    sample = read_rows(weights, tensor, _spaced(range(tensor.shape[0])))
    mean = sample.mean(axis=0)
    deviations = sample - mean
    ending = mean + (read_rows(weights, tensor, rows["endings"]) - mean).sum(axis=0) / 2
    values = []
    for id_ in rows["ids"]:
        picks = np.random.PCG64(id_).random_raw(_ROWS_MIXED) % len(sample)
        direction = (deviations[picks[::2]] - deviations[picks[1::2]]).sum(axis=0) / math.sqrt(_ROWS_MIXED)
        values.append((ending if id_ in rows["stop_ids"] else mean) + _STEP * direction)
    return values
