"""Measuring the layers that the planner has no model of. On the CPU, a meter's readings are made from token counts."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from megatrain_cli.commands.profile import profile_recipe
from megatrain_cli.core.placement import Placement
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.events import Notice
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.experts import block
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cost.unmodelled import expected_cost, guessed_kinds, unmodelled_kinds
from megatrain_cli.plan.job import Budgets
from megatrain_cli.plan.measured import Cost, Excess
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.projection import Projection
from megatrain_cli.probes.layer import LayerProbe, Meter
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.runtime import Runtime
from megatrain_cli.setup import planning
from megatrain_cli.setup.layer_measuring import expected_of, with_layers_measured
from megatrain_cli.setup.resume import ResumeState
from megatrain_cli.setup.run_setup import set_up
from megatrain_cli.train import run
from tests.commands.test_profile import quick_probes, without_a_gpu  # noqa: F401
from tests.plan.test_layer_kinds import default_layout, tiny_layout
from tests.plan.test_plan import GIB, H200, job_of, steps_of
from tests.support import families
from tests.support.quantized_models import save_quantized
from tests.support.tiny import random_rows, train, write_recipe

BUDGETS = Budgets(True, 64 * GIB, GIB, 64 * GIB, GIB, cores=2)
ROWS = random_rows(64, 30, 34, vocabulary=families.TEXT_TOKENS)
SETTINGS = {"train.batch_size": 64, "data.packing": True}
CALL_SECONDS = 0.01
TOKEN_SECONDS = 1e-4
TOKEN_BYTES = 2**20


class CountingMeter(Meter):
    """Reads as if each call and each token had a fixed cost. Past `most_tokens`, a call runs out of memory."""

    def __init__(self, patch, most_tokens=10**9):
        self.calls = []
        for name in ("layer_forward", "layer_backward"):
            patch.setattr(LayerRunner, name, self._counting(getattr(LayerRunner, name), most_tokens))

    def _counting(self, run, most_tokens):
        def counted(runner, index, micro, *others):
            if micro.input_ids.numel() > most_tokens:
                raise torch.OutOfMemoryError
            self.calls.append(micro.input_ids.numel())
            return run(runner, index, micro, *others)

        return counted

    def _calls_of(self, work):
        self.calls.clear()
        work()
        return self.calls

    def seconds(self, prepare, work):
        prepare()
        return sum(CALL_SECONDS + TOKEN_SECONDS * tokens for tokens in self._calls_of(work))

    def peak_bytes(self, work):
        return TOKEN_BYTES * max(self._calls_of(work))


def setup_of(folder, family, settings=SETTINGS):
    families.config_of(family).save_pretrained(folder / "model")
    recipe = load_recipe(str(write_recipe(folder, folder / "model", ROWS, settings | {"model.init": "random"})), [])
    return set_up(recipe, Device(), lambda _: None, None, Ranks(), Ranks().topology)


def measured_job(setup, meter, events=None):
    report = (events if events is not None else []).append
    job = planning.job_of(setup, compiled=False, on_gpu=False)
    return with_layers_measured(setup, job, BUDGETS, H200, Compiler(setup.device, False, report), report, meter)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return setup_of(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def test_an_excess_lies_on_the_line_through_the_nearest_points():
    excess = Excess(((100, Cost(3, 0, 0, 10)), (200, Cost(4, 0, 0, 20)), (400, Cost(6, 0, 0, 100))))
    assert [excess.at(tokens).forward_seconds for tokens in (0, 150, 800)] == [2, 3.5, 10]
    assert [excess.at(tokens).backward_bytes for tokens in (150, 300)] == [15, 60]
    assert Excess(excess.points[:1]).at(50) == Cost(1.5, 0, 0, 5)


@pytest.mark.slow
def test_what_counts_as_unmodelled():
    def parts(layout, **changes):
        return set(unmodelled_kinds(job_of(layout=layout, **changes)).values())

    no_kernels = replace(default_gpu.FEATURES, kernels=frozenset())
    for name in ("qwen3_5_moe", "nemotron_h", "gpt_oss", "llama", "lfm2"):
        assert not parts(tiny_layout(name))
    assert not parts(tiny_layout("llama"), compiled=False)
    assert parts(tiny_layout("llama"), model_masks=True) == {"the model's own attention"}
    assert parts(tiny_layout("qwen3_5"), device=no_kernels) == {"the delta rule in plain PyTorch"}
    assert parts(tiny_layout("gpt_oss"), element_bytes=4) == {"experts in plain PyTorch"}
    assert parts(tiny_layout("lfm2"), compiled=False) == {"such a layer uncompiled"}
    assert parts(tiny_layout("gemma3n")) == {"a hidden state of several streams"}
    assert parts(default_layout("minimax", num_hidden_layers=2)) == {"the model's own linear attention"}
    sparse = default_layout("deepseek_v32", num_hidden_layers=1)
    assert not parts(sparse, workload=steps_of(8192, 2048))
    assert parts(sparse, workload=steps_of(8192, 2049)) == {"sparse attention"}


@pytest.mark.slow
def test_the_plan_follows_the_measurement_of_each_unmodelled_kind(hybrid, monkeypatch):
    events = []
    job = measured_job(hybrid, CountingMeter(monkeypatch), events)
    assert list(job.measured) == [job.layout.kinds[0]] and not guessed_kinds(job)
    assert "no model of the delta rule in plain PyTorch, so it measures 1 layer first" in events[0].text
    for tokens in (700, 1500):
        cost = expected_cost(job, Placement(tokens, tokens), H200, 0, tokens)
        assert cost.backward_bytes == pytest.approx(TOKEN_BYTES * tokens, rel=0.02)
        assert cost.backward_seconds == pytest.approx(CALL_SECONDS + TOKEN_SECONDS * tokens, rel=0.1)
    tight = make_plan(job, replace(BUDGETS, device_bytes=2 * GIB), H200)
    assert tight.fits and tight.placement.micro_batch_tokens * TOKEN_BYTES < GIB


@pytest.mark.slow
def test_no_plan_has_a_micro_batch_that_ran_out_of_memory(hybrid, monkeypatch):
    job = measured_job(hybrid, CountingMeter(monkeypatch, most_tokens=1100))
    plan = make_plan(job, BUDGETS, H200)
    assert plan.fits and 512 < plan.placement.micro_batch_tokens <= 1100
    assert not make_plan(measured_job(hybrid, CountingMeter(monkeypatch, most_tokens=10)), BUDGETS).fits


@pytest.mark.slow
def test_a_micro_batch_is_not_ruled_out_for_what_the_measuring_itself_holds(hybrid, monkeypatch):
    def forward_with_room_for_one_micro_batch(runner, index, micro, hidden, *others):
        if len(hidden) > micro.input_ids.numel():
            raise torch.OutOfMemoryError
        return forward(runner, index, micro, hidden, *others)

    meter = CountingMeter(monkeypatch)
    forward = LayerRunner.layer_forward
    monkeypatch.setattr(LayerRunner, "layer_forward", forward_with_room_for_one_micro_batch)
    job = measured_job(hybrid, meter)
    plan = make_plan(job, BUDGETS, H200)
    assert plan.fits and plan.placement.micro_batch_tokens > 1500
    cost = expected_cost(job, Placement(1500, 1500), H200, 0, 1500)
    assert cost.backward_bytes == pytest.approx(TOKEN_BYTES * 1500, rel=0.02)
    assert cost.backward_seconds == pytest.approx(CALL_SECONDS + TOKEN_SECONDS * 1500, rel=0.1)


@pytest.mark.slow
def test_a_layer_that_cannot_be_measured_stays_a_guess(hybrid, monkeypatch):
    def failing(*_):
        raise ValueError("no such case")

    monkeypatch.setattr(LayerRunner, "layer_backward", failing)
    events = []
    assert guessed_kinds(measured_job(hybrid, Meter(hybrid.device, least_seconds=0), events))
    assert Notice("Layer 0 could not be measured (ValueError: no such case).", warning=True) in events


@pytest.mark.slow
@pytest.mark.parametrize("fits", [True, False])
def test_a_run_on_a_gpu_is_planned_after_measuring(hybrid, tmp_path, monkeypatch, fits):
    monkeypatch.setattr(planning, "Meter", lambda _: CountingMeter(monkeypatch, most_tokens=10**9 if fits else 10))
    monkeypatch.setattr(planning, "measure_rates", lambda *_: H200)
    monkeypatch.setattr(planning, "pace_of", lambda *_, **__: None)
    events = []
    export_index = hybrid.export_index_by_config()
    disk = planning.disk_plan_of(hybrid, RunFolder(tmp_path, print), ResumeState(), export_index)
    budgets = replace(BUDGETS, device_bytes=5 * GIB // 2)
    compiler = Compiler(hybrid.device, False, print)
    if not fits:
        with pytest.raises(DoesNotFitError, match="of GPU memory"):
            planning.plan_run(hybrid, compiler, disk, export_index, budgets, events.append)
    else:
        planned = planning.plan_run(hybrid, compiler, disk, export_index, budgets, events.append)
        assert planned.fields()["guessed_layers"] == 0
        assert 100 < planned.plan.placement.micro_batch_tokens < 1.5 * GIB / TOKEN_BYTES
    assert [(event.task, event.done) for event in events[:2]] == [("Measuring the machine", done) for done in (0, 1)]
    assert "measures 1 layer first" in events[2].text


@pytest.mark.slow
def test_all_ranks_take_the_largest_measurement(hybrid, monkeypatch):
    larger = Excess(((100, Cost(1, 1, 2**40, 2**40)),))
    others = [({hybrid.layout.kinds[0]: larger}, False), ({}, False)]
    monkeypatch.setattr(hybrid.ranks.main, "gather", lambda ours: [ours, *others])
    assert list(measured_job(hybrid, CountingMeter(monkeypatch)).measured.values()) == [larger]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3n", "gpt_oss"])
def test_every_kind_of_these_families_is_measured(tmp_path, family):
    setup = setup_of(tmp_path, family, SETTINGS | {"train.batch_size": 8})
    state = torch.get_rng_state()
    job = measured_job(setup, Meter(setup.device, least_seconds=0))
    assert job.measured and not guessed_kinds(job)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_adapted_experts_are_measured_with_their_packed_stacks_as_a_run_lends_them(tmp_path, monkeypatch):
    strides = []
    run_layer = StreamedModel.run_layer

    def noting_strides(model, layer, *others):
        strides.append({name: weight.stride() for name, weight in layer.named_parameters()})
        return run_layer(model, layer, *others)

    model, _ = save_quantized("mxfp4", tmp_path)
    settings = {"lora.rank": 4, "train.max_steps": 1}
    rows = random_rows(4)
    recipe = load_recipe(str(write_recipe(tmp_path, model, rows, settings)), [])
    setup = set_up(recipe, Device(), lambda _: None, None, Ranks(), Ranks().topology)
    job = planning.with_stored_sizes(planning.job_of(setup, False, False), setup.expected_export_index())
    monkeypatch.setattr(StreamedModel, "run_layer", noting_strides)
    compiler = Compiler(setup.device, False, print)
    job = with_layers_measured(setup, job, BUDGETS, H200, compiler, print, Meter(setup.device, least_seconds=0))
    assert job.measured and not guessed_kinds(job)
    measured = strides[-1]
    train(tmp_path, model, rows, settings)
    assert measured == strides[-1] and measured["mlp.experts.down_proj"][1] == 1


@pytest.mark.slow
def test_experts_that_travel_in_groups_are_left_out(tmp_path):
    setup = setup_of(tmp_path, "qwen3_5_moe")  # their stacks stay on the meta device, so running them would raise
    grouped = Placement(128, 128, experts_in_group=4)
    job = planning.job_of(setup, compiled=False, on_gpu=False)
    with ExitStack() as cleanup:
        runtime = Runtime(setup.device, None, Compiler(setup.device, False, print), setup.ranks, print, cleanup)
        probe = LayerProbe(setup.streamed_model, setup.source.config, job, runtime, setup.lengths.ravel(), None)
        measurement = probe.measure(1, grouped, Meter(setup.device, least_seconds=0))
    assert measurement.cost.backward_seconds > 0 and sum(measurement.lengths) > 64
    without, whole = (expected_of(job, each, H200, 1, measurement) for each in (grouped, Placement(128, 128)))
    assert without.backward_bytes < whole.backward_bytes


@pytest.mark.slow
def test_a_layer_that_is_out_of_reach_is_not_announced(hybrid, monkeypatch):
    monkeypatch.setattr("megatrain_cli.setup.layer_measuring.leaves_out_experts", lambda *_: True)
    events = []
    assert guessed_kinds(measured_job(hybrid, None, events))
    assert not [event for event in events if isinstance(event, Notice)]


@pytest.mark.slow
def test_a_measurement_that_fails_after_the_router_leaves_no_logits_to_the_run(tmp_path, monkeypatch):
    def failing(*_):
        raise ValueError

    setup = setup_of(tmp_path, "mixtral", SETTINGS | {"train.batch_size": 4})
    model = setup.streamed_model
    with monkeypatch.context() as patch:
        patch.setattr(block, "route", failing)
        assert guessed_kinds(measured_job(setup, Meter(setup.device, least_seconds=0)))
    outputs = []
    run_layer = model.run_layer
    monkeypatch.setattr(model, "run_layer", lambda *given: outputs.append(run_layer(*given)) or outputs[-1])
    measured_job(setup, Meter(setup.device, least_seconds=0))
    assert {len(output.router_logits) for output in outputs} == {1}


@pytest.mark.slow
def test_a_run_reuses_the_graphs_that_measuring_compiled(tmp_path, monkeypatch):
    graphs = []
    compile_ = torch.compile
    plan_run = run.plan_run

    def compile_layers_only(function, **_):
        return compile_(function, backend="eager") if function.__name__ in ("_forward", "_recompute") else function

    def plan_and_measure(setup, compiler, *others):
        planned = plan_run(setup, compiler, *others)
        with ExitStack() as cleanup:
            runtime = Runtime(setup.device, None, compiler, setup.ranks, print, cleanup)
            probe = LayerProbe(
                setup.streamed_model, setup.source.config, planned.job, runtime, setup.lengths[:, 0], None
            )
            for index in (0, 1):
                probe.measure(index, planned.plan.placement, Meter(setup.device, least_seconds=0))
        graphs.append(counters["stats"]["unique_graphs"])
        return planned

    monkeypatch.setattr(torch, "compile", compile_layers_only)
    monkeypatch.setattr(run, "plan_run", plan_and_measure)
    torch.compiler.reset()
    counters.clear()
    settings = SETTINGS | {"resources.compile": True, "train.precision": "bf16", "train.batch_size": 8}
    settings |= {"resources.micro_batch_tokens": 128, "train.max_steps": 2}
    rows = random_rows(16, 5, 40, vocabulary=families.TEXT_TOKENS)
    train(tmp_path, families.save("lfm2", tmp_path / "model"), rows, settings, kept_layers=3)
    assert 0 < graphs[0] == counters["stats"]["unique_graphs"]


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_train_measures_on_a_gpu(tmp_path):
    events = []
    settings = {"resources.device": "cuda", "train.max_steps": 1, "resources.compile": False}
    train(tmp_path, families.save("qwen3_5", tmp_path / "model"), ROWS, SETTINGS | settings, events=events)
    texts = [event.text for event in events if isinstance(event, Notice)]
    assert any("so it measures 1 layer first" in text for text in texts)
    assert not any("a guess" in text or "could not be measured" in text for text in texts)


@pytest.mark.slow
@without_a_gpu
@pytest.mark.parametrize(("family", "guessed"), [("qwen3_5", 0), ("gemma3n", 5)])
def test_profile_says_what_it_could_only_guess(tmp_path, quick_probes, family, guessed):  # noqa: F811
    families.config_of(family).save_pretrained(tmp_path / "model")
    settings = {"model.init": "random", "resources.device": "auto", "resources.device_memory": "24GiB"}
    settings |= {"train.precision": "bf16", "resources.compile": "auto"}
    recipe = load_recipe(str(write_recipe(tmp_path, tmp_path / "model", ROWS, settings)), [])
    events = []
    _, outlook = profile_recipe(recipe, None, events.append, Projection())
    guesses = [event.text for event in events if isinstance(event, Notice) and "a guess" in event.text]
    assert outlook.fields()["guessed_layers"] == guessed
    assert [text.partition(":")[0] for text in guesses] == (
        ["The time and memory of 5 layers are a guess"] if guessed else []
    )
