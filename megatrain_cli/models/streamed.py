"""A transformers model with no weights, run in three parts: prologue, layers and epilogue.

All three are the model's own code. Hidden states come and go as [rows, columns, width], whatever the model's shape.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import replace
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layout import TensorLayout, Unit
from megatrain_cli.errors import InputError
from megatrain_cli.models import hf_patches
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.layer_stub import LayerCall, LayerStub, PrologueOver, Recorder, Replayer
from megatrain_cli.models.ngrams import NGramLookups
from megatrain_cli.models.ops.adapted_linear import StreamedAdaptedLinear, take_over_adapted
from megatrain_cli.models.ops.attention.chunked import KeysNoted
from megatrain_cli.models.ops.attention.dispatch import CURRENT_CALL, attend
from megatrain_cli.models.ops.attention.llama4 import Llama4Arguments
from megatrain_cli.models.ops.attention.sparse.take_over import take_over_sparse_attention
from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.experts.balancing import tap_routers
from megatrain_cli.models.ops.experts.block import SUM_ATTRIBUTES, prepare_blocks, run_experts
from megatrain_cli.models.ops.experts.llama4 import run_only_chosen_experts
from megatrain_cli.models.ops.fp8.weights import Fp8Weights, weights_in_fp8
from megatrain_cli.models.ops.linear import StreamedLinear, take_over
from megatrain_cli.models.ops.recurrent.mixers import decline_whole_mixers, take_over_mixers
from megatrain_cli.models.ops.trained_rows import TablesWithRows
from megatrain_cli.models.structure import trace_structure
from megatrain_cli.models.transforms import lora_among
from megatrain_cli.models.units import cut_into_units, weights_of
from megatrain_cli.models.wiring.byte_latent import stages_of
from megatrain_cli.models.wiring.layers import find_layers
from megatrain_cli.models.wiring.replay import WiredRecorder, WiredState

_CPU = torch.device("cpu")
_PLAIN = ExecutionConfig()  # any model can be built so


class LayerOutput(NamedTuple):
    """What one call of a layer gives."""

    hidden: Tensor
    written: dict[Any, Any]  # what the layer leaves for later ones, by its key in `LayerCall.shared`
    router_logits: list[Tensor]


class StreamedModel:
    """A model whose weights are lent to it a unit at a time. `layout` says what the units are."""

    def __init__(self, config: PreTrainedConfig, device: torch.device, execution: ExecutionConfig = _PLAIN) -> None:
        hf_patches.register_backend(attend, run_experts)
        self.execution = execution
        experts = "eager" if execution.reference else hf_patches.BACKEND
        model = build_on_meta(config, execution.attention, experts).train()
        if not execution.reference:
            run_only_chosen_experts(model)
        hf_patches.widen_dbrx_routing(model)
        for transform in execution.transforms:
            transform.apply(model)
        prepare_blocks(model, fast=False)
        self.tables_with_rows = TablesWithRows(model)
        frozen = execution.idle | {name for name, weight in model.named_parameters() if not weight.requires_grad}
        if execution.only_generates and lora_among(execution.transforms) is None:
            frozen |= {name for name, _ in model.named_parameters()}
        self.model = model
        # A model's own code may still use the older name.
        self._cache_keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"
        for part in (model.config, model.config.get_text_config()):
            part.update({"output_attentions": False, "output_hidden_states": False, "return_dict": True})
            part.output_router_logits = False  # the stubbed layers have none to give
            if hasattr(part, "max_inference_chunksize"):  # past it, xLSTM would call its layers for each chunk of a row
                part.max_inference_chunksize = sys.maxsize
        self.layers = stages_of(model) or find_layers(model)
        self._layer_stub = LayerStub()
        hf_patches.replace_forward(self.layers, self._layer_stub.forward)
        self._ngrams = NGramLookups(self.layers)
        _compute_buffers(model)
        structure = trace_structure(model, self.layers, self._layer_stub, self._stand_in(_CPU))
        structure = self._ngrams.in_structure(structure)
        self.layers = structure.layers
        self._wired = WiredState(model, self._layer_stub, structure.wiring) if structure.wiring else None
        if not execution.sharing:
            structure = replace(structure, shares_state=False, passed_on=())
        in_fp8 = weights_in_fp8(self.layers, execution.fp8_width_multiple) if execution.fp8 else set()
        on_host = execution.embeds_on_host
        layout = cut_into_units(model, self.layers, structure, frozen, embeds_on_host=on_host, in_fp8=in_fp8)
        if not (layout.trained_size or execution.only_generates):
            raise InputError("model.freeze leaves nothing to train. Narrow its patterns.")
        widths = replace(layout.widths, widest_key=execution.key_factor * layout.widths.widest_key)
        self.layout = replace(layout, widths=widths, has_backward=not execution.only_generates)
        if layout.has_adapters:
            decline_whole_mixers(self.layers)
        if execution.our_recurrences:
            take_over_mixers(self.layers)
        else:
            self.layout = replace(self.layout, carried_sizes=(0,) * len(layout.layers))
        self._hidden = structure.hidden
        self._reshapes_to_input = structure.reshapes_to_input
        self._router_logits: list[Tensor] = []
        self.balancing = tap_routers(model, set(self.layers), self._note_router) if execution.balancing else None
        take_over(model)
        take_over_adapted(model)
        self._fp8 = Fp8Weights(model, in_fp8) if execution.fp8 else None
        self.tables_with_rows.move_to(device)
        text_config = model.config.get_text_config()
        self._llama4 = Llama4Arguments(text_config, self.layers)
        if execution.attention == hf_patches.BACKEND:
            holds = bool(structure.passed_on)
            take_over_sparse_attention(self.layers, text_config, always=execution.selects_keys, holds=holds)
        self._stand_in(device)
        for module, name, buffer in _computed_buffers(model):
            setattr(module, name, buffer.to(device))
        self._any_token = torch.zeros(1, 1, dtype=torch.int64, device=device)

    def use_kernels(self, kernels: frozenset[Kernel]) -> None:
        """Lets the experts run their fast kernel, if it is among these. Other operations ask their documents."""
        prepare_blocks(self.model, fast=Kernel.EXPERTS in kernels, generates=self.execution.only_generates)

    def _stand_in(self, device: torch.device) -> set[Tensor]:
        """Makes each weight outside the layers one value, seen in its shape. The epilogue reads unbound weights too."""
        in_layers = {weight for layer in self.layers for weight in weights_of(layer)} - self._ngrams.weights()
        stand_ins = set()
        for weight, names in weights_of(self.model).items():
            if weight not in in_layers:
                value = 0 if weight.is_floating_point() else 1  # a hash divides by its integers
                blank = torch.full((), value, dtype=weight.dtype, device=device).expand(weight.shape)
                is_parameter = isinstance(weight, nn.Parameter)
                stand_in = nn.Parameter(blank, blank.is_floating_point()) if is_parameter else blank
                self._assign(names, stand_in)
                stand_ins.add(stand_in)
        return stand_ins

    def in_fp8(self, buffer: Tensor, seed: Sequence[int] | None = None) -> AbstractContextManager[None]:
        """Has the layers that are bound meanwhile compute in FP8, if this model does. See `casting_into`."""
        return nullcontext() if self._fp8 is None else self._fp8.casting_into(buffer, seed)

    @contextmanager
    def bound(
        self, unit: Unit, weights: Sequence[Tensor], sums: Sequence[Tensor] = (), *, backward: bool = True
    ) -> Iterator[list[Tensor]]:
        """Lends the model a unit's weights, given in the order of `unit.tensors`. Yields those that are trained.

        With `sums`, one for each of those, matmuls add their weights' gradients there, and autograd gives none.
        Without `backward`, a cast to FP8 leaves out the layout that only gradients need.
        """
        self._router_logits = []  # a measurement that failed within a layer may have left some
        # As `data`, each has a version of its own. Gemma 3n clamps one in place, which would outdate the whole slot.
        lent = [nn.Parameter(view.data, tensor.trained) for tensor, view in zip(unit.tensors, weights, strict=True)]
        before = [self._assign(tensor.names, weight) for tensor, weight in zip(unit.tensors, lent, strict=True)]
        summing = [
            (owner, attribute, total.data)
            for tensor, total in zip(unit.trained_tensors, sums, strict=False)
            for owner, attribute in self._takers_of_sum(tensor)
        ]
        for owner, attribute, total in summing:
            setattr(owner, attribute, total)
        try:
            with nullcontext() if self._fp8 is None else self._fp8.lent(unit, weights, backward=backward):
                yield list(lent[: len(unit.trained_tensors)])
        finally:
            for owner, attribute, _ in summing:
                setattr(owner, attribute, None)
            for tensor, weight in zip(unit.tensors, before, strict=True):
                self._assign(tensor.names, weight)

    def _takers_of_sum(self, tensor: TensorLayout) -> Iterator[tuple[nn.Module, str]]:
        """The modules that add the tensor's gradient to its sum themselves, each with the attribute for that sum."""
        for name in tensor.names:
            path, _, parameter = name.rpartition(".")
            owner = self.model.get_submodule(path)
            if isinstance(owner, StreamedLinear) and parameter == "weight":
                yield owner, "gradient_sum"
            elif isinstance(owner, StreamedAdaptedLinear) and tensor.is_adapter:
                yield owner, f"{parameter}_sum"
            elif hf_patches.is_experts_block(owner) and parameter in SUM_ATTRIBUTES:
                yield owner, SUM_ATTRIBUTES[parameter]

    def _assign(self, names: Sequence[str], weight: Tensor) -> Tensor:
        """Puts the weight under each of its names, and returns what was there."""
        for name in names:
            path, _, attribute = name.rpartition(".")
            owner = self.model.get_submodule(path)
            places = owner._parameters if attribute in owner._parameters else owner._buffers
            before: Tensor = places[attribute]
            places[attribute] = weight
        return before

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        try:
            yield
        finally:
            self.model.train()

    def prologue(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        documents: Documents | None,
        cache: Cache | None = None,
        earlier_ids: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, list[LayerCall]]:
        """The first layer's input and every layer's other arguments. Needs the embedding bound.

        `earlier_ids` are the last tokens before these rows, on the host, if they go on from earlier ones.
        """
        recorder = WiredRecorder(self._wired.wiring) if self._wired else Recorder(len(self.layers))
        self._layer_stub.mode = recorder
        if self.execution.attention == hf_patches.BACKEND:
            others["documents"] = documents
        if cache is not None:
            others[self._cache_keyword] = cache
        with suppress(PrologueOver):
            self.model(input_ids=input_ids, position_ids=position_ids, use_cache=cache is not None, **others)
        self._layer_stub.mode = None
        self._ngrams.add_to(recorder.calls, input_ids, position_ids, earlier_ids)
        calls = recorder.calls
        if documents is not None and self.execution.attention == hf_patches.BACKEND:
            calls = self._llama4.mend(calls, position_ids, documents)
        hidden = recorder.first_state() if isinstance(recorder, WiredRecorder) else recorder.hidden
        return self._hidden.to_engine(hidden), calls

    def run_layer(self, layer: nn.Module, hidden: Tensor, call: LayerCall) -> LayerOutput:
        if self._wired is None:
            return self._call_layer(layer, hidden, call)
        output = self._call_layer(layer, *self._wired.inputs(hidden, call))
        return LayerOutput(self._wired.after(hidden, call, output.hidden), output.written, output.router_logits)

    def _call_layer(self, layer: nn.Module, hidden: Tensor, call: LayerCall) -> LayerOutput:
        shared = dict(call.shared)
        args, kwargs = call.arguments(shared)
        CURRENT_CALL.documents = kwargs.get("documents")
        if self._fp8 is not None:  # a call that ended early has left one
            self._fp8.latest_input.forget()
        output = hf_patches.call_real_forward(layer, self._hidden.to_model(hidden), *args, **kwargs)
        CURRENT_CALL.documents = None
        if self._fp8 is not None:
            self._fp8.latest_input.forget()
        written = {}
        if self.execution.sharing:
            for returned in self._layer_stub.passed_on:
                shared[returned.key] = output[returned.place]
            written = {key: value for key, value in shared.items() if value is not call.shared.get(key)}
        router_logits = []
        if self.balancing is not None:
            router_logits = self._router_logits
            self._router_logits = []
        hidden = output if isinstance(output, Tensor) else output[0]
        return LayerOutput(self._hidden.to_engine(hidden), written, router_logits)

    def note_keys(self, layer: nn.Module, hidden: Tensor, call: LayerCall) -> None:
        """Runs a chunk of a row only as far as its attention, which leaves the keys and values for the later chunks."""
        documents = call.kwargs["documents"]
        documents = replace(documents, chunk=replace(documents.chunk, keys_only=True))
        with suppress(KeysNoted):
            self.run_layer(layer, hidden, replace(call, kwargs=call.kwargs | {"documents": documents}))

    def _note_router(self, logits: Tensor) -> None:
        self._router_logits.append(logits)

    def epilogue(self, hidden: Tensor) -> Tensor:
        """Logits, [tokens, vocabulary], from any tokens of the last layer's output. Needs the head bound.

        The only way to the model's tail is through its prologue, which gets one token, and whose result is dropped.
        """
        if self._wired is not None:
            return self._wired.logits(hidden)
        rows = hidden[None]
        ids = self._any_token
        if self._reshapes_to_input:  # a row for each token, which needs no positions and no square mask
            rows = hidden[:, None]
            ids = ids.expand(len(hidden), 1)
        self._layer_stub.mode = Replayer(self._hidden.to_model(rows))
        logits: Tensor = self.model(input_ids=ids, use_cache=False).logits
        self._layer_stub.mode = None
        return logits.reshape(len(hidden), logits.shape[-1])


def _computed_buffers(model: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    buffers = (
        (module, *named)
        for module in model.modules()
        for named in module.named_buffers(recurse=False, remove_duplicate=False)
    )
    return [(module, name, buffer) for module, name, buffer in buffers if name in module._non_persistent_buffers_set]


def _compute_buffers(model: Any) -> None:
    """Computes the buffers that are in no file, such as the rotary frequencies. On meta they would give wrong numbers.

    They are computed on the CPU, as from_pretrained does, because a GPU's pow rounds differently.
    """
    for module, name, buffer in _computed_buffers(model):
        setattr(module, name, torch.full_like(buffer, torch.nan if buffer.is_floating_point() else 0, device="cpu"))
    hf_patches.initialize_buffers(model)
