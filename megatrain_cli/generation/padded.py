"""The plain loop, with transformers' own attention and cache. It serves what pages cannot, and caches in RAM."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.engine.experts.groups import ExpertGroups
from megatrain_cli.engine.layer_runner import mixed_precision
from megatrain_cli.engine.tables import RowLookups, Tables
from megatrain_cli.engine.weights import Weights
from megatrain_cli.generation.padded_cache import DecodeMicroBatch, KVCaches
from megatrain_cli.generation.sampler import TokenChooser, check_token
from megatrain_cli.generation.scheduler import Prompts
from megatrain_cli.models import hf_patches
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.ops.attention.kernels import sdpa_backends
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.generation.padded import PaddedBatch
from megatrain_cli.plan.job import Decoder


@dataclass(eq=False)
class PaddedLoop:
    """Makes a token for every sequence of a batch in one forward pass, in which they share each upload."""

    job: Decoder
    streamed_model: StreamedModel  # with the model's own attention
    weights: Weights
    tables: Tables
    ram: Tensor  # pinned bytes, for caches on the host

    def __post_init__(self) -> None:
        device = self.weights.slot_maker.device
        self._device = device.torch
        self._dtype = self.weights.slot_maker.dtype
        self._order = [self.tables.embedding, *self.weights.layers, self.tables.head]
        self._experts = ExpertGroups(self.streamed_model, self.weights)
        capabilities = Capabilities.resolve(device.features, self.job.layout, self.job.element_bytes)
        self._attention = partial(sdpa_kernel, sdpa_backends(capabilities.kernels, self._device))
        # On a GPU only flash takes grouped queries. Without it, torch would fall back to a square of scores.
        self._repeating = hf_patches.repeating_keys if device.is_gpu and not capabilities.has_flash else nullcontext

    def complete(
        self,
        prompts: Prompts,
        decode_batch: PaddedBatch,
        max_new_tokens: int,
        choose: TokenChooser,
        stop_ids: Container[int],
        progress: Callable[[dict[int, list[int]], int], None],
    ) -> dict[int, list[int]]:
        """The new tokens of each of the batch's sequences, with the stop id if one came.

        After each pass, `progress` gets those so far, and how many more there may yet be.
        """
        config = self.streamed_model.model.config if self.job.cached else None
        micro_batches = [
            DecodeMicroBatch(number, {index: prompts[index] for index in members}, config, self._dtype)
            for number, members in enumerate(decode_batch.groups)
        ]
        caches = KVCaches(decode_batch, self.ram, self.weights.slot_maker)
        completions: dict[int, list[int]] = {sequence: [] for members in decode_batch.groups for sequence in members}
        for left in reversed(range(max_new_tokens)):
            sequences = [sequence for micro in micro_batches for sequence in micro.sequences]
            with torch.no_grad(), mixed_precision(self._device, self._dtype), self._attention(), self._repeating():
                logits = self._logits(self._forward_pass(micro_batches, caches))
            tokens = list(map(check_token, choose(logits, sequences).tolist()))
            del logits
            for sequence, token in zip(sequences, tokens, strict=True):
                completions[sequence].append(token)
            going_on = {index: token for index, token in zip(sequences, tokens, strict=True) if token not in stop_ids}
            progress(completions, left * len(going_on))
            for micro in micro_batches:
                micro.advance(going_on, self._device)
            micro_batches = [micro for micro in micro_batches if micro.sequences]
            if not micro_batches:
                break
        caches.finish()
        return dict(sorted(completions.items()))

    @contextmanager
    def _bound(self, place: int) -> Iterator[None]:
        # Round to the next token's first units, which then cross the link while this one is chosen.
        self.weights.prefetch_ahead(islice(cycle(self._order), place, place + len(self._order)))
        with self.weights.bound(self.streamed_model, self._order[place], "sampling"):
            yield

    def _forward_pass(self, micro_batches: Sequence[DecodeMicroBatch], caches: KVCaches) -> Tensor:
        """Returns the last layer's output for each sequence's latest token."""
        # Otherwise only the model knows which part of the cache a call uses, so all of it stays on the device.
        in_order = self.job.layout.calls_in_order
        with self._bound(0):
            caches.begin_pass(micro_batches)
            prologues = [partial(self._prologue, micro) for micro in micro_batches]
            for micro, lookups in zip(micro_batches, self.tables.lookups(prologues, {}), strict=True):
                micro.hidden, micro.calls = self._prologue(micro, lookups)
                micro.shared = {}
                if not in_order:
                    micro.cut_down_cache()
            del lookups  # it holds the tables' rows
        for index, layer in enumerate(self.streamed_model.layers):
            with self._bound(index + 1), self._experts.streaming(index):
                for micro in micro_batches:
                    with caches.present(index, micro) if in_order else nullcontext():
                        call = replace(micro.calls[index], shared=micro.shared)
                        output = self.streamed_model.run_layer(layer, micro.hidden.float(), call)
                    micro.hidden = output.hidden
                    micro.shared = micro.shared | output.written
        latest = torch.cat([micro.hidden[:, -1].float() for micro in micro_batches])
        for micro in micro_batches:
            del micro.hidden, micro.calls, micro.shared
        return latest

    def _prologue(self, micro: DecodeMicroBatch, lookups: RowLookups) -> tuple[Tensor, list[LayerCall]]:
        ids, positions, others = micro.inputs(self._device)
        with lookups:
            return self.streamed_model.prologue(ids, positions, None, **others)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._bound(len(self._order) - 1):
            if self.tables.of_head is None:
                logits = [self.streamed_model.epilogue(hidden)]
            else:
                logits = []
                for shard in self.tables.in_turn(self.tables.of_head):
                    with self.weights.bound(self.streamed_model, shard.unit, "sampling"):
                        logits.append(self.streamed_model.epilogue(hidden))
        self.weights.prefetch_ahead(self._order)
        # A wider head has ids that the embedding could not take back.
        return (logits[0] if len(logits) == 1 else torch.cat(logits, 1))[:, : self.job.layout.vocab_size]
