"""Decides when to checkpoint, and writes in the background. `RunFolder.new_checkpoint` removes the old ones."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from time import monotonic

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.frozen_file import FrozenFile
from megatrain_cli.checkpoint.native import FROZEN, Written, arrays_of, write_arrays, write_manifest
from megatrain_cli.checkpoint.tensors import Array, Tensor
from megatrain_cli.data.history import encode_examples
from megatrain_cli.distributed.launch import has_shutdown_timeout
from megatrain_cli.errors import DiskError, DoesNotFitError, MegatrainError, RunError
from megatrain_cli.events import Notice, Report, counter
from megatrain_cli.optim.optimizer import StateLock
from megatrain_cli.plan.disk_space import DiskPlan, auto_interval
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.values import Seconds
from megatrain_cli.run_files import METRICS, checkpoint_path, list_checkpoints
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import RunRecord, parse_metrics
from megatrain_cli.run_folder.shared import write_together
from megatrain_cli.scoreboard import Scoreboard
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.train.model_card import fetch_base_card, model_card
from megatrain_cli.train.trainer import Trainer

_GUESSED_BYTES_A_SECOND = 500e6  # until a save has been timed


def check_room_for_frozen_file(disk: DiskPlan, checkpoints: Sequence[Path]) -> None:
    """Refuses to train where no sound file fits beside the damaged one, which the plan expected to be linked."""
    job = disk.job
    damaged = sorted(checkpoints[0].glob(f"{FROZEN}*.bin"))
    is_planned = not damaged or job.frozen_copies > len(checkpoints)
    if job.settings.checkpoint_every is None or is_planned:
        return
    if job.bytes_of(disk.keep + 1) + job.frozen_bytes + job.held_bytes > job.room:
        raise DoesNotFitError(
            f"The next checkpoint needs {format_bytes(job.frozen_bytes)} more for sound frozen weights, and the disk "
            f"has no room for that. Make room, or delete {damaged[0].name} from each folder in {checkpoints[0].parent}."
        )


def examples_file(setup: Setup) -> bytes:
    """The content of examples.npz, on the rank that writes it. Call this before the plan counts the RAM in use."""
    if setup.recipe.output.checkpoint_every is None or not setup.ranks.is_rank_zero:
        return b""
    data = setup.data
    return encode_examples(data.history, data.train, data.held_out, setup.recipe.data.eval_fraction, setup.order)


@dataclass(kw_only=True, eq=False)
class Checkpointer:
    """Saves checkpoints while the next step runs. A unit's next update waits until the unit has been copied out."""

    setup: Setup
    keep: int
    folder: RunFolder
    record: RunRecord
    trainer: Trainer
    export_index: ExportIndex  # of what a checkpoint holds
    files: dict[str, bytes]  # its small files
    loaded: Path | None  # the checkpoint that this start resumed from, if its frozen weights are sound
    report: Report

    def __post_init__(self) -> None:
        self._every = self.setup.recipe.output.checkpoint_every
        self._ranks = self.setup.ranks
        self._frozen_file = FrozenFile(self._ranks.machine, self.loaded if self._ranks.is_local_rank_zero else None)
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="checkpoint")
        self._saving: Future[None] | None = None
        self._latest: int | None = None  # the step that was last saved, or begun to be
        self._saved_at = monotonic()
        self._format = next(iter(self.trainer.model_state.values())).state_format
        self._save_seconds = self.export_index.checkpoint_bytes(self._format) / _GUESSED_BYTES_A_SECOND
        if self._every is not None:
            fetch_base_card(self.setup)  # now, so that a save after a signal does not wait for the hub

    def warn_of_a_hasty_launcher(self, step_seconds: float) -> None:
        needed = step_seconds + self._save_seconds
        allowed = self._ranks.seconds_to_stop
        if self._every is not None and needed > allowed:
            longer = f"Give it --shutdown-timeout {2 * needed:.0f}"
            if not has_shutdown_timeout():
                longer += ", which needs a later torch"
            text = (
                f"torchrun kills its ranks {allowed:g} s after a signal, but finishing a step and saving it may take "
                f"{needed:.0f} s. {longer}, or signal the ranks themselves."
            )
            self.report(Notice(text, warning=True))

    def after_step(self, step: int, *, last: bool, in_doubt: bool = False) -> None:
        """Begins a save if one is due, and raises the error of an earlier one that has failed.

        A state that is `in_doubt` displaces no older checkpoint.
        """
        # By rank 0's clock.
        is_due = self._ranks.main.of_first(self._every is not None and (last or self._is_due(step)))
        if self._saving is not None and self._saving.done():
            self.wait()
        if is_due and step != self._latest:
            self.wait()
            self._latest = step
            metrics = self.folder.read_metrics()
            card = model_card(self.setup, step, Scoreboard.of(parse_metrics(metrics)), is_adapter=self.setup.is_lora)
            files = self.files | card | {METRICS: metrics} | self.trainer.objective.checkpoint_files()
            self._saving = self._threads.submit(self._write, self.trainer.optimizer.lock_state(), files, step, in_doubt)

    def _is_due(self, step: int) -> bool:
        if isinstance(self._every, int) or self._every == "epoch":
            return self.setup.order.is_due(self._every, step)
        interval = self._every.count if isinstance(self._every, Seconds) else auto_interval(self._save_seconds)
        return (self._saving is None or self._saving.done()) and monotonic() - self._saved_at >= interval

    def wait(self) -> None:
        saving = self._saving
        self._saving = None
        if saving is not None:
            saving.result()

    def close(self) -> None:
        """When a later step has failed, the save under way is still of a sound state, so it is finished."""
        try:
            self.wait()
        except MegatrainError as error:
            self.report(Notice(str(error), warning=True))
        self._threads.shutdown()

    def _write(self, locks: list[StateLock], files: dict[str, bytes], step: int, in_doubt: bool) -> None:
        started = monotonic()
        folder = self.folder
        ranks = self._ranks
        training = {**self.record, "step": step}
        staged = partial(folder.new_checkpoint, step, self.keep, in_doubt=in_doubt)
        write_part = partial(self._write_part, locks, step)

        def complete(parts: list[list[Written]]) -> None:
            write_manifest(
                folder.staging, list(chain(*parts)), files=files, training=training, state_format=self._format
            )

        passing_on = None
        try:
            if ranks.topology.per_machine > 1:
                for lock in locks:
                    lock.wait()
                ranks.locking.barrier()  # the writer reads every rank's slice
                passing_on = self._threads.submit(self._pass_on, locks)
            parts = write_together(ranks, ranks.saving, folder, staged, write_part, complete)
        except MegatrainError:
            raise
        except OSError as error:
            raise DiskError(f"Saving step {step:,} failed", error) from error
        except Exception as error:
            raise RunError(f"Saving step {step:,} failed: {error!r}") from error
        finally:
            for lock in locks:
                lock.released.set()
            if passing_on is not None:
                passing_on.result()
        self._saved_at = monotonic()
        self._save_seconds = self._saved_at - started
        size = format_bytes(sum(array["bytes"] for part in chain(*parts) for array in part.arrays))
        self.report(Notice(f"Saved {checkpoint_path(folder.path, step).name}: {size} in {self._save_seconds:.1f} s."))

    def _write_part(self, locks: list[StateLock], step: int) -> list[Written]:
        if not self._ranks.is_local_rank_zero:
            return []
        frozen_names = self.export_index.frozen_names()
        frozen: list[Tensor] = []
        tensors: list[Tensor] = []
        ends: dict[Array, StateLock] = {}  # the last array of each unit
        for lock in locks:
            state = self.trainer.model_state[lock.unit]
            of_unit = self.export_index.saved_tensors(state, lock.wait) if self._ranks.writes(state.owner) else []
            frozen += [tensor for tensor in of_unit if tensor.name in frozen_names]
            of_unit = [tensor for tensor in of_unit if tensor.name not in frozen_names]
            tensors += of_unit
            if arrays := [array for array in arrays_of(of_unit) if array.byte_count]:
                ends[arrays[-1]] = lock
            else:
                lock.released.set()
        tensors += self.export_index.unused
        staging = self.folder.staging
        linked = self._frozen_file.link(staging, frozen, list_checkpoints(staging.parent)) if frozen else Written()
        to_write = arrays_of(tensors if linked else tensors + frozen)
        advance = counter(self.report, f"Saving step {step:,}", sum(array.byte_count for array in to_write))

        def copied(array: Array) -> None:
            if array in ends:
                ends[array].released.set()

        changing = write_arrays(staging, tensors, advance, copied=copied, machine=self._ranks.machine)
        # Last, since no update has to wait for them.
        return [changing, linked or self._frozen_file.write(staging, frozen, advance)]

    def _pass_on(self, locks: list[StateLock]) -> None:
        """The machine's other ranks get each unit back when its writer does."""
        for lock in locks:
            if self._ranks.is_local_rank_zero:
                lock.released.wait()
            self._ranks.locking.barrier()
            lock.released.set()
