"""Starts Python processes by forking a server that has already imported torch and transformers.

That saves five seconds a process. The process is a true child of its caller, so signals, exit statuses and pipes work
as usual. The product itself is imported afresh each time. The process joins its threads and runs its `atexit`
functions, but does not free its modules, which would take over a second more. Use plain `subprocess` where the test is
about that, or about imports, memory or /proc/PID/cmdline.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import json
import os
import re
import runpy
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from tests.support.paths import CHECKOUT

_PRELOADED = [
    "torch._dynamo",
    "torch._inductor.config",
    "torch.distributed.run",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "omegaconf",
    "psutil",
    "pydantic.type_adapter",
    "typer",
]
# Python or a library reads these as it starts, so a process that wants other values has to start afresh.
_READ_AT_START = re.compile("HF_|TRANSFORMERS_|PYTHON|LC_|LANG$|HOME$|XDG_|TORCHINDUCTOR_|CXX$")
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_REQUEST = 2**20

_lock = threading.Lock()
_connection = None
_exit_status = None  # of a forked process whose program has ended in an orderly way


def _start_settings(environment):
    return {name: value for name, value in environment.items() if _READ_AT_START.match(name)}


_SERVER_SETTINGS = _start_settings(os.environ)


class Popen(subprocess.Popen):
    """Forks where the command is `python -m` or `python -c`, and starts any other as usual."""

    def __init__(self, args, **options):
        self._new_session = options.get("start_new_session", False)
        self._is_plain = options.keys() <= {"stdin", "stdout", "stderr", "text", "cwd", "env", "start_new_session"}
        super().__init__(args, **options)

    def _execute_child(self, args, *rest):
        cwd, environment, pipes = rest[4], dict(os.environ if rest[5] is None else rest[5]), rest[9:15]
        words = [str(word) for word in args if word != "-u"]
        if not (self._is_plain and _can_fork(words, environment)):
            return super()._execute_child(args, *rest)
        stdin, _, _, stdout, _, stderr = pipes
        streams = [given if given != -1 else inherited for inherited, given in enumerate((stdin, stdout, stderr))]
        request = [words[1:], str(cwd or Path.cwd()), environment, self._new_session]
        with _lock, _adopting_orphans():
            connection = _connect()
            socket.send_fds(connection, [json.dumps(request).encode()], streams)
            self.pid = int(connection.recv(32))
        self._child_created = True
        return self._close_pipe_fds(*pipes)


@contextmanager
def forking():
    """Within this, `subprocess.run` and `subprocess.Popen` fork where they can."""
    with mock.patch.object(subprocess, "Popen", Popen):
        yield


def run(command, **options):
    with forking():
        return subprocess.run(command, **options)


def torchrun():
    """Runs torchrun's agent in a forked process, and has it fork its ranks."""
    global _connection
    from torch.distributed.elastic.multiprocessing.subprocess_handler import subprocess_handler
    from torch.distributed.run import main

    # A server of its own, made before it has threads: a process can adopt only its own descendants.
    _connection, theirs = _socket_pair()
    if os.fork() == 0:
        _connection.close()
        _serve(theirs)
        return
    theirs.close()
    subprocess_handler.Popen = Popen
    main()


def _can_fork(words, environment):
    import torch

    # Importing may touch CUDA, which a fork cannot use afterwards.
    is_python = words[0] == sys.executable and words[1] in ("-m", "-c")
    return is_python and _start_settings(environment) == _SERVER_SETTINGS and not torch.cuda.is_available()


@contextmanager
def _adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _socket_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _connect():
    global _connection
    if _connection is None:
        _connection, theirs = _socket_pair()
        with theirs:
            command = [
                sys.executable,
                "-c",
                f"from tests.support import warm; warm._preload_and_serve({theirs.fileno()})",
            ]
            others = {name: value for name, value in os.environ.items() if not _READ_AT_START.match(name)}
            server = Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=CHECKOUT,
                env=others | _SERVER_SETTINGS,
            )
        for clean_up in (server.wait, server.kill, _connection.close):  # they run in reverse
            atexit.register(clean_up)
    return _connection


def _preload_and_serve(descriptor):
    atexit.register(_leave)  # the first, so that it runs last
    gc.disable()
    for name in _PRELOADED:
        importlib.import_module(name)
    importlib.import_module("numba").njit(lambda: 0)()  # the first compilation sets numba up
    # Each of these fills a cache on its first call.
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
    inspect.stack()
    gc.freeze()
    gc.enable()
    _serve(socket.socket(fileno=descriptor))


def _serve(connection):
    """Leaves when the caller has gone. It returns only in a forked process, whose program has then ended."""
    while True:
        request, streams, _, _ = socket.recv_fds(connection, _LONGEST_REQUEST, 3)
        if not request:
            os._exit(0)
        reader, writer = os.pipe()
        # Through a parent that leaves at once, so that the caller adopts the process.
        if (parent := os.fork()) == 0:
            if pid := os.fork():
                os.write(writer, str(pid).encode())
                os._exit(0)
            connection.close()
            os.close(reader)
            os.close(writer)
            return _become(streams, *json.loads(request))
        os.waitpid(parent, 0)
        connection.send(os.read(reader, 32))
        for descriptor in (reader, writer, *streams):
            os.close(descriptor)


def _become(streams, arguments, cwd, environment, new_session):
    global _exit_status
    if new_session:
        os.setsid()
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    flag, program, *rest = arguments
    sys.argv = [flag, *rest]
    try:
        if flag == "-m":
            runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            exec(compile(program, "<string>", "exec"), {"__name__": "__main__"})
    except SystemExit as leaving:
        _exit_status = leaving.code or 0
        raise
    _exit_status = 0


def _leave():
    if isinstance(_exit_status, int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_exit_status)
