"""Frozen matrices stay as their source has them, in RAM, on the link and in checkpoints, or stay in its files."""

import json
import math
import os
import re
import shutil
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from megatrain_cli.checkpoint import native
from megatrain_cli.checkpoint.disk_io import remove
from megatrain_cli.checkpoint.frozen.drawing import draw_plane
from megatrain_cli.checkpoint.frozen.live import packed_values
from megatrain_cli.checkpoint.native import open_checkpoint, write_arrays, write_manifest
from megatrain_cli.checkpoint.source_weights import open_tensors
from megatrain_cli.commands import generate as generate_command
from megatrain_cli.commands.convert import convert_model
from megatrain_cli.commands.generate import Generation, GenerationOptions
from megatrain_cli.commands.profile import profile_recipe
from megatrain_cli.core import frozen as forms_module
from megatrain_cli.core.frozen import FrozenForms, plane_bytes
from megatrain_cli.core.quantization import Packing, Quantization
from megatrain_cli.core.shards import Shards, rest_of, runs_of, shard_of
from megatrain_cli.core.state_format import DEFAULT_FORMAT
from megatrain_cli.engine import decoding
from megatrain_cli.engine.decoding import DecodeBuffer
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.events import Notice, StepFinished
from megatrain_cli.hardware import copy_engine
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.hardware.memory import host, source_files
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.quantized.decode import decode_matrix, decode_tensor
from megatrain_cli.plan.buffer_list import STATE
from megatrain_cli.plan.projection import Projection
from megatrain_cli.recipe.load import load_generation, load_recipe
from megatrain_cli.run_files import checkpoint_path, read_json_object
from megatrain_cli.state.floats import as_floats
from megatrain_cli.state.frozen import FrozenBytes, SplicedFrozen
from megatrain_cli.state.table_rows import gather_rows
from megatrain_cli.state.unit_state import HostState, WeightsOnly
from megatrain_cli.state.values import as_array
from megatrain_cli.train.run import run_training
from tests.commands.test_profile import quick_probes  # noqa: F401
from tests.objectives import test_grpo
from tests.support import families
from tests.support.data.chat_fixtures import write_jsonl
from tests.support.generating import PROMPTS
from tests.support.graph_counts import GraphCounts, trace_only
from tests.support.quantized_models import save_quantized
from tests.support.tiny import (
    assert_identical,
    edit_tensors,
    force_placement,
    random_rows,
    read_metrics,
    save_model,
    tensors_in,
    train,
    write_recipe,
)
from tests.support.units import lay_out

ROWS = random_rows(8, vocabulary=90)
LORA = {"lora.rank": 4, "output.export": False, "resources.micro_batch_tokens": 24, "train.precision": "bf16"}
MXFP4 = Quantization("E2M1", (1, 32), "F8_E8M0")
BLOCK_FP8 = Quantization("E4M3", (16, 48))
PACKINGS = {
    "mxfp4 stack": Packing(MXFP4, (96,), 64, experts=5, transposed=True),
    "fused fp8 stack": Packing(BLOCK_FP8, (40, 40), 64, experts=5),
    "transposed fp8 stack": Packing(BLOCK_FP8, (40, 40), 64, experts=5, transposed=True),
    "fp8 table": Packing(BLOCK_FP8, (72,), 64),
    "nvfp4 table": Packing(Quantization("E2M1", (1, 16), "F8_E4M3", "divides"), (72,), 64),
    "int4 table": Packing(Quantization("INT4", (1, 32), "BF16", zero_points=True, rounding="BF16"), (72,), 64),
    "table in shards": Packing(Quantization("E4M3", (None, None)), (30, 42), 64),
}


def random_planes(packing):
    """Unlike drawn ones, their scales and zero points differ from block to block."""
    rng = np.random.default_rng(0)
    planes = []
    for index, (part, count) in enumerate(zip(packing.parts, plane_bytes(packing, 0), strict=True)):
        plane = draw_plane(packing, index, 1.0, [index], count).copy()
        if part.role != "codes":
            width = 4 if part.role == "tensor_scale" or packing.quantization.scale_dtype == "F32" else 1
            plane[max(0, width - 2) :: width] ^= rng.integers(0, 2, count // width, np.uint8)
        planes.append(plane)
    return planes


def decoded_whole(packing, planes, dtype=torch.float32):
    parts = [torch.from_numpy(plane) for plane in planes]
    return decode_tensor(
        packing, [part.view(packing.experts, -1) if packing.experts else part for part in parts], dtype
    )


def unit_of(packing):
    return lay_out("unit", [(("weight",), packing.shape)], frozen={"weight"}), FrozenForms({"weight": packing})


@pytest.mark.gpu_tier
@pytest.mark.parametrize("name", [name for name in PACKINGS if name != "table in shards"])
def test_shards_decoded_in_pieces_make_up_the_whole(monkeypatch, device, name):
    monkeypatch.setattr(forms_module, "DECODE_PIECE_SIZE", 1000)
    packing = PACKINGS[name]
    place, _ = open_device(device)
    compiler = Compiler(place, True, print) if place.is_gpu else None
    unit, forms = unit_of(packing)
    runs = runs_of(packing.shape[0], 2 if packing.experts else 32)
    shards = Shards(unit, rest_of(unit, unit.tensors), [shard_of("shard", unit.tensors, rows) for rows in runs])
    parts = {shard.unit: FrozenBytes(shard.unit, forms, 2, place) for shard in shards.shards}
    (spliced,) = SplicedFrozen(shards, forms, 2, parts).planes.values()
    planes = random_planes(packing)
    for values, plane in zip(spliced, planes, strict=True):
        values[0 : len(plane)] = plane
    place.synchronize()
    buffer = DecodeBuffer(torch.empty(unit.size, dtype=torch.bfloat16, device=place.torch), compiler)
    found = [buffer.matrices(part, part.resident, shard)[0].clone() for shard, part in parts.items()]
    assert torch.equal(torch.cat(found).cpu(), decoded_whole(packing, planes, torch.bfloat16))
    values = packed_values(packing, spliced)(77, math.prod(packing.shape) - 5)
    np.testing.assert_array_equal(values, decoded_whole(packing, planes).flatten()[77:-5])


def test_floats_in_the_arithmetic_s_dtype_are_a_view_and_others_round_as_torch_does():
    dtypes = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
    unit = lay_out("unit", [((name,), (50, 9)) for name in dtypes], frozen=dtypes)
    weights = torch.randn(50, 9, generator=torch.Generator().manual_seed(0))
    for is_base, byte_count in ((False, 8 * 512), (True, 6 * 512)):
        frozen = FrozenBytes(unit, FrozenForms({name: name for name in dtypes}, is_base), 2, Device())
        for tensor in unit.tensors:
            frozen.write(tensor.offset, weights.flatten().numpy())
        buffer = DecodeBuffer(torch.empty(2 * 512, dtype=torch.bfloat16), None)
        matrices = buffer.matrices(frozen, frozen.resident, "tag")
        assert len(frozen.resident) == byte_count
        torch.testing.assert_close(
            matrices, [weights.to(dtype).bfloat16() for dtype in dtypes.values()], rtol=0, atol=0
        )
        views = [matrix.untyped_storage().data_ptr() == frozen.resident.data_ptr() for matrix in matrices]
        assert views == [True, False, True]


@pytest.mark.parametrize("on_disk", [False, True])
def test_fp32_matrices_cross_the_link_as_if_they_trained_and_keep_every_bit(tmp_path, on_disk):
    """So did the frozen matrices of earlier releases, whose checkpoints have them in fp32."""
    shapes = [((name,), (64, 6)) for name in "ab"]
    unit = lay_out("unit", shapes, frozen="ab")
    weights = torch.randn(unit.size, generator=torch.Generator().manual_seed(0))
    weights[::2] = weights[::2].half()  # an eighth of which lie midway between two of bf16
    with closing(DiskMemory(tmp_path) if on_disk else HostMemory(Device(), print)) as memory:
        trained = HostState(lay_out("unit", shapes), torch.bfloat16, memory)
        frozen = FrozenBytes(unit, DEFAULT_FORMAT.frozen, 2, memory)
        for state in (trained, frozen):
            state.write(0, weights.numpy())
        uploaded = as_array(frozen.uploaded)[0 : len(frozen.uploaded)]
        np.testing.assert_array_equal(uploaded.view(np.int16), trained.working[0 : unit.size])
        np.testing.assert_array_equal(frozen.read(5, unit.size), weights[5:])
    assert DEFAULT_FORMAT.slot_size(unit, 2) == unit.size and DEFAULT_FORMAT.state_bytes(unit, 2) == 4 * unit.size
    assert not DEFAULT_FORMAT.frozen.decoded_size(unit, 2)


@pytest.mark.parametrize("name", ["fp8 table", "nvfp4 table", "table in shards", "F16"])
def test_the_rows_of_a_table_on_the_host_are_decoded(name):
    form = PACKINGS.get(name, name)
    unit = lay_out("unit", [(("weight",), (72, 64))], frozen={"weight"})
    planes = random_planes(form) if name in PACKINGS else [draw_plane(form, 0, 1.0, [0], 2 * 72 * 64)]
    whole = (
        decoded_whole(form, planes) if name in PACKINGS else torch.from_numpy(as_floats(planes[0], form)).view(72, 64)
    )
    ids = np.array([0, 15, 16, 29, 30, 31, 71])
    rows = np.empty((len(ids), 64), np.int16)
    with closing(HostMemory(Device(), print)) as memory:
        state = WeightsOnly(unit, torch.bfloat16, memory)
        state.frozen = FrozenBytes(unit, FrozenForms({"weight": form}), 2, memory)
        for values, plane in zip(state.frozen.planes[unit.tensors[0]], planes, strict=True):
            values[0 : len(plane)] = plane
        gather_rows(state, ids, rows, decode_matrix)
    assert torch.equal(torch.from_numpy(rows).view(torch.bfloat16), whole[ids].bfloat16())


@pytest.mark.parametrize("name", ["mxfp4 stack", "fp8 table", "nvfp4 table", "int4 table", "BF16"])
def test_drawn_planes_have_the_deviation_and_no_structure(name):
    size = 1024  # several times the pool of magnitudes
    if name in PACKINGS:
        packing = Packing(PACKINGS[name].quantization, (size,), size)
        planes = [draw_plane(packing, index, 0.02, [1], count) for index, count in enumerate(plane_bytes(packing, 0))]
        values = decoded_whole(packing, planes)
    else:
        values = torch.from_numpy(as_floats(draw_plane(name, 0, 0.02, [1], 2 * size**2), name)).view(size, size)
    assert values.std() == pytest.approx(0.02, rel=0.05)
    assert torch.equal(values.bfloat16().float(), values)  # as a checkpoint has them
    # Power iteration finds any mean or repetition. Independent values give 2 * sqrt(size) deviations.
    vector = torch.ones(size)
    for _ in range(10):
        vector = torch.nn.functional.normalize(values.T @ (values @ vector), dim=0)
    assert (values @ vector).norm() < 2.1 * size**0.5 * 0.02


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return cache(lambda key: save_quantized(key, tmp_path_factory.mktemp(key)))


@pytest.fixture
def small_pieces(monkeypatch):
    """So that a tiny unit takes several of the pool's buffers, and each of those several reads."""
    monkeypatch.setattr(host, "POOL_PIECE_BYTES", 8192)
    monkeypatch.setattr(source_files, "FILE_PIECE_BYTES", 3072)


def adapt(folder, model, settings=None, report=lambda _: None, rows=ROWS, **placement):
    """Trains with LoRA. Returns the losses and the norms, the plan, and the bytes that were uploaded."""
    recipe = load_recipe(str(write_recipe(folder, model, rows, LORA | (settings or {}))), [])
    uploaded = []
    close = copy_engine.CopyEngine.close
    with pytest.MonkeyPatch.context() as patch:
        force_placement(patch, **placement)
        patch.setattr(
            copy_engine.CopyEngine, "close", lambda self: uploaded.append(self.bytes_moved()[0]) or close(self)
        )
        run_training(recipe, report)
    figures = [(line["loss"], line["grad_norm"]) for line in read_metrics(folder / "run")]
    return figures, read_json_object(folder / "run" / "summary.json", "plan"), uploaded[-1]


def file_bytes(folder):
    return sum(tensor.nbytes for tensor in tensors_in(folder).values())


@pytest.mark.slow
@pytest.mark.gpu_tier
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(
    ("key", "parts"),
    [("mxfp4", {"experts_in_group": 3}), ("qwen3_fp8", {"experts_in_group": 5}), ("modelopt_fp8", {"part_size": 2048})],
)
def test_a_packed_base_gives_its_decoded_copy_s_steps_wherever_it_lies(tmp_path, quantized, device, key, parts):
    packed, decoded = quantized(key)
    settings = {"resources.device": device, "resources.disk_dir": str(tmp_path)}
    expected, plan_of_floats, floats_uploaded = adapt(tmp_path / "floats", decoded, settings, **parts)
    in_ram, plan, uploaded = adapt(tmp_path / "ram", packed, settings, **parts)
    spread = parts | {"frozen_in_files": 2, "weights_on_disk": 3}
    elsewhere, plan_elsewhere, _ = adapt(tmp_path / "elsewhere", packed, settings, **spread)
    assert in_ram == elsewhere
    # gpt-oss's stacks are decoded the other way round, in which a matmul may add up in another order.
    np.testing.assert_allclose(in_ram, expected, rtol=5e-3 if key == "mxfp4" else 0)
    # The decoded copy is fp32, which as a base takes two bytes. Each tiny plane is padded.
    saved = file_bytes(decoded) // 2 - file_bytes(packed)
    state, state_of_floats = (each["host_bytes_by_purpose"][STATE] for each in (plan, plan_of_floats))
    assert 0.5 * saved < state_of_floats - state <= saved + 4096
    assert floats_uploaded - uploaded > len(expected) * 0.5 * saved
    assert plan_elsewhere["host_bytes_by_purpose"][STATE] + plan_elsewhere["state_disk_bytes"] < state


@pytest.mark.slow
def test_a_visit_decodes_once_and_nothing_is_compiled_after_the_first_step(tmp_path, quantized, monkeypatch):
    trace_only(monkeypatch)
    run = Compiler.run

    def compiling_only_the_decoder(compiler, function, attempt, **options):
        return run(compiler, function, attempt) if function is decoding._decode else attempt(function)

    decodings = Counter()
    decode_into = decoding.decode_into

    def counting(target, *others):
        decodings[target.shape] += 1
        decode_into(target, *others)

    monkeypatch.setattr(Compiler, "run", compiling_only_the_decoder)
    monkeypatch.setattr(decoding, "decode_into", counting)
    graphs = GraphCounts()
    packed, _ = quantized("mxfp4")
    adapt(tmp_path, packed, {"resources.compile": True}, graphs.append, resident_layers=1)
    # Of the four visits of a step, one follows another of the same layer, and so does the next step's first.
    assert list(decodings.values()) == [5, 5]
    assert graphs == [2, 2]


@pytest.mark.slow
@pytest.mark.usefixtures("quick_probes")
def test_a_random_base_is_packed_and_sized_as_profile_says(tmp_path, quantized):
    packed, _ = quantized("mxfp4")
    config_only = shutil.copytree(packed, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    recipe = load_recipe(str(write_recipe(tmp_path / "profile", config_only, ROWS, LORA)), [])
    _, outlook = profile_recipe(recipe, None, lambda _: None, Projection())
    figures, plan, _ = adapt(tmp_path, config_only, {"model.init": "random", "output.export": True})
    _, plan_of_files, _ = adapt(tmp_path / "real", packed, {"train.max_steps": 1})
    sizes = [each["host_bytes_by_purpose"][STATE] for each in (plan, plan_of_files)]
    assert sizes == [outlook.plan.host_memory[STATE]] * 2
    assert np.isfinite(figures).all()
    experts = tensors_in(tmp_path / "run" / "model")["model.layers.0.mlp.experts.down_proj"]
    assert experts.float().std() == pytest.approx(
        json.loads((packed / "config.json").read_text())["initializer_range"], rel=0.15
    )


@pytest.mark.slow
def test_frozen_matrices_stay_packed_in_checkpoints_that_resume_and_open_alone(tmp_path, quantized):
    packed, decoded = quantized("qwen3_fp8")
    source = shutil.copytree(packed, tmp_path / "source")
    settings = {"model.freeze": ["*experts*", "*q_proj*"], "output.checkpoint_every": 1, "output.keep": 2}
    run = tmp_path / "run"
    unbroken = train(tmp_path, source, ROWS, settings, experts_in_group=5)
    plan = read_json_object(run / "summary.json", "plan")
    exported = tensors_in(run / "model")
    frozen = {name: tensor for name, tensor in tensors_in(decoded).items() if re.search("experts|q_proj", name)}
    torch.testing.assert_close({name: exported[name] for name in frozen}, frozen, rtol=0, atol=0)
    checkpoint = checkpoint_path(run, 2)
    assert {tensor.name for tensor in open_checkpoint(checkpoint).tensors if tensor.packed} == frozen.keys()
    assert read_json_object(checkpoint / "megatrain.json")["format_version"] == 2
    written = sum(path.stat().st_size for path in checkpoint.iterdir())
    assert written <= plan["disk_bytes_by_purpose"]["checkpoints"]
    convert_model(str(checkpoint), tmp_path / "converted", None, None, None, lambda _: None)
    torch.testing.assert_close(tensors_in(tmp_path / "converted"), exported, rtol=0, atol=0)

    for path in (checkpoint, run / "model", run / "summary.json", source / "model.safetensors"):
        remove(path)
    assert_identical(train(tmp_path, source, ROWS, settings, experts_in_group=5), unbroken)
    resumed = read_json_object(run / "summary.json", "plan")
    assert resumed["host_bytes_by_purpose"][STATE] == plan["host_bytes_by_purpose"][STATE]
    assert (checkpoint / "frozen.bin").samefile(checkpoint_path(run, 1) / "frozen.bin")


@pytest.mark.slow
def test_frozen_matrices_that_were_drawn_packed_resume_from_bf16(tmp_path, quantized):
    settings = {"model.init": "random", "model.freeze": ["*experts*"], "output.checkpoint_every": 1, "output.keep": 2}
    run = tmp_path / "run"
    unbroken = train(tmp_path, quantized("qwen3_fp8")[0], ROWS, settings)
    checkpoint = open_checkpoint(checkpoint_path(run, 2))
    assert {tensor.array.dtype for tensor in checkpoint.tensors if tensor.name in checkpoint.frozen} == {"BF16"}
    for path in (checkpoint.folder, run / "model", run / "summary.json"):
        remove(path)
    assert_identical(train(tmp_path, quantized("qwen3_fp8")[0], ROWS, settings), unbroken)


@pytest.mark.slow
def test_a_code_that_is_nan_is_refused_by_name(tmp_path, quantized):
    model = shutil.copytree(quantized("modelopt_fp8")[0], tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"].view(torch.uint8)[3, 5].fill_(0xFF))
    with pytest.raises(InputError, match=r"lm_head\.weight holds NaN"):
        adapt(tmp_path, model)


@pytest.mark.slow
@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("stored", ["bf16 and fused", "fp32 store"])
def test_floats_stream_from_their_files(tmp_path, monkeypatch, stored):
    model = families.save("qwen3_moe", tmp_path / "model")
    if stored == "fp32 store":
        written = write_arrays(model, open_tensors(model, lambda _: None), lambda _: None)
        write_manifest(model, [written], {}, training=None)
        (model / "model.safetensors").unlink()
        monkeypatch.delattr(native, "map_file")  # a store that shrank would then kill the run
    else:
        edit_tensors(model, lambda tensors: tensors.update({name: old.bfloat16() for name, old in tensors.items()}))
    parts = {"experts_in_group": 5, "part_size": 2048}
    expected, _, _ = adapt(tmp_path / "ram", model, **parts)
    assert adapt(tmp_path / "files", model, **parts, frozen_in_files=9)[0] == expected


@pytest.mark.slow
def test_grpo_samples_from_a_packed_base_in_its_files_and_resumes(tmp_path, quantized):
    model = test_grpo.stopping(shutil.copytree(quantized("int4_zero_points")[0], tmp_path / "model"))
    settings = test_grpo.settings_in(tmp_path) | LORA | {"objective.beta": 0.5, "train.batch_size": 2}
    settings |= {"output.checkpoint_every": 1, "output.keep": 2, "objective.max_new_tokens": 3}
    rows = (2 * test_grpo.ROWS)[:4]
    expected, _, _ = adapt(tmp_path / "ram", model, settings, rows=rows)
    in_files = {"frozen_in_files": 3, "resident_adapters": True}
    adapt(tmp_path / "files", model, settings, rows=rows, **in_files)
    for name in ("checkpoints/step-000002", "summary.json"):
        remove(tmp_path / "files" / "run" / name)
    resumed, _, _ = adapt(tmp_path / "files", model, settings, rows=rows, **in_files)
    np.testing.assert_allclose(resumed, expected, rtol=1e-3, atol=1e-6)
    assert len(expected) == 2 and expected[1][1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("harm", "message"), [("written", "has changed"), ("shrunk", "is cut short"), ("removed", "cannot be read")]
)
def test_a_file_that_changes_under_a_run_is_named(tmp_path, harm, message):
    path = save_model(tmp_path / "model", num_hidden_layers=2) / "model.safetensors"
    os.utime(path, ns=(0, 0))

    def after_the_first_step(event):
        if isinstance(event, StepFinished) and harm == "removed":
            path.unlink(missing_ok=True)
        elif isinstance(event, StepFinished):
            content = path.read_bytes()
            path.write_bytes(content[:-4] + bytes(4) if harm == "written" else content[:4096])

    with pytest.raises(RunError, match=f"stream from the model's files.*model.safetensors {message}"):
        adapt(tmp_path, path.parent, {"train.batch_size": 2}, after_the_first_step, frozen_in_files=9)


@pytest.mark.slow
@pytest.mark.gpu_tier
def test_generate_keeps_a_model_packed_on_the_device_in_ram_and_in_its_files(tmp_path, quantized, monkeypatch, device):
    packed, decoded = quantized("mxfp4")
    write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS[:3]])
    plan_generation = generate_command.plan_generation

    def spread(job, *others):
        first, second = job.layout.layers
        places = {"resident": [first], "in_files": [second, job.layout.head], "experts_in_group": 3}
        return replace(plan_generation(job, *others), **places)

    def answers(model):
        events = []
        settings = load_generation(str(model), ["train.precision=fp32", f"resources.device={device}"])
        options = GenerationOptions(tmp_path / "prompts.jsonl", True, 4, 0, 1, 0)
        with ExitStack() as cleanup:
            generation = Generation(settings, options, events.append, cleanup)
            tokens = [answer.token_ids for answer in generation.completions(lambda *_: None)]
        plan = generation._plan
        said = " ".join(event.text for event in events if isinstance(event, Notice))
        return tokens, plan.decoder.weight_bytes(plan.decoder.layout.layers), said

    monkeypatch.setattr(generate_command, "plan_generation", spread)
    expected, bytes_of_floats, _ = answers(decoded)
    tokens, byte_count, said = answers(packed)
    assert tokens == expected and byte_count < bytes_of_floats / 3
    assert "read from the model's files for each token" in said
