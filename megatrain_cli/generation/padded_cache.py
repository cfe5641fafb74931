"""The plain loop's caches. A layer's part may wait in RAM between its turns."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, cycle, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from megatrain_cli.engine.slots import Slot, SlotMaker
from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.ngrams import LOOK_BACK
from megatrain_cli.plan.generation.padded import CACHE_SLOTS, PaddedBatch

_Turn = tuple[int, int]  # a layer and a micro-batch's number


class _Cache(DynamicCache):
    """A cache in the arithmetic's dtype. A rotation or a norm leaves keys and values in fp32."""

    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype) -> None:
        super().__init__(config=config)
        self._kept_as = dtype

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().update(key_states.to(self._kept_as), value_states.to(self._kept_as), *args, **kwargs)


class DecodeMicroBatch:
    """Sequences that go through a layer in one call, padded on the left."""

    hidden: Tensor
    calls: list[LayerCall]
    shared: dict[Any, Any]  # what earlier layers have left for later ones

    def __init__(
        self, number: int, prompts: dict[int, NDArray[np.int32]], config: PreTrainedConfig | None, dtype: torch.dtype
    ) -> None:
        """With no `config` there is no cache, and each token takes the whole sequence through the model again."""
        self.number = number
        self.sequences = list(prompts)
        self.cache = None if config is None else _Cache(config, dtype)
        width = max(map(len, prompts.values()))
        self._length = width
        self._padding = np.array([width - len(prompt) for prompt in prompts.values()])
        rows = [np.pad(prompt, (width - len(prompt), 0), "edge") for prompt in prompts.values()]
        self._unread = np.stack(rows).astype(np.int64)
        self._earlier = self._unread[:, :0]  # the last of the tokens that the cache has read
        self.survivors: Tensor | None = None  # the rows that each layer's cache has yet to be cut down to

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The ids, their positions, and the model's other arguments."""
        positions = np.arange(self._length) - self._padding[:, None]
        others: dict[str, Any] = {"cache": self.cache}
        if self._earlier.size:
            others["earlier_ids"] = torch.from_numpy(self._earlier)
        if self._padding.any():
            others["attention_mask"] = torch.from_numpy(positions >= 0).to(device).long()
        positions = positions[:, -self._unread.shape[1] :].clip(0)
        return torch.from_numpy(self._unread).to(device), torch.from_numpy(positions).to(device), others

    def advance(self, tokens: dict[int, int], device: torch.device) -> None:
        """Adds a token to each sequence. Those that get none drop out."""
        rows = [row for row, sequence in enumerate(self.sequences) if sequence in tokens]
        self.survivors = torch.tensor(rows, device=device) if len(rows) < len(self.sequences) else None
        self.sequences = [self.sequences[row] for row in rows]
        self._padding = self._padding[rows]
        latest = np.array([tokens[sequence] for sequence in self.sequences], np.int64)[:, None]
        if self.cache is not None:
            self._earlier = np.hstack([self._earlier, self._unread])[rows, -LOOK_BACK:]
        self._unread = latest if self.cache is not None else np.hstack([self._unread[rows], latest])
        self._length += 1

    def cut_down_cache(self) -> None:
        """Drops the sequences that have ended from every layer's cache at once."""
        if self.cache is not None and self.survivors is not None:
            self.cache.reorder_cache(self.survivors)  # type: ignore[arg-type]


@dataclass
class _Stowed:
    """One layer's part of a cache, on the host."""

    host_tensor: Tensor
    download: Future[Transfer]
    slot: Slot | None = None  # once it is on its way up


class KVCaches:
    """A decode batch's caches. One that is on the host holds a zero in each shape, which is all that masks need."""

    def __init__(self, decode_batch: PaddedBatch, ram: Tensor, slots: SlotMaker) -> None:
        self._copy_engine = slots.copy_engine
        sizes = {
            (layer, number): size
            for layer in range(decode_batch.layers_on_host)
            for number, size in enumerate(decode_batch.cache_bytes[layer])
        }
        spans = pairwise(accumulate(sizes.values(), initial=0))
        self._host_tensors = {turn: ram[start:stop] for turn, (start, stop) in zip(sizes, spans, strict=True)}
        self._slots = [slots(decode_batch.slot_bytes, torch.uint8) for _ in range(2 * CACHE_SLOTS)]
        self._up = cycle(self._slots[:CACHE_SLOTS])
        self._down = cycle(self._slots[CACHE_SLOTS:])
        self._stowed: dict[_Turn, _Stowed] = {}
        self._next: dict[_Turn, _Turn] = {}
        self._pass = 0

    def begin_pass(self, micro_batches: Sequence[DecodeMicroBatch]) -> None:
        self._pass += 1
        alive = {micro.number for micro in micro_batches}
        turns = sorted(turn for turn in self._stowed if turn[1] in alive)
        self._next = dict(pairwise(turns))
        if turns:
            self._prefetch(turns[0])

    def _prefetch(self, turn: _Turn) -> None:
        stowed = self._stowed[turn]
        stowed.slot = next(self._up)
        stowed.slot.prefetch(self._tag(turn), stowed.host_tensor, lambda: stowed.download.result().end.wait())

    @contextmanager
    def present(self, layer: int, micro: DecodeMicroBatch) -> Iterator[None]:
        """Has the layer's part of the micro-batch's cache on the device."""
        if micro.cache is None or layer >= len(micro.cache.layers):  # such a layer reads an earlier one's keys
            yield
            return
        turn = (layer, micro.number)
        cache_layer = micro.cache.layers[layer]
        if turn in self._next:
            self._prefetch(self._next[turn])
        slot = self._stowed.pop(turn).slot if turn in self._stowed else None
        if slot is not None:
            for holder, name, view in _laid_out(cache_layer, slot.acquire(self._tag(turn))):
                holder[name] = view
        if micro.survivors is not None:
            cache_layer.reorder_cache(micro.survivors)  # type: ignore[arg-type]
        yield
        size = sum(_aligned(holder[name]) for holder, name in _tensors_of(cache_layer))
        if turn in self._host_tensors and 0 < size <= len(self._host_tensors[turn]):
            self._stow(turn, cache_layer, self._host_tensors[turn][:size])
        else:
            for holder, name in _tensors_of(cache_layer):  # a window's keys are a view of the whole prompt's
                if slot is not None or holder[name].untyped_storage().nbytes() > 1.05 * holder[name].nbytes:
                    holder[name] = holder[name].clone()
        if slot is not None:
            slot.release(keep=False)

    def _stow(self, turn: _Turn, cache_layer: object, host_tensor: Tensor) -> None:
        def download(source: Tensor, after: StreamEvent) -> Future[Transfer]:
            self._stowed[turn] = _Stowed(host_tensor, self._copy_engine.download(host_tensor, source, after))
            return self._stowed[turn].download

        slot = next(self._down)
        for holder, name, view in _laid_out(cache_layer, slot.claim(self._tag(turn), len(host_tensor))):
            view.copy_(holder[name])
            holder[name] = view.new_zeros(()).expand(view.shape)
        slot.send(download)
        slot.release(keep=False)

    def finish(self) -> None:
        for slot in self._slots:
            slot.drain()

    def _tag(self, turn: _Turn) -> str:
        return f"cache of layer {turn[0]}, micro-batch {turn[1]}, token {self._pass}"


def _tensors_of(cache_layer: object) -> list[tuple[dict[Any, Any], Any]]:
    """Each dictionary and key under which it holds keys, values or recurrent states."""
    holders = [vars(cache_layer), *(value for value in vars(cache_layer).values() if isinstance(value, dict))]
    return [
        (holder, name)
        for holder in holders
        for name, value in holder.items()
        if torch.is_tensor(value) and value.ndim > 1
    ]


def _laid_out(cache_layer: object, flat: Tensor) -> Iterator[tuple[dict[Any, Any], Any, Tensor]]:
    start = 0
    for holder, name in _tensors_of(cache_layer):
        like = holder[name]
        yield holder, name, flat[start : start + like.nbytes].view(like.dtype).view(like.shape)
        start += _aligned(like)


def _aligned(tensor: Tensor) -> int:
    return -(-tensor.nbytes // 256) * 256
