"""Trials of the attention kernels, against attention written out in fp32."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from megatrain_cli.core.capabilities import Capabilities, Kernel, flash_takes
from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.attention.chunked import RowChunk, RowKeys
from megatrain_cli.models.ops.attention.dispatch import attend
from megatrain_cli.models.ops.attention.flex import LEAST_FLEX_HEAD, in_full
from megatrain_cli.models.ops.documents import Documents, describe_documents
from megatrain_cli.models.ops.linear import keeping
from megatrain_cli.probes.kernels.calls import AttentionCall
from megatrain_cli.probes.kernels.trial import RAGGED, Draws, Results, Trial, Use, with_gradients

Form = Literal["packed", "whole rows", "chunks"]

_LENGTHS: dict[Form, tuple[int, ...]] = {"packed": RAGGED, "whole rows": (256, 256), "chunks": (300,)}
_CHUNK = 128
# A model's own would have no effect on such short documents and small scores.
_WIDEST_WINDOW: dict[Form, int] = {"packed": 50, "whole rows": 50, "chunks": 260}
_HIGHEST_SOFTCAP = 2.0


def attention_trials(kernel: Kernel, call: AttentionCall, use: Use, capabilities: Capabilities) -> Iterator[Trial]:
    """The forms in which `attend` would give this call to the kernel."""
    window = call.window if use.decoding or (call.window or 0) < use.longest_example else None
    call = replace(call, window=window, softcap=call.softcap and min(call.softcap, _HIGHEST_SOFTCAP))
    plain = call.softcap is None and not call.has_sinks
    fused = call.softcap is None and flash_takes(call.head_size, call.value_size, capabilities.widest_flash_head)
    whole_rows = use.whole_rows and window is None  # in a window, they go the way of packed ones
    chunks = use.chunked_rows and fused
    flex = use.compiled and not plain and not fused and min(call.head_size, call.value_size) >= LEAST_FLEX_HEAD
    is_used: dict[Kernel, dict[Form, bool]] = {
        Kernel.FLASH_ATTENTION: {"packed": fused, "whole rows": whole_rows and fused, "chunks": chunks},
        Kernel.CUDNN_ATTENTION: {"whole rows": whole_rows and (fused or plain), "chunks": chunks},
        Kernel.FLEX_ATTENTION: {"packed": flex},
    }
    for form, used in is_used.get(kernel, {}).items():
        if used:
            narrowed = replace(call, window=window and min(window, _WIDEST_WINDOW[form]))
            yield _AttentionTrial(kernel, narrowed, use.dtype, form, kept=False)
            if fused and plain and form != "chunks":  # with sinks or in chunks, keeping calls the same kernels
                yield _AttentionTrial(kernel, narrowed, use.dtype, form, kept=True)


@dataclass(frozen=True)
class _AttentionTrial(Trial):
    """Tensors are [tokens, heads, head size]."""

    kernel: Kernel
    call: AttentionCall
    dtype: torch.dtype
    form: Form
    kept: bool  # backward works from a kept output

    def by_twin(self, device: Device) -> Results:
        draws = Draws(device)
        inputs = {name: part.float().requires_grad_() for name, part in self._inputs(draws).items()}
        outputs = []
        for parts in zip(*(part.split(_LENGTHS[self.form]) for part in _queries_keys_values(inputs)), strict=True):
            length = len(parts[0])
            visible = torch.ones(length, length, dtype=torch.bool, device=device.torch).tril_()
            visible.triu_(1 - (self.call.window or length))
            query, key, value = (part.transpose(0, 1)[None] for part in parts)
            scaling = self.call.head_size**-0.5
            output = in_full(query, key, value, visible, scaling, 0.0, self.call.softcap, inputs.get("sinks"))
            outputs.append(output[0].transpose(0, 1))
        return with_gradients({"output": torch.cat(outputs)}, inputs, draws)

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        draws = Draws(device)
        inputs = {name: part.requires_grad_() for name, part in self._inputs(draws).items()}
        if self.kernel is Kernel.FLASH_ATTENTION:  # or cuDNN would take some of the calls
            capabilities = replace(capabilities, kernels=capabilities.kernels - {Kernel.CUDNN_ATTENTION})
        run = self._in_chunks if self.form == "chunks" else self._at_once
        return with_gradients({"output": run(inputs, device, capabilities)}, inputs, draws)

    def _inputs(self, draws: Draws) -> dict[str, Tensor]:
        call = self.call
        tokens = sum(_LENGTHS[self.form])
        inputs = {
            "queries": draws.normal(tokens, call.heads, call.head_size, dtype=self.dtype),
            "keys": draws.normal(tokens, call.key_heads, call.head_size, dtype=self.dtype),
            "values": draws.normal(tokens, call.key_heads, call.value_size, dtype=self.dtype),
        }
        if call.has_sinks:
            inputs["sinks"] = 2 + draws.normal(call.heads)
        return inputs

    def _at_once(self, inputs: dict[str, Tensor], device: Device, capabilities: Capabilities) -> Tensor:
        lengths = list(_LENGTHS[self.form])
        documents = self._documents(lengths, device, capabilities, None)
        parts = _queries_keys_values(inputs)
        arguments, options = self._arguments(parts, inputs.get("sinks"), documents)
        if self.kernel is Kernel.FLEX_ATTENTION:
            return _compiled(arguments, options, device).flatten(0, 1)
        if not self.kept:
            return attend(*arguments, **options)[0].flatten(0, 1)
        width = 2 * (self.call.heads + self.call.key_heads) * self.call.head_size + 2 * self.call.heads
        buffers: Any = {documents.kept: parts[0].new_empty(sum(lengths), width)}
        with torch.no_grad(), keeping(buffers, filled=False):
            attend(*arguments, **options)
        with keeping(buffers, filled=True):
            return attend(*arguments, **options)[0].flatten(0, 1)

    def _in_chunks(self, inputs: dict[str, Tensor], device: Device, capabilities: Capabilities) -> Tensor:
        """Autograd runs the latest operation first, and so takes the chunks in reverse, as they need."""
        (length,) = _LENGTHS[self.form]
        key_width = self.call.key_heads * self.call.head_size
        values = inputs["keys"].new_empty(2 * length * key_width)
        row = RowKeys(values, torch.empty_like(values, dtype=torch.float32), key_width)
        outputs = []
        for start in range(0, length, _CHUNK):
            parts = [part[start : start + _CHUNK] for part in _queries_keys_values(inputs)]
            documents = self._documents([len(parts[0])], device, capabilities, RowChunk(start, _CHUNK, length, row))
            arguments, options = self._arguments(parts, inputs.get("sinks"), documents)
            outputs.append(attend(*arguments, **options)[0][0])
        return torch.cat(outputs)

    def _documents(
        self, lengths: list[int], device: Device, capabilities: Capabilities, chunk: RowChunk | None
    ) -> Documents:
        return describe_documents(
            lengths,
            self.form == "whole rows",
            device.torch,
            widest_flash_head=capabilities.widest_flash_head,
            reference=False,
            chunk=chunk,
            kernels=capabilities.kernels,
        )

    def _arguments(
        self, parts: list[Tensor], sinks: Tensor | None, documents: Documents
    ) -> tuple[list[Any], dict[str, Any]]:
        """Those of `attend`, as a model gives them."""
        rows = len(_LENGTHS[self.form]) if documents.whole_rows else 1
        in_rows = (part.unflatten(0, (rows, -1)).transpose(1, 2) for part in parts)
        options = {"sliding_window": self.call.window, "softcap": self.call.softcap, "s_aux": sinks}
        return [None, *in_rows, None], options | {"documents": documents}


def _queries_keys_values(inputs: dict[str, Tensor]) -> list[Tensor]:
    return [inputs["queries"], inputs["keys"], inputs["values"]]


def _compiled(arguments: list[Any], options: dict[str, Any], device: Device) -> Tensor:
    """Runs `attend` compiled, for any number of tokens as in a layer. A failure does not touch the run's compiler."""
    documents = options["documents"]
    for varying in (documents.boundaries, documents.starts, documents.longest):
        vary(varying, 0)
    for part in arguments[1:4]:
        vary(part, 2)
    compiler = Compiler(device, True, lambda _: None)
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False):  # or a second trial's heads would be variables
        output: Tensor = compiler.run(attend, lambda compiled: compiled(*arguments, **options))[0]
    return output
