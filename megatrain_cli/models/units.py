"""Cuts a model's weights into units, and says how large they are and which of them train."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from torch import Tensor, nn

from megatrain_cli.core.layout import ModelLayout, Table, TensorLayout, Unit, Widths, arrange
from megatrain_cli.errors import InputError, UnsupportedError
from megatrain_cli.models.config_settings import setting
from megatrain_cli.models.integer_weights import integer_dtype_of
from megatrain_cli.models.ops.experts.spec import ExpertSpec
from megatrain_cli.models.ops.linear import o_proj, plain_linears, worth_keeping
from megatrain_cli.models.structure import ModelStructure

_STATE_SIZES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")


def weights_of(module: nn.Module) -> dict[Tensor, list[str]]:
    """The parameters and the buffers that are saved with them, each with all its names."""
    names: dict[Tensor, list[str]] = defaultdict(list)
    for path, owner in module.named_modules(remove_duplicate=False):
        saved = {
            name: buffer for name, buffer in owner._buffers.items() if name not in owner._non_persistent_buffers_set
        }
        for name, weight in (owner._parameters | saved).items():
            if weight is not None:
                names[weight].append(f"{path}.{name}".lstrip("."))
    return dict(names)


def cut_into_units(
    model: Any, layers: Sequence[nn.Module], structure: ModelStructure, untrained: Iterable[str]
) -> ModelLayout:
    """Lays the weights out in units. What no text passes through, such as a vision tower, is in none."""
    names = weights_of(model)
    frozen = {*untrained, *(names[weight][0] for weight in _not_text(model, names))}
    frozen |= {names[weight][0] for weight in names if not isinstance(weight, nn.Parameter)}
    untaken = dict(names)

    def take(unit_name: str, weights: Iterable[Tensor]) -> Unit:
        tensors = []
        for weight in weights:
            if weight not in untaken:
                raise UnsupportedError(f"its layers share the weight {names[weight][0]}")
            aliases = tuple(untaken.pop(weight))
            tensors.append(TensorLayout(aliases, tuple(weight.shape), 0, trains(weight), integer_dtype_of(weight)))
        return arrange(unit_name, tensors)

    def trains(weight: Tensor) -> bool:
        return weight.is_floating_point() and frozen.isdisjoint(names[weight])

    def direct_size(weights: Iterable[Tensor]) -> int:
        return sum(weight.numel() for weight in weights if weight in direct and trains(weight))

    direct = {linear.weight for linear in plain_linears(model).values()}
    layer_units = tuple(take(f"layer {index}", weights_of(layer)) for index, layer in enumerate(layers))
    prologue = structure.prologue
    epilogue = structure.epilogue
    if prologue & epilogue:
        embedding = take("embedding and head", [weight for weight in names if weight in prologue | epilogue])
        head = embedding
    else:
        embedding = take("embedding", [weight for weight in names if weight in prologue])
        head = take("head", [weight for weight in names if weight in epilogue])
    sizes = _LayerSizes(model.config.get_text_config(), layers, layer_units, structure)
    indirect = (
        unit.trained_size - direct_size(weights_of(layer)) for layer, unit in zip(layers, layer_units, strict=True)
    )
    keepable = (worth_keeping(layer, structure.hidden.after[-1]) for layer in layers)
    o_projs = (o_proj(layer, structure.hidden.after[-1]) for layer in layers)
    layout = ModelLayout(
        embedding=embedding,
        layers=layer_units,
        head=head,
        hidden_size=structure.hidden.after[-1],
        vocab_size=min(structure.vocab_size, len(model.get_input_embeddings().weight)),
        attention_heads=sizes.heads,
        windows=sizes.windows(),
        widths=sizes.widths(),
        active_sizes=sizes.active_sizes,
        keepable=tuple(tuple((linear.out_features, linear.in_features) for linear in linears) for linears in keepable),
        o_proj_sizes=tuple(0 if linear is None else linear.weight.numel() for linear in o_projs),
        wide_heads=sizes.wide_heads,
        recurrent_layers=frozenset(index for index, layer in enumerate(layers) if _is_recurrent(layer)),
        direct_layer_size=max(unit.trained_size for unit in layer_units) - max(indirect),
        direct_head_size=direct_size(epilogue),
        has_experts=sizes.has_experts,
        dense_expert_size=sizes.dense_expert_size,
        embedding_trains=any(map(trains, prologue)),
        head_matrix_trains=any(trains(weight) for weight in epilogue if weight.ndim == 2),
        dense_embedding_size=sum(weight.numel() for weight in structure.dense if trains(weight)),
        dense_head_size=sum(weight.numel() for weight in epilogue if trains(weight)),
        edits_scores=sizes.edits_scores,
        caps_scores=sizes.caps_scores,
        tables=_tables(model, structure, names, [*embedding.tensors, *head.tensors]),
        edits_logits=structure.edits_logits,
    )
    if not layout.trained_size:
        raise InputError("model.freeze leaves nothing to train. Narrow its patterns.")
    return layout


def _tables(
    model: Any, structure: ModelStructure, names: dict[Tensor, list[str]], tensors: Sequence[TensorLayout]
) -> tuple[Table, ...]:
    held = {tensor.names[0]: tensor for tensor in tensors}
    looked_up = {
        weight
        for weight in structure.prologue - structure.dense
        if isinstance(weight, nn.Parameter) and weight.is_floating_point() and weight.ndim == 2
    }
    only_looked_up = (names[weight][0] for weight in names if weight in looked_up - structure.epilogue)
    tables = [Table((held[name],), (name,), looked_up=True, is_head=False) for name in only_looked_up]
    for path, head in plain_linears(model).items():
        weights = dict(head.named_parameters(path))
        gives_all_logits = head is model.get_output_embeddings() and head.out_features == structure.vocab_size
        if gives_all_logits and all(weight in structure.epilogue - structure.dense for weight in weights.values()):
            head_tensors = tuple(held[names[weight][0]] for weight in weights.values())
            tables.append(Table(head_tensors, tuple(weights), looked_up=head.weight in looked_up, is_head=True))
    return tuple(tables)


def _not_text(model: Any, weights: Iterable[Tensor]) -> set[Tensor]:
    """The weights of a multimodal model's other senses. Text may pass through some of them, to no effect."""
    if model.config.get_text_config() is model.config:
        return set()
    parts = (model.get_decoder(), model.get_output_embeddings())
    return set(weights) - {weight for part in parts if part is not None for weight in weights_of(part)}


def _is_recurrent(layer: nn.Module) -> bool:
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


class _LayerSizes:
    """The layers' sizes, as ModelLayout and Widths define them. They are for the planner: no result depends on them."""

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
        head_sizes = map(_head_size, self._per_layer)
        self.wide_heads = frozenset(index for index, size in enumerate(head_sizes) if size * self.heads > self._query)
        self.caps_scores = bool(setting(config, "attn_logit_softcapping"))
        self.edits_scores = self.caps_scores or any("sink" in tensor.names[0] for tensor in tensors)

    def _matrices(self, unit: Unit, *, computed: bool = False) -> Iterator[tuple[TensorLayout, float]]:
        """Its matrices, each with how many of that kind a token chooses, or if `computed` passes through."""
        for tensor in unit.tensors:
            if self._experts.is_stack(tensor):
                yield tensor, self._experts.count if computed and not self._experts.grouped else self._experts.per_token
            elif tensor.is_matrix and len(tensor.shape) == 2 and not tensor.is_bias:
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
        returned, returning_layers = self._returned()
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
            returned=returned,
            returning_layers=returning_layers,
        )

    def _returned(self) -> tuple[int, int]:
        """The words of four bytes that a layer returns for later ones, and the number of layers that make them."""
        if not self._structure.passed_on:
            return 0, 0
        if top_k := setting(self._config, "index_topk"):
            modules = (module for layer in self._layers for module in layer.modules())
            return top_k, sum(getattr(module, "indexer", None) is not None for module in modules)
        width = setting(self._config, "router_hidden_size") or self._structure.hidden.after[-1]
        return 2 * width, len(self._layers)  # with its gradient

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
