"""Gives a store its starting weights, a small piece at a time on every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.errors import InputError
from megatrain_cli.events import Progress, Report
from megatrain_cli.hardware.host import usable_cores
from megatrain_cli.plan.layout import TensorLayout
from megatrain_cli.store.safetensors_file import pieces
from megatrain_cli.store.source_weights import SourceWeights
from megatrain_cli.store.state import Store, UnitState

_Values = Callable[[TensorLayout, int, int], NDArray[np.float32]]


def fill_from_files(store: Store, source: SourceWeights, report: Report) -> None:
    def values(tensor: TensorLayout, start: int, stop: int) -> NDArray[np.float32]:
        stored = source.parameters[tensor][0]
        weights = stored.read_floats(start, stop)
        if not np.isfinite(weights).all():
            raise InputError(f"{stored.path}: {stored.name} holds NaN or infinite values. Use a sound copy.")
        return weights

    _fill(store, values, "Loading weights", report)


def fill_randomly(store: Store, deviation: float, seed: int, report: Report) -> None:
    """Normal matrices, zero biases and unit scales. The values depend on the seed, and not on the number of cores."""

    def values(tensor: TensorLayout, start: int, stop: int) -> NDArray[np.float32]:
        name = tensor.names[0]
        if len(tensor.shape) < 2:
            return np.full(stop - start, 0 if name.endswith("bias") else 1, np.float32)
        weights = np.random.default_rng([seed, start, *name.encode()]).standard_normal(stop - start, np.float32)
        weights *= deviation
        return weights

    _fill(store, values, "Drawing weights", report)


def _fill(store: Store, values: _Values, task: str, report: Report) -> None:
    def fill_piece(state: UnitState, tensor: TensorLayout, start: int, stop: int) -> int:
        state.write(tensor.offset + start, values(tensor, start, stop))
        return 4 * (stop - start)

    tensors = [(state, tensor) for state in store.values() for tensor in state.unit.tensors]
    done, total = 0, 4 * sum(tensor.size for _, tensor in tensors)
    report(Progress(task, done, total))
    threads = ThreadPoolExecutor(min(usable_cores(), 32), thread_name_prefix="fill")
    try:
        jobs = [threads.submit(fill_piece, *entry, *span) for entry in tensors for span in pieces(entry[1].size)]
        for job in jobs:
            done += job.result()
            report(Progress(task, done, total))
    finally:
        threads.shutdown(cancel_futures=True)
