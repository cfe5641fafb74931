"""The two ends of a walk: the embedding and the head, each whole or in parts."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from megatrain_cli.core.layout import Table
from megatrain_cli.core.vocabulary_shards import Shard
from megatrain_cli.engine.device_batch import DeviceBatch, DeviceMicroBatch
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, gradients_of
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.lookups import Lookup, RowLookups, add_rows
from megatrain_cli.engine.tables import Tables, within
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.compiler import vary
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.state.unit_state import ModelState


class ReduceGradient(Protocol):
    def __call__(self, total: GradientSum, *, first: bool = True, last: bool = True) -> None:
        """Takes a unit's gradient. The flags are of the shares that one walk gives it."""


class EmbeddingAndHead:
    def __init__(
        self,
        streamed_model: StreamedModel,
        store: ModelState,
        weights: Weights,
        arithmetic: LayerRunner,
        reduce_gradient: ReduceGradient,
        chunk_tokens: int,
    ) -> None:
        self._runner = arithmetic
        self._reduce_gradient = reduce_gradient
        self._chunk_tokens = chunk_tokens
        self._bound = partial(weights.bound, streamed_model)
        self._tables = Tables(streamed_model, streamed_model.layout, store, weights)
        self.embedding = self._tables.embedding
        self.head = self._tables.head
        self._embedding_trains = streamed_model.layout.embedding_trains

    def _with_lookups(self, batch: DeviceBatch) -> Iterator[tuple[DeviceMicroBatch, RowLookups]]:
        prologues = [partial(self._runner.prologue, micro) for micro in batch.micro_batches]
        lookups = self._tables.lookups(prologues)
        return ((micro, next(lookups)) for micro in batch.micro_batches)

    def embed(self, batch: DeviceBatch, hidden: Tensor) -> None:
        with self._bound(self.embedding, "forward"):
            for micro, lookups in self._with_lookups(batch):
                embedded, calls = self._runner.prologue(micro, lookups)
                micro.remember(calls)
                micro.of(hidden).copy_(embedded.detach())
                del embedded, calls, lookups

    def embedding_backward(self, batch: DeviceBatch, grad_output: Tensor, total: GradientSum) -> None:
        of_rows: list[Lookup] = []
        with self._bound(total.unit, "backward", total) as parameters:
            for micro, lookups in self._with_lookups(batch):
                embedded, calls = self._runner.prologue(micro, lookups)
                pairs = [
                    (embedded, micro.of(grad_output).to(embedded.dtype)),
                    *micro.calls.grad_outputs_of_prologue(calls),
                ]
                of_rows += lookups.backward(pairs, parameters, total)
                del embedded, calls, lookups, pairs
        for stand_in, table in self._tables.looked_up.items():
            for part in self._tables.parts[table]:
                own = GradientSum(part.unit, grad_output.device)
                for lookup in (each for each in of_rows if each.table is stand_in and table.tensors[0].trained):
                    places, inside = within(part, lookup.ids)
                    add_rows(own.tensors[0], places, lookup.rows.where(inside[:, None], 0))
                self._reduce_gradient(own, first=not table.tied)
                del own

    def loss(self, batch: DeviceBatch, hidden: Tensor, token_loss: TokenLoss, total: GradientSum | None) -> Tensor:
        """With `total`, overwrites `hidden` with its gradient. Only a chunk's logits ever exist."""
        count = len(batch.trained)
        chunks = -(-count // self._chunk_tokens)
        spans = [slice(count * chunk // chunks, count * (chunk + 1) // chunks) for chunk in range(chunks)]
        hidden.index_fill_(0, batch.untrained, 0)
        table = self._tables.of_head
        head = self._whole_head if table is None else partial(self._head_in_parts, table)
        with self._bound(self.head, "loss", total) as parameters:
            if token_loss.head.scoring_pass is not None:
                with torch.no_grad():
                    head(batch, spans, hidden, token_loss.head.scoring_pass, parameters, None)
            losses = head(batch, spans, hidden, token_loss, parameters, total)
        return sum(losses, torch.zeros((), dtype=torch.float64, device=hidden.device))

    def _whole_head(
        self,
        batch: DeviceBatch,
        spans: Sequence[slice],
        hidden: Tensor,
        token_loss: TokenLoss,
        parameters: list[Tensor],
        total: GradientSum | None,
    ) -> list[Tensor]:
        losses = []
        for span in spans:
            positions = batch.trained[span]
            loss, (hidden_gradient, *gradients) = self._runner.head(
                parameters,
                vary(hidden.index_select(0, positions), 0),
                vary(batch.targets[span].clone(), 0),
                partial(token_loss, span=batch.in_step(span)),
                token_loss.head.temperature,
            )
            losses.append(loss)
            if total is not None:
                assert hidden_gradient is not None
                hidden.index_copy_(0, positions, hidden_gradient)
                total.add(gradients)
            del hidden_gradient, gradients  # or two chunks' would be alive at once
        return losses

    def _head_in_parts(
        self,
        table: Table,
        batch: DeviceBatch,
        spans: Sequence[slice],
        hidden: Tensor,
        token_loss: TokenLoss,
        parameters: list[Tensor],
        total: GradientSum | None,
    ) -> list[Tensor]:
        """The softmax needs every part before any has a gradient, so they pass twice.

        Both passes make the same calls. Logits that were rounded otherwise the second time would not fit the softmax.
        """

        def each_chunk(part: Shard, use: Callable[..., None]) -> GradientSum | None:
            own = None if total is None else GradientSum(part.unit, hidden.device)
            with self._bound(part.unit, "logits", own) as own_parameters:
                for number, span in enumerate(spans):
                    rows = vary(hidden.index_select(0, batch.trained[span]), 0)
                    targets = vary(batch.targets[span] - part.rows.start, 0)
                    seed = batch.head_seed ^ number
                    scores = self._runner.part_of_head(rows, targets, seed, token_loss.head.temperature)
                    use(span, scores, [rows, *own_parameters], own)
                    del scores  # its graph holds the logits
            return own

        lse = hidden.new_full(batch.targets.shape, -torch.inf, dtype=torch.float32)
        logits = torch.zeros_like(lse)  # of the targets

        def add_to_softmax(span: slice, scores: Sequence[Tensor], *_: object) -> None:
            lse[span] = torch.logaddexp(lse[span], scores[0].detach())
            logits[span] += scores[1].detach()

        for part in self._tables.in_turn(table):
            each_chunk(part, add_to_softmax)
        log_probabilities = (logits - lse).requires_grad_()
        losses = [token_loss(log_probabilities[span], span=batch.in_step(span)) for span in spans]
        if total is None:
            return losses
        (grad_output,) = gradients_of([(loss, None) for loss in losses], [log_probabilities])
        of_hidden = hidden.new_zeros(len(lse), hidden.shape[1], dtype=torch.float32)

        def backward(span: slice, scores: Sequence[Tensor], inputs: list[Tensor], own: GradientSum) -> None:
            assert grad_output is not None
            share = (scores[0].detach() - lse[span]).exp()
            pairs = [(scores[0], -grad_output[span] * share), (scores[1], grad_output[span].clone())]
            of_rows, *gradients = gradients_of(pairs, [*inputs, *parameters])
            assert of_rows is not None
            of_hidden[span] += of_rows
            own.add(gradients[: len(own.tensors)])
            total.add(gradients[len(own.tensors) :])

        for part in self._tables.in_turn(table):
            own = each_chunk(part, backward)
            assert own is not None
            self._reduce_gradient(own, last=not (table.tied and self._embedding_trains))
            del own
        for span in spans:
            hidden.index_copy_(0, batch.trained[span], of_hidden[span].to(hidden.dtype))
        return [loss.detach() for loss in losses]
