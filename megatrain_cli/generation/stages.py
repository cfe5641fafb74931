"""The stages of a decoding step, such as a layer. Each works on fixed buffers, and on a GPU becomes a CUDA graph."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatrain_cli.errors import one_line
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.graphs import Graphs

# A replay runs the same kernels, but some of them add in any order.
_TOLERANCE = 2e-3


class Capturer:
    """Captures stages where it can, and says once if it cannot."""

    def __init__(self, graphs: Graphs, report: Report) -> None:
        self.graphs = graphs
        self._report = report
        self._has_warned = False

    def run_and_capture(self, stage: "Stage", run: Callable[[], None], output: Tensor, state: Tensor | None) -> None:
        """Has the effect of one `run`, and gives the stage a replay if that has the same.

        A second run would not give the same `output` and `state`, so they are put back before each.
        """
        changed = [output] if state is None else [output, state]
        before = [tensor.clone() for tensor in changed]

        def put_back() -> None:
            for tensor, saved in zip(changed, before, strict=True):
                tensor.copy_(saved)

        run()  # any compiling and tuning, which wait for the device
        put_back()
        if self.graphs.waits_for_device(run):
            self._warn(stage, "it waits for the GPU")
            return
        results = [output, *stage.tensors]
        expected = [tensor.clone() for tensor in results]
        try:
            replay = self.graphs.capture(run)
        except RuntimeError as error:
            self._warn(stage, one_line(error))
        else:
            put_back()
            for tensor in results[1:]:
                tensor.zero_()
            replay()
            if all(map(_is_close, results, expected)):
                stage.replay = replay
                return
            self._warn(stage, "its replay gives other results")
        put_back()
        run()

    def _warn(self, stage: "Stage", why: str) -> None:
        if not self._has_warned:
            self._report(Notice(f"Generating is slower, since {stage.name} cannot run as a CUDA graph: {why}."))
        self._has_warned = True


class Stage:
    """A function whose results always land in the same tensors, so that later stages' graphs can read them."""

    def __init__(self, name: str, prepare: Callable[[Tensor], Tensor]) -> None:
        """`prepare` sees each of those tensors once."""
        self.name = name
        self._prepare = prepare
        self._is_new = True
        self.results: Any = None  # until the first run
        self.tensors: list[Tensor] = []  # those among them, each once
        self.replay: Callable[[], None] | None = None

    def run(self, function: Callable[[], Any], capturer: Capturer | None, output: Tensor, state: Tensor | None) -> Any:
        """Returns the function's results. It may also change `output` and `state`, and only those, in place."""
        if self.replay is not None:
            self.replay()
        elif capturer is not None and self._is_new:
            self._is_new = False
            capturer.run_and_capture(self, lambda: self._keep(function()), output, state)
        else:
            self._keep(function())
        return self.results

    def _keep(self, results: Any) -> None:
        tensors = dict.fromkeys(_tensors_in(results))
        if self.results is None:
            kept = {tensor: self._prepare(tensor.clone(memory_format=torch.contiguous_format)) for tensor in tensors}
            self.results = tree_map_only(Tensor, kept.__getitem__, results)
            self.tensors = list(kept.values())
            return
        for target, source in zip(self.tensors, tensors, strict=True):
            target.copy_(source)


def _tensors_in(tree: Any) -> Iterator[Tensor]:
    """The tensors among some results. With no graphs this runs for each token, and torch's own walk is slow."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, (tuple, list, dict)):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors_in(branch)


def _is_close(replayed: Tensor, expected: Tensor) -> bool:
    """Takes `expected` apart. What is not finite counts as zero here, and is reported when a token is drawn."""
    if not expected.is_floating_point():
        return torch.equal(replayed, expected)
    size = expected.nan_to_num_(0, 0, 0).norm()
    return bool(expected.sub_(replayed.nan_to_num(0, 0, 0)).norm() <= _TOLERANCE * size)
