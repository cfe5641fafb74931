"""The two ends of a pass: the embedding and the head, each whole or in vocabulary shards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.shards import Shard
from megatrain_cli.engine.device_batch import DeviceBatch, DeviceMicroBatch, LayerCalls
from megatrain_cli.engine.divergence import whole_divergence
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, add_rows, gradients_of
from megatrain_cli.engine.gradients.reducer import GradientReducer
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.tables import Lookup, RowLookups, Tables, within
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.hardware.compiler import vary


@dataclass(frozen=True)
class TeacherOutput:
    """The output of a teacher's last layer for a pass, and the ends that make logits of it."""

    ends: "EmbeddingAndHead"
    hidden: Tensor

    def logits(self, positions: Tensor) -> Tensor:
        """By its head, or the shard of it, that is bound."""
        return vary(self.ends.runner.logits(vary(self.hidden.index_select(0, positions), 0)), 0)


@dataclass(eq=False)
class EmbeddingAndHead:
    """Runs the ends of the model for a pass, and computes the loss. The softmax is in layer_runner.py."""

    layout: ModelLayout
    tables: Tables
    bound: Callable[..., AbstractContextManager[list[Tensor]]]  # Weights.bound, for this model
    runner: LayerRunner
    reduce_gradient: GradientReducer

    def _with_lookups(self, batch: DeviceBatch) -> Iterator[tuple[DeviceMicroBatch, RowLookups]]:
        prologues = [partial(self.runner.prologue, micro) for micro in batch.micro_batches]
        lookups = self.tables.lookups(prologues, batch.rows_in_use)
        return ((micro, next(lookups)) for micro in batch.micro_batches)

    def embed(self, batch: DeviceBatch, hidden: Tensor) -> None:
        with self.bound(self.tables.embedding, "forward"):
            for micro, lookups in self._with_lookups(batch):
                embedded, calls = self.runner.prologue(micro, lookups)
                micro.calls = LayerCalls(calls, micro.vary_rows)
                micro.of(hidden).copy_(embedded.detach())
                del embedded, calls, lookups

    def embedding_backward(self, batch: DeviceBatch, grad_output: Tensor, total: GradientSum) -> None:
        row_gradients: list[Lookup] = []
        with self.bound(total.unit, "backward", total) as parameters:
            for micro, lookups in self._with_lookups(batch):
                embedded, calls = self.runner.prologue(micro, lookups)
                pairs = [(embedded, micro.of(grad_output).to(embedded.dtype))]
                pairs += micro.calls.grad_outputs_of_prologue(calls)
                row_gradients += lookups.backward(pairs, parameters, total)
                del embedded, calls, lookups, pairs
        for stand_in, table in self.tables.looked_up.items():
            for shard in self.tables.shards[table]:
                shard_sum = GradientSum(shard.unit, grad_output.device)
                for lookup in (each for each in row_gradients if each.table is stand_in and table.tensors[0].trained):
                    places, inside = within(shard, lookup.ids)
                    add_rows(shard_sum.tensors[0], places, lookup.rows.where(inside[:, None], 0))
                self.reduce_gradient(shard_sum, first=not table.tied)
                del shard_sum

    def loss(self, batch: DeviceBatch, hidden: Tensor, token_loss: TokenLoss, total: GradientSum | None) -> Tensor:
        """The pass's loss. With `total`, it overwrites `hidden` with its gradient. Only a chunk's logits ever exist."""
        hidden.index_fill_(0, batch.untrained, 0)
        head = self._whole_head if self.tables.of_head is None else self._sharded_head
        with self.bound(self.tables.head, "loss", total) as parameters:
            if token_loss.head.scoring_pass is not None:
                with torch.no_grad():
                    head(batch, hidden, token_loss.head.scoring_pass, parameters, None)
            losses = head(batch, hidden, token_loss, parameters, total)
        return sum(losses, torch.zeros((), dtype=torch.float64, device=hidden.device))

    def divergence_loss(
        self,
        batch: DeviceBatch,
        hidden: Tensor,
        token_loss: TokenLoss,
        total: GradientSum | None,
        teacher: TeacherOutput,
    ) -> Tensor:
        """As `loss`, for one that asks for divergences. The teacher's head takes each chunk just before this one."""
        hidden.index_fill_(0, batch.untrained, 0)
        head = self._whole_head if self.tables.of_head is None else self._sharded_divergence
        with (
            teacher.ends.bound(teacher.ends.tables.head, "logits"),
            self.bound(self.tables.head, "loss", total) as parameters,
        ):
            losses = head(batch, hidden, token_loss, parameters, total, teacher)
        return sum(losses, torch.zeros((), dtype=torch.float64, device=hidden.device))

    def _whole_head(
        self,
        batch: DeviceBatch,
        hidden: Tensor,
        token_loss: TokenLoss,
        parameters: list[Tensor],
        total: GradientSum | None,
        teacher: TeacherOutput | None = None,
    ) -> list[Tensor]:
        losses = []
        for span in batch.head_chunks:
            positions = batch.trained[span]
            rows = vary(hidden.index_select(0, positions), 0)
            targets = teacher.logits(positions) if teacher else vary(batch.targets[span].clone(), 0)
            loss, (hidden_gradient, *gradients) = self.runner.head(
                parameters, rows, targets, token_loss, batch.in_step(span)
            )
            del rows, targets
            losses.append(loss)
            if total is not None:
                assert hidden_gradient is not None
                hidden.index_copy_(0, positions, hidden_gradient)
                total.add(gradients)
            del hidden_gradient, gradients  # or two chunks' would be alive at once
        return losses

    def _sharded_head(
        self,
        batch: DeviceBatch,
        hidden: Tensor,
        token_loss: TokenLoss,
        parameters: list[Tensor],
        total: GradientSum | None,
    ) -> list[Tensor]:
        """Each chunk's loss. The softmax needs every shard before any has a gradient, so they all come twice.

        Both turns make the same calls. Logits that were rounded otherwise the second time would not fit the softmax.
        """
        table = self.tables.of_head
        assert table is not None

        def each_chunk(shard: Shard, use: Callable[..., None]) -> GradientSum | None:
            shard_sum = None if total is None else GradientSum(shard.unit, hidden.device)
            with self.bound(shard.unit, "logits", shard_sum) as shard_parameters:
                for number, span in enumerate(batch.head_chunks):
                    rows = vary(hidden.index_select(0, batch.trained[span]), 0)
                    targets = vary(batch.targets[span] - shard.rows.start, 0)
                    seed = batch.head_seed ^ number
                    scores = self.runner.shard_of_head(rows, targets, seed, token_loss.head.temperature)
                    use(span, scores, [rows, *shard_parameters], shard_sum)
                    del scores  # its graph holds the logits
            return shard_sum

        lse = hidden.new_full(batch.targets.shape, -torch.inf, dtype=torch.float32)
        logits = torch.zeros_like(lse)  # of the targets

        def add_to_softmax(span: slice, scores: Sequence[Tensor], *_: object) -> None:
            lse[span] = torch.logaddexp(lse[span], scores[0].detach())
            logits[span] += scores[1].detach()

        for shard in self.tables.in_turn(table):
            each_chunk(shard, add_to_softmax)
        log_probabilities = (logits - lse).requires_grad_()
        losses = [token_loss(log_probabilities[span], span=batch.in_step(span)) for span in batch.head_chunks]
        if total is None:
            return losses
        (grad_output,) = gradients_of([(loss, None) for loss in losses], [log_probabilities])
        grad_hidden = hidden.new_zeros(len(lse), hidden.shape[1], dtype=torch.float32)

        def backward(span: slice, scores: Sequence[Tensor], inputs: list[Tensor], shard_sum: GradientSum) -> None:
            assert grad_output is not None
            share = (scores[0].detach() - lse[span]).exp()
            pairs = [(scores[0], -grad_output[span] * share), (scores[1], grad_output[span].clone())]
            _add_gradients(pairs, [*inputs, *parameters], grad_hidden[span], shard_sum, total)

        for shard in self.tables.in_turn(table):
            shard_sum = each_chunk(shard, backward)
            assert shard_sum is not None
            self.reduce_gradient(shard_sum, last=not (table.tied and self.layout.embedding_trains))
            del shard_sum
        for span in batch.head_chunks:
            hidden.index_copy_(0, batch.trained[span], grad_hidden[span].to(hidden.dtype))
        return [loss.detach() for loss in losses]

    def _sharded_divergence(
        self,
        batch: DeviceBatch,
        hidden: Tensor,
        token_loss: TokenLoss,
        parameters: list[Tensor],
        total: GradientSum | None,
        teacher: TeacherOutput,
    ) -> list[Tensor]:
        """As `_sharded_head`. The plan cuts both heads at the same rows, so their shards come in pairs."""
        table = self.tables.of_head
        their_tables = teacher.ends.tables
        their_table = their_tables.of_head
        assert table is not None and their_table is not None
        reverse = token_loss.head.divergence == "reverse"
        paired = min(len(self.tables.shards[table]), len(their_tables.shards[their_table]))  # the rest is padding

        def each_shard(use: Callable[..., None], *, backward: bool) -> None:
            in_turn = zip_longest(self.tables.in_turn(table), their_tables.in_turn(their_table))
            for number, (shard, theirs) in enumerate(in_turn):
                if shard is None:
                    continue
                shard_sum = None if total is None else GradientSum(shard.unit, hidden.device)
                with self.bound(shard.unit, "logits", shard_sum) as shard_parameters:
                    if theirs is not None:
                        with teacher.ends.bound(theirs.unit, "logits"):
                            each_chunk(partial(use, number, shard_parameters, shard_sum))
                if backward and shard_sum is not None:
                    self.reduce_gradient(shard_sum, last=not (table.tied and self.layout.embedding_trains))
                del shard_sum

        def each_chunk(use: Callable[..., None]) -> None:
            for span in batch.head_chunks:
                positions = batch.trained[span]
                rows = vary(hidden.index_select(0, positions), 0)
                use(span, rows, self.runner.divergence(rows, teacher.logits(positions), reverse=reverse))

        # What each shard gives for each token. Once the loss is known, their gradients take their place.
        parts = hidden.new_empty(3, paired, len(batch.trained), dtype=torch.float32)

        def note(number: int, _parameters: object, _sum: object, span: slice, _: Tensor, part: list[Tensor]) -> None:
            parts[:, number, span] = torch.stack(part).detach()

        each_shard(note, backward=False)
        losses = []
        for span in batch.head_chunks:
            of_chunk = parts[:, :, span].clone().requires_grad_()
            loss = token_loss(whole_divergence(of_chunk, reverse=reverse), span=batch.in_step(span))
            losses.append(loss.detach())
            if total is not None:
                parts[:, :, span] = torch.autograd.grad(loss, of_chunk)[0]
        if total is None:
            return losses
        grad_hidden = hidden.new_zeros(len(batch.trained), hidden.shape[1], dtype=torch.float32)

        def carry_back(
            number: int, weights: list[Tensor], shard_sum: GradientSum, span: slice, rows: Tensor, part: list[Tensor]
        ) -> None:
            pairs = [(output, parts[index, number, span].clone()) for index, output in enumerate(part)]
            _add_gradients(pairs, [rows, *weights, *parameters], grad_hidden[span], shard_sum, total)

        each_shard(carry_back, backward=True)
        for span in batch.head_chunks:
            hidden.index_copy_(0, batch.trained[span], grad_hidden[span].to(hidden.dtype))
        return losses


def _add_gradients(
    pairs: Sequence[tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    grad_rows: Tensor,
    shard_sum: GradientSum,
    total: GradientSum,
) -> None:
    """For one chunk in one shard. `inputs` are its rows, the shard's parameters, and those of the rest of the head."""
    row_gradients, *gradients = gradients_of(pairs, inputs)
    assert row_gradients is not None
    grad_rows += row_gradients
    shard_sum.add(gradients[: len(shard_sum.tensors)])
    total.add(gradients[len(shard_sum.tensors) :])
