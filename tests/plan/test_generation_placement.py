"""Where weights live while a model generates, alone or within a training step."""

import random
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest

from megatrain_cli.commands.chat import Conversation
from megatrain_cli.plan import placing
from megatrain_cli.plan.cards import card_like, find_card
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.holding import _spread
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.plan.generation.sampling import plan_round
from megatrain_cli.plan.job import CachedKeys, DecodeConfig, Decoder
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report.wording import describe_placement
from tests.plan.test_plan import GIB, H200, budgets, job_of, layout_of


def decoder_of(layout, **options):
    pages = tuple((CachedKeys(number, 4, 128, 128),) for number in range(len(layout.layers)))
    return Decoder(layout, 2, DecodeConfig("sdpa", True, True, pages=pages, **options), 256, 16384)


@pytest.mark.parametrize("seed", range(20))
def test_held_layers_fill_their_room_and_the_others_are_spread_round_the_pass(seed):
    rng = random.Random(seed)
    depth = rng.randint(1, 60)
    room = rng.randint(-5, 12 * depth)
    unlike = {layer: rng.choice([3, 10, 40]) for layer in range(depth)}
    held = _spread(unlike, room)
    left = max(0, room) - sum(unlike[layer] for layer in held)
    assert 0 <= left < min((size for layer, size in unlike.items() if layer not in held), default=2**30)
    streamed = sorted(set(range(depth)) - set(_spread(dict.fromkeys(range(depth), 10), room)))
    gaps = [later - earlier for earlier, later in pairwise([*streamed, *(first + depth for first in streamed[:1])])]
    assert max(gaps, default=0) - min(gaps, default=0) <= 1


@pytest.mark.parametrize("size", [6, 9, 12, 14])
@pytest.mark.parametrize("sequences", [1, 16])
def test_no_room_for_a_layer_lies_idle(size, sequences):
    job = decoder_of(layout_of("qwen2.5-7b"))
    plan = plan_generation(job, [128] * sequences, budgets(size, 64))
    assert plan.traffic.streamed and isinstance(plan.decode_batches[0], PagedBatch)
    assert 0 <= 0.97 * size * GIB - plan.device_bytes < job.weight_bytes(job.layout.layers[:1])


def test_the_cache_gives_way_to_weights_where_that_is_faster():
    job = decoder_of(layout_of("qwen2.5-7b"))
    roomy, tight, tighter = (plan_generation(job, [128] * 512, budgets(size, 64)) for size in (80, 24, 14))
    assert [plan.decode_batches[0].sequences for plan in (roomy, tight)] == [512, 256]
    assert not roomy.traffic.streamed and not tight.traffic.streamed
    assert tighter.traffic.streamed and tighter.decode_batches[0].sequences >= 256


def test_experts_travel_apart_only_while_few_are_in_use():
    job = decoder_of(layout_of("qwen3-30b-a3b"), shards_experts=True)
    alone, many = (plan_generation(job, [16] * count, budgets(24, 100)) for count in (1, 256))
    assert alone.experts_in_group and not many.experts_in_group
    # All that every token needs stays, and of the other experts 8 in 128 travel.
    assert not alone.traffic.streamed and alone.device_bytes <= 24 * GIB
    experts = 2 * sum(job.layout.expert_blocks[layer].size for layer in alone.held_less_experts)
    assert alone.traffic.bytes_a_token(alone.decode_batches[0]) == experts // 16
    for card, is_apart in (("RTX 4090", True), ("GH200", False)):
        on_it = replace(job, rates=find_card(card).rates(2))
        assert bool(plan_generation(on_it, [16] * 32, budgets(24, 100)).experts_in_group) == is_apart
    assert not plan_generation(job, [16], budgets(80, 100)).experts_in_group


def test_a_chat_is_planned_for_its_answers_and_not_for_its_longest_prompt():
    chat = SimpleNamespace(context=8192)
    job = decoder_of(layout_of("qwen3-30b-a3b"), shards_experts=True)
    plan = Conversation._plan_for_context(chat, job, budgets(24, 100))
    assert plan.traffic.bytes_a_token(plan.decode_batches[0]) < 4 * GIB  # of 57


def test_a_card_is_known_by_its_name():
    names = "NVIDIA GH200 480GB", "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB", "NVIDIA RTX A1000", "cpu"
    assert [card_like(name).name for name in names] == ["GH200", "H100", "A100", "H200", "H200"]


@pytest.mark.parametrize("size", [16, 24])
def test_sampling_has_all_that_the_passes_leave_idle(size):
    job = job_of(tokens=512 * 384, row=384)
    sampling = replace(decoder_of(job.layout), group_size=8)
    job = replace(job, workload=replace(job.workload, prompts=(128,) * 512), sampling=sampling)
    limits = budgets(size, 200)
    plan = make_plan(job, limits, H200)
    memory = plan.device_memory
    staying = sum(memory[purpose] for purpose in ("weights and moments", "gradients", "units in transit"))
    free = size * GIB - staying - memory["CUDA and its libraries"] - plan.placement.sampling_bytes
    assert plan.fits and 0 <= free - placing._margin_bytes(memory, limits) < GIB / 8
    (batch,), holding, traffic = vars(plan_round(sampling, job.workload.prompts, plan.placement)).values()
    assert batch.device_bytes + sampling.weight_bytes(holding.whole) <= plan.placement.sampling_bytes
    assert bool(traffic.streamed) == ("weights stream" in describe_placement(job, plan)["sampling"]) == (size == 16)
    # The host updates 7.6 G parameters at 5.2 G a second, most of which comes before the round's first token.
    assert 1 < step_time(job, plan.placement, H200).optimizer_wait < 1.5


def test_sampling_is_given_no_room_for_weights_that_are_resident():
    job = job_of("llama-3.2-1b", tokens=8 * 384, row=384)
    sampling = replace(decoder_of(job.layout), group_size=8)
    job = replace(job, workload=replace(job.workload, prompts=(128,) * 8), sampling=sampling)
    placement = make_plan(job, budgets(80, 200), H200).placement
    assert placement.resident_size(job.layout) == job.layout.size and placement.sampling_bytes < GIB / 2
