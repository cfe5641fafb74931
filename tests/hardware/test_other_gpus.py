"""GPUs, drivers and builds of torch that the tests never run on, each through a stand-in."""

import os
import warnings
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch
from torch._dynamo.exc import TorchDynamoException

from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import Notice, TrainingStarted
from megatrain_cli.hardware import device as devices
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device, GpuMemory, open_device
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.ops import documents
from megatrain_cli.models.ops.attention import flex as edited_scores
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.recipe.schema import ResourceSettings
from megatrain_cli.setup import planning
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.system import host
from tests.models import test_attention
from tests.plan.test_plan import GIB, H200, job_of, layout_of
from tests.support.tiny import assert_identical, random_rows, save_model, train

MIB = 2**20
TOO_OLD = "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update"


@pytest.fixture
def machine(monkeypatch):
    """Plants a build of torch and a driver. `kernel` stands for the first thing that runs on the GPU."""
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "ALLOC_CONF" not in name})
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)

    def plant(*, build=None, hip=None, cards=1, capability=(8, 9), driver=13000, complaint=None, kernel=None):
        def is_available():
            if complaint:
                warnings.warn(complaint, stacklevel=1)
            return kernel is not None

        answers = {
            "nvmlInit": None,
            "nvmlDeviceGetCount": cards,
            "nvmlDeviceGetHandleByIndex": 0,
            "nvmlDeviceGetHandleByUUID": 0,
            "nvmlDeviceGetName": "Stand-in GPU",
            "nvmlDeviceGetCudaComputeCapability": capability,
            "nvmlSystemGetCudaDriverVersion": driver,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="0"))
        monkeypatch.setattr(devices, "CudaDevice", lambda _: SimpleNamespace(try_a_kernel=kernel, is_gpu=True))

    return plant


def no_kernels():
    raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nmore")


UNUSABLE = {
    "a CPU build": ({}, "Stand-in GPU: this build of PyTorch has no CUDA. Install PyTorch's cu130 build"),
    "an old driver": ({"build": "13.0", "driver": 12040, "complaint": TOO_OLD}, "too old.*Install PyTorch's cu126"),
    "an ancient driver": ({"build": "12.6", "driver": 11080, "complaint": TOO_OLD}, "cu126.*driver 525 or later"),
    "an old card": ({"build": "13.0", "capability": (6, 1), "kernel": no_kernels}, "no kernel image.*cu126"),
    "a new card": ({"build": "12.6", "capability": (12, 0), "kernel": no_kernels}, "no kernel image.*cu130"),
    "ROCm": ({"hip": "7.0", "cards": 0, "kernel": lambda: None}, "does not support AMD GPUs"),
}


@pytest.mark.parametrize("name", UNUSABLE)
def test_a_gpu_that_cannot_be_used_is_refused_with_the_build_to_install(machine, name):
    facts, message = UNUSABLE[name]
    machine(**facts)
    for requested in ("auto", "cuda"):
        with pytest.raises(InputError, match=f"{message}.*resources.device=cpu"):
            open_device(requested)
    assert not open_device("cpu")[0].is_gpu
    assert not open_device("cuda", or_cpu=True)[0].is_gpu  # as `profile` does to size another machine


def test_a_driver_that_was_updated_while_it_ran_is_refused(machine, monkeypatch):
    def mismatch():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    machine()
    monkeypatch.setattr(pynvml, "nvmlInit", mismatch)
    with pytest.raises(InputError, match=r"not the one that is installed.*Restart the machine"):
        open_device("auto")


@pytest.mark.parametrize("hidden", [False, True])
def test_the_cpu_stands_in_where_no_gpu_is_there_or_all_are_hidden(machine, hidden):
    machine(build="13.0", cards=int(hidden))
    if hidden:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    device, reason = open_device("auto")
    assert (device.is_gpu, reason) == (False, "no GPU is visible")


@pytest.mark.parametrize("has_virtual_memory", [False, True])
def test_segments_expand_only_where_the_driver_can(machine, monkeypatch, has_virtual_memory):
    def allocate():
        if setting() == "expandable_segments:True" and not has_virtual_memory:
            raise RuntimeError("CUDA driver error: operation not supported")

    def setting():
        return changes[-1] if changes else os.environ["PYTORCH_CUDA_ALLOC_CONF"]

    changes = []
    machine(build="13.0", kernel=allocate)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", changes.append)
    assert open_device("auto")[0].is_gpu
    assert setting() == f"expandable_segments:{has_virtual_memory}"


@pytest.mark.gpu
def test_a_real_gpu_opens_and_is_described():
    from megatrain_cli.hardware.device import cannot_use

    gpu, _ = open_device("cuda")
    assert gpu.memory.is_unified == bool(torch.cuda.get_device_properties(0).is_integrated)
    assert gpu.name in str(cannot_use("planted", 0))
    try:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        gpu.try_a_kernel()
    finally:
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


@pytest.fixture
def spark(monkeypatch):
    """The budgets of a machine with 120 GiB of unified memory, of which the page cache holds 20."""

    def no_nvml():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlInit", no_nvml)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="0", is_integrated=1))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (99 * GIB, 120 * GIB))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=119 * GIB))
    monkeypatch.setattr(host.cgroups, "memory_possible", lambda *_: host.cgroups.UNLIMITED)
    monkeypatch.setattr(host, "bytes_in_use", lambda: GIB)
    monkeypatch.setattr(host, "bytes_held", lambda: GIB)
    gpu = SimpleNamespace(name="GB10", is_gpu=True, memory=GpuMemory(0))
    return planning.budgets_of(ResourceSettings(), gpu, lambda _: None, Ranks())


def test_unified_memory_is_one_pool(spark):
    assert not make_plan(job_of("qwen2.5-14b", 8192, clipping=False), spark).fits
    plan = make_plan(job_of("qwen3-4b"), spark, H200)
    beside_the_gpu = plan.host_bytes - plan.host_memory["the arithmetic"]
    assert plan.fits and plan.device_bytes + beside_the_gpu < 0.975 * 120 * GIB
    assert plan.placement.kept_layers > 0  # what is spare is still put to use


def test_unified_memory_is_one_pool_for_generating(spark):
    decoder = Decoder(layout_of("qwen2.5-14b"), 4, DecodeConfig("sdpa", True, True), 64, 4096)
    assert len(plan_generation(decoder, [100], spark).resident) == len(decoder.layout.units)
    small = replace(spark, device_bytes=40 * GIB, device_bytes_in_use=0, host_bytes=40 * GIB)  # for 55 GiB of weights
    with pytest.raises(DoesNotFitError, match="RAM"):
        plan_generation(decoder, [100], small)


@pytest.fixture
def pinnable(monkeypatch):
    """What can still be pinned, by registering and by allocating together, as on WSL2."""
    left, empty = SimpleNamespace(bytes=0), torch.empty

    def take(byte_count):
        if byte_count > left.bytes:
            return "out of memory"
        left.bytes -= byte_count
        return None

    def allocate(*size, **options):
        if options.pop("pin_memory", None) is not None and take(*size):
            raise torch.AcceleratorError("CUDA error: out of memory")
        return empty(*size, **options)

    monkeypatch.setattr(Device, "pin", lambda _, tensor: take(tensor.nbytes))
    monkeypatch.setattr(torch, "empty", allocate)
    return left


def test_copies_go_on_when_pinned_memory_has_run_out(pinnable):
    pinnable.bytes = 70 * MIB
    device = Device()
    memory = HostMemory(device, lambda _: None)
    for _ in range(18):
        memory.zeros(4 * MIB, torch.uint8, pin_from=0)
    on_host = memory.zeros(10 * MIB, torch.int32, pin_from=0)
    assert not memory.is_pinned(on_host)
    copy_engine, values, returned = (
        CopyEngine(device, memory),
        torch.arange(len(on_host), dtype=torch.int32),
        torch.zeros_like(on_host),
    )
    copy_engine.upload(
        returned, on_host, [copy_engine.download(on_host, values, device.compute.record_event())]
    ).result()
    copy_engine.close()
    assert torch.equal(returned, values)


def test_a_system_that_pins_nothing_is_refused_by_name(pinnable):
    with pytest.raises(DoesNotFitError, match="refuses to pin"):
        HostMemory(Device(), lambda _: None).zeros(100, torch.uint8, pin_from=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("head_size", [128, 192, 256])
@pytest.mark.parametrize("capability", [(8, 0), (8, 6), (8, 9), (9, 0), (12, 0)])
def test_flex_attention_s_blocks_fit_an_rtx_card(monkeypatch, capability, head_size, dtype):
    def flex_attention(query, *_, kernel_options, **__):
        options.update(kernel_options)
        return query, None

    options = {}
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(edited_scores, "flex_attention", flex_attention)
    small = edited_scores.needs_small_blocks(torch.device("cuda"))
    part = torch.zeros(4, 2, head_size, dtype=dtype)
    edited_scores.flex(part, part, part, torch.zeros(4, dtype=torch.int32), None, 1.0, 2.0, None, small)
    if capability in ((8, 0), (9, 0)):
        assert options == {"BACKEND": "TRITON"}
        return
    row_bytes, stages = (128 if head_size == 128 else 256) * dtype.itemsize, options["num_stages"]
    # The backward holds a block of two operands, and each stage a block of two more, which it also transposes.
    assert (2 * options["BLOCK_N1"] + 4 * stages * options["BLOCK_M1"]) * row_bytes <= 99 * 1024
    assert (2 * options["BLOCK_M2"] + 4 * stages * options["BLOCK_N2"]) * row_bytes <= 99 * 1024
    assert (options["BLOCK_M"] + 2 * stages * options["BLOCK_N"]) * row_bytes <= 99 * 1024


@pytest.mark.gpu_tier
@pytest.mark.gpu
def test_flex_attention_s_small_blocks_are_right_at_head_size_256(monkeypatch):
    monkeypatch.setattr(documents, "needs_small_blocks", lambda _: True)
    test_attention.test_outputs_and_gradients("cuda", "gemma2")


def test_a_failure_to_compile_gets_a_plan_for_eager_layers(tmp_path, monkeypatch):
    def compile_only_the_probe(function, options):
        def fail(*_):
            raise TorchDynamoException("out of resource: shared memory")

        return function if function.__name__ == "_probe" else fail

    def job_that_grows(setup, compiled, on_gpu):
        """Stands for eager layers that need more than the compiled plan's placement leaves."""
        jobs.append(compiled)
        job = real_job(setup, compiled, on_gpu)
        outgrown = not compiled and setup.recipe.resources.compile is not False
        return replace(job, passed_through_bytes=2**50) if outgrown else job

    model, rows, events, jobs, real_job = save_model(tmp_path / "model"), random_rows(8), [], [], planning.job_of
    eager = train(tmp_path / "eager", model, rows)
    monkeypatch.setattr(torch, "compile", compile_only_the_probe)
    monkeypatch.setattr(Setup, "compile", property(lambda setup: setup.recipe.resources.compile))
    monkeypatch.setattr(planning, "job_of", job_that_grows)
    outcome = train(tmp_path / "auto", model, rows, {"resources.compile": "auto"}, events=events)
    plans = [event for event in events if isinstance(event, Notice) and event.text.startswith("Plan:")]
    assert len(plans) == 2 and (jobs[0], jobs[-1]) == (True, False)
    assert sum(isinstance(event, TrainingStarted) for event in events) == 1
    assert_identical(outcome, eager)
