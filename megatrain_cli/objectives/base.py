"""What the training loop asks of an objective, and what it gives one to work with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import cast

from megatrain_cli.data.load import Data
from megatrain_cli.data.order import StepOrder
from megatrain_cli.data.packing import MicroBatch
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import Engine
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.events import Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.objectives.batcher import Batcher, Indices
from megatrain_cli.objectives.rollouts import RolloutRunner
from megatrain_cli.recipe.schema import ObjectiveSettings
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import MetricsLine
from megatrain_cli.state.unit_state import ModelState


@dataclass(frozen=True)
class InitialWeights:
    """The weights that the run began with, for an objective that has a reference model."""

    identity: Mapping[str, object]  # with all else that decides what they compute
    are_loaded: bool  # the run's state holds them, since it has not trained yet
    load: Callable[[ModelState, str], None]  # also takes why they are needed, for the error if they are gone


@dataclass(frozen=True)
class StepBatch:
    """What one step trains on, on this rank."""

    micro_batches: list[MicroBatch]
    passes: Sequence[slice]  # the runs of micro-batches that go through the model together
    loss: TokenLoss
    lengths: list[int]  # of the sequences
    results: Callable[[], dict[str, float]] = dict  # further metrics. All ranks call it once the step is done
    seconds: float = 0.0  # how long the device worked to make the batch


@dataclass(kw_only=True, eq=False)
class Objective(ABC):
    """Turns rows of the data into micro-batches and a loss. A row is an example, a pair or a prompt."""

    settings: ObjectiveSettings
    data: Data
    order: StepOrder
    batcher: Batcher
    engine: Engine
    model_state: ModelState
    reference_state: ModelState | None  # room for the starting weights, where the spec and the settings keep them
    rollout_runner: RolloutRunner | None  # where the spec says that the objective samples
    device: Device
    ranks: Ranks
    report: Report
    steps_done: int = 0  # the trainer keeps it

    @abstractmethod
    def prepare(self, rows: Indices) -> Callable[[int], StepBatch]:
        """Does what the host can while the step before is still running, and returns a function for the rest.

        `rows` are those of all ranks. All ranks call the function together, with the step's number.
        """

    @abstractmethod
    def evaluate(self, rows: Indices) -> dict[str, float]:
        """These held-out rows' shares of the `loss`, and of any other metrics."""

    def prepare_each(self, step_rows: Iterable[Indices]) -> Iterator[tuple[Indices, Callable[[int], StepBatch]]]:
        """Each step's rows, and what `prepare` makes of them. An objective that looks ahead does so here."""
        return ((rows, self.prepare(rows)) for rows in step_rows)

    def finish_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        """The evaluation's metrics, from the sums of all that `evaluate` has returned on all ranks."""
        return sums

    def checkpoint_files(self) -> dict[str, bytes]:
        """What a checkpoint of `steps_done` must hold beside the weights, by file name. Rank 0's are written."""
        return {}

    def restore(self, files: Mapping[str, bytes]) -> None:  # noqa: B027
        """Takes the small files of the checkpoint that this start goes on from."""

    def prepare_reference(self, initial: InitialWeights, folder: RunFolder) -> None:  # noqa: B027
        """Takes what it needs from the starting weights. Called once, before any checkpoint is loaded."""

    def begin(self, folder: RunFolder, steps_done: int, metrics: list[MetricsLine]) -> None:  # noqa: B027
        """Picks up from the steps that earlier starts have trained. Called once, just before the first step."""

    def check_progress(self, *, at_the_end: bool) -> None:  # noqa: B027
        """Raises RunError, on every rank, if the run is learning nothing. The step is then not saved."""


def objective_class(name: str) -> type[Objective]:
    """The objective NAME is the class that `objectives/NAME.py` calls OBJECTIVE."""
    return cast(type[Objective], import_module(f"{__package__}.{name}").OBJECTIVE)
