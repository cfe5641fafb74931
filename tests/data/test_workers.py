"""Tokenizing in other processes: the same as in one, and no process is left behind."""

import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from megatrain_cli.data.pipeline import batches, workers
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.events import Progress
from megatrain_cli.recipe.sources import SUSPICIONS
from tests.support.data.chat_fixtures import QWEN3, chat, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load, numbered_rows
from tests.support.tiny import megatrain_command

DIE_WHILE_ANSWERING = """
import os
from multiprocessing.connection import Connection

def send_a_part(connection, _result):
    os.write(connection.fileno(), (2**20).to_bytes(4) + b"the beginning")
    open(f"{__file__}.answered", "w")
    os.kill(os.getpid(), 9)

Connection.send = send_a_part
"""


def random_line(generator, row_format, faults):
    def say():
        return " ".join(generator.choices(["Hello", "one", "é🙂", "\n", "Paris"], k=generator.choice([0, 1, 3, 3, 40])))

    rows = {
        "messages": {"messages": chat(*(say() for _ in range(generator.randint(1, 5))))},
        "pair": {"prompt": say(), "completion": say()},
        "text": {"text": say()},
        "tokens": {"input_ids": [generator.randrange(320) for _ in range(generator.randint(1, 90))]},
    }
    if generator.random() < faults:
        bad = [{"messages": [{"role": "nobody"}]}, {"input_ids": [999]}, {"text": "<extra>"}, {}, *rows.values()]
        return generator.choice(['{"text": "cut', *map(json.dumps, bad)])
    return json.dumps(
        rows[row_format] | generator.choice([{}] * 20 + [{"label": 0}, {f"c{generator.randrange(9)}": 1}])
    )


def outcome(monkeypatch, folder, count, settings):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", str(count))
    monkeypatch.setenv("MEGATRAIN_CACHE", str(folder / f"cache-{count}"))
    events = []
    try:
        data = load(folder / "set", folder / "model", events, max_length=64, allow=SUSPICIONS, **settings)
        return listed(data.train), events
    except InputError as error:
        return str(error), events


@pytest.fixture
def started(monkeypatch):
    """The workers' processes. They start with the first row, and get a few rows at a time."""
    started = []

    class Recorded(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            if workers.__name__ in command:
                started.append(self)

    monkeypatch.setattr(workers, "_CHARACTERS_BEFORE_WORKERS", 0)
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 700)
    monkeypatch.setattr(subprocess, "Popen", Recorded)
    return started


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "faults", "settings"),
    [(0, 0.2, {"bad_rows": "skip"}), (1, 0.4, {"bad_rows": "skip", "too_long": "drop"}), (2, 0.01, {})],
)
def test_workers_give_what_one_process_gives(tmp_path, monkeypatch, request, seed, faults, settings):
    generator = random.Random(seed)
    write_tiny_tokenizer(tmp_path / "model", QWEN3, more_special=["<extra>"])
    (tmp_path / "set").mkdir()
    for index, row_format in enumerate(["messages", "pair", "text", "tokens"] * 3):
        lines = [random_line(generator, row_format, faults) for _ in range(generator.choice([3, 60]))]
        # A first row with nothing to train settles nothing, so the format that is guessed from it is wrong.
        (tmp_path / f"set/{index:02}.jsonl").write_text("\n".join(['{"text": " "}'] * (index % 2) + lines))
    (tmp_path / "set/05.csv").write_text("A title\ntext,id\nHello,1\n")
    alone = outcome(monkeypatch, tmp_path, 0, settings)
    started = request.getfixturevalue("started")
    assert outcome(monkeypatch, tmp_path, 2, settings) == alone
    assert isinstance(alone[0], list) == bool(settings)
    assert [process.returncode for process in started] == [-signal.SIGKILL] * 2


def test_a_bad_row_is_named_before_a_fault_that_is_read_ahead_of_it(tmp_path, monkeypatch, started):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "2")
    (tmp_path / "rows.json").write_text(json.dumps([*numbered_rows(20), {"input_ids": [999]}, *numbered_rows(9)])[:-5])
    with pytest.raises(InputError, match=r"row 21 .*999 is outside"):
        load(tmp_path / "rows.json", tmp_path)
    assert started


def test_small_data_starts_no_process(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "2")
    monkeypatch.setattr(workers, "Pipe", None)
    assert len(load(write_jsonl(tmp_path / "rows.jsonl", numbered_rows(5000)), tmp_path).train) == 5000


def test_a_worker_has_no_torch_and_its_death_is_explained(tmp_path, monkeypatch, started):
    class Events(list):
        def append(self, event):
            if isinstance(event, Progress) and not self:
                self.extend(Path(f"/proc/{started[0].pid}/maps").read_text().splitlines())
                started[0].kill()

    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "1")
    write_tiny_tokenizer(tmp_path)
    with pytest.raises(RunError, match=r"died, perhaps for lack of memory\. Set MEGATRAIN_DATA_WORKERS"):
        load(write_jsonl(tmp_path / "rows.jsonl", [{"text": "Hello " * 2000}] * 60), tmp_path, maps := Events())
    assert any("tokenizers" in line for line in maps)
    assert not any("libtorch" in line for line in maps)


def test_a_worker_that_dies_halfway_through_its_result_is_not_waited_for(tmp_path, monkeypatch, started):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "2")
    (tmp_path / "sitecustomize.py").write_text(DIE_WHILE_ANSWERING)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RunError, match="died, perhaps for lack of memory"):
        load(write_jsonl(tmp_path / "rows.jsonl", numbered_rows(50)), tmp_path)
    assert (tmp_path / "sitecustomize.py.answered").exists()


def test_a_worker_imports_nothing_from_the_working_directory(tmp_path, monkeypatch, started):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "1")
    (tmp_path / "signal.py").write_text("raise ImportError('the user has a module of this name')")
    monkeypatch.chdir(tmp_path)
    assert len(load(write_jsonl(tmp_path / "rows.jsonl", numbered_rows(50)), tmp_path).train) == 50
    assert started


def test_the_number_of_workers_must_be_a_number(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "many")
    with pytest.raises(InputError, match="MEGATRAIN_DATA_WORKERS must be a whole number"):
        load(write_jsonl(tmp_path / "rows.jsonl", numbered_rows(2)), tmp_path)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_workers_end_with_their_parent(tmp_path, monkeypatch, number, status):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "2")
    (tmp_path / "config.json").write_text('{"model_type": "llama", "vocab_size": 320}')
    (tmp_path / "rows.jsonl").write_text('{"input_ids": [1, 2]}\n' * 10**6)
    (tmp_path / "recipe.yaml").write_text(f"model:\n  path: {tmp_path}\ndata:\n  path: rows.jsonl\n")
    prelude = "from megatrain_cli.data.pipeline import workers; workers._CHARACTERS_BEFORE_WORKERS = 0\n"
    prelude += "import signal; signal.signal(2, signal.default_int_handler)"  # a shell's background job ignores it
    command = megatrain_command("data", str(tmp_path / "recipe.yaml"), prelude=prelude)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, process_group=0) as parent:
        assert "as `tokens` rows" in parent.stderr.readline()
        children = psutil.Process(parent.pid).children()
        os.killpg(parent.pid, number)
        said = parent.stderr.read()
    assert "Traceback" not in said and "Warning" not in said
    assert (parent.returncode, len(children)) == (status, 2)
    deadline = time.monotonic() + 20
    while not all(map(has_ended, children)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
