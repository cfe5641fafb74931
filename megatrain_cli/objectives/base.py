"""What all feeds share. An item is what a step takes a number of: an example, a pair or a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.core.placement import Placement
from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import MicroBatch, in_passes, pack, silenced, whole_row_length
from megatrain_cli.data.shares import share_out
from megatrain_cli.data.steps import step_indices
from megatrain_cli.engine.engine import Engine
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.errors import MegatrainError
from megatrain_cli.events import Report
from megatrain_cli.recipe.schema import TrainSettings
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.weight_loader import Origin
from megatrain_cli.state.unit_state import ModelState

Indices = NDArray[np.int64]


class Abandoned(Exception):
    """A feed gave up before it had changed anything, for a signal or for this failure. The state is sound."""

    def __init__(self, failure: MegatrainError | None = None) -> None:
        super().__init__(failure)
        self.failure = failure


@dataclass(frozen=True)
class StepBatch:
    """What one step trains on, on this rank."""

    batches: list[MicroBatch]
    objective: TokenLoss
    lengths: list[int]
    passes: Sequence[slice]
    results: Callable[[], dict[str, float]] = dict  # of all ranks, which call it once the step is done
    seconds: float = 0.0  # that the device worked to make it


class Objective(ABC):
    def __init__(self, setup: Setup, placement: Placement, engine: Engine, store: ModelState, report: Report) -> None:
        self._setup = setup
        self._placement = placement
        self._engine = engine
        self._store = store
        self._report = report
        self._settings = setup.recipe.objective
        self._ranks = setup.ranks
        self._whole_row = whole_row_length(setup.examples.lengths) if setup.sampling is None else None
        self._limit = placement.micro_batch_tokens
        asked = setup.recipe.resources.micro_batch_tokens
        if asked != "auto":  # a longer held-out example must not raise it for training
            self._limit = min(self._limit, max(asked, int(setup.lengths.max())))
        self.evaluation_tokens = placement.pass_tokens
        self.stopping: Callable[[], bool] = lambda: False

    def meet(self, origin: Origin, folder: RunFolder) -> None:  # noqa: B027
        """Called once, before the first step and before any checkpoint is loaded."""

    def resume_after(self, step: int, folder: RunFolder) -> None:  # noqa: B027
        """Called once the folder has been cut back to this step, which may be 0."""

    @abstractmethod
    def prepare(self, indices: Indices) -> Callable[[int], StepBatch]:
        """Does what the host can while the step before is still running. The result takes the step's number.

        `indices` are the whole step's, and all ranks call the result together.
        """

    @abstractmethod
    def evaluate(self, indices: Indices) -> dict[str, float]:
        """These held-out items' shares of the loss, and of any other results."""

    def in_rounds(self, lengths: Indices) -> Iterator[tuple[int, Indices]]:
        """For forward walks over all items: how many the ranks have done so far, and this rank's next, if any."""
        settings = TrainSettings(batch_tokens=self.evaluation_tokens * self._ranks.topology.size)
        for indices in step_indices(lengths, settings, shuffle=False):
            yield int(indices[0]), indices[share_out(lengths[indices], self._ranks.topology.size)[self._ranks.rank]]

    def _own_places(self, indices: Indices) -> Indices:
        """Of this rank's items among a step's."""
        return share_out(self._setup.lengths[indices].sum(1), self._ranks.topology.size)[self._ranks.rank]

    def _shortest(self, indices: Indices) -> Example:
        examples = self._setup.examples
        return examples[int(indices[examples.lengths[indices].argmin()])]

    def _in_even_passes(
        self, batches: list[MicroBatch], filler: Example, passes: Sequence[slice] = ()
    ) -> tuple[list[MicroBatch], list[slice]]:
        """The ranks sum their gradients in every walk. One with fewer, or none, takes `filler` and learns nothing."""
        passes = list(passes or in_passes(batches, self._placement.pass_tokens))
        for _ in range(max(self._ranks.main.gather(len(passes))) - len(passes)):
            silent = list(map(silenced, self._pack([filler])))
            passes.append(slice(len(batches), len(batches) + len(silent)))
            batches = batches + silent
        return batches, passes

    def _pack(self, examples: Sequence[Example], *, held_out: bool = False, first: int = 0) -> list[MicroBatch]:
        execution = self._setup.streamed_model.execution
        limit = self._placement.micro_batch_tokens if held_out else self._limit
        return pack(examples, limit, self._whole_row, execution.packing, execution.padding, first)
