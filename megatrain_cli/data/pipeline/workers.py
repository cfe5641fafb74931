"""Batches of rows, tokenized here while there are few and in other processes once there are many.

A ProcessPoolExecutor waits for ever for a worker that is killed halfway through its result, as the kernel may do for
lack of memory. So the pool is one of threads, and each worker, which runs this module, has a pipe of its own.
"""

import os
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue

from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.pipeline.batches import Batch
from megatrain_cli.data.pipeline.row_tokenizer import RowJob, RowResult, RowTokenizer
from megatrain_cli.data.readers.text_rows import has_spooled_text
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.system.host import usable_cores

COUNT_VARIABLE = "MEGATRAIN_DATA_WORKERS"
# Huge rows are tokenized one or two at a time, since each takes several times its size.
_MOST_CHARACTERS_AHEAD = 2**23
# About as much as one process gets through while another starts.
_CHARACTERS_BEFORE_WORKERS = 2**22
# The parent, which reads the files, keeps no more than these busy.
_MOST_WORKERS = 8
_FEWER = f"Set {COUNT_VARIABLE} to fewer processes, or to 0 for none."
_ONE_THREAD = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def with_results(
    batches: Iterator[Batch], config: EncoderConfig, in_process: RowTokenizer
) -> Generator[tuple[Batch, list[RowResult]], None, None]:
    """Each batch with its results, in order. Workers start when there is enough to do, and end when this is closed."""
    count = _worker_count()
    started = 0
    idle: SimpleQueue[Connection] = SimpleQueue()
    waiting: deque[tuple[Batch, Callable[[], list[RowResult]]]] = deque()
    characters = 0
    with ThreadPoolExecutor(max(1, count)) as pool, ExitStack() as workers:
        for batch in batches:
            is_huge = batch.characters > _MOST_CHARACTERS_AHEAD or any(has_spooled_text(row) for _, row in batch.jobs)
            if characters < _CHARACTERS_BEFORE_WORKERS or is_huge or not count or not batch.jobs:
                waiting.append((batch, partial(in_process.run, batch.jobs)))
            else:
                if started < count:
                    idle.put(_start_worker(config, workers))
                    started += 1
                waiting.append((batch, pool.submit(_run_in_worker, idle, batch.jobs).result))
            characters += batch.characters
            most = 2 * count if started else 0  # so that each worker has its next batch at hand
            while len(waiting) > most or sum(ahead.characters for ahead, _ in waiting) > _MOST_CHARACTERS_AHEAD:
                oldest, wait = waiting.popleft()
                yield oldest, wait()
        for batch, wait in waiting:
            yield batch, wait()


def _start_worker(config: EncoderConfig, stack: ExitStack) -> Connection:
    """Starts a process, which `stack` kills and waits for."""
    connection, far_end = Pipe()
    try:
        with far_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=far_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is the parent's to answer
            )
        stack.callback(process.wait)
        stack.callback(process.kill)
        connection.send(config)
    except OSError as error:
        raise RunError(f"A process to tokenize the data cannot be started ({error.strerror}). {_FEWER}") from error
    return connection


def _run_in_worker(idle: SimpleQueue[Connection], jobs: list[RowJob]) -> list[RowResult]:
    connection = idle.get()
    try:
        connection.send(jobs)
        return list(connection.recv())
    except (EOFError, OSError) as error:
        raise RunError(f"A process that tokenizes the data died, perhaps for lack of memory. {_FEWER}") from error
    finally:
        idle.put(connection)


def _worker_count() -> int:
    if not (typed := os.environ.get(COUNT_VARIABLE, "").strip()):
        cores = usable_cores()
        return min(cores, _MOST_WORKERS) if cores > 1 else 0
    if not typed.isdecimal() or len(typed) > 3:
        raise InputError(f"{COUNT_VARIABLE} must be a whole number from 0 to 999, not {typed}.")
    return int(typed)


def _serve(parent: Connection) -> None:
    """A worker's life. If its parent is killed, the pipe's error ends it."""
    config = parent.recv()
    if not config.trust_remote_code:
        # transformers imports torch if it can, which triples a worker's memory and its time to start.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    tokenizer = RowTokenizer(config)
    while True:
        parent.send(tokenizer.run(parent.recv()))


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))
