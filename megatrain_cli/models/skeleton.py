"""A transformers model with no weights, run in three parts: prologue, layers and epilogue.

All three are the model's own code. Each layer's `forward` is replaced by a relay, so a call of the whole model skips
the layers: it either notes their arguments, or hands on a hidden state that was computed elsewhere.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig

from megatrain_cli.errors import InputError
from megatrain_cli.models.attention import Documents, attend
from megatrain_cli.models.support import check_supported
from megatrain_cli.plan.layout import ModelLayout, Unit, lay_out


@dataclass(frozen=True)
class LayerCall:
    """The arguments that follow the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def run_layer(layer: nn.Module, hidden: Tensor, call: LayerCall) -> Tensor:
    output: Tensor = type(layer).forward(layer, hidden, *call.args, **call.kwargs)
    return output


class _PrologueOver(Exception):
    pass


class _Relay:
    def __init__(self, layer_count: int) -> None:
        self.layer_count = layer_count
        self.hidden: Tensor | None = None
        self.calls: list[LayerCall] | None = None

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
        if self.calls is not None:
            self.hidden = hidden
            self.calls.append(LayerCall(args, kwargs))
            if len(self.calls) == self.layer_count:
                raise _PrologueOver
        return self.hidden


class Skeleton:
    def __init__(self, config: PreTrainedConfig, device: torch.device) -> None:
        check_supported(config)
        self._model = _build(config, device)
        self.layers: list[nn.Module] = list(self._model.get_decoder().layers)
        self._relay = _Relay(len(self.layers))
        for layer in self.layers:
            layer.forward = self._relay.forward
        # What the prologue derives from the embedding, such as the rotary tables, then comes in fp32 too.
        self._model.get_input_embeddings().register_forward_hook(lambda _module, _inputs, rows: rows.float())
        self.layout = _cut_into_units(self._model, self.layers)

    @contextmanager
    def bound(self, unit: Unit, weights: Sequence[Tensor]) -> Iterator[list[nn.Parameter]]:
        """Lend the model a unit's weights, given in the order of `unit.tensors`."""
        parameters = [nn.Parameter(weight) for weight in weights]
        placeholders = [self._model.get_parameter(tensor.names[0]) for tensor in unit.tensors]
        self._assign(unit, parameters)
        try:
            yield parameters
        finally:
            self._assign(unit, placeholders)

    def _assign(self, unit: Unit, parameters: Sequence[nn.Parameter]) -> None:
        for tensor, parameter in zip(unit.tensors, parameters, strict=True):
            for name in tensor.names:
                owner, _, attribute = name.rpartition(".")
                self._model.get_submodule(owner).register_parameter(attribute, parameter)

    def prologue(self, input_ids: Tensor, position_ids: Tensor, documents: Documents) -> tuple[Tensor, list[LayerCall]]:
        """The first layer's input and every layer's other arguments. Needs the embedding bound."""
        calls = self._relay.calls = []
        with suppress(_PrologueOver):
            self._model(input_ids=input_ids, position_ids=position_ids, use_cache=False, documents=documents)
        hidden, self._relay.hidden, self._relay.calls = self._relay.hidden, None, None
        assert hidden is not None
        return hidden, calls

    def epilogue(self, hidden: Tensor) -> Tensor:
        """Logits, [tokens, vocabulary], from any tokens of the last layer's output. Needs the head bound."""
        self._relay.hidden = hidden[None]
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        self._relay.hidden = None
        return logits.squeeze(0)


def _build(config: PreTrainedConfig, device: torch.device) -> Any:
    AttentionInterface.register("megatrain", attend)
    config = copy.deepcopy(config)
    config.update({"output_attentions": False, "output_hidden_states": False, "return_dict": True})
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, attn_implementation="megatrain", dtype=torch.float32)
    except Exception as error:  # a bad size or name fails wherever the model's code first uses it
        raise InputError(f"transformers cannot build the model that this config describes: {error!r}") from error
    # Buffers such as the rotary frequencies are in no file. Left on the meta device they would give wrong numbers.
    # They are computed on the CPU, as from_pretrained does, because a GPU's pow rounds differently.
    buffers = [(module, *named) for module in model.modules() for named in module.named_buffers(recurse=False)]
    for module, name, buffer in buffers:
        setattr(module, name, torch.full_like(buffer, torch.nan, device="cpu"))
    model.initialize_weights()
    for module, name, _ in buffers:
        setattr(module, name, getattr(module, name).to(device))
    return model.train()


def _cut_into_units(model: Any, layers: Sequence[nn.Module]) -> ModelLayout:
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)

    def take(unit_name: str, parameters: Sequence[nn.Parameter]) -> Unit:
        return lay_out(unit_name, [(tuple(names.pop(parameter)), tuple(parameter.shape)) for parameter in parameters])

    layer_units = tuple(take(f"layer {index}", list(layer.parameters())) for index, layer in enumerate(layers))
    table = model.get_input_embeddings().weight
    if len(names[table]) > 1:
        embedding = head = take("embedding and head", list(names))
    else:
        embedding = take("embedding", [table])
        head = take("head", list(names))
    config = model.config
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(layers)
    return ModelLayout(
        embedding=embedding,
        layers=layer_units,
        head=head,
        hidden_size=config.hidden_size,
        vocab_size=config.vocab_size,
        attention_heads=config.num_attention_heads,
        query_width=config.num_attention_heads * head_size,
        windows=tuple(getattr(config, "sliding_window", None) if "sliding" in kind else None for kind in kinds),
    )
