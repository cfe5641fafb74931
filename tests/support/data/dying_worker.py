"""A job for a worker, in a module that imports no torch."""

import os
import signal
from multiprocessing.connection import Connection


def die_while_answering(_jobs):
    """Has its process be killed after the first bytes of its result."""

    def send_a_part(connection, *_):
        os.write(connection.fileno(), (2**20).to_bytes(4) + b"the beginning")
        os.kill(os.getpid(), signal.SIGKILL)

    Connection._send_bytes = send_a_part
