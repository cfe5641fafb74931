"""Gives a store its state, a small piece at a time on every core."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.checkpoint.gather_blocks import Floats
from megatrain_cli.checkpoint.io.writing import in_order
from megatrain_cli.checkpoint.reader import Checkpoint
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.checkpoint.tensors import spans
from megatrain_cli.core.layout import TensorLayout
from megatrain_cli.distributed import heartbeat
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report, counter
from megatrain_cli.state.unit_state import ModelState
from megatrain_cli.system.host import usable_cores

_Result = TypeVar("_Result")


def fill_from_files(store: ModelState | None, source: SourceWeights, report: Report) -> str:
    """Returns a fingerprint of the weights' values, whatever files they are in. With no store, does only that."""
    states = {tensor: state for state in (store or {}).values() for tensor in state.unit.tensors}
    values = {tensor: source.values(tensor) for unit in source.layout.units for tensor in unit.tensors}

    def load(tensor: TensorLayout, start: int, stop: int) -> bytes:
        weights = values[tensor](start, stop)
        # A buffer may well be infinite, as a bound that is not in use.
        if not np.isfinite(weights).all() and (
            tensor.names[0] not in source.weight_map.buffers or np.isnan(weights).any()
        ):
            raise _not_finite(source, tensor)
        if states:
            states[tensor].write(tensor.offset + start, weights)
        return xxhash.xxh3_64_digest(weights.data)

    by_name = sorted(values, key=lambda tensor: tensor.names[0])
    digests = _each_piece(by_name, load, "Loading weights" if store else "Comparing weights", report)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def _not_finite(source: SourceWeights, tensor: TensorLayout) -> InputError:
    stored = next(
        stored
        for stored in (
            source.used[block_mapping.stored.name] for block_mapping in source.weight_map.copies[tensor.names[0]][0]
        )
        for span in spans(math.prod(stored.array.shape))
        if not np.isfinite(stored.array.read_floats(*span)).all()
    )
    return InputError(f"{stored.array.origin}: {stored.name} holds NaN or infinite values. Use a sound copy.")


def fill_some_from_files(store: ModelState, source: SourceWeights) -> None:
    """Only the units that this store has, and with no checks: those are for whoever loads the whole."""
    states = {tensor: state for state in store.values() for tensor in state.unit.tensors}
    values = {tensor: source.values(tensor) for tensor in states}

    def load(tensor: TensorLayout, start: int, stop: int) -> None:
        states[tensor].write(tensor.offset + start, values[tensor](start, stop))

    _each_piece(states, load, "Loading weights", lambda _: None)


def fill_randomly(
    store: ModelState, deviation: float, seed: int, given: dict[str, NDArray[np.float32]], report: Report
) -> None:
    """Normal matrices, zero biases and unit scales, but for what is `given`. The number of cores changes nothing."""
    states = {tensor: state for state in store.values() for tensor in state.unit.tensors}

    def draw(tensor: TensorLayout, start: int, stop: int) -> None:
        name = tensor.names[0]
        if name in given:
            weights = given[name][start:stop]
        elif len(tensor.shape) < 2:
            weights = np.full(stop - start, 0 if name.endswith("bias") else 1, np.float32)
        else:
            weights = np.random.default_rng([seed, start, *name.encode()]).standard_normal(stop - start, np.float32)
            weights *= deviation
        states[tensor].write(tensor.offset + start, weights)

    _each_piece(states, draw, "Drawing weights", report)


def fill_from_checkpoint(store: ModelState, checkpoint: Checkpoint, source: SourceWeights, report: Report) -> None:
    """`source` is the checkpoint's own tensors, matched to the model."""
    states = {tensor: state for state in store.values() for tensor in state.unit.tensors}

    def moment(which: int, name: str) -> Floats:
        if name not in checkpoint.moments:
            raise InputError(
                f"{checkpoint.folder} has no moments for {name}, which was frozen then. Restore model.freeze, or use "
                "--restart."
            )
        return checkpoint.moments[name][which].read_floats

    values = {tensor: source.values(tensor) for tensor in states}
    moments = {
        tensor: [source.values(tensor, partial(moment, which)) for which in (0, 1)]
        for tensor in states
        if tensor.trained and states[tensor].has_moments
    }

    def load(tensor: TensorLayout, start: int, stop: int) -> None:
        state = states[tensor]
        state.write(tensor.offset + start, values[tensor](start, stop))
        if tensor in moments:
            for held, saved in zip((state.first_moment, state.second_moment), moments[tensor], strict=True):
                held[tensor.offset + start : tensor.offset + stop] = saved(start, stop)

    _each_piece(states, load, f"Loading {checkpoint.folder.name}", report, with_moments=True)


def _each_piece(
    tensors: Iterable[TensorLayout],
    work: Callable[[TensorLayout, int, int], _Result],
    task: str,
    report: Report,
    *,
    with_moments: bool = False,
) -> list[_Result]:
    pieces = [(tensor, *span) for tensor in tensors for span in spans(tensor.size)]
    sizes = [(12 if with_moments and tensor.trained else 4) * (stop - start) for tensor, start, stop in pieces]
    advance = counter(report, task, sum(sizes))
    results = []
    with in_order((partial(work, *piece) for piece in pieces), min(usable_cores(), 32)) as outcomes:
        for size, result in zip(sizes, outcomes, strict=True):
            results.append(result)
            advance(size)
            heartbeat.beat()
    return results
