"""A pass's micro-batches on the device, laid end to end along one token axis, and their arguments to each layer.

Such arguments come from the prologue, as Gemma's embeddings for each layer do, or from an earlier layer, as its shared
keys and GLM's indices do. Each is kept as a leaf, and the gradients that its readers give it wait here for its maker's
backward.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.data.examples import UNTRAINED
from megatrain_cli.data.packing import MicroBatch
from megatrain_cli.engine.host_tables import RowsInUse
from megatrain_cli.hardware.compiler import TOKEN_BLOCK, vary, without_offset
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.ngrams import LOOK_BACK
from megatrain_cli.models.ops.attention.chunked import RowChunk, RowKeys
from megatrain_cli.models.ops.documents import Documents, describe_documents


class LayerCalls:
    """The arguments of each layer, by its index. `prepare` sees each of their tensors once."""

    def __init__(self, calls: list[LayerCall], prepare: Callable[[Tensor], Tensor]) -> None:
        self._prepare = prepare
        leaves = {}
        for tensor in _tensors_in((call.args, call.kwargs) for call in calls):
            if tensor.requires_grad:
                leaves[tensor] = self._leaf(tensor)
            else:
                prepare(tensor)
        self._from_prologue = list(leaves.values())
        cut = partial(tree_map_only, Tensor, lambda tensor: leaves.get(tensor, tensor))
        self._calls = calls
        if leaves:
            self._calls = [replace(call, args=cut(call.args), kwargs=cut(call.kwargs)) for call in calls]
        self._written: dict[int, dict[Any, Any]] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def __getitem__(self, index: int) -> LayerCall:
        if not self._written:
            return self._calls[index]
        shared = {key: value for layer, wrote in self._written.items() if layer < index for key, value in wrote.items()}
        return replace(self._calls[index], shared=shared)

    def note_written(self, index: int, written: dict[Any, Any]) -> None:
        if written:
            self._written[index] = tree_map_only(Tensor, self._leaf, written)

    def needing_gradients(self, index: int) -> list[Tensor]:
        if not self._from_prologue and not self._written:
            return []
        call = self[index]
        return [tensor for tensor in _tensors_in([call.args, call.kwargs, call.shared]) if tensor.requires_grad]

    def add_gradients(self, arguments: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        for argument, gradient in zip(arguments, gradients, strict=True):
            if gradient is not None:
                self._gradients[argument] = gradient.float() + self._gradients.get(argument, 0)

    def grad_outputs_of_written(self, index: int, rewritten: dict[Any, Any]) -> list[tuple[Tensor, Tensor]]:
        """Pairs what a layer's recompute wrote with the gradients of what its forward did."""
        if not rewritten:
            return []
        outputs = [leaf for leaf in tree_leaves(rewritten) if isinstance(leaf, Tensor)]
        return self._pair(outputs, [leaf for leaf in tree_leaves(self._written[index]) if isinstance(leaf, Tensor)])

    def grad_outputs_of_prologue(self, calls: list[LayerCall]) -> list[tuple[Tensor, Tensor]]:
        """Pairs what a second run of the prologue made with the gradients of what the first did."""
        if not self._from_prologue:
            return []
        again = [tensor for tensor in _tensors_in((call.args, call.kwargs) for call in calls) if tensor.requires_grad]
        return self._pair(again, self._from_prologue)

    def _pair(self, outputs: list[Tensor], leaves: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(outputs, leaves, strict=True)
        return [(output, self._gradients[leaf].to(output.dtype)) for output, leaf in pairs if leaf in self._gradients]

    def _leaf(self, tensor: Tensor) -> Tensor:
        return self._prepare(tensor.detach().contiguous().requires_grad_(tensor.is_floating_point()))


def _tensors_in(trees: Iterable[Any]) -> list[Tensor]:
    """The tensors in these, each once, in order."""
    return list(dict.fromkeys(leaf for leaf in tree_leaves(list(trees)) if isinstance(leaf, Tensor)))


@dataclass
class DeviceMicroBatch:
    """The tokens of one call of a layer."""

    input_ids: Tensor
    position_ids: Tensor
    is_token: Tensor
    documents: Documents
    seeds: Sequence[int]  # of the dropout in each layer, and last in the prologue
    span: slice  # of the pass's tokens
    earlier_ids: Tensor | None = None  # on the host: the last tokens before a chunk that is not its row's first
    calls: LayerCalls = field(init=False)  # set once the prologue has run

    @property
    def in_blocks(self) -> bool:
        """Whether the tokens fill blocks. Only whole rows count, so that all that share a compiled graph agree."""
        return self.documents.whole_rows and self.input_ids.shape[1] % TOKEN_BLOCK == 0

    def of(self, pass_wide: Tensor) -> Tensor:
        """This micro-batch's part of a [tokens, width] tensor, in rows."""
        return self.vary_rows(without_offset(pass_wide[self.span]).view(*self.input_ids.shape, -1).detach())

    def tokens_of(self, pass_wide: Tensor) -> Tensor:
        """This micro-batch's part, as a matrix. In rows, the compiler would take minutes to relate its sizes."""
        return vary(without_offset(pass_wide[self.span]), 0)

    def vary_rows(self, tensor: Tensor) -> Tensor:
        """Marks the axes of rows and tokens as variable. With four axes, tokens are the third, or a mask's last two."""
        rows, columns = self.input_ids.shape
        axes = [1 if tensor.ndim < 4 else 2]
        if tensor.shape[1:] == (1, columns, columns):
            axes.append(3)
        if tensor.ndim < 2 or len(tensor) != rows or tensor.shape[axes[0]] != columns:
            return tensor
        return vary(tensor, 0) if self.documents.whole_rows else vary(tensor, 0, *axes)


class DeviceBatch:
    """The micro-batches of one pass, with the targets of its trained tokens. `seeds` has those of each one."""

    def __init__(
        self,
        batches: Sequence[MicroBatch],
        seeds: Sequence[Sequence[int]],
        device: torch.device,
        *,
        trained_before: int,
        head_chunk_tokens: int,
        capabilities: Capabilities,
        reference: bool,
        row_keys: RowKeys,
    ) -> None:
        def upload(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(device, non_blocking=True)

        self.micro_batches: list[DeviceMicroBatch] = []
        self.rows_in_use: dict[Tensor, RowsInUse] = {}  # of each table on the host, once the prologue has run
        self.tokens = 0
        self.head_seed = seeds[0][-1] ^ seeds[0][0]
        self._trained_before = trained_before
        for batch, batch_seeds in zip(batches, seeds, strict=True):
            documents = describe_documents(
                batch.document_lengths,
                batch.whole_rows,
                device,
                widest_flash_head=capabilities.widest_flash_head,
                kernels=capabilities.kernels,
                reference=reference,
                chunk=RowChunk(**vars(batch.chunk), row=row_keys) if batch.chunk else None,
            )
            for varying in (documents.boundaries, documents.boundaries_on_host, documents.starts, documents.longest):
                vary(varying, 0)
            span = slice(self.tokens, self.tokens + batch.input_ids.size)
            uploaded = upload(batch.input_ids), upload(batch.position_ids), upload(batch.is_token)
            self.micro_batches.append(DeviceMicroBatch(*uploaded, documents, batch_seeds, span))
            self.tokens = span.stop
        self._give_earlier_ids(batches)
        # Found on the host: on the device, counting them would mean waiting for it.
        targets = np.concatenate([batch.targets.ravel() for batch in batches])
        self.trained = upload(np.flatnonzero(targets != UNTRAINED))
        self.untrained = upload(np.flatnonzero(targets == UNTRAINED))
        self.targets = upload(targets[targets != UNTRAINED])
        count = len(self.trained)
        chunks = -(-count // head_chunk_tokens)
        self.head_chunks = [slice(count * chunk // chunks, count * (chunk + 1) // chunks) for chunk in range(chunks)]

    def _give_earlier_ids(self, batches: Sequence[MicroBatch]) -> None:
        so_far = batches[0].input_ids
        for batch, micro in zip(batches, self.micro_batches, strict=True):
            if batch.chunk is None or batch.chunk.start == 0:
                so_far = batch.input_ids
            else:
                micro.earlier_ids = torch.from_numpy(so_far[:, -LOOK_BACK:])
                so_far = np.hstack([so_far[:, -LOOK_BACK:], batch.input_ids])

    def in_rows(self) -> list[list[DeviceMicroBatch]]:
        """The chunks of each long row, and each other micro-batch alone."""
        groups: list[list[DeviceMicroBatch]] = []
        for micro in self.micro_batches:
            if micro.documents.chunk is None or micro.documents.chunk.start == 0:
                groups.append([])
            groups[-1].append(micro)
        return groups

    def in_step(self, span: slice) -> slice:
        """Where a span of this pass's trained tokens lies among the step's."""
        return slice(self._trained_before + span.start, self._trained_before + span.stop)
