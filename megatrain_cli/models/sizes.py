"""What the planner needs to know of the layers, read off their weights and config. No result depends on it."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from torch import nn

from megatrain_cli.core.layout import TensorLayout, Unit, Widths
from megatrain_cli.models.config_settings import setting
from megatrain_cli.models.ops.experts import ExpertSpec
from megatrain_cli.models.structure import ModelStructure

_STATE_SIZES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")


def is_recurrent(layer: nn.Module) -> bool:
    """Whether it convolves along the sequence, as linear attention, state spaces and short convolutions all do."""
    return any(isinstance(module, nn.Conv1d) for module in layer.modules())


def _head_size(config: Any) -> int:
    return setting(config, "qk_head_dim", "head_dim") or 0


def _key_width(config: Any) -> int:
    return (setting(config, "num_key_value_heads", "num_attention_heads") or 0) * _head_size(config)


def _is_scale(tensor: TensorLayout) -> bool:
    return len(tensor.shape) == 1 and "norm" in tensor.names[0] and "bias" not in tensor.names[0]


def _expert_bias_width(tensor: TensorLayout) -> int:
    return tensor.shape[1] if tensor.is_bias and len(tensor.shape) == 2 else 0


class LayerSizes:
    """The layers' sizes, as the fields of ModelLayout and Widths define them."""

    def __init__(
        self, config: Any, layers: Sequence[nn.Module], units: Sequence[Unit], structure: ModelStructure
    ) -> None:
        self._config = config
        self._layers = layers
        self._units = units
        self._structure = structure
        self.heads: int = setting(config, "num_attention_heads") or 1
        self._query = self.heads * (_head_size(config) or structure.hidden.after[-1] // self.heads)
        self._experts = ExpertSpec.of(config, layers)
        tensors = [tensor for unit in units for tensor in unit.tensors]
        self.has_experts = self._experts.count > 1 and any(map(self._experts.is_stack, tensors))
        self.active_sizes = tuple((self._active_size(unit), self._active_size(unit, trained=True)) for unit in units)
        unchosen = sum(self._active_size(unit, computed=True) - self._active_size(unit) for unit in units)
        self.dense_expert_size = unchosen // len(units)
        self._per_layer = getattr(config, "per_layer_config", ())
        head_sizes = (_head_size(layer) for layer in self._per_layer)
        self.wide_heads = frozenset(index for index, size in enumerate(head_sizes) if size * self.heads > self._query)
        self.caps_scores = bool(setting(config, "attn_logit_softcapping"))
        self.edits_scores = self.caps_scores or any("sink" in tensor.names[0] for tensor in tensors)

    def _matrices(self, unit: Unit, *, computed: bool = False) -> Iterator[tuple[TensorLayout, float]]:
        """Its matrices, each with how many of that kind a token chooses, or if `computed` passes through."""
        for tensor in unit.tensors:
            if self._experts.is_stack(tensor):
                yield tensor, self._experts.count if computed and not self._experts.grouped else self._experts.per_token
            elif len(tensor.shape) == 2 and not tensor.is_bias:
                yield tensor, self._experts.share_of_tokens(tensor)

    def _active_size(self, unit: Unit, *, computed: bool = False, trained: bool = False) -> int:
        matrices = (pair for pair in self._matrices(unit, computed=computed) if pair[0].trained or not trained)
        return round(sum(count * math.prod(tensor.shape[-2:]) for tensor, count in matrices))

    def widths(self) -> Widths:
        hidden = self._structure.hidden
        passed = [list(self._matrices(unit, computed=True)) for unit in self._units]
        matrices = max(sum(count * sum(tensor.shape[-2:]) for tensor, count in layer) for layer in passed)
        scales = max(sum(map(_is_scale, unit.tensors)) for unit in self._units)
        modules = (module for layer in self._layers for module in layer.modules())
        channels = max((module.in_channels for module in modules if isinstance(module, nn.Conv1d)), default=0)
        key = self._query * (setting(self._config, "num_key_value_heads") or self.heads) // self.heads
        biases = max(sum(map(_expert_bias_width, unit.tensors)) for unit in self._units)
        return Widths(
            query=self._query,
            key=key,
            widest_key=max([key, *map(_key_width, self._per_layer)]),
            matrices=round(matrices) + 2 * self._experts.per_token * biases,  # biases are in fp32, so count twice
            widest=round(max((count * max(tensor.shape[-2:]) for tensor, count in chain(*passed)), default=0)),
            # Norms with a scale for each head would count many times over.
            inner_norms=min(4, max(0, scales - 2)) * self._query * 3 // 4,
            recurrent=channels,
            recurrent_state=channels * (8 + (setting(self._config, *_STATE_SIZES) or 0)),
            state=math.prod(hidden.before + hidden.after),
            from_prologue=self._structure.argument_width,
            shared=4 * key if self._structure.shares_state else 0,  # taken to be the keys and values of two layers
        )

    def windows(self) -> tuple[int | None, ...]:
        kinds = getattr(self._config, "layer_types", None) or []
        if len(kinds) != len(self._layers):
            kinds = ["sliding_attention"] * len(self._layers)
        lengths = {
            "sliding_attention": setting(self._config, "sliding_window"),
            "chunked_attention": setting(self._config, "attention_chunk_size"),
            "linear_attention": 0,
            "conv": 0,
            "mamba": 0,
        }
        return tuple(lengths.get(kind) for kind in kinds)
