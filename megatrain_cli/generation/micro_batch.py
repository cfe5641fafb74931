"""A micro-batch of sequences that are being generated, with transformers' own cache."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from megatrain_cli.models.layer_stub import LayerCall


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
        self.survivors: Tensor | None = None  # the rows that each layer's cache has yet to be cut down to

    def inputs(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """The ids, their positions, and the model's other arguments."""
        positions = np.arange(self._length) - self._padding[:, None]
        others: dict[str, Any] = {"cache": self.cache}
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
        self._unread = latest if self.cache is not None else np.hstack([self._unread[rows], latest])
        self._length += 1
