"""Sends each step's metrics to TensorBoard and Weights & Biases.

Each tracker runs this module in a process of its own. wandb writes out its buffer only when its run is finished, so
its caller has to outlive a training process that is killed. A process can also be ended when its library hangs.
"""

import os
import secrets
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue

from megatrain_cli.checkpoint.folder_lock import FolderLostError
from megatrain_cli.errors import InputError, one_line
from megatrain_cli.events import Event, Notice, Report, StepFinished, TrainingStarted
from megatrain_cli.recipe.dump import recipe_to_dict
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.run_files import EVENTS_NAME, TENSORBOARD, WANDB, WANDB_ID_FILE, WANDB_ID_PREFIX
from megatrain_cli.ui.figures import scalars_of

_FINISH_SECONDS = 30.0
_WORTH_MENTIONING_SECONDS = 5.0
_MOST_STEPS_BEHIND = 50_000  # about 50 MB
_LAST_STEP_FILE = "megatrain-last-step"


@contextmanager
def open_trackers(recipe: Recipe, display: Report) -> Iterator[Report]:
    """Yields a `Report` that tells the display and `output.loggers`. No tracker starts before the training does."""
    # A folder of logs that is named like its library is found too, as a package with no origin.
    if missing := [name for name in recipe.output.loggers if not getattr(find_spec(name), "origin", None)]:
        raise InputError(
            f"output.loggers: {' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed. "
            f"Run `pip install 'megatrain[{','.join(missing)}]'`, or change output.loggers."
        )
    trackers: list[_TrackerProcess] = []

    def report(event: Event) -> None:
        display(event)
        if isinstance(event, TrainingStarted):
            for name in recipe.output.loggers:
                try:
                    trackers.append(_TrackerProcess(name, recipe, event, display))
                except OSError as error:
                    display(_stopped(name, f"its process did not start: {error.strerror}"))
        elif isinstance(event, StepFinished):
            for tracker in trackers:
                tracker.send(event)

    exit_code = 1
    try:
        yield report
        exit_code = 0
    except FolderLostError:
        for tracker in trackers:
            tracker.kill()  # before it can write anything more
        raise
    finally:
        for tracker in trackers:
            tracker.send(exit_code)
        deadline = time.monotonic() + _FINISH_SECONDS
        for tracker in trackers:
            tracker.wait(deadline)


def _stopped(name: str, cause: str) -> Notice:
    text = f"Logging to {name} stopped: {cause.rstrip('.')}. The run is not affected, and metrics.jsonl has every step."
    return Notice(text, warning=True)


class _TrackerProcess:
    """A tracker as the training process sees it. One thread sends and one listens, so that no step waits."""

    def __init__(self, name: str, recipe: Recipe, started: TrainingStarted, display: Report) -> None:
        self._name = name
        self._display = display
        self._unsent: SimpleQueue[object] = SimpleQueue()
        self._killed = threading.Lock()  # taken once and for good
        self._connection, its_end = Pipe()
        # The tracker writes by way of this, so never into another folder that is later given the same path.
        folder = os.open(recipe.output.dir, os.O_RDONLY | os.O_DIRECTORY)
        with its_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, name, str(its_end.fileno()), str(folder), str(_FINISH_SECONDS)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[its_end.fileno(), folder],
                start_new_session=True,  # so it has no terminal to prompt on, and Ctrl-C does not reach it
            )
        os.close(folder)
        self._unsent.put((recipe_to_dict(recipe), started))
        threading.Thread(target=self._write, name=f"to {name}", daemon=True).start()
        self._listener = threading.Thread(target=self._listen, name=f"from {name}", daemon=True)
        self._listener.start()

    def send(self, message: StepFinished | int) -> None:
        """Queues a step or, last of all, the run's exit code."""
        if self._unsent.qsize() >= _MOST_STEPS_BEHIND:
            self.kill(f"it fell {_MOST_STEPS_BEHIND:,} steps behind")
        if not self._killed.locked():
            self._unsent.put(message)

    def wait(self, deadline: float) -> None:
        self._listener.join(min(_WORTH_MENTIONING_SECONDS, deadline - time.monotonic()))
        if self._listener.is_alive() and (left := deadline - time.monotonic()) >= 1:
            self._display(Notice(f"Waiting up to {left:.0f}s for {self._name} to finish."))
        self._listener.join(deadline - time.monotonic())
        if self._listener.is_alive():
            self.kill(f"it did not finish within {_FINISH_SECONDS:g}s, so it may lack steps")
        self._unsent.put(None)

    def kill(self, cause: str | None = None) -> None:
        """Ends the process, and warns of the first cause alone."""
        if self._killed.acquire(blocking=False):
            self._process.kill()
            if cause:
                self._display(_stopped(self._name, cause))

    def _write(self) -> None:
        with suppress(OSError):  # the listener says why the process went
            for message in iter(self._unsent.get, None):
                self._connection.send(message)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while isinstance(reply := self._connection.recv(), Notice):
                self._display(reply)
            self.kill(reply)
        if status := self._process.wait():
            self.kill(f"its process ended with status {status}")


class _TrackedRun:
    """The run as a tracker's process sees it."""

    def __init__(self, connection: Connection, folder_descriptor: int) -> None:
        self._connection = connection
        self.recipe, self.started = connection.recv()
        self.path = Path(self.recipe["output"]["dir"])  # for messages
        # Leads to the folder wherever it lies by now. Not by /proc/self, as wandb's own process must reach it too.
        self.folder = Path(f"/proc/{os.getpid()}/fd/{folder_descriptor}")
        self.exit_code = 1

    def steps(self) -> Iterator[tuple[int, dict[str, float]]]:
        """Each step's number and metrics, until the run ends or is killed."""
        with suppress(EOFError, OSError):
            while isinstance(message := self._connection.recv(), StepFinished):
                scalars = scalars_of(message.fields())
                del scalars["step"]
                yield message.step, scalars
            self.exit_code = message

    def reply(self, message: Notice | str) -> None:
        """Shows a notice, or gives the cause of a failure. If the run was killed, its steps are still to be logged."""
        with suppress(OSError):
            self._connection.send(message)


def _log_to_tensorboard(run: _TrackedRun) -> None:
    """Writes an event file for this start of the run."""
    from tensorboard.compat.proto import event_pb2, summary_pb2
    from tensorboard.summary.writer.record_writer import RecordWriter

    (run.folder / TENSORBOARD).mkdir(exist_ok=True)
    # TensorBoard reads the files in the order of their names.
    writer = RecordWriter((run.folder / TENSORBOARD / EVENTS_NAME.format(time.time_ns())).open("xb"))

    def write(**fields: object) -> None:
        writer.write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())
        writer.flush()

    write(file_version="brain.Event:2")
    # On reading this, TensorBoard forgets the steps from here on, which a resumed run trains again.
    write(step=run.started.steps_done + 1, session_log=event_pb2.SessionLog(status="START"))
    run.reply(Notice(f"Logging to TensorBoard in {run.path / TENSORBOARD}"))
    for step, scalars in run.steps():
        values = [{"tag": name, "simple_value": value} for name, value in scalars.items()]
        write(step=step, summary=summary_pb2.Summary(value=values))


def _log_to_wandb(run: _TrackedRun) -> None:
    """Logs to one run there for a run here, however often it is resumed."""
    import wandb

    folder = run.folder / WANDB
    folder.mkdir(exist_ok=True)
    id_file = folder / WANDB_ID_FILE  # removed when a run starts from its first step
    if not (id_file.exists() and id_file.read_text().strip()):
        id_file.write_text(f"{WANDB_ID_PREFIX}{secrets.token_hex(6)}\n")
    run_id = id_file.read_text().strip()
    logger = wandb.init(
        dir=run.folder,
        id=run_id,
        resume="allow",
        project=os.environ.get("WANDB_PROJECT") or "megatrain",
        name=os.environ.get("WANDB_NAME") or run.path.name,
        config=run.recipe | {name: getattr(run.started, name) for name in ("parameters", "device", "precision")},
        allow_val_change=True,  # a resumed run may have more steps, or other resources
        # The process to measure is the one that trains.
        settings=wandb.Settings(console="off", use_dot_wandb=False, x_stats_pid=os.getppid()),
    )
    if logger.disabled:
        run.reply(Notice("wandb is disabled by its own settings, and logs nothing."))
    elif logger.offline:
        run.reply(Notice(f"Logging to wandb offline, in {run.path / WANDB}"))
    else:
        run.reply(Notice(f"Logging to wandb at {logger.url}"))
    # wandb cannot take a step back. Online, it drops those that it has; offline, it does not know which they are.
    notes = folder.glob(f"offline-run-*-{run_id}/{_LAST_STEP_FILE}") if logger.offline else ()
    last_step = max((int(note.read_text() or 0) for note in notes), default=0)
    for step, scalars in run.steps():
        if step > last_step:
            logger.log(scalars, step=step, commit=True)
            last_step = step
    logger.finish(exit_code=run.exit_code)
    if logger.offline:
        Path(logger.dir).with_name(_LAST_STEP_FILE).write_text(str(last_step))


def _serve(name: str, connection: Connection, folder_descriptor: int, finish_seconds: float) -> None:
    """The whole life of a tracker's process."""

    def leave_after_the_run() -> None:  # which, if it was killed, cannot end a tracker that hangs
        hang_up = select.poll()
        hang_up.register(connection, select.POLLHUP)
        hang_up.poll()
        time.sleep(finish_seconds)
        os._exit(1)

    threading.Thread(target=leave_after_the_run, daemon=True).start()
    run = _TrackedRun(connection, folder_descriptor)
    try:
        {"tensorboard": _log_to_tensorboard, "wandb": _log_to_wandb}[name](run)
    except BaseException as error:
        run.reply(one_line(error))
        os._exit(1)


if __name__ == "__main__":
    _serve(sys.argv[1], Connection(int(sys.argv[2])), int(sys.argv[3]), float(sys.argv[4]))
