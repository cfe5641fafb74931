"""The scheduler and the pages, with no model."""

import random
from collections import Counter

import numpy as np
import psutil
import pytest
import torch

from megatrain_cli.generation.paged_cache import PagedCache
from megatrain_cli.generation.scheduler import Scheduler
from megatrain_cli.plan.generation.paged import cache_bytes, paged_batch_of
from megatrain_cli.plan.job import CachedKeys, DecodeConfig, Decoder
from tests.plan.test_plan import layout_of

STOP = 0


def job_of(new, group_size=1, window=None):
    pages = ((CachedKeys(0, 1, 2, 3),), (CachedKeys(1, 2, 2, 2, window),))
    way = DecodeConfig("sdpa", True, True, pages=pages)
    return Decoder(layout_of("llama-3.2-1b"), 4, way, new, 16384, group_size=group_size)


def draw_case(rng):
    group_size = rng.choice([1, 1, 3, 8, 40])
    lengths = [rng.randint(1, rng.choice([6, 60])) for _ in range(rng.randint(1, 30))]
    prompts = [np.full(length, number, np.int32) for number, length in enumerate(lengths) for _ in range(group_size)]
    job = job_of(rng.randint(1, 20), group_size, rng.choice([None, 3, 8]))
    places = rng.randint(1, max(20, 2 * group_size))
    return job, prompts, paged_batch_of(job, list(map(len, prompts)), places, rng.choice([1, 4, 16]))


def check_holdings(scheduler, batch, new):
    running = list(scheduler.running.values())
    assert len({sequence.place for sequence in running} & set(range(batch.sequences))) == len(running)
    held = [page for sequence in running for page in sequence.own_pages]
    held += [page for group in {sequence.group for sequence in running} for page in group.shared_pages]
    assert len(set(held) & set(range(batch.pages))) == len(held)
    for sequence in running:
        prompt = len(sequence.group.prompt)
        assert len(sequence.group.shared_pages) * batch.page_size <= prompt, "no new token lands in a shared page"
        assert len(sequence.group.shared_pages + sequence.own_pages) * batch.page_size >= prompt + new


@pytest.mark.parametrize("seed", range(4))
def test_every_prompt_is_completed_in_order_and_nothing_is_held_twice(seed):
    rng = random.Random(seed)
    for _ in range(25):
        job, prompts, batch = draw_case(rng)
        new = job.max_new_tokens
        written = [[STOP if rng.random() < 0.1 else number + 1 for _ in range(new)] for number in range(len(prompts))]
        scheduler = Scheduler(prompts, batch, new, {STOP})
        completions = []
        reads = Counter()
        earlier = []
        for _ in range((new + 2) * len(prompts)):
            groups = scheduler.admit()
            reads.update(int(group.prompt[0]) for group in groups)
            sequences = [sequence for group in groups for sequence in group.members] or scheduler.wanting_tokens()
            check_holdings(scheduler, batch, new)
            queued = [(sequence, written[sequence.number][sequence.queued]) for sequence in sequences]
            for sequence in sequences:
                sequence.queued += 1
            for sequence, token in earlier:
                if scheduler.is_running(sequence):
                    scheduler.add_token(sequence, token)
            completions += scheduler.take_finished()
            earlier = queued
            if scheduler.is_done:
                break
        assert completions == [tokens[: [*tokens, STOP].index(STOP) + 1] for tokens in written]
        assert scheduler.tokens_left == 0
        assert sorted(scheduler._free_pages) == list(range(batch.pages))
        assert set(reads.values()) == {1} or batch.sequences < job.group_size or job.group_size > 16


def test_a_finished_sequences_place_goes_to_a_waiting_one():
    prompts = [np.full(5, number, np.int32) for number in range(4)]
    scheduler = Scheduler(prompts, paged_batch_of(job_of(9), [5] * 4, 3), 9, {STOP})
    first, second, third = (group.members[0] for group in scheduler.admit())
    assert scheduler.admit() == []
    scheduler.add_token(second, STOP)
    (group,) = scheduler.admit()
    assert (group.members[0].number, group.members[0].place) == (3, second.place)
    assert scheduler.is_running(first) and scheduler.is_running(third) and not list(scheduler.take_finished())


@pytest.mark.parametrize("length", [5, 40])
def test_many_samples_of_one_prompt_do_not_wait_for_the_slowest(length):
    scheduler = Scheduler([np.zeros(length, np.int32)] * 200, paged_batch_of(job_of(9), [length] * 200, 64), 9, {STOP})
    (first,) = scheduler.admit()
    for sequence in first.members[:15]:
        scheduler.add_token(sequence, STOP)
    assert scheduler.admit() == []
    scheduler.add_token(first.members[0], STOP)
    (second,) = scheduler.admit()
    assert [sequence.number for sequence in second.members] == list(range(64, 80))
    check_holdings(scheduler, scheduler._batch, 9)


def test_the_planned_bytes_are_the_caches():
    rng = random.Random(0)
    for _ in range(20):
        job, _, batch = draw_case(rng)
        cache = PagedCache(job, batch, torch.float32, torch.device("cpu"), frozenset())
        tensors = [*cache._tables.values(), *(pages for pair in cache._pages.values() for pages in pair)]
        assert sum(tensor.nbytes for tensor in tensors) == cache_bytes(job, batch)


def test_room_for_long_answers_takes_no_ram_until_it_is_written():
    job = job_of(100_000)
    batch = paged_batch_of(job, [5] * 100, 100)
    before = psutil.Process().memory_info().rss
    cache = PagedCache(job, batch, torch.float32, torch.device("cpu"), frozenset())
    assert psutil.Process().memory_info().rss - before < cache_bytes(job, batch) / 4
    del cache


def test_a_windows_cache_does_not_grow_with_the_sequence():
    job = job_of(10, window=40)
    windowed = job.decode_config.pages[1][0]
    short, long = (paged_batch_of(job, [length] * 4, 4) for length in (1000, 100_000))
    assert short.pages_of(windowed) == long.pages_of(windowed) < short.pages / 10
