"""The fast loop's passes through the model: one that reads prompts, and one that makes a token for each sequence.

Both only queue work on the device. A sequence's latest token stays there, and the host gets a copy when it asks.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.core.shards import Shard
from megatrain_cli.distributed import heartbeat
from megatrain_cli.engine.experts.groups import ExpertGroups
from megatrain_cli.engine.layer_runner import mixed_precision
from megatrain_cli.engine.tables import RowLookups, Tables
from megatrain_cli.engine.weights import Weights
from megatrain_cli.generation.loans import Loans
from megatrain_cli.generation.paged_cache import Addresses, PagedCache
from megatrain_cli.generation.sampler import TokenChooser
from megatrain_cli.generation.scheduler import Group, RunningSequence
from megatrain_cli.generation.stages import Capturer, Stage
from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.hardware.streams import StreamEvent, upload_small
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.ops.documents import Documents, describe_documents
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.job import Decoder


@dataclass(frozen=True)
class QueuedTokens:
    """A token for each of some sequences, on its way to the host."""

    sequences: Sequence[RunningSequence]
    on_host: Tensor
    arrival: StreamEvent

    def wait(self) -> Iterator[tuple[RunningSequence, int]]:
        self.arrival.wait()
        return zip(self.sequences, self.on_host.tolist(), strict=True)


@dataclass
class _Prompts:
    """Prompts that lie end to end, for one call of each layer."""

    ids: Tensor
    positions: Tensor
    documents: Documents
    addresses: Addresses
    hidden: Tensor = field(init=False)
    calls: list[LayerCall] = field(init=False)
    shared: dict[Any, Any] = field(default_factory=dict)  # what earlier layers have left for later ones


class _Bucket:
    """The fixed buffers and the stages of the steps that are padded to so many rows."""

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.rows = rows
        self.inputs = torch.zeros(2, rows, dtype=torch.int64, device=device)  # each row's place and position
        self.hidden = _vary_rows(rows, torch.zeros(1, rows, width, device=device))
        self.shared_keywords: list[str | None] = []  # of each layer's call
        self._stages: dict[str, Stage] = {}

    def stage(self, name: str) -> Stage:
        if name not in self._stages:
            # A stage must not refer to its bucket: in a cycle, the graphs' memory would outlast `close`.
            self._stages[name] = Stage(name, partial(_vary_rows, self.rows))
        return self._stages[name]


def _vary_rows(rows: int, tensor: Tensor) -> Tensor:
    """So that all buckets share a compiled graph. Integers are addresses, whose every size follows the batch."""
    axes = [axis for axis, size in enumerate(tensor.shape) if size == rows][:1]
    return vary(tensor, *(axes if tensor.is_floating_point() else range(tensor.ndim)))


def _decode_layer(model: StreamedModel, layer: nn.Module, hidden: Tensor, call: LayerCall) -> dict[Any, Any]:
    output = model.run_layer(layer, hidden, call)
    hidden.copy_(output.hidden)
    return output.written


class ModelRunner:
    """Holds the cache, the weights' addresses and the graphs, until `close`. The weights must not change meanwhile."""

    def __init__(
        self,
        job: Decoder,
        batch: PagedBatch,
        model: StreamedModel,
        weights: Weights,
        tables: Tables,
        compiler: Compiler | None,
        capturer: Capturer | None,
    ) -> None:
        device = weights.slot_maker.device
        self.batch = batch
        self._layout = job.layout
        self._model = model
        self._weights = weights
        self._tables = tables
        self._compiler = compiler
        self._capturer = capturer
        self._compute = device.compute
        self._device = device.torch
        self._dtype = weights.slot_maker.dtype
        self._experts = ExpertGroups(model, weights)
        self._loans = Loans(model, weights, list(dict.fromkeys([tables.embedding, *weights.layers, tables.head])))
        capabilities = Capabilities.resolve(device.features, job.layout, job.element_bytes)
        self._uncompiled = capabilities.uncompiled_layers | set(weights.expert_groups)
        self._describe = partial(
            describe_documents,
            device=self._device,
            widest_flash_head=capabilities.widest_flash_head,
            reference=False,
            kernels=capabilities.kernels,
        )
        self._one_token = self._describe([1], True)
        self._cache = PagedCache(job, batch, self._dtype, self._device, capabilities.kernels)
        self._latest = torch.zeros(batch.sequences + 1, dtype=torch.int64, device=self._device)  # by place
        self._logits: Tensor | None = None  # made once the head has shown its dtype
        self._buckets: dict[int, _Bucket] = {}

    def close(self) -> None:
        self._loans.close()
        self._buckets.clear()
        del self._cache  # as with the weights, its memory must not wait for the last reference to this runner
        if self._capturer is not None:
            self._capturer.graphs.release()

    def read_prompts(self, groups: Sequence[Group], choose: TokenChooser) -> QueuedTokens:
        """Fills the groups' caches, and draws each sequence's first token."""
        sequences = [sequence for group in groups for sequence in group.members]
        copies = self._cache.assign(groups)
        packs = [self._pack(run) for run in _runs_within(groups, self.batch.call_tokens)]
        with self._arithmetic():
            with self._loans.present(self._tables.embedding), self._loans.bound():
                prologues = [partial(self._prologue, pack.ids, pack.positions, pack.documents) for pack in packs]
                for pack, prologue, lookups in zip(packs, prologues, self._tables.lookups(prologues, {}), strict=True):
                    pack.hidden, pack.calls = prologue(lookups)
                del lookups  # it holds the tables' rows
            for index, unit in enumerate(self._weights.layers):
                with self._loans.present(unit), self._loans.bound(), self._experts.streaming(index):
                    for pack in packs:
                        self._read(index, pack)
                self._cache.copy(index, copies)
            last = torch.cat([pack.hidden[0].index_select(0, pack.documents.boundaries[1:] - 1) for pack in packs])
            del packs, prologues, prologue, pack
            group_of_row = np.arange(len(groups)).repeat([len(group.members) for group in groups])
            bucket = self._bucket_for(len(sequences))
            bucket.hidden[0, : len(sequences)] = last[upload_small(group_of_row, self._device)]
            self._upload(bucket, sequences)
            logits = self._head(bucket, len(sequences), None)
        return self._draw(bucket, sequences, logits, choose)

    def decode(self, sequences: Sequence[RunningSequence], choose: TokenChooser) -> QueuedTokens:
        """Draws the next token of each sequence."""
        bucket = self._bucket_for(len(sequences))
        with self._arithmetic():
            self._step(bucket, sequences)
            logits = self._head(bucket, len(sequences), self._capturer)
        return self._draw(bucket, sequences, logits, choose)

    @contextmanager
    def _arithmetic(self) -> Iterator[None]:
        with torch.no_grad(), mixed_precision(self._device, self._dtype):
            yield

    def _bucket_for(self, sequences: int) -> _Bucket:
        rows = self.batch.rows_for(sequences, captured=self._capturer is not None)
        if rows not in self._buckets:
            self._buckets[rows] = _Bucket(rows, self._layout.widths.state, self._device)
        return self._buckets[rows]

    def _upload(self, bucket: _Bucket, sequences: Sequence[RunningSequence]) -> None:
        inputs = np.zeros((2, bucket.rows), np.int64)
        inputs[0] = self._cache.spare_place
        inputs[0, : len(sequences)] = [sequence.place for sequence in sequences]
        inputs[1, : len(sequences)] = [sequence.position for sequence in sequences]
        bucket.inputs.copy_(upload_small(inputs, self._device))

    def _pack(self, groups: Sequence[Group]) -> _Prompts:
        lengths = np.array([len(group.prompt) for group in groups])
        places = np.array([group.members[0].place for group in groups])
        ids = np.concatenate([group.prompt for group in groups])
        positions = np.concatenate([np.arange(length) for length in lengths])
        by_token = upload_small(
            np.stack([ids, places.repeat(lengths), positions, lengths.repeat(lengths)]), self._device
        )
        addresses = self._cache.of_prompts(upload_small(places, self._device), *by_token[1:])
        return _Prompts(by_token[:1], by_token[2:3], self._describe(lengths.tolist(), False), addresses)

    def _prologue(
        self, ids: Tensor, positions: Tensor, documents: Documents, lookups: RowLookups
    ) -> tuple[Tensor, list[LayerCall]]:
        with lookups:
            return self._model.prologue(ids, positions, documents)

    def _read(self, index: int, pack: _Prompts) -> None:
        call = replace(pack.calls[index], shared=pack.shared)
        with self._cache.serving(index, pack.addresses, pack.documents):
            output = self._model.run_layer(self._model.layers[index], pack.hidden.float(), call)
        pack.hidden = output.hidden.float()
        pack.shared = pack.shared | output.written

    def _step(self, bucket: _Bucket, sequences: Sequence[RunningSequence]) -> None:
        """Takes each sequence's latest token through the layers. What waits for the host is never captured."""
        capturer = self._capturer
        self._upload(bucket, sequences)
        hidden = bucket.hidden[0, : len(sequences)]
        with self._loans.present(self._tables.embedding):
            waits = bool(self._tables.looked_up or self._layout.host_tables)
            begin = partial(self._begin_step, bucket)
            addresses, arguments = bucket.stage("the embedding").run(begin, None if waits else capturer, hidden, None)
        shared: dict[Any, Any] = {}
        for index, unit in enumerate(self._weights.layers):
            with self._loans.present(unit):
                layer = partial(self._layer, index, bucket, addresses, arguments[index], shared)
                waits = index in self._weights.expert_groups
                stage = bucket.stage(f"layer {index}")
                shared = shared | stage.run(layer, None if waits else capturer, hidden, self._cache.states[index])
        heartbeat.beat()

    def _begin_step(self, bucket: _Bucket) -> tuple[Addresses, list[tuple[Any, Any]]]:
        """Embeds the tokens, and returns their addresses and each layer's other arguments."""
        places, positions = bucket.inputs
        prologue = partial(self._prologue, self._latest[places][None], positions[None], self._one_token)
        with self._loans.bound():
            (lookups,) = self._tables.lookups([prologue], {})
            hidden, calls = prologue(lookups)
        bucket.hidden.copy_(hidden)
        bucket.shared_keywords = [call.shared_keyword for call in calls]
        return self._cache.of_latest(places, positions), [(call.args, call.kwargs) for call in calls]

    def _layer(
        self, index: int, bucket: _Bucket, addresses: Addresses, arguments: tuple[Any, Any], shared: dict[Any, Any]
    ) -> dict[Any, Any]:
        call = LayerCall(*arguments, bucket.shared_keywords[index], shared)

        def attempt(decode_layer: Callable[..., dict[Any, Any]]) -> dict[Any, Any]:
            with self._cache.serving(index, addresses, None):
                return decode_layer(self._model, self._model.layers[index], bucket.hidden, call)

        with self._loans.bound(), self._experts.streaming(index):
            if self._compiler is None or index in self._uncompiled:
                return attempt(_decode_layer)
            return self._compiler.run(_decode_layer, attempt)

    def _head(self, bucket: _Bucket, count: int, capturer: Capturer | None) -> Tensor:
        """The logits of the bucket's first rows. Prompts always come before a step, and are never captured."""
        with self._loans.present(self._tables.head):
            if self._tables.of_head is None:
                self._part_of_head(bucket, None, count, capturer)
            else:
                for shard in self._tables.in_turn(self._tables.of_head):
                    with self._loans.present(shard.unit, is_shard=True):
                        self._part_of_head(bucket, shard, count, capturer)
        assert self._logits is not None
        return self._logits[:count]

    def _part_of_head(self, bucket: _Bucket, shard: Shard | None, count: int, capturer: Capturer | None) -> None:
        vocabulary = self._layout.vocab_size  # a wider head has ids that the embedding could not take back
        columns = slice(0, vocabulary) if shard is None else slice(shard.rows.start, shard.rows.stop)

        def write_logits() -> None:
            if shard is not None:  # again, since a graph may read only what lasts, or what it has made itself
                self._model.tables_with_rows.start_head_at(shard.rows.start)
            with self._loans.bound():
                logits = self._model.epilogue(bucket.hidden[0])
            if self._logits is None:
                self._logits = logits.new_zeros(self.batch.sequences, vocabulary)
            target = self._logits[: bucket.rows, columns]
            target.copy_(logits[:, : target.shape[1]])

        if self._logits is None or capturer is None:
            write_logits()
        else:
            name = "the head" if shard is None else shard.unit.name
            bucket.stage(name).run(write_logits, capturer, self._logits[:count, columns], None)

    def _draw(
        self, bucket: _Bucket, sequences: Sequence[RunningSequence], logits: Tensor, choose: TokenChooser
    ) -> QueuedTokens:
        tokens = choose(logits, [sequence.number for sequence in sequences])
        self._latest.index_copy_(0, bucket.inputs[0, : len(sequences)], tokens.clamp(min=0))
        for sequence in sequences:
            sequence.queued += 1
        on_host = tokens.to("cpu", non_blocking=True)
        return QueuedTokens(sequences, on_host, self._compute.record_event())


def _runs_within(groups: Sequence[Group], most_tokens: int) -> Iterator[list[Group]]:
    """Cuts the groups into runs whose prompts have at most so many tokens, or are one."""
    run: list[Group] = []
    tokens = 0
    for group in groups:
        if run and tokens + len(group.prompt) > most_tokens:
            yield run
            run = []
            tokens = 0
        run.append(group)
        tokens += len(group.prompt)
    yield run
