"""What the planner counts for LoRA: the adapters' arithmetic, time and memory, and the traffic of a frozen base."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.frozen import FrozenForms
from megatrain_cli.core.layer_kind import Adapters
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import LinkRates
from megatrain_cli.core.state_format import DEFAULT_FORMAT, FORMATS
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.build import build
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.lora.transform import Lora
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.plan.cost.layer_memory import layer_bytes
from megatrain_cli.plan.cost.layer_time import layer_seconds
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.cost.unmodelled import unmodelled_kinds
from megatrain_cli.plan.measured import Cost, Excess
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.probes.layer import LayerProbe, Meter
from megatrain_cli.runtime import Runtime
from scripts.benchmarks.shapes import SHAPES, GptOss, Mixture, Shape, shape_of
from tests.plan.test_plan import H200, budgets, job_of, steps_of

BASE = replace(DEFAULT_FORMAT, frozen=FrozenForms(is_base=True))
DENSE = Shape("qwen3", 160, 800, 2, 8, 1, 32, 256, tie_word_embeddings=False)
GPT_OSS = GptOss("gpt_oss", 180, 180, 2, 8, 1, 32, 256, False, 8)
NARROW_EXPERTS = Mixture("qwen3_moe", 128, 384, 2, 8, 1, 32, 256, False, 16, 8, 48)
WIDE_EXPERTS = Mixture("qwen3_moe", 128, 384, 2, 4, 1, 32, 256, False, 8, 2, 448)
SLOW_LINK = replace(H200, link=LinkRates(1, 1, 1))


@cache
def model_of(shape, rank=32, **settings):
    execution = ExecutionConfig(transforms=(Lora(rank, 32.0, **settings),))
    return StreamedModel(AutoConfig.for_model(**vars(shape)), torch.device("cpu"), execution)


def lora_job(shape, rank=32, *, tokens=32768, row=2048, **settings):
    return job_of(
        "tiny", layout=model_of(shape, rank, **settings).layout, workload=steps_of(tokens, row), state_format=BASE
    )


def test_a_kind_has_every_adapter_of_its_layer():
    kind = model_of(GPT_OSS, 2).layout.kinds[0]
    assert kind.adapters == Adapters(rank=2, count=4, inputs=3 * 180 + 256, outputs=256 + 2 * 32 + 180)
    assert kind.experts.adapters == Adapters(rank=2, count=2, inputs=360, outputs=540, last_outputs=180)
    adapters = sum(tensor.size for tensor in model_of(GPT_OSS, 2).layout.layers[0].trained_tensors)
    assert kind.direct_size + kind.experts.summed_size == adapters
    assert kind.experts.adapts_up and not lora_job(GPT_OSS, 2, targets=("down_proj",)).layout.kinds[0].experts.adapts_up


def test_the_flop_count_has_the_matmuls_that_autograd_runs():
    model = build(AutoConfig.for_model(**vars(DENSE)))
    Lora(8, 32.0).apply(model)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=torch.ones(1, 10, 160, requires_grad=True), use_cache=False).logits.sum().backward()
    scores = 6 * 10 * DENSE.num_hidden_layers * 256
    on_weights = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    assert model_flops(model_of(DENSE, 8).layout, [1] * 10) - scores == on_weights


def test_a_dense_layer_takes_what_one_did_on_an_h200():
    shape = shape_of("qwen2.5-7b", 1)
    job = lora_job(shape)
    kind = replace(job.layout.kinds[0], last_matrix=0)
    job = replace(job, layout=replace(job.layout, kinds=(kind,)))
    # It was recomputed whole, and ran at 531 TFLOPS by the count of full training.
    seconds = layer_seconds(job, kind, replace(H200, matmul_tflops=676), 16384, 16384)
    flops = 6 * 16384 * (shape.layer_size(0) + 2048 * kind.attention.query)
    assert flops / (seconds.forward + seconds.backward) / 1e12 == pytest.approx(531, rel=0.04)


@pytest.mark.parametrize(
    ("shape", "targets", "counted"),  # bytes a token, of the tensors in inductor's backward with Triton's fusions
    [
        (DENSE, ("q_proj", "v_proj"), 10068),
        (GPT_OSS, (), 20020),
        (GPT_OSS, ("down_proj",), 9718),
        (NARROW_EXPERTS, (), 11738),
        (WIDE_EXPERTS, (), 20945),
    ],
)
def test_a_compiled_layer_is_planned_with_a_little_more_than_its_tensors(shape, targets, counted):
    job = lora_job(shape, 2, tokens=4096, row=128, targets=targets)
    assert counted <= layer_bytes(job, job.layout.kinds[1], 4096).backward / 4096 < 1.25 * counted


class AllocationMeter(Meter):
    """Finds the peak of the CPU's tensors, and times nothing."""

    def seconds(self, prepare, work):
        return 0.0

    def peak_bytes(self, work):
        with torch.profiler.profile(profile_memory=True) as profiler:
            work()
        events = (event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]")
        return max(np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]))


@pytest.mark.slow
@pytest.mark.parametrize(("rank", "dropout"), [(2, 0.0), (64, 0.0), (2, 0.1)])
def test_an_eager_layer_is_planned_with_a_little_more_than_it_allocates(rank, dropout):
    model = model_of(DENSE, rank, dropout=dropout)
    job = lora_job(DENSE, rank, tokens=512, row=16, dropout=dropout)
    device = Device()
    job = replace(job, compiled=False, device=device.features, element_bytes=4)
    with ExitStack() as cleanup:
        runtime = Runtime(device, None, Compiler(device, False, print), Ranks(), print, cleanup)
        probe = LayerProbe(model, model.model.config, job, runtime, np.array([16]), 16)
        found = probe.measure(1, Placement(512, 512), AllocationMeter(device), frugal=True).cost
    planned = layer_bytes(job, job.layout.kinds[1], 512)
    assert found.forward_bytes <= planned.forward
    assert found.backward_bytes <= planned.backward < 1.3 * found.backward_bytes


def test_what_was_only_counted_is_left_to_a_measurement():
    def parts(job):
        return set(unmodelled_kinds(job).values())

    mixture = lora_job(GPT_OSS, 2)
    assert not parts(lora_job(DENSE, 2)) and not parts(lora_job(GPT_OSS, 2, targets=("q_proj",)))
    assert parts(lora_job(DENSE, 2, dropout=0.1)) == {"adapters with dropout"}
    assert parts(mixture) == {"experts with adapters"}
    kind = mixture.layout.kinds[0]
    measured = replace(mixture, measured={kind: Excess(((4096, Cost(0, 0, 0, -1000)),), is_of_experts=True)})
    assert layer_bytes(measured, kind, 4096).backward == layer_bytes(mixture, kind, 4096).backward - 1000
    assert layer_bytes(measured, kind, 4096, stubbed=True) == layer_bytes(mixture, kind, 4096, stubbed=True)


@pytest.mark.parametrize(("targets", "backward_layers"), [((), 4), (("layers.3.*",), 1)])
def test_a_slow_link_takes_the_time_of_what_is_uploaded(targets, backward_layers):
    job = lora_job(shape_of("qwen3-8b", 4), 256, tokens=2048, targets=targets)
    placement = Placement(2048, 2048, 2048, resident_embedding=True, resident_head=True, resident_adapters=True)
    a_layer = job.frozen_bytes(job.layout.layers[0]) / 1e9
    alone, beside_reference = (step_time(replace(job, reference_copy=on), placement, SLOW_LINK) for on in (False, True))
    assert alone.seconds == pytest.approx((4 + backward_layers) * a_layer, rel=0.02)
    assert alone.link_busy == pytest.approx((4 + backward_layers) * a_layer, rel=0.01)
    assert alone.forward == pytest.approx(4 * a_layer, rel=0.01)
    assert beside_reference.seconds - alone.seconds == pytest.approx(alone.forward)


def test_the_step_waits_for_the_update_of_compact_state_on_the_device():
    def seconds(job):
        streamed, resident = (
            step_time(job, Placement(65536, 16384, 8192, resident_layers=count), H200).compute for count in (0, 36)
        )
        return resident - streamed

    job = job_of("qwen3-8b", state_format=FORMATS["compact"])
    size = job.layout.trained_size_before[-1]
    by_twin = seconds(replace(job, device=job.device.without(Kernel.COMPACT_UPDATE)))
    rate = 34e9 * 4800 / 3350  # an H100's, as measured, with an H200's faster memory
    assert by_twin == pytest.approx(size / rate, rel=0.02)
    assert 12 * size / 4800e9 < seconds(job) < by_twin / 2  # the kernel still reads and writes the state


def test_a_slow_host_costs_a_small_model_its_large_micro_batches_only_for_a_clear_gain():
    job = job_of("qwen3-4b", 32768, state_format=FORMATS["compact"])

    def micro_batch(rate):
        rates = replace(H200, optimizer_gparams_per_second=rate, optimizer_gparams_per_second_link_busy=0.8 * rate)
        return make_plan(job, budgets(16, 125), rates).placement.micro_batch_tokens

    assert micro_batch(3.4) == 16384 > micro_batch(1.0)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "device_gib"), [("qwen3-8b", 8), ("qwen3-32b", 24)])
def test_a_dense_base_crosses_the_link_twice_and_its_adapters_stay_on_the_gpu(shape, device_gib):
    job = lora_job(SHAPES[shape])
    plan = make_plan(job, budgets(device_gib, 125), H200)
    assert plan.fits and plan.placement.resident_adapters and not job.splits_steps(plan.placement)
