"""The check of the fast kernels. On the CPU a twin stands in for a kernel, with or without a planted fault."""

import json
import signal
import threading
from dataclasses import replace

import pytest
import torch

from megatrain_cli.core.capabilities import Capabilities, Kernel
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Notice, Progress
from megatrain_cli.hardware import device as devices
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.models import hf_patches
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.lora.transform import Lora
from megatrain_cli.models.ops.attention import dispatch, paged
from megatrain_cli.models.ops.experts import fp8, operators
from megatrain_cli.models.ops.fp8.matmuls import EmulatedMatmuls
from megatrain_cli.models.ops.recurrent import fla_kernels, held, steps
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim import apply_rule
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.job import Job, Workload
from megatrain_cli.probes.kernels import check, fp8_experts, matmuls
from megatrain_cli.probes.kernels.attention import attention_trials
from megatrain_cli.probes.kernels.calls import AttentionCall, ConvolutionCall, RecurrenceCall, find_calls
from megatrain_cli.probes.kernels.check import check_kernels
from megatrain_cli.probes.kernels.recurrent import recurrence_trials
from megatrain_cli.probes.kernels.trial import Use, disagreement
from tests.models.test_recurrences import documents_of
from tests.support import families, kernels, recurrent_models, tiny
from tests.support.kernels import CPU
from tests.support.ranks.launching import run_ranks

HYBRID = "qwen3_5_moe"
BF16 = {"train.precision": "bf16"}
USE = Use(dtype=torch.bfloat16, longest_example=1000, most_tokens=600, whole_rows=True, chunked_rows=True)


@pytest.fixture(autouse=True)
def fresh_machine(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(devices, "_FEATURES", {})


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return families.save(HYBRID, tmp_path_factory.mktemp("hybrid"))


def streamed(config, device=CPU, transforms=()):
    return StreamedModel(config, device, ExecutionConfig(hf_patches.BACKEND, packing=True, transforms=transforms))


def warnings_in(events):
    return [event.text for event in events if isinstance(event, Notice) and event.warning]


def check_on_the_cpu(family, *claimed, use=USE, ranks=None):
    """The kernels that were replaced, and the events."""
    devices._FEATURES[CPU] = replace(devices.features_of(CPU), kernels=frozenset(claimed), replaced=frozenset())
    events = []
    check_kernels(streamed(families.config_of(family)), use, Device(), 0, ranks or Ranks(), events.append)
    return Device().features.replaced, events


@pytest.mark.slow
def test_the_sizes_come_from_the_models_own_calls():
    def calls_of(config):
        return find_calls(streamed(config), CPU, torch.bfloat16, decoding=False)

    convolution, recurrence, experts, attention = calls_of(families.config_of(HYBRID))
    assert convolution == ConvolutionCall(192, 4, 1, torch.bfloat16, 0, 192)
    assert (recurrence.kernel, recurrence.state_shape) == (Kernel.DELTA_RULE, (1, 4, 16, 32))
    assert experts.routing_weights.shape == (3,) and experts.gate is not None
    assert attention == AttentionCall(4, 2, 16, 16, None, None, has_sinks=False)
    with_sinks = [call for call in calls_of(families.config_of("gpt_oss")) if isinstance(call, AttentionCall)]
    assert {(call.window, call.has_sinks) for call in with_sinks} == {(8, True), (None, True)}
    every = (call for kind in recurrent_models.MODELS for call in calls_of(recurrent_models.config_of(kind)))
    found = {call.kernel for call in every if isinstance(call, RecurrenceCall)}
    assert found >= {Kernel.CHANNEL_DELTA_RULE, Kernel.DECAYED_ATTENTION, Kernel.SELECTIVE_SCAN}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["delta-rule", "channel-decay", "mamba2", "mamba"])
def test_the_twins_give_something_to_compare_with(kind):
    calls = find_calls(streamed(recurrent_models.config_of(kind)), CPU, torch.bfloat16, decoding=False)
    (call,) = [call for call in calls if isinstance(call, RecurrenceCall)]
    for trial in recurrence_trials(call, USE):
        if not trial.filler:
            assert all(0 < result.float().norm() < torch.inf for result in trial.by_twin(Device()).values())


def not_finite(rule, *arguments):
    output, state = rule(*arguments)
    return output.index_fill(0, torch.tensor(200 if state is None else 0), torch.nan), state


def leaking(rule, *arguments):
    *inputs, documents, state = arguments
    return rule(*inputs, replace(documents, boundaries_on_host=documents.boundaries_on_host[[0, -1]]), state)


def forgetting_the_state(rule, *arguments):
    *others, state = arguments
    return rule(*others, state if state is None else 0 * state)


def wrong_when_large(rule, query, *others):
    return rule(query * (2 if len(query) > 400 else 1), *others)


def overflowing(rule, query, key, value, log_decay, *others):
    """As if it took the decay between two tokens for a product of two factors."""
    summed = log_decay[:64].detach().cumsum(0)
    return rule(query, key, value * (summed.exp() * (-summed).exp()).mean(), log_decay, *others)


def refusing(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (kernels.wrong_gradient, "its gradient of the keys is off by 10%"),
        (not_finite, "its output is not finite"),
        (overflowing, "its output is not finite"),
        (leaking, "its output is off by"),
        (forgetting_the_state, "its output is off by"),
        (wrong_when_large, "its output is off by 100%"),
        (refusing, "it does not run (RuntimeError: Failed to find C compiler)"),
    ],
)
def test_a_faulty_recurrence_is_replaced(monkeypatch, fault, said):
    kernels.plant(monkeypatch, fault)
    replaced, events = check_on_the_cpu(HYBRID, Kernel.DELTA_RULE, Kernel.SELECTIVE_SCAN)
    (warning,) = warnings_in(events)
    assert replaced == {Kernel.DELTA_RULE} and f"the gated delta rule failed its check: {said}" in warning


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["writable", "not writable"])
def test_a_sound_kernel_stays_and_a_quick_check_says_nothing(monkeypatch, tmp_path, cache):
    if cache == "not writable":
        (tmp_path / "cache").touch()
    monkeypatch.setattr(check, "_SLOW_SECONDS", 3600)
    kernels.plant(monkeypatch, lambda rule, *arguments: rule(*arguments))
    replaced, events = check_on_the_cpu(HYBRID, Kernel.CUDNN_ATTENTION, Kernel.DELTA_RULE, Kernel.SELECTIVE_SCAN)
    assert not replaced
    assert list(dict.fromkeys(events)) == [Progress("Checking the GPU", done, 2, "kernels") for done in range(3)]


@pytest.mark.slow
def test_a_slow_check_says_why_while_it_lasts(monkeypatch):
    said = threading.Event()

    def report(event):
        if isinstance(event, Notice) and "may take minutes" in event.text:
            said.set()

    def slow(rule, *arguments):
        assert said.wait(60)
        return rule(*arguments)

    monkeypatch.setattr(check, "_SLOW_SECONDS", 0)
    kernels.plant(monkeypatch, slow)
    devices._FEATURES[CPU] = replace(devices.features_of(CPU), kernels=frozenset([Kernel.DELTA_RULE]))
    check_kernels(streamed(families.config_of(HYBRID)), replace(USE, chunked_rows=False), Device(), 0, Ranks(), report)
    assert said.is_set() and not Device().features.replaced


@pytest.mark.slow
def test_a_lack_of_memory_is_no_fault(monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError

    kernels.plant(monkeypatch, too_large)
    replaced, events = check_on_the_cpu(HYBRID, Kernel.DELTA_RULE, use=replace(USE, chunked_rows=False))
    (warning,) = warnings_in(events)
    assert not replaced and "could not be checked in full (too little GPU memory)" in warning


@pytest.mark.slow
@pytest.mark.parametrize("family", [HYBRID, "gpt_oss", "llama4"])
@pytest.mark.parametrize("overwrites", [False, True])
def test_experts_must_add_to_their_sums(monkeypatch, family, overwrites):
    prepare_blocks, add_products = matmuls.prepare_blocks, operators.add_products

    def overwrite(total, *others):
        add_products(total.zero_(), *others)

    def prepare(block, fast, generates):
        monkeypatch.setattr(operators, "add_products", overwrite if fast and overwrites else add_products)
        prepare_blocks(block, fast=False)

    monkeypatch.setattr(matmuls, "prepare_blocks", prepare)
    replaced, events = check_on_the_cpu(family, Kernel.EXPERTS, use=replace(USE, expert_groups=True))
    assert bool(replaced) == overwrites
    assert ["gradient of the gate_up_proj is off" in text for text in warnings_in(events)] == [True] * overwrites


@pytest.mark.parametrize(
    ("method", "wrong", "result"),
    [
        ("_add", lambda _, total, gradient: total.copy_(gradient), "gradient of the weight"),
        (
            "_transpose",
            lambda _, codes, into: into.zero_()[:, : len(codes)].copy_(codes.t().flip(1)),
            "gradient of the input",
        ),
        (
            "output_into",
            lambda self, out, rows, codes, scales: out.copy_(self.input_gradient(rows.codes, codes, scales)),
            "output",
        ),
        ("_add", EmulatedMatmuls._add, None),
    ],
)
def test_matmuls_in_fp8_are_compared_with_their_emulation(monkeypatch, method, wrong, result):
    monkeypatch.setattr(
        "megatrain_cli.probes.kernels.fp8.GpuMatmuls", type("Planted", (EmulatedMatmuls,), {method: wrong})
    )
    devices._FEATURES[CPU] = replace(devices.features_of(CPU), kernels=frozenset([Kernel.FP8_MATMUL]))
    model = StreamedModel(families.config_of("llama"), CPU, ExecutionConfig(hf_patches.BACKEND, fp8=True))
    events = []
    check_kernels(model, USE, Device(), 0, Ranks(), events.append)
    assert Device().features.replaced == ({Kernel.FP8_MATMUL} if result else set())
    assert [f"its {result} is off" in text for text in warnings_in(events)] == [True] * bool(result)


@pytest.mark.slow
@pytest.mark.parametrize("swaps_scales", [False, True])
def test_experts_in_fp8_must_each_have_their_own_scale(monkeypatch, swaps_scales):
    prepare_blocks, project = matmuls.prepare_blocks, fp8_experts.project

    def cast_stack(stack, into, fast):
        fp8.cast_stack(stack, into, False)
        if fast and swaps_scales:
            into.scales.copy_(into.scales.flip(0))

    monkeypatch.setattr(matmuls, "prepare_blocks", lambda block, **_: prepare_blocks(block, fast=False))
    monkeypatch.setattr(fp8_experts, "project", lambda *given: project(*given[:-1], replace(given[-1], fast=False)))
    monkeypatch.setattr(fp8_experts, "cast_stack", cast_stack)
    devices._FEATURES[CPU] = replace(devices.features_of(CPU), kernels=frozenset([Kernel.EXPERTS]))
    model = StreamedModel(families.config_of("gpt_oss"), CPU, ExecutionConfig(hf_patches.BACKEND, fp8=True))
    events = []
    check_kernels(model, USE, Device(), 0, Ranks(), events.append)
    assert bool(Device().features.replaced) == swaps_scales
    assert ["its output in FP8 is off" in text for text in warnings_in(events)] == [True] * swaps_scales


@pytest.mark.slow
@pytest.mark.parametrize("decoding", [False, True])
def test_the_frozen_stacks_of_a_quantised_model_are_also_tried_as_transposed_views(monkeypatch, decoding):
    def is_replaced(transforms, **changes):
        devices._FEATURES[CPU] = replace(
            devices.features_of(CPU), kernels=frozenset([Kernel.EXPERTS]), replaced=frozenset()
        )
        model = streamed(families.config_of("gpt_oss"), transforms=transforms)
        events = []
        check_kernels(model, replace(USE, decoding=decoding, **changes), Device(), 0, Ranks(), events.append)
        assert len(warnings_in(events)) == len(Device().features.replaced)
        return bool(Device().features.replaced)

    prepare_blocks = matmuls.prepare_blocks
    monkeypatch.setattr(matmuls, "prepare_blocks", lambda block, **_: prepare_blocks(block, fast=False))
    lora = (Lora(4, 8.0),)
    assert not is_replaced(lora, quantized=True)
    monkeypatch.setattr(operators, "_as_it_lies", lambda stack, how: (stack if stack.is_contiguous() else -stack, how))
    assert is_replaced(lora, quantized=True) and not is_replaced(lora)
    assert is_replaced((), quantized=True) == decoding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "count"),
    [
        (AttentionCall(4, 2, 24, 16, None, None, has_sinks=False), 8),
        (AttentionCall(4, 2, 16, 16, 400, None, has_sinks=True), 3),
        (AttentionCall(4, 2, 16, 16, None, 50.0, has_sinks=False), 1),
    ],
    ids=["plain", "sinks", "soft-cap"],
)
def test_each_form_of_attention_agrees_with_its_twin(call, count):
    """The CPU's own kernels run in place of a GPU's."""
    layout = streamed(families.config_of("llama")).layout
    of_a_gpu, of_the_cpu = (Capabilities.resolve(each, layout, 2) for each in (default_gpu.FEATURES, Device().features))
    use = replace(USE, compiled=True)
    trials = [trial for kernel in Kernel for trial in attention_trials(kernel, call, use, of_a_gpu)]
    assert len(trials) == count
    for trial in trials:
        uncompiled = replace(trial, kernel=Kernel.CUDNN_ATTENTION)
        assert disagreement(uncompiled.by_kernel(Device(), of_the_cpu), trial.by_twin(Device())) is None


@pytest.mark.slow
def test_a_pass_of_cudnn_is_remembered_and_a_failure_is_not(monkeypatch):
    fused = dispatch._fused
    for factor, replaced in ((2, {Kernel.CUDNN_ATTENTION}), (1, set()), (2, set())):
        monkeypatch.setattr(dispatch, "_fused", lambda *arguments, factor=factor: factor * fused(*arguments))
        assert check_on_the_cpu("llama", Kernel.CUDNN_ATTENTION)[0] == replaced


def seeing_one_key_less(attend, query, keys, values, table, lengths, *others):
    return attend(query, keys, values, table, (lengths - 1).clamp(min=0), *others)


def without_the_soft_cap(attend, *arguments):
    return attend(*arguments[:-2], 0.0, False)


def leaving_the_state(step, *arguments):
    *operands, states, start, places, _ = arguments
    return step(*operands, states.clone(), start, places, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernel", "module", "name", "fault"),
    [
        ("gpt_oss", Kernel.PAGED_ATTENTION, paged, "_attend", seeing_one_key_less),
        ("gemma2", Kernel.PAGED_ATTENTION, paged, "_attend", without_the_soft_cap),
        (HYBRID, Kernel.RECURRENT_STEP, held, "step_recurrence", leaving_the_state),
        ("lfm2", Kernel.RECURRENT_STEP, held, "step_convolution", leaving_the_state),
    ],
)
def test_a_faulty_kernel_of_decoding_is_replaced(monkeypatch, family, kernel, module, name, fault):
    def replaced_when(kernel_does, **use):
        def operator(*arguments):
            by_twin = *arguments[:-1], False
            return kernel_does(twin, *by_twin) if arguments[-1] else twin(*by_twin)

        for each in ("step_recurrence", "step_convolution"):
            monkeypatch.setattr(held, each, lambda *given, each=each: getattr(steps, each)(*given[:-1], False))
        monkeypatch.setattr(module, name, operator)
        replaced, events = check_on_the_cpu(family, kernel, use=replace(USE, **use))
        assert len(warnings_in(events)) == len(replaced)
        return replaced

    twin = getattr(module, name)
    assert replaced_when(fault, decoding=True) == replaced_when(fault, samples=True) == {kernel}
    assert not replaced_when(fault) and not replaced_when(lambda twin, *arguments: twin(*arguments), decoding=True)


@pytest.mark.parametrize(
    ("moved", "said"),
    [(0, None), (128, "its change in step 1 is off by"), (None, "it does not run")],
    ids=["sound", "with other draws", "unable to launch"],
)
def test_a_faulty_update_of_compact_state_is_replaced(monkeypatch, moved, said):
    def kernel(state, run, gradient, coefficients):
        run = run._replace(position=run.position + moved)
        apply_rule._update_in_pieces(state, run, gradient, coefficients, Compiler(devices.Device(), False, print))

    monkeypatch.setattr(apply_rule, "_update_by_kernel", kernel)
    assert not check_on_the_cpu("llama", Kernel.COMPACT_UPDATE)[0]  # full state has no use for it
    replaced, events = check_on_the_cpu("llama", Kernel.COMPACT_UPDATE, use=replace(USE, compact_state=True))
    assert replaced == ({Kernel.COMPACT_UPDATE} if said else set())
    assert all(said in warning for warning in warnings_in(events))


@pytest.mark.slow
def test_generation_tries_a_recurrence_on_prompts_but_not_backward(monkeypatch):
    def of_each_prompt(fault):
        def kernel(*arguments):
            *operands, documents, states = arguments
            lengths = documents.boundaries_on_host.diff().tolist()
            results = [
                fault(kernels.twin_of_delta_rule, *parts, documents_of([len(parts[0])], "cpu"), state[None])
                for *parts, state in zip(*(part.split(lengths) for part in operands), states, strict=True)
            ]
            return map(torch.cat, zip(*results, strict=True))

        monkeypatch.setattr(fla_kernels, "delta_rule", kernel)
        return check_on_the_cpu(HYBRID, Kernel.DELTA_RULE, use=replace(USE, decoding=True))[0]

    assert of_each_prompt(wrong_when_large) and not of_each_prompt(kernels.wrong_gradient)


def test_the_planner_follows_a_replacement():
    def job_without(family, *replaced):
        features = default_gpu.FEATURES
        for kernel in replaced:
            features = features.without(kernel)
        workload = Workload(128, 1, 128, 128, 128, trained_share=1, example_length=128, whole_rows=False)
        return Job(streamed(families.config_of(family)).layout, workload, 2, features, clipping=True, compiled=True)

    assert not job_without("gemma2").keeps_attention_scores
    assert job_without("gemma2", Kernel.FLEX_ATTENTION).keeps_attention_scores
    capabilities = job_without("llama", Kernel.FLASH_ATTENTION, Kernel.MIXED_MATMUL).capabilities
    assert not (capabilities.has_flash or capabilities.can_keep_attention or capabilities.adds_into_fp32)


@pytest.mark.slow
def test_a_fault_on_one_rank_replaces_the_kernel_on_all(tmp_path, hybrid):
    recipe = tiny.write_recipe(tmp_path, hybrid, tiny.random_rows(8), BF16)
    launch = run_ranks(tmp_path, 1, 2, "train", recipe, module="tests.support.ranks.unlike_gpus")
    (warning,) = [line for line in launch.errors().splitlines() if "failed its check" in line]
    assert "the gated delta rule failed its check: on rank 1" in warning and "keys is off by 10%" in warning
    first, second = json.loads(launch.output().splitlines()[0])
    assert first == second and first["replaced"] == ["DELTA_RULE"]
    assert first["measured_bytes"] and min(first["measured_bytes"]) > 2**30  # as only rank 1 found


@pytest.mark.slow
def test_a_run_whose_kernels_cannot_launch_is_the_run_of_their_twins(tmp_path, hybrid, monkeypatch):
    rows = tiny.random_rows(8)
    plain = tiny.train(tmp_path / "plain", hybrid, rows, BF16)
    kernels.claim(monkeypatch, *(set(Kernel) - {Kernel.MIXED_MATMUL}))
    events = []
    tiny.assert_identical(tiny.train(tmp_path / "claiming", hybrid, rows, BF16, events=events), plain)
    summary = json.loads((tmp_path / "claiming" / "run" / "summary.json").read_text())
    assert summary["plan"]["replaced_kernels"] == ["convolution", "delta_rule", "experts", "flash_attention"]
    assert sum("it does not run" in text for text in warnings_in(events)) == 4


def prelude(kernel, planting=""):
    imports = "import pytest; from tests.support import kernels; patch = pytest.MonkeyPatch()"
    return f"{imports}\nkernels.claim(patch, kernels.Kernel.{kernel.name})\n{planting}"


@pytest.mark.slow
def test_the_next_command_gets_past_a_kernel_that_crashed_the_gpu(tmp_path, hybrid):
    recipe = tiny.write_recipe(tmp_path, hybrid, tiny.random_rows(4), BF16)
    crashing = prelude(Kernel.DELTA_RULE, "kernels.crash(patch)")
    first = tiny.megatrain("train", recipe, prelude=crashing)
    said = " ".join(first.stderr.split())
    assert first.returncode == 1 and "Traceback" not in said
    assert "the gated delta rule crashed the GPU" in said and "Run the command again" in said
    second = tiny.megatrain("train", recipe, prelude=crashing)
    assert second.returncode == 0, second.stderr
    assert "crashed in an earlier run" in " ".join((second.stdout + second.stderr).split())
    profile = tiny.megatrain("profile", recipe, "--json", prelude=crashing)
    assert json.loads(profile.stdout)["plan"]["replaced_kernels"] == ["delta_rule"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "remembered"), [("SIGABRT", True), ("SIGKILL", False)])
def test_a_kernel_is_blamed_for_an_abort_but_not_for_a_kill(tmp_path, hybrid, monkeypatch, name, remembered):
    recipe = tiny.write_recipe(tmp_path, hybrid, tiny.random_rows(4), BF16)
    ended = tiny.megatrain("train", recipe, prelude=prelude(Kernel.DELTA_RULE, f"kernels.die(patch, {name!r})"))
    assert ended.returncode == -signal.Signals[name]
    assert list((tmp_path / "cache" / "kernels").glob("*.crashed"))
    kernels.plant(monkeypatch, lambda rule, *arguments: rule(*arguments))
    replaced, events = check_on_the_cpu(HYBRID, Kernel.DELTA_RULE)
    assert bool(replaced) == remembered == any("crashed in an earlier run" in text for text in warnings_in(events))


@pytest.mark.slow
def test_generate_checks_the_experts(hybrid, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"input_ids": [5, 6, 7]}\n')
    settings = "resources.device=cpu", "train.precision=bf16"
    arguments = "generate", hybrid, "--prompts", tmp_path / "prompts.jsonl", "--max-new-tokens", 2, "--json", *settings
    result = tiny.megatrain(*arguments, prelude=prelude(Kernel.EXPERTS))
    assert result.returncode == 0, result.stderr
    assert "the experts' matmuls failed its check" in " ".join(result.stderr.split())


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_on_a_gpu_only_a_faulty_kernel_is_replaced(monkeypatch):
    """A hybrid mixture with Qwen3.5-35B-A3B's widths, and then sinks and a soft-cap."""
    device = open_device("cuda")[0]
    if not device.native_bf16:
        pytest.skip("needs bf16")
    hybrid = families.config_of(HYBRID)
    hybrid.update({"hidden_size": 2048, "moe_intermediate_size": 512, "num_attention_heads": 16, "head_dim": 256})
    hybrid.update({"linear_num_key_heads": 16, "linear_num_value_heads": 32, "num_experts_per_tok": 8})
    hybrid.update({"linear_key_head_dim": 128, "linear_value_head_dim": 128})
    hybrid.rope_parameters["mrope_section"] = [22, 21, 21]
    others = [families.config_of(family) for family in ("gpt_oss", "gemma2")]
    for config in others:
        config.update({"head_dim": 64, "layer_types": [families.SLIDING] * config.num_hidden_layers})
    models = [streamed(config, device.torch) for config in (hybrid, *others)]
    use = replace(USE, compiled=True, most_tokens=8192, expert_groups=True, samples=True, compact_state=True)
    random_state = device.generator.get_state()
    allocated = torch.cuda.memory_allocated()
    events = []
    tried = set()
    try_ = check._Check._try
    monkeypatch.setattr(check._Check, "_try", lambda *given: tried.add(given[1]) or try_(*given))
    for model in models:
        check_kernels(model, use, device, 4 * 2**30, Ranks(), events.append)
    assert not warnings_in(events) and not device.features.replaced
    unused = {Kernel.CHANNEL_DELTA_RULE, Kernel.DECAYED_ATTENTION, Kernel.SELECTIVE_SCAN, Kernel.FP8_MATMUL}
    assert tried == set(Kernel) - unused
    assert torch.equal(device.generator.get_state(), random_state)
    assert torch.cuda.max_memory_allocated() < allocated + 2**20  # fla keeps its last few lists of documents

    kernels.plant(monkeypatch, kernels.wrong_gradient, fla_kernels.delta_rule)
    check_kernels(models[0], use, device, 4 * 2**30, Ranks(), events.append)
    assert device.features.replaced == {Kernel.DELTA_RULE}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("mamba2", {"mamba_num_heads": 64, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128}),
        ("channel-decay", {"linear_num_heads": 32, "linear_head_dim": 128}),
        ("mamba-alone", {"hidden_size": 1024, "state_size": 16}),
    ],
    ids=["Nemotron-H", "Kimi Linear", "Mamba"],
)
def test_on_a_gpu_the_other_recurrences_pass_at_real_sizes(kind, sizes):
    device = open_device("cuda")[0]
    if not device.native_bf16:
        pytest.skip("needs bf16")
    model = streamed(recurrent_models.config_of(kind, **sizes), device.torch)
    events = []
    check_kernels(model, replace(USE, whole_rows=False, samples=True), device, 4 * 2**30, Ranks(), events.append)
    assert not warnings_in(events) and not device.features.replaced


@pytest.mark.gpu
def test_on_a_gpu_gpt_oss_s_stacks_pass_as_they_are_decoded():
    device = open_device("cuda")[0]
    if not device.native_bf16:
        pytest.skip("needs bf16")
    config = families.config_of("gpt_oss")
    config.update({"hidden_size": 2880, "intermediate_size": 2880, "head_dim": 64})
    model = streamed(config, device.torch, (Lora(32, 32.0),))
    events = []
    for decoding in (False, True):
        check_kernels(model, replace(USE, decoding=decoding, quantized=True), device, 4 * 2**30, Ranks(), events.append)
    assert not warnings_in(events) and not device.features.replaced
