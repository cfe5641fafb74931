"""Gives a store its state, a small piece at a time on every core."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import numpy as np
import xxhash

from megatrain_cli.errors import InputError
from megatrain_cli.events import Report, counter
from megatrain_cli.hardware.host import usable_cores
from megatrain_cli.plan.layout import TensorLayout
from megatrain_cli.store.archive import Archive
from megatrain_cli.store.disk import in_order
from megatrain_cli.store.source_weights import SourceWeights
from megatrain_cli.store.state import Store
from megatrain_cli.store.tensors import spans

_Result = TypeVar("_Result")


def fill_from_files(store: Store | None, source: SourceWeights, report: Report) -> str:
    """Returns a fingerprint of the weights' values, whatever files they are in. With no store, does only that."""
    states = {tensor: state for state in (store or {}).values() for tensor in state.unit.tensors}

    def load(tensor: TensorLayout, start: int, stop: int) -> bytes:
        stored = source.parameters[tensor][0]
        weights = stored.array.read_floats(start, stop)
        if not np.isfinite(weights).all():
            raise InputError(f"{stored.array.origin}: {stored.name} holds NaN or infinite values. Use a sound copy.")
        if states:
            states[tensor].write(tensor.offset + start, weights)
        return xxhash.xxh3_64_digest(weights.data)

    by_name = sorted(source.parameters, key=lambda tensor: tensor.names[0])
    digests = _each_piece(by_name, load, "Loading weights" if store else "Comparing weights", 4, report)
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def fill_randomly(store: Store, deviation: float, seed: int, report: Report) -> None:
    """Normal matrices, zero biases and unit scales. The values depend on the seed, and not on the number of cores."""
    states = {tensor: state for state in store.values() for tensor in state.unit.tensors}

    def draw(tensor: TensorLayout, start: int, stop: int) -> None:
        name = tensor.names[0]
        if len(tensor.shape) < 2:
            weights = np.full(stop - start, 0 if name.endswith("bias") else 1, np.float32)
        else:
            weights = np.random.default_rng([seed, start, *name.encode()]).standard_normal(stop - start, np.float32)
            weights *= deviation
        states[tensor].write(tensor.offset + start, weights)

    _each_piece(states, draw, "Drawing weights", 4, report)


def fill_from_checkpoint(store: Store, checkpoint: Archive, source: SourceWeights, report: Report) -> None:
    """`source` is the checkpoint's own tensors, matched to the model."""
    states = {tensor: state for state in store.values() for tensor in state.unit.tensors}

    def load(tensor: TensorLayout, start: int, stop: int) -> None:
        stored, state = source.parameters[tensor][0], states[tensor]
        state.write(tensor.offset + start, stored.array.read_floats(start, stop))
        for moment, saved in zip(
            (state.first_moment, state.second_moment), checkpoint.moments[stored.name], strict=True
        ):
            moment[tensor.offset + start : tensor.offset + stop] = saved.read_floats(start, stop)

    _each_piece(states, load, f"Loading {checkpoint.folder.name}", 12, report)


def _each_piece(
    tensors: Iterable[TensorLayout],
    work: Callable[[TensorLayout, int, int], _Result],
    task: str,
    bytes_a_value: int,
    report: Report,
) -> list[_Result]:
    pieces = [(tensor, *span) for tensor in tensors for span in spans(tensor.size)]
    advance = counter(report, task, bytes_a_value * sum(stop - start for _, start, stop in pieces))
    results = []
    with in_order((partial(work, *piece) for piece in pieces), min(usable_cores(), 32)) as outcomes:
        for (_, start, stop), result in zip(pieces, outcomes, strict=True):
            results.append(result)
            advance(bytes_a_value * (stop - start))
    return results
