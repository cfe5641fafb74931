"""Writes TensorBoard's event files: one for each start of a run."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from megatrain_cli.events import TrainingStarted
from megatrain_cli.run_folder.curve_files import EVENTS_NAME, TENSORBOARD


class TensorBoard:
    def __init__(self, run: Path, anchor: Path, started: TrainingStarted) -> None:
        folder = anchor / TENSORBOARD
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        self._writer = RecordWriter((folder / EVENTS_NAME.format(time.time_ns())).open("xb"))
        self._write(file_version="brain.Event:2")
        # On reading this, TensorBoard forgets the steps from here on, which a resumed run trains again.
        self._write(step=started.steps_done + 1, session_log=SessionLog(status=SessionLog.START))
        self.whereabouts = f"Logging to TensorBoard in {run / TENSORBOARD}"

    def log(self, step: int, scalars: dict[str, float]) -> None:
        values = [Summary.Value(tag=name, simple_value=value) for name, value in scalars.items()]
        self._write(step=step, summary=Summary(value=values))

    def finish(self, succeeded: bool) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()
