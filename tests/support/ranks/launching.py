"""Starts torchrun: an agent for each machine, all on loopback."""

import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.support import warm
from tests.support.paths import CHECKOUT
from tests.support.tiny import read_metrics


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Launch:
    """Each machine is a number of ranks and the arguments of their module. Use it in a `with`.

    `cold` starts new interpreters in place of forks. Only then does `workers` know their ranks.
    """

    def __init__(self, folder, *machines, module="megatrain_cli", options=(), environment=None, cold=False):
        torchrun = (
            ["-m", "torch.distributed.run"] if cold else ["-c", "from tests.support import warm; warm.torchrun()"]
        )
        start = subprocess.Popen if cold else warm.Popen
        port = free_port()
        self._logs, self.agents, self._seen = [], [], set()
        for number, (ranks, arguments) in enumerate(machines):
            place = {"nnodes": len(machines), "node-rank": number, "nproc-per-node": ranks, "master-port": port}
            command = [sys.executable, *torchrun, "--master-addr=127.0.0.1", *options]
            command += [*(f"--{name}={value}" for name, value in place.items()), "-m", module, *map(str, arguments)]
            self._logs.append([folder / f"{port}-{number}.{stream}" for stream in ("out", "err")])
            with self._logs[-1][0].open("wb") as out, self._logs[-1][1].open("wb") as err:
                variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | (environment or {})
                self.agents.append(start(command, stdout=out, stderr=err, cwd=CHECKOUT, env=variables))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in (*self._children(), *self._seen, *self.agents):
            with suppress(psutil.Error):
                process.kill()
        for agent in self.agents:
            agent.wait()

    def workers(self):
        """By rank."""
        found = {}
        for child in self._children():
            with suppress(psutil.Error, KeyError):
                found[int(child.environ()["RANK"])] = child
        return found

    def _children(self):
        children = []
        for agent in self.agents:
            with suppress(psutil.Error):
                children += psutil.Process(agent.pid).children()
        self._seen.update(children)
        return children

    def output(self, machine=0):
        return self._logs[machine][0].read_text()

    def errors(self, machine=0):
        return self._logs[machine][1].read_text()

    def megatrain_errors(self, machine=0):
        """Without torchrun's own report."""
        return [line for line in self.errors(machine).splitlines() if line.startswith("error: ")]

    def wait_until(self, condition):
        while not condition():
            assert any(agent.poll() is None for agent in self.agents), self.errors()
            time.sleep(0.02)

    def wait_for_step(self, run, step):
        def reached():
            with suppress(OSError, ValueError):
                return len(read_metrics(run)) >= step

        self.wait_until(reached)

    def wait(self, timeout=550):
        return [agent.wait(timeout) for agent in self.agents]

    def succeed(self):
        assert not any(self.wait()), "\n".join(map(self.errors, range(len(self.agents))))
        return self


def run_ranks(folder, machines, ranks, *arguments, **options):
    with Launch(folder, *[(ranks, arguments)] * machines, **options) as launch:
        return launch.succeed()
