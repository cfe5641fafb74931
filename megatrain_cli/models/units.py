"""Cuts a model's weights into units, and says how large they are and which of them train."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from megatrain_cli.core.layout import HostTable, ModelLayout, Table, TensorLayout, Unit, arrange
from megatrain_cli.errors import UnsupportedError
from megatrain_cli.models.integer_weights import integer_dtype_of
from megatrain_cli.models.layer_sizes import LayerSizes
from megatrain_cli.models.lora.modules import ROWS, adapters_of
from megatrain_cli.models.ops.experts.stacks import find_expert_blocks
from megatrain_cli.models.ops.linear import o_proj, plain_linears, worth_keeping
from megatrain_cli.models.ops.recurrent.mixers import carried_size, is_recurrent
from megatrain_cli.models.structure import ModelStructure
from megatrain_cli.models.wiring.byte_latent import Stage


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
    model: Any,
    layers: Sequence[nn.Module],
    structure: ModelStructure,
    untrained: Iterable[str],
    *,
    embeds_on_host: bool,
    in_fp8: set[Tensor],
) -> ModelLayout:
    """Lays the weights out in units. What no text passes through, such as a vision tower, is in none."""
    names = weights_of(model)
    frozen = {*untrained, *(names[weight][0] for weight in _not_text(model, names))}
    frozen |= {names[weight][0] for weight in names if not isinstance(weight, nn.Parameter)}
    in_fp8 = in_fp8 - set(structure.prologue)
    untaken = dict(names)
    adapters = adapters_of(model)

    def take(unit_name: str, weights: Iterable[Tensor]) -> Unit:
        tensors = []
        for weight in weights:
            if weight not in untaken:
                raise UnsupportedError(f"its layers share the weight {names[weight][0]}")
            aliases = tuple(untaken.pop(weight))
            tensor = TensorLayout(aliases, tuple(weight.shape), 0, trains(weight), integer_dtype_of(weight))
            tensors.append(replace(tensor, is_adapter=weight in adapters, in_fp8=weight in in_fp8))
        return arrange(unit_name, tensors)

    def trains(weight: Tensor) -> bool:
        return weight.is_floating_point() and frozen.isdisjoint(names[weight])

    def direct_size(weights: Iterable[Tensor]) -> int:
        return sum(weight.numel() for weight in weights if weight in direct and trains(weight))

    direct = {linear.weight for linear in plain_linears(model).values()}
    on_host = _host_tables(model, structure, names, embeds_on_host)
    host_tables = tuple(
        HostTable(replace(take(names[weight][0], [weight]), stays_on_host=True), structure.token_tables[weight])
        for weight in on_host
    )
    # The prologue makes a layer's lookup of n-grams, and so has its weights.
    in_layers = [[weight for weight in weights_of(layer) if weight not in structure.prologue] for layer in layers]
    units: dict[frozenset[Tensor], Unit] = {}  # layers with the same weights are one unit
    for weights in in_layers:
        if frozenset(weights) not in units:
            units[frozenset(weights)] = take(f"layer {len(units)}", weights)
    layer_units = tuple(units[frozenset(weights)] for weights in in_layers)
    prologue = structure.prologue.difference(on_host)
    epilogue = structure.epilogue
    if prologue & epilogue:
        embedding = take("embedding and head", [weight for weight in names if weight in prologue | epilogue])
        head = embedding
    else:
        embedding = take("embedding", [weight for weight in names if weight in prologue])
        head = take("head", [weight for weight in names if weight in epilogue])
    sizes = LayerSizes(model.config.get_text_config(), layers, layer_units, structure, trains)
    keepable = (worth_keeping(layer, sizes.hidden_size) for layer in layers)
    o_projs = (o_proj(layer, sizes.hidden_size) for layer in layers)
    stages = (index for index, layer in enumerate(layers) if isinstance(layer, Stage))
    return ModelLayout(
        embedding=embedding,
        layers=layer_units,
        head=head,
        hidden_size=sizes.hidden_size,
        vocab_size=min(structure.vocab_size, len(model.get_input_embeddings().weight)),
        attention_heads=sizes.heads,
        kinds=sizes.kinds,
        widths=sizes.widths(),
        keepable=tuple(tuple((linear.out_features, linear.in_features) for linear in linears) for linears in keepable),
        o_proj_sizes=tuple(0 if linear is None else linear.weight.numel() for linear in o_projs),
        wide_heads=sizes.wide_heads,
        recurrent_layers=frozenset(index for index, layer in enumerate(layers) if is_recurrent(layer)),
        carried_sizes=tuple(map(carried_size, layers)),
        direct_head_size=direct_size(epilogue),
        embedding_trains=any(map(trains, structure.prologue)),
        head_matrix_trains=any(trains(weight) for weight in epilogue - adapters if weight.ndim == 2),
        dense_embedding_size=sum(weight.numel() for weight in structure.dense if trains(weight)),
        dense_head_size=sum(weight.numel() for weight in epilogue if trains(weight)),
        edits_scores=sizes.edits_scores,
        caps_scores=sizes.caps_scores,
        tables=_tables(model, replace(structure, prologue=prologue), names, [*embedding.tensors, *head.tensors]),
        host_tables=host_tables,
        expert_blocks=find_expert_blocks(model, layers, layer_units),
        edits_logits=structure.edits_logits,
        calls_in_order=structure.depths == list(range(len(layers))),
        junctions=frozenset(structure.wiring.junctions if structure.wiring else stages),
        detached_layers=structure.wiring.detached if structure.wiring else frozenset(),
    )


def _host_tables(
    model: Any, structure: ModelStructure, weights: Iterable[Tensor], with_embedding: bool
) -> list[Tensor]:
    """The text model's tables that are only ever looked up by the tokens."""
    others = {*structure.dense, *structure.epilogue, *_not_text(model, weights)}
    if not with_embedding:
        others.add(model.get_input_embeddings().weight)
    tables = (weight for weight in weights if weight in structure.token_tables and weight not in others)
    return [table for table in tables if isinstance(table, nn.Parameter) and table.is_floating_point()]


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
        weights = {name: weight for name, weight in head.named_parameters(path) if not name.endswith(ROWS)}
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
