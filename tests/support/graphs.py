"""CUDA graphs, imitated on the CPU. A replay runs no Python, and touches only the tensors that the capture saw."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatrain_cli.generation import generator
from megatrain_cli.selfcheck import decoding

WAITING = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten._unique2.default)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.operations.append((operation, args, kwargs or {}, result))
        return result

    @property
    def waits(self):
        return sum(operation in WAITING for operation, *_ in self.operations)


def storages(tree):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


class FakeGraphs:
    def __init__(self):
        self.captures = 0
        self.replays = 0
        self.releases = 0

    def waits_for_device(self, function):
        with Recording() as recording:
            function()
        return recording.waits > 0

    def capture(self, function):
        with Recording() as recording:
            function()
        self.captures += 1
        releases = self.releases
        steps = [
            (operation, args, kwargs, [] if storages(result) & storages([args, kwargs]) else tree_leaves(result))
            for operation, args, kwargs, result in recording.operations
            if not operation.is_view
        ]

        def replay():
            assert releases == self.releases
            self.replays += 1
            with torch.autocast("cpu", enabled=False):
                for operation, args, kwargs, made in steps:
                    for target, result in zip(made, tree_leaves(operation(*args, **kwargs)), strict=False):
                        if isinstance(target, torch.Tensor):
                            target.copy_(result)
            # All graphs share the memory of their temporaries.
            for *_, made in steps:
                for target in made:
                    if isinstance(target, torch.Tensor) and target.is_floating_point():
                        target.fill_(torch.nan)

        return replay

    def release(self):
        self.releases += 1


def fake_graphs(monkeypatch, kind=FakeGraphs):
    """Gives them to every generator but the self-check's, as on a machine with a GPU."""

    graphs = kind()
    logits = decoding._logits

    def without_graphs(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(generator, "open_graphs", lambda _: None)
            return logits(*arguments)

    monkeypatch.setattr(decoding, "_logits", without_graphs)
    monkeypatch.setattr(generator, "open_graphs", lambda _: graphs)
    return graphs
