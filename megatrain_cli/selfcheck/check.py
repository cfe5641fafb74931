"""Finds the fastest way to run a model that gives plain transformers' logits, loss and gradients, or refuses it."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch
from transformers import PreTrainedConfig, logging

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.errors import InputError, UnsupportedError, one_line
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.models.config_settings import random_settings, refuse_layerdrop
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.ops.attention.sparse.spec import indexer_reach
from megatrain_cli.models.ops.experts.balancing import COEFFICIENTS
from megatrain_cli.models.transforms import Transform, lora_among
from megatrain_cli.selfcheck.adapters import idle_targets, leaving_out, shrink_adapters
from megatrain_cli.selfcheck.candidate import Candidate
from megatrain_cli.selfcheck.names import check_names
from megatrain_cli.selfcheck.reference import Mismatch, Reference, kind_of_weight
from megatrain_cli.selfcheck.shrink import LONGEST_PROBE, shrink

_Way = TypeVar("_Way")
_Found = TypeVar("_Found")

_MOST_PARAMETERS = 50_000_000
# So that a probe, a table and a block of experts each have a first chunk, shard or group, a middle one and a shorter
# last. A first chunk is also shorter than any length in a shrunken config, which then acts only on later ones.
_CHUNK_TOKENS = 7
_SHARD_ROWS = 48
EXPERTS_IN_GROUP = 5


@dataclass(frozen=True)
class Request:
    """What a run asks of the model."""

    longest_example: int
    packing: bool
    reference: bool  # model.attention is eager
    dtype: torch.dtype
    # Whether some row is long enough, and some table large enough, to look into chunking and sharding them.
    chunks_sequences: bool = False
    shards_vocabulary: bool = False
    transforms: tuple[Transform, ...] = ()
    shards_experts: bool = False  # some block of experts is large enough to look into groups
    embeds_on_host: bool = False  # it generates, and the embedding would take the room of layers
    fp8: bool = False


def choose_execution(config: PreTrainedConfig, layout: ModelLayout, request: Request) -> ExecutionConfig:
    """The fastest exact way to train the model, whose real layout is `layout`."""
    # The candidate has no dropout, and chunked attention could not replay it.
    if request.chunks_sequences and (request.reference or (dropout := random_settings(config))):
        why = "model.attention is eager" if request.reference else f"{min(dropout)} is not 0 (see model.overrides)"
        return replace(choose_execution(config, layout, replace(request, chunks_sequences=False)), why_not_chunked=why)
    return on_a_shrunken_model(config, request, partial(_find_execution, config, layout, request))


def on_a_shrunken_model(config: PreTrainedConfig, request: Request, find: Callable[[Reference], _Found]) -> _Found:
    """Calls `find` with the reference, once what no probe can show has been ruled out."""
    refuse_layerdrop(config)
    for name, value in random_settings(config).items():
        if not 0 <= value < 1:
            raise InputError(f"The config's {name} must be a number from 0 to below 1.")
    with _quietly():
        small = _shrunk(config, request.longest_example)
        try:
            return find(_reference(small, request, seed=0))
        except Mismatch:
            # A router may have stood at a tie, which rounding broke the other way. A fault shows on any weights.
            return find(_reference(small, request, seed=1))


def _shrunk(config: PreTrainedConfig, longest: int) -> PreTrainedConfig:
    try:
        small = shrink(config, longest)
        parameters = build_on_meta(small).num_parameters()
    except Exception as error:  # the config's own validation, or the model's
        raise UnsupportedError(f"it cannot be shrunk for the self-check ({one_line(error)})") from error
    if parameters > _MOST_PARAMETERS:
        raise UnsupportedError(f"shrunk for the self-check, it still has {parameters:,} parameters")
    for name in COEFFICIENTS:  # at its usual size, a fault in the balancing loss would hide in the rounding
        if getattr(small.get_text_config(), name, None):
            setattr(small.get_text_config(), name, 0.5)
    return small


def _reference(small: PreTrainedConfig, request: Request, seed: int) -> Reference:
    try:
        reference = Reference(small, seed, shrink_adapters(request.transforms))
        if idle := idle_targets(reference.model, reference.idle):
            return Reference(small, seed, leaving_out(reference.transforms, idle))
        return reference
    except InputError:
        raise
    except Exception as error:
        raise UnsupportedError(f"shrunk for the self-check, transformers fails on it ({one_line(error)})") from error


def first_exact(ways: Iterable[_Way], check: Callable[[_Way], _Found], how: str) -> _Found:
    """What `check` returns for the first way that passes it. If none does, the last and most cautious says why."""
    for way in ways:
        try:
            return check(way)
        except UnsupportedError as error:
            failure = error
        except Exception as error:  # the model's code, run in a way that it does not allow
            failure = UnsupportedError(f"it fails when {how} a layer at a time ({one_line(error)})")
            failure.__cause__ = error
    raise failure


def _executions(reference: Reference, layout: ModelLayout, request: Request) -> Iterator[ExecutionConfig]:
    """The ways to try, from the fastest."""
    has_ours = any(layout.carried_sizes)
    if not (has_ours and request.reference):
        yield from _executions_with(reference, layout, request, our_recurrences=True)
    if has_ours:
        yield from _executions_with(reference, layout, request, our_recurrences=False)


def _executions_with(
    reference: Reference, layout: ModelLayout, request: Request, *, our_recurrences: bool
) -> Iterator[ExecutionConfig]:
    ours = ExecutionConfig("megatrain", request.reference, our_recurrences, transforms=reference.transforms)
    ours = replace(ours, balancing=reference.balancing, idle=reference.idle)
    # Shrunken, an indexer falls short of the probes if the real one falls short of the data.
    ours = replace(ours, selects_keys=0 < indexer_reach(reference.config.get_text_config()) < LONGEST_PROBE)
    executions = [replace(ours, packing=True)] if request.packing else []
    for attention in ("megatrain", "eager") if request.reference else ("megatrain", "sdpa", "eager"):
        executions += [replace(ours, attention=attention, padding=padding) for padding in (True, False)]
    for execution in executions:
        if layout.widths.shared or layout.widths.returned:  # what no layer reads need not be kept
            yield replace(execution, sharing=False)
        yield execution


def _find_execution(
    config: PreTrainedConfig, layout: ModelLayout, request: Request, reference: Reference
) -> ExecutionConfig:
    def check(execution: ExecutionConfig) -> Candidate:
        candidate = Candidate(reference, execution)
        candidate.check_logits()
        candidate.check_step()
        return candidate

    candidate = first_exact(_executions(reference, layout, request), check, "run")
    if unchecked := _kinds_of_weight(layout) ^ _kinds_of_weight(candidate.streamed_model.layout):
        raise UnsupportedError(f"shrunk for the self-check, it is another model: one of the two lacks {min(unchecked)}")
    check_names(reference, candidate.streamed_model)
    if request.dtype != torch.float32:
        candidate.check_bf16()
    execution = _with_chunks_and_shards(candidate, request)
    if request.shards_experts:
        execution = _with_groups(candidate, execution, config, request)
    if request.fp8:
        execution = replace(execution, fp8=True)
        _check_fp8(reference, execution)
    shrunk = lora_among(reference.transforms)
    return replace(execution, transforms=leaving_out(request.transforms, shrunk.idle if shrunk else ()))


def _check_fp8(reference: Reference, execution: ExecutionConfig) -> None:
    """Runs the way that has been found in emulated FP8, which can take the shrunken widths."""
    candidate = Candidate(reference, replace(execution, fp8_width_multiple=1))
    candidate.check_fp8()
    if execution.shards_experts:
        candidate.in_groups(EXPERTS_IN_GROUP, adds_experts=execution.adds_experts).check_fp8()


def _is_exact(candidate: Candidate, request: Request, *, by_logits: bool) -> bool:
    try:
        if by_logits:
            candidate.check_logits()
        candidate.check_step()
        if request.dtype != torch.float32:
            candidate.check_bf16()
    except Exception:  # a mismatch, or the model's code, run in a way that it does not allow
        return False
    return True


def _with_chunks_and_shards(whole: Candidate, request: Request) -> ExecutionConfig:
    """The candidate's way, with sequence chunks and vocabulary shards allowed where they are asked for and exact."""
    execution = whole.streamed_model.execution
    layout = whole.streamed_model.layout
    chunked = whole.placed(micro_batch_tokens=_CHUNK_TOKENS)
    sharded = whole.placed(part_size=_SHARD_ROWS * layout.hidden_size, resident_embedding=False, resident_head=False)
    if request.shards_vocabulary and _is_exact(sharded, request, by_logits=False):
        execution = replace(execution, shards_vocabulary=True)
    if not request.chunks_sequences:
        return execution
    if execution.attention != "megatrain" or not _is_exact(chunked, request, by_logits=True):
        return replace(execution, why_not_chunked="this model's results would differ")
    return replace(execution, why_not_chunked=None, key_factor=math.ceil(chunked.key_width / layout.widths.widest_key))


def _with_groups(
    whole: Candidate, execution: ExecutionConfig, config: PreTrainedConfig, request: Request
) -> ExecutionConfig:
    """The way with groups of experts allowed, in the fewest phases that are exact. Any chunks must be exact too."""
    # The candidate has no dropout, and so would not show one that follows the experts.
    may_follow = any(not re.search("att(entio)?n", name) for name in random_settings(config))
    batched = whole if execution.why_not_chunked else whole.placed(micro_batch_tokens=_CHUNK_TOKENS)
    for adds_experts in (False,) if may_follow else (True, False):
        if _is_exact(batched.in_groups(EXPERTS_IN_GROUP, adds_experts=adds_experts), request, by_logits=False):
            return replace(execution, shards_experts=True, adds_experts=adds_experts)
    return execution


def _kinds_of_weight(layout: ModelLayout) -> set[str]:
    return {kind_of_weight(tensor.names[0]) for tensor in layout.base_tensors}


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences transformers, whose advice and progress bars about the shrunken model would puzzle the user."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)
