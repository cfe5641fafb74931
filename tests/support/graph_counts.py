"""Counts the graphs that torch.compile traces in a run."""

import torch
from torch._dynamo.utils import counters

from megatrain_cli.events import StepFinished


class GraphCounts(list):
    """Takes a run's events, and holds the number of graphs after each step."""

    def append(self, event):
        if isinstance(event, StepFinished):
            super().append(counters["stats"]["unique_graphs"])


def trace_only(monkeypatch):
    """Starts from no graphs, and builds no kernels. Tracing decides what is reused, and building would take minutes."""
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_(function, backend="eager"))
    torch.compiler.reset()
    counters.clear()
