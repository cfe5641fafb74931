"""Follows a run's evaluations, and keeps the models that they and output.export_every call for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from megatrain_cli.checkpoint.folder_lock import FolderLostError
from megatrain_cli.errors import MegatrainError, StepInterrupted
from megatrain_cli.events import Notice, Report, Scored, StepFinished
from megatrain_cli.run_files import BEST, EARLIER_BEST, export_name
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.scoreboard import Evaluation, Scoreboard
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.train.checkpointer import Checkpointer
from megatrain_cli.train.results import Target
from megatrain_cli.train.trainer import NotFiniteEvaluationError, Trainer


@dataclass(kw_only=True, eq=False)
class Judge:
    """All ranks call its methods together, and have the same scores."""

    setup: Setup
    trainer: Trainer
    checkpointer: Checkpointer
    folder: RunFolder
    report: Report
    export: Callable[[Target], None]  # writes the live weights
    keeps_best: bool
    scores: Scoreboard  # of the steps that are done
    has_new_held_out: bool  # this start has other held-out rows than those steps had

    def __post_init__(self) -> None:
        self._initial: Mapping[str, float] = {}  # until the first step's line has taken it

    @property
    def is_out_of_patience(self) -> bool:
        return self.scores.is_out_of(self.setup.recipe.train.patience)

    def begin(self, steps_done: int) -> None:
        """Evaluates the starting weights, or else takes the kept models back to the resumed step."""
        if not steps_done and self.setup.data.held_out is not None:
            self._evaluate_start()
        # By the former rows too, so that best/ is right for as long as no new evaluation replaces it.
        self.keep_models(steps_done)
        self.setup.ranks.on_rank_zero(lambda: self.folder.settle_best(steps_done))
        if (best := self.scores.best) is None:
            return
        is_kept = self._kept_step(BEST) == best.step
        if self.has_new_held_out:
            self.scores = Scoreboard()
            text = "The held-out rows have changed, so the next evaluation counts as the best so far."
            if self.keeps_best and is_kept and best.step:
                text += f" Step {best.step:,} then moves from {self.folder.best} to {EARLIER_BEST}/, and stays there."
            self.report(Notice(text, warning=True))
        elif self.keeps_best and not is_kept:
            text = f"The best evaluation so far was of step {best.step:,}, whose weights are not in {self.folder.best}."
            self.report(Notice(f"{text} The next that beats it will be.", warning=True))

    def _evaluate_start(self) -> None:
        try:
            self._initial = self.trainer.evaluate()
        except StepInterrupted as interruption:
            if not isinstance(interruption.failure, NotFiniteEvaluationError):
                raise
            text = "The starting model's loss on the held-out rows is not finite, so the run has no start to beat."
            self.report(Notice(f"{text} Check those rows.", warning=True))
            return
        start = Evaluation(0, self._initial)
        self.scores = self.scores.after(start)
        self.report(Notice(f"Before training, the eval {start.headline} is {start.score:z.4f}."))

    def evaluate(self, step: int) -> None:
        results = self.trainer.evaluate()
        self.trainer.meter.note_evaluation(results)
        self.scores = self.scores.after(Evaluation(step, results))
        self.show()

    def show(self) -> None:
        if self.scores.best is not None:
            self.report(Scored(self.scores))

    def keep_models(self, step: int) -> None:
        """Writes those that are due after this step. Any failure is a StepInterrupted, since no weight changes."""
        targets = []
        if self.keeps_best and self.scores.is_best(step):
            targets.append(Target(BEST, step, self.scores))
        if self.setup.exports_after(step):
            targets.append(Target(export_name(step), step, self.scores))
        for target in targets:
            if self._kept_step(target.name) != step:
                self._write(target)

    def _kept_step(self, name: str) -> int | None:
        return self.setup.ranks.on_rank_zero(lambda: self.folder.kept_step(name))

    def _write(self, target: Target) -> None:
        self.trainer.optimizer.wait()
        try:
            self.checkpointer.wait()  # it has the staging folder
            self.export(target)
        except FolderLostError:
            raise
        except MegatrainError as error:
            raise StepInterrupted(error) from error

    def completed(self, metrics: StepFinished) -> StepFinished:
        """A step's metrics, with what only the first line of a start says."""
        metrics = replace(metrics, initial=dict(self._initial), new_held_out=self.has_new_held_out)
        self._initial = {}
        self.has_new_held_out = False
        return metrics
