"""Finds the fastest way to generate that gives the logits of plain transformers, run on each sequence alone."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.errors import UnsupportedError, one_line
from megatrain_cli.generation.generator import DecodingModel, open_generator
from megatrain_cli.generation.scheduler import Prompts
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.transforms import Transform
from megatrain_cli.plan.generation.batches import UNLIMITED_BYTES, DecodeBatch
from megatrain_cli.plan.generation.padded import padded_batch_of
from megatrain_cli.plan.generation.paged import paged_batch_of
from megatrain_cli.plan.generation.placement import GenerationPlan
from megatrain_cli.plan.job import CachedKeys, DecodeConfig, Decoder
from megatrain_cli.probes.kernels.calls import AttentionCall, calls_by_layer
from megatrain_cli.selfcheck.check import EXPERTS_IN_GROUP, Request, first_exact, on_a_shrunken_model
from megatrain_cli.selfcheck.names import check_names
from megatrain_cli.selfcheck.reference import Reference, compare_logits

# Each prompt's length, and how many tokens follow. Some start past every length in a shrunken config, and some pass
# those on the way. Three can share a call even with no padding, and two of them end early.
_SEQUENCES = ((15, 4), (7, 9), (7, 2), (7, 3), (9, 6))
_SAME_PROMPT = 1, 2
_ALL_TOKENS = max(new for _, new in _SEQUENCES)
# For what does not depend on a sequence's length. By then a step has read what a step wrote, and a sequence has ended.
_FEW_TOKENS = 3
# So that a prompt has pages to share and a last one to copy, windows come round, and places are used again.
_PAGE_SIZE = 2
_PLACES = 3
_STOP_ID = 7
_BF16_TOLERANCE = 0.5


def choose_decoding(config: PreTrainedConfig, request: Request) -> DecodeConfig:
    return on_a_shrunken_model(config, request, partial(_find_decoding, config, request))


def _decode_configs(request: Request) -> Iterator[DecodeConfig]:
    for cached, padding in ((True, True), (True, False), (False, False)):
        if not request.reference:
            yield DecodeConfig("sdpa", cached, padding)
        yield DecodeConfig("eager", cached, padding, request.reference)


def _find_decoding(config: PreTrainedConfig, request: Request, reference: Reference) -> DecodeConfig:
    rng = np.random.default_rng(0)
    rows = [np.append(rng.integers(8, 100, prompt + new - 1), _STOP_ID).astype(np.int32) for prompt, new in _SEQUENCES]
    first, second = _SAME_PROMPT
    rows[second][: _SEQUENCES[first][0]] = rows[first][: _SEQUENCES[first][0]]
    beginnings = (
        row[:end] for row, (prompt, _) in zip(rows, _SEQUENCES, strict=True) for end in range(prompt, len(row))
    )
    expected = torch.stack([reference.logits_of(torch.from_numpy(beginning).long())[-1] for beginning in beginnings])
    new_so_far = torch.cat([torch.arange(new) for _, new in _SEQUENCES])

    def check(decode_config: DecodeConfig, tokens: int = _ALL_TOKENS) -> tuple[DecodeConfig, DecodingModel]:
        model = DecodingModel(reference.config, decode_config, Device(), reference.transforms)
        logits = _logits(reference, model, decode_config, rows, torch.float32, tokens)
        compare_logits(logits, expected[new_so_far < tokens, : logits.shape[1]])
        if request.dtype != torch.float32:
            rounded = _logits(reference, model, decode_config, rows, request.dtype, _FEW_TOKENS)
            exact = expected[new_so_far < _FEW_TOKENS, : logits.shape[1]]
            if not (rounded - exact).norm() <= _BF16_TOLERANCE * exact.norm():  # which NaN fails too
                raise UnsupportedError("in bf16 it is far from plain transformers. Set train.precision=fp32")
        return decode_config, model

    decode_config, model = first_exact(_decode_configs(request), check, "it generates")
    check_names(reference, model)
    for placed in _with_placements(decode_config, request):
        with suppress(Exception):  # a mismatch, or the model's code, run in a way that it does not allow
            decode_config, _ = check(placed, _FEW_TOKENS)
            break
    if why := _why_not_paged(model.layout, request):
        return replace(decode_config, why_not_paged=why)
    try:
        check(_with_pages(reference.config, decode_config, reference.transforms))
        return _with_pages(config, decode_config, request.transforms)
    except UnsupportedError:
        why = "a paged cache would change its results"
    except Exception as error:  # the model's code, run in a way that it does not allow
        why = f"it fails with a paged cache ({one_line(error)})"
    return replace(decode_config, why_not_paged=why)


def _with_placements(plain: DecodeConfig, request: Request) -> Iterator[DecodeConfig]:
    """With experts in groups and the embedding in RAM, as far as they are asked for: both, and then each alone."""
    if request.shards_experts and request.embeds_on_host:
        yield replace(plain, shards_experts=True, embeds_on_host=True)
    if request.shards_experts:
        yield replace(plain, shards_experts=True)
    if request.embeds_on_host:
        yield replace(plain, embeds_on_host=True)


def _why_not_paged(layout: ModelLayout, request: Request) -> str | None:
    """What rules the fast loop out with no trial."""
    if request.reference:
        return "model.attention is eager"
    if not layout.calls_in_order or layout.junctions:
        return "its layers do not simply follow each other"
    if any(not layout.carried_sizes[index] for index in layout.recurrent_layers):  # its states have no known size
        return "megatrain has no kernel for its recurrent layers"
    return None


def _with_pages(config: PreTrainedConfig, plain: DecodeConfig, transforms: tuple[Transform, ...]) -> DecodeConfig:
    """Finds what each layer keeps of a token by passing a few through it, since a config does not always tell."""
    device = Device()
    model = DecodingModel(config, replace(plain, pages=()), device, transforms)
    by_layer = calls_by_layer(model, device.torch, torch.float32)
    numbers: dict[tuple[int, ...], int] = {}

    def keys_of(call: AttentionCall, layer: int) -> CachedKeys:
        number = numbers.setdefault(tuple(map(id, call.keys_and_values)), len(numbers))
        return CachedKeys(number, call.key_heads, call.head_size, call.value_size, call.window, model.chunk_of(layer))

    pages = (
        tuple(keys_of(call, layer) for call in calls if isinstance(call, AttentionCall))
        for layer, calls in enumerate(by_layer)
    )
    return replace(plain, pages=tuple(pages))


def _logits(
    reference: Reference,
    model: DecodingModel,
    decode_config: DecodeConfig,
    rows: Prompts,
    dtype: torch.dtype,
    tokens: int,
) -> Tensor:
    """The logits before a prompt's first so many new tokens. In the plain loop, half the layers' caches are in RAM."""
    seen = [list[Tensor]() for _ in rows]
    lengths = [prompt for prompt, _ in _SEQUENCES]
    job = Decoder(model.layout, dtype.itemsize, decode_config, tokens, group_tokens=128)
    decode_batch: DecodeBatch
    if decode_config.pages is None:
        decode_batch = padded_batch_of(job, lengths, range(len(rows)), UNLIMITED_BYTES)
        decode_batch = replace(decode_batch, layers_on_host=(len(model.layers) + 1) // 2)
    else:
        decode_batch = paged_batch_of(job, lengths, _PLACES if tokens == _ALL_TOKENS else len(rows), _PAGE_SIZE)

    def as_written(logits: Tensor, sequences: Sequence[int]) -> Tensor:
        for sequence, row in zip(sequences, logits, strict=True):
            if lengths[sequence] + len(seen[sequence]) < len(rows[sequence]):  # the fast loop sees a stop a token late
                seen[sequence].append(row.to(torch.float32, copy=True))
        return torch.tensor([rows[index][lengths[index] + len(seen[index]) - 1] for index in sequences]).long()

    with ExitStack() as cleanup:
        plan = GenerationPlan(job, [decode_batch], list(job.layout.device_units), [], 0)
        if decode_config.shards_experts:
            plan = replace(plan, resident=list(job.layout.ends), experts_in_group=EXPERTS_IN_GROUP)
        generator = open_generator(model, plan, dtype, Device(), reference.fill, lambda _: None, cleanup)
        prompts = [row[:length] for row, length in zip(rows, lengths, strict=True)]
        list(generator.completions(prompts, [decode_batch], as_written, {_STOP_ID}))
    return torch.stack([logits for sequence in seen for logits in sequence])
