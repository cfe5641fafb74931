"""Keeps packed documents apart in Llama 4, whose code counts positions from the start of the row.

Most of its layers attend only within spans of a fixed length (transformers' "chunked attention"). The others scale each
query by its position.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatrain_cli.hardware.compiler import vary
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.ops.documents import Documents, describe_documents


class _Positions(NamedTuple):
    """Stands for a cache. Attention adds its length to each token's column, and takes the sum for the position."""

    offsets: Tensor

    def get_seq_length(self, _layer: int) -> Tensor:
        return self.offsets

    def update(self, key: Tensor, value: Tensor, *_args: Any, **_kwargs: Any) -> tuple[Tensor, Tensor]:
        return key, value


class Llama4Arguments:
    """Mends the arguments of such layers. It leaves those of any other model's alone."""

    def __init__(self, config: Any, layers: Sequence[nn.Module]) -> None:
        kinds = getattr(config, "layer_types", None) or ()
        self._in_spans = [index for index, kind in enumerate(kinds[: len(layers)]) if kind == "chunked_attention"]
        self._span = config.attention_chunk_size if self._in_spans else 0
        self._scaling = [index for index, layer in enumerate(layers) if any(map(_scales_queries, layer.modules()))]

    def span_of(self, layer: int) -> int | None:
        """The length of the spans within which a layer attends, if it does."""
        return self._span if layer in self._in_spans else None

    def mend(self, calls: list[LayerCall], position_ids: Tensor, documents: Documents) -> list[LayerCall]:
        calls = list(calls)
        if self._in_spans:
            _give(calls, self._in_spans, documents=_in_spans(documents, self._span))
        if self._scaling:  # several rows each have one document, and so the same positions
            offsets = position_ids[0] - torch.arange(position_ids.shape[1], device=position_ids.device)
            _give(calls, self._scaling, cache=_Positions(offsets if documents.whole_rows else vary(offsets, 0)))
        return calls


def _give(calls: list[LayerCall], layers: Sequence[int], **kwargs: Any) -> None:
    for index in layers:
        calls[index] = replace(calls[index], kwargs=calls[index].kwargs | kwargs)


def _scales_queries(module: nn.Module) -> bool:
    return bool(getattr(module, "attn_temperature_tuning", False)) and not module.use_rope


def _in_spans(documents: Documents, span: int) -> Documents:
    """The documents, with each span as one of its own. A chunk of a row stays whole, as the self-check finds out."""
    if documents.chunk is not None or (documents.whole_rows and len(documents.longest) <= span):
        return documents
    lengths = [
        min(span, length - start)
        for length in documents.boundaries_on_host.diff().tolist()
        for start in range(0, length, span)
    ]
    spans = describe_documents(lengths, False, documents.boundaries.device, widest_flash_head=0, reference=False)
    return replace(
        documents,
        boundaries=vary(spans.boundaries, 0),
        boundaries_on_host=vary(spans.boundaries_on_host, 0),
        starts=vary(spans.starts, 0),
        longest=vary(spans.longest, 0),
        whole_rows=False,
    )
