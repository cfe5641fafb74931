"""Generating through the product, in this process."""

import random
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

from megatrain_cli.commands import generate as run
from megatrain_cli.commands.generate import Generation, GenerationOptions
from megatrain_cli.generation.paged_cache import PagedCache
from megatrain_cli.plan.generation.padded import padded_batch_of
from megatrain_cli.plan.generation.paged import paged_batch_of
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.recipe.load import load_generation
from tests.support.data.chat_fixtures import write_jsonl

PROMPTS = [random.Random(seed).choices(range(8, 90), k=size) for seed, size in enumerate((5, 19, 1, 12, 12, 26, 7))]
NEW = 14


@contextmanager
def loaded(
    folder,
    prompts=PROMPTS,
    *overrides,
    cache_on_host=False,
    places=None,
    page_size=4,
    streamed=True,
    experts_in_group=0,
    events=None,
    **options,
):
    """Left to itself, the planner would keep all of a tiny model on the device.

    A cache on the host takes the plain loop. The fast one has fewer places than there are PROMPTS, unless told.
    """

    def forced(job, lengths, limits):
        plan = plan_generation(job, lengths, limits)
        depth = len(job.layout.layers)
        size = places or len(lengths)
        spans = (range(len(lengths))[start : start + size] for start in range(0, len(lengths), size))
        decode_batches = [
            replace(padded_batch_of(job, lengths, span, 2**60), layers_on_host=depth if cache_on_host else 0)
            for span in spans
        ]
        if job.decode_config.pages is not None and not cache_on_host:
            decode_batches = [paged_batch_of(job, lengths, places or 4, page_size)]
        plan = replace(plan, experts_in_group=experts_in_group)
        return replace(
            plan, decode_batches=decode_batches, resident=[job.layout.layers[0]] if streamed else plan.resident
        )

    allocate = PagedCache.__init__

    def with_nans(cache, *arguments):
        """Pages start with whatever their memory held."""
        allocate(cache, *arguments)
        for pair in cache._pages.values():
            for pages in pair:
                pages.fill_(float("nan"))

    write_jsonl(folder.parent / "prompts.jsonl", [{"input_ids": prompt} for prompt in prompts])
    settings = load_generation(str(folder), ["resources.device=cpu", "train.precision=fp32", *overrides])
    options = {"raw": True, "max_new_tokens": NEW, "temperature": 0.0, "top_p": 1.0, "seed": 0} | options
    with pytest.MonkeyPatch.context() as patch, ExitStack() as cleanup:
        patch.setattr(run, "plan_generation", forced)
        patch.setattr(PagedCache, "__init__", with_nans)
        yield Generation(
            settings,
            GenerationOptions(folder.parent / "prompts.jsonl", **options),
            ([] if events is None else events).append,
            cleanup,
        )


def generate(*arguments, fast=False, **options):
    """Each prompt's tokens, from a model that is `loaded` so. With `fast`, it must not have taken the plain loop."""
    with loaded(*arguments, **options) as generation:
        assert not fast or generation._plan.decoder.decode_config.why_not_paged is None
        return [completion.token_ids for completion in generation.completions(lambda *_: None)]
