"""The training loop, and what it does about a failure.

Every failure is an exception. A StepInterrupted says that the state is sound, so the loop saves it before it stops.
"""

from dataclasses import dataclass
from typing import NoReturn

from megatrain_cli.errors import DiskError, LateFailureError, MegatrainError, NotFiniteError, RunError, StepInterrupted
from megatrain_cli.events import timed
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.train.checkpointer import Checkpointer
from megatrain_cli.train.judge import Judge
from megatrain_cli.train.reporter import Reporter
from megatrain_cli.train.signals import StopRequest
from megatrain_cli.train.trainer import Trainer


@dataclass(kw_only=True)
class TrainingLoop:
    setup: Setup
    trainer: Trainer
    checkpointer: Checkpointer
    judge: Judge
    folder: RunFolder
    report: Reporter
    stop: StopRequest
    steps_done: int
    skipped_steps: frozenset[int]

    @property
    def _is_over(self) -> bool:
        return self.steps_done == self.setup.total_steps or self.judge.is_out_of_patience

    def run(self) -> None:
        """Returns after the last step, or early on a signal. Every update and every save is then complete."""
        try:
            self._run_steps()
        except StepInterrupted as interruption:
            self._save_and_stop(interruption.failure)
        except DiskError as error:
            self._fail(error)

    def _run_steps(self) -> None:
        while not self._is_over:
            step = self.steps_done + 1
            if step in self.skipped_steps:
                self.trainer.skip_step(step)
            elif self.setup.compile and not self.trainer.has_trained:
                with timed(self.report, f"Compiling, and step {step:,}"):
                    self.trainer.train_step(step)
            else:
                self.trainer.train_step(step)
            self.steps_done = step
            self._evaluate_and_record(step)
            is_stopping = self.stop.agree(self.setup.ranks) is not None
            self.checkpointer.after_step(step, last=is_stopping or self._is_over)
            if is_stopping:
                break
        self._wait_for_background_work()
        self._check_progress()  # for a start that had no step left

    def _evaluate_and_record(self, step: int) -> None:
        """A step whose evaluation or export fails has been trained all the same, and so is recorded too."""
        try:
            if self.setup.evaluates_after(step):
                self.judge.evaluate(step)
            self.judge.keep_models(step)  # before the line is logged, so that best/ has any best that the log shows
        except StepInterrupted:
            self._record()
            raise
        self._record()

    def _record(self) -> None:
        """Logs and shows the step, and stops a run that is learning nothing before the step is saved."""
        metrics = self.judge.completed(self.trainer.meter.finish())
        if self.setup.ranks.is_rank_zero:
            self.folder.log(metrics)
        self.report(metrics)
        self.report.pass_on()
        self._check_progress()

    def _check_progress(self) -> None:
        self.trainer.objective.check_progress(at_the_end=self._is_over)

    def _wait_for_background_work(self) -> None:
        self.trainer.optimizer.wait()
        self.checkpointer.wait()

    def _save_and_stop(self, failure: MegatrainError | None) -> None:
        """Saves the last step that is done. `failure` is None for a signal."""
        try:
            # After skipped steps alone, a copy of the newest checkpoint would in time displace an older one.
            if self.trainer.has_trained or self._is_over:
                # If the run has diverged, the weights that gave the failed step are huge, though still finite.
                self.checkpointer.after_step(self.steps_done, last=True, in_doubt=isinstance(failure, NotFiniteError))
            self._wait_for_background_work()
        except RunError as error:
            failure = error if failure is None else RunError(f"{failure}\n{error}")
            if not isinstance(error, DiskError):
                raise failure from None
        if failure is not None:
            self._fail(failure)

    def _fail(self, failure: MegatrainError) -> NoReturn:
        if not self._is_over:
            raise failure
        self.trainer.optimizer.wait()
        raise LateFailureError(str(failure)) from failure
