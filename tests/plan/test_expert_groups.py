"""Plans for layers that are larger than the GPU, on real shapes."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.core import expert_groups
from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.core.expert_groups import group_choices, group_experts, unlike_parts
from megatrain_cli.core.state_format import FORMATS
from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.models.ops.experts.routes import route
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan import placing
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.padded import padded_batch_of
from megatrain_cli.plan.generation.placement import describe_generation, plan_generation
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report.wording import describe_placement
from scripts.benchmarks.shapes import shape_of
from scripts.benchmarks.train import write_recipe
from tests.commands.test_profile import profile, quick_probes  # noqa: F401
from tests.plan.test_plan import GIB, H200, budgets, job_of, layout_of
from tests.plan.test_planning_cost import limit_calls
from tests.support import families

QWEN3_235B = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1536,
    "vocab_size": 151936,
}
SHAPES = {"qwen3-235b": QWEN3_235B, "deepseek-v3": {"model_type": "deepseek_v3"}}  # whose defaults are the real model's
SHAPES["gpt-oss"] = {"model_type": "gpt_oss", "num_hidden_layers": 2}


@cache
def real_layout(shape):
    return StreamedModel(AutoConfig.for_model(**SHAPES[shape]), torch.device("cpu")).layout


def with_groups(layout, tokens=65536, **changes):
    changes = {"shards_vocabulary": True, "shards_experts": True, "adds_experts": True} | changes
    return job_of("tiny", tokens, layout=layout, **changes)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "billions"), [("qwen3-235b", 235), ("deepseek-v3", 671)])
def test_the_largest_mixtures_fit_a_24_gib_card_after_few_trials(monkeypatch, shape, billions):
    job = with_groups(real_layout(shape))
    assert round(job.layout.parameters / 1e9) == billions
    limits = budgets(24, 20 * billions)
    assert not make_plan(replace(job, shards_experts=False), limits).fits
    limit_calls(monkeypatch, placing, "host_memory", 3000)
    plan = make_plan(job, limits, H200)
    assert plan.fits and plan.placement.pass_tokens == 65536
    groups = f"the experts, in groups of {plan.placement.experts_in_group}"
    assert groups in describe_placement(job, plan)["in parts"]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_probes")
def test_profile_fits_two_layers_of_gpt_oss_120b_in_12_gib(tmp_path):
    recipe = write_recipe(tmp_path, shape_of("gpt-oss-120b", 2), tokens=16384, steps=1)
    _, outlook = profile(recipe, "resources.device_memory=12GiB", "resources.host_memory=124GiB")
    fields = outlook.fields()
    assert fields["fits"] and fields["on_gpu"] and fields["experts_in_group"] == 8 and outlook.job.adds_experts


@pytest.mark.slow
@pytest.mark.parametrize("adds_experts", [True, False])
def test_groups_are_chosen_only_where_whole_layers_lack_room(adds_experts):
    job = with_groups(layout_of("gpt-oss-120b", num_hidden_layers=2), adds_experts=adds_experts)
    roomy, tight = (make_plan(job, budgets(size, 500), H200) for size in (80, 12))
    assert roomy.fits and not roomy.placement.experts_in_group
    assert tight.fits and tight.placement.experts_in_group
    # Where a micro-batch is the whole pass, groups save no padding, and only add work.
    grouped = replace(roomy.placement, experts_in_group=8, resident_layers=0, micro_batch_tokens=65536)
    assert step_time(job, grouped, H200).compute > step_time(job, replace(grouped, experts_in_group=0), H200).compute


@pytest.mark.slow
def test_groups_replace_whole_layers_that_would_leave_room_only_for_short_passes():
    job = with_groups(layout_of("gpt-oss-20b", num_hidden_layers=8), 262144)
    limits = budgets(14, 500)
    whole = make_plan(replace(job, shards_experts=False), limits, H200)
    chosen = make_plan(job, limits, H200)
    assert whole.fits and chosen.placement.experts_in_group
    assert step_time(job, chosen.placement, H200).seconds < step_time(job, whole.placement, H200).seconds


@pytest.mark.slow
def test_groups_are_tried_before_the_margin_is_given_up():
    job = with_groups(layout_of("gpt-oss-120b", num_hidden_layers=4), 262144, saves=False)
    whole_job = replace(job, shards_experts=False)
    tight = []
    for size in range(36, 44):
        limits = budgets(size, 400)
        whole = make_plan(whole_job, limits, H200, roughly=True)
        if whole.fits and not placing.leaves_margin(whole, limits):
            tight.append(make_plan(job, limits, H200, roughly=True).placement.experts_in_group)
    assert tight and all(tight)


@pytest.mark.slow
def test_generating_one_token_has_room_for_every_experts_padding():
    layout = real_layout("deepseek-v3")
    rows = len(route(torch.arange(8)[None], 256, EXPERT_TILE).tokens)
    decoder = Decoder(layout, 2, DecodeConfig("sdpa", True, True), 1, 16384)
    down_projection = 2 * rows * (2048 + 7168)  # its input and its output
    assert padded_batch_of(decoder, [1], range(1), GIB).device_bytes > down_projection


@pytest.mark.slow
def test_generation_takes_groups_where_it_must_or_few_experts_are_in_use():
    layout = real_layout("deepseek-v3")
    whole = Decoder(layout, 2, DecodeConfig("sdpa", True, True), 64, 16384)
    grouped = replace(whole, decode_config=DecodeConfig("sdpa", True, True, shards_experts=True))
    with pytest.raises(DoesNotFitError):
        plan_generation(whole, [100] * 8, budgets(24, 2000))
    plan = plan_generation(grouped, [100] * 8, budgets(24, 2000))
    assert "experts in use in groups of" in describe_generation(plan, on_gpu=True)
    assert sum(buffer.byte_count for buffer in plan.buffers) < 8 * GIB
    assert plan_generation(grouped, [100] * 8, budgets(140, 2000)).experts_in_group
    assert not plan_generation(grouped, [100] * 8, budgets(1400, 2000)).experts_in_group


@pytest.mark.parametrize("fitting", [1, 3, 7])
def test_groups_do_not_part_values_that_share_a_scale(monkeypatch, fitting):
    """A bias of gpt-oss's experts has 2,880 values, which is 22 and a half groups."""
    layout = real_layout("gpt-oss")
    layer = layout.layers[0]
    block = layout.expert_blocks[layer]
    monkeypatch.setattr(expert_groups, "GROUP_SIZES", (fitting * block.size // block.count,))

    def cuts_between_groups(experts_in_group):
        return all(place.start % 128 == 0 for place in group_experts(layout, layer, experts_in_group).places)

    (chosen,) = group_choices(layout, FORMATS["compact"])
    assert cuts_between_groups(chosen) and not cuts_between_groups(fitting)
    assert chosen <= max(2, fitting)


@pytest.mark.parametrize("experts_in_group", [1, 5, 12, 20])
def test_the_groups_cover_a_layer_once_and_are_counted(experts_in_group):
    layout = StreamedModel(families.config_of("gpt_oss"), torch.device("cpu")).layout
    assert not group_choices(layout)
    layer = layout.layers[1]
    groups = group_experts(layout, layer, experts_in_group)
    spans = sorted((place.start, place.start + place.size) for place in groups.places)
    covered = [at for start, stop in spans for at in range(start, stop)]
    assert covered == [at for tensor in layer.tensors for at in range(tensor.offset, tensor.offset + tensor.size)]
    counted = [part.size for part, count in unlike_parts(layout, layer, experts_in_group).items() for _ in range(count)]
    assert counted == [part.size for part in groups.units]
