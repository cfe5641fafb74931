"""Makes a plain stack of the Byte Latent Transformer, whose middle layers run on patches of bytes, not on tokens.

Its stages are the patcher, the encoder of bytes, each latent layer, and the decoder of bytes. In column i, the hidden
state has byte i, patch i, and a flag that is 1 if the next byte is in byte i's patch. So any other values, such as
those that a layer is measured on, make a patch of each byte, which costs the most.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from megatrain_cli.errors import UnsupportedError
from megatrain_cli.models import hf_patches

# A row with fewer patches than another has empty ones, which see no byte. Their mask would be -inf throughout in bf16.
_MASKED = -1e4


class Stage(nn.Module):
    """Stands as a layer for some of the model's modules. The model does not list it, so no weight gains a name."""

    def __init__(self, parts: Iterable[nn.Module], run: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self._run = run

    def forward(self, state: Tensor, input_ids: Tensor) -> Tensor:
        return self._run(state, input_ids)


def stages_of(model: Any) -> list[nn.Module]:
    """Has a Byte Latent Transformer call stages from now on, and returns them. Any other model has none."""
    return _Stack(model.model).stages if model.config.model_type == "blt" else []


class _Output(NamedTuple):
    """What the head's module reads of the rest of the model."""

    last_hidden_state: Tensor
    cache: None = None
    hidden_states: None = None
    attentions: None = None


class _Finished(Exception):
    """Ends the model's forward with the output of the one part that was to run."""


class _Stack:
    """The model without its head. A stage runs that one's own forward, in which the earlier parts answer at once."""

    def __init__(self, body: Any) -> None:
        self._body = body
        config = body.config
        encoder = body.local_encoder
        latent = body.global_transformer
        self._byte_width: int = config.encoder_config.hidden_size
        pooled_width = self._byte_width * config.cross_attn_k
        self._patch_width: int = max(pooled_width, config.global_config.hidden_size)
        # Each part, with the width of the patches that it takes.
        self._parts: dict[nn.Module, int] = {encoder: 0}
        if isinstance(latent.token_embedding_projection, nn.Linear):
            self._parts[latent.token_embedding_projection] = pooled_width
        self._parts |= dict.fromkeys([*latent.layers, body.local_decoder], config.global_config.hidden_size)
        self.stages: list[nn.Module] = []
        if config.patching_mode == "entropy" and body.patcher is not None:
            self.stages.append(Stage([body.patcher], self._find_patches))
        for part in self._parts:
            held = [child for child in part.children() if child is not encoder.embed_tokens]  # that is the prologue's
            self.stages.append(Stage(held if part is encoder else [part], partial(self._run_part, part)))
            hf_patches.replace_forward([part], partial(self._answer, part))
        hf_patches.replace_forward([body], self._forward)
        self._running: tuple[nn.Module, Tensor, Tensor] | None = None  # the part, with the bytes and patches so far

    def _forward(self, input_ids: Tensor, cache: Any = None, **others: Any) -> _Output:
        if cache is not None or "documents" in others:
            raise UnsupportedError("its patches allow neither a cache nor another attention than its own")
        state: Any = pad(hf_patches.embed_bytes(self._body, input_ids), (0, self._patch_width + 1))
        for stage in self.stages:
            state = stage(state, input_ids)
        return _Output(state[..., : self._byte_width])

    def _find_patches(self, state: Tensor, input_ids: Tensor) -> Tensor:
        """Sets the flags."""
        config = self._body.config
        patcher = partial(self._body.patcher, patch_size=config.patch_size, threshold=config.patching_threshold)
        columns = input_ids.shape[1]
        flags = []
        # Where long patches are split, a row's last patch would depend on the other rows.
        for rows in input_ids.split(1 if config.max_patch_length else len(input_ids)):
            with torch.no_grad():
                _, lengths, _ = patcher(rows, max_patch_length=config.max_patch_length)
            last_bytes = lengths.cumsum(1)[:, :-1] - 1  # those of a row's padding are past its end
            flags.append(state.new_ones(len(rows), columns + 1).scatter_(1, last_bytes.clamp(max=columns), 0))
        return torch.cat([state[..., :-1], torch.cat(flags)[:, :columns, None]], -1)

    def _run_part(self, part: nn.Module, state: Tensor, _input_ids: Tensor) -> Tensor:
        byte_states, patches, flags = state.split([self._byte_width, self._patch_width, 1], -1)
        rows, columns, _ = state.shape
        lengths = _patch_lengths(flags[..., 0])
        count = lengths.shape[1]  # may be one more than the columns, but no byte reads that last patch
        byte_states = byte_states.contiguous()
        output = self._output_of(part, byte_states, _resized(patches, count, self._parts[part]), lengths)
        if part is self._body.local_encoder:
            byte_states, pooled = output
            patches = pooled.reshape(rows, count, -1)
        elif part is self._body.local_decoder:
            byte_states = output
        else:
            patches = output
        return torch.cat([byte_states, _resized(patches, columns, self._patch_width), flags], -1)

    def _output_of(self, part: nn.Module, byte_states: Tensor, patches: Tensor, lengths: Tensor) -> Any:
        self._running = part, byte_states, patches
        try:
            hf_patches.call_real_forward(self._body, inputs_embeds=byte_states, patch_lengths=lengths, use_cache=False)
        except _Finished as finished:
            return finished.args[0]
        finally:
            self._running = None
        raise UnsupportedError(f"it never calls its {type(part).__name__}")

    def _answer(self, part: nn.Module, *args: Any, **kwargs: Any) -> Any:
        assert self._running is not None
        running, byte_states, patches = self._running
        if part is not running:
            return (byte_states, patches) if part is self._body.local_encoder else patches
        if part is self._body.local_encoder:
            kwargs["encoder_attention_mask"].clamp_(min=_MASKED)
        raise _Finished(hf_patches.call_real_forward(part, *args, **kwargs))


def _patch_lengths(flags: Tensor) -> Tensor:
    """Those of each row's bytes and the one to come, with zeros after. The host waits for their number."""
    patch_ids = pad((flags != 1).cumsum(1), (1, 0))
    lengths = patch_ids.new_zeros(len(flags), int(patch_ids.max()) + 1)
    return lengths.scatter_add_(1, patch_ids, torch.ones_like(patch_ids))


def _resized(patches: Tensor, count: int, width: int) -> Tensor:
    """Cuts them to this number and width, or fills them up with zeros."""
    kept = patches[:, :count, :width]
    return pad(kept, (0, width - kept.shape[2], 0, count - kept.shape[1])).contiguous()
