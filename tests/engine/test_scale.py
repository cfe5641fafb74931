"""Very large units and stores, depth, and the plans for the largest runs."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.native import MANIFEST, open_checkpoint, seal, write_arrays, write_manifest
from megatrain_cli.checkpoint.tensors import Array, Tensor
from megatrain_cli.core.rates import DiskRates
from megatrain_cli.core.vocabulary_shards import shard_vocabulary
from megatrain_cli.engine.slots import Slot
from megatrain_cli.hardware import copy_engine, direct_io
from megatrain_cli.hardware.device import CudaDevice, Device
from megatrain_cli.hardware.memory import host
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.weight_map.matching import module_names
from megatrain_cli.optim import apply_rule
from megatrain_cli.plan.cost.memory import RUNTIME
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report.forecast import memory_shortage
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import HostState, ShardedState
from megatrain_cli.state.values import as_array
from megatrain_cli.train.run import run_training
from scripts.benchmarks import train as benchmark
from tests.plan.test_plan import GIB, H200, budgets, job_of, layout_of
from tests.support import families
from tests.support.tiny import assert_identical, force_placement, random_rows, read_metrics, save_model, train

ROWS = random_rows(8)


@pytest.mark.parametrize("fails_after", [None, 9])
def test_no_copy_crosses_from_one_registration_to_the_next(tmp_path, monkeypatch, device, fails_after):
    model = save_model(tmp_path / "model")
    settings = {"resources.device": device, "train.precision": "bf16", "model.attention": "eager"}
    expected = train(tmp_path / "plain", model, ROWS, settings, saved_on_host=4)
    kind, pinned, calls, direct = Device if device == "cpu" else CudaDevice, {}, [], []
    pin, unpin, copy = kind.pin, kind.unpin, copy_engine._Lane.copy

    def pinning(self, tensor):
        calls.append(tensor.nbytes)
        if fails_after is not None and len(calls) > fails_after:
            return "out of luck"
        pinned[tensor.data_ptr()] = tensor
        return pin(self, tensor)

    def copying(lane, target, source, transfer):
        part = source if lane._direction == "upload" else target
        for start, piece in pinned.items():
            if start <= part.data_ptr() < start + piece.nbytes:
                direct.append(part.data_ptr() + part.nbytes <= start + piece.nbytes)
        copy(lane, target, source, transfer)

    monkeypatch.setattr(host, "_PINNED_PIECE_BYTES", 4096)
    monkeypatch.setattr(kind, "pin", pinning)
    monkeypatch.setattr(kind, "unpin", lambda self, tensor: unpin(self, pinned.pop(tensor.data_ptr())))
    monkeypatch.setattr(copy_engine._Lane, "copy", copying)
    assert_identical(train(tmp_path / "pieces", model, ROWS, settings, saved_on_host=4), expected)
    assert max(calls) == 4096 and direct and all(direct) and not pinned


@pytest.mark.slow
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_unit_past_32_bits_in_a_file_past_a_terabyte(tmp_path, monkeypatch, in_parts):
    """The file is sparse, so only what is written takes room."""
    monkeypatch.setattr(direct_io, "_fallocate", lambda file, mode, start, size: os.ftruncate(file, start + size))
    config = families.config_of("llama")
    config.vocab_size = 2**32 // config.hidden_size + 1000
    streamed_model, disk = StreamedModel(config, torch.device("cpu")), DiskMemory(tmp_path)
    disk.zeros(2**40, torch.uint8)
    unit = streamed_model.layout.embedding
    state = last = HostState(unit, torch.bfloat16, disk)
    if in_parts:
        shards = shard_vocabulary(streamed_model.layout, unit, 2**28)
        state = ShardedState(unit, shards, {part: HostState(part, torch.bfloat16, disk) for part in shards.units})
        last = state.states[shards.units[-1]]
    weights, gradient = torch.randn(256), torch.randn(256).bfloat16()
    state.write(unit.size - 256, weights.numpy())
    apply_rule.on_host(
        last, last.unit.size - 256, as_array(gradient), apply_rule.hyperparameters(OptimizerSettings(), 1, 0.1, 1)
    )
    contents = ExportIndex.of_new_model(
        streamed_model.layout, *module_names(streamed_model.model, streamed_model.layout), "F32"
    )
    (tensor,) = contents.saved_tensors(state, lambda: None)
    span = unit.size - 256, unit.size
    np.testing.assert_allclose(tensor.array.read_floats(*span), weights - 0.1 * gradient.float().sign(), atol=1e-5)
    np.testing.assert_allclose(tensor.moments[0].read_floats(*span), 0.1 * gradient.float(), rtol=1e-6)
    assert unit.size > 2**32 and not tensor.array.read_floats(*(end % 2**32 for end in span)).any()


@pytest.mark.parametrize("training", [None, {"step": 1}], ids=["store", "checkpoint"])
def test_an_array_past_a_terabyte_in_an_archive(tmp_path, training):
    values = np.arange(5000, dtype=np.float32)
    array = Array("F32", values.shape, values.nbytes, "", lambda start, stop: values.view(np.uint8)[start:stop])
    write_manifest(tmp_path, [write_arrays(tmp_path, [Tensor("far", "F32", array)], lambda _: None)], {}, training)
    content, manifest = (tmp_path / "weights.bin").read_bytes(), json.loads((tmp_path / MANIFEST).read_text())
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek(2**41)
        file.write(content)
    manifest["arrays"][0]["offset"] += 2**41
    manifest["data_files"]["weights.bin"] += 2**41
    rest = json.dumps({key: value for key, value in manifest.items() if key != "checksum"})[1:].encode()
    (tmp_path / MANIFEST).write_bytes(seal(rest) + rest)
    np.testing.assert_array_equal(open_checkpoint(tmp_path).tensors[0].array.read_floats(0, 5000), values)
    (tmp_path / "weights.bin").unlink()


@pytest.mark.gpu
def test_a_unit_past_31_bits_trains_as_its_parts_do(tmp_path, monkeypatch):
    """It takes 40 GB of RAM and of GPU memory. The rows' tokens lie past the 2^31st value."""
    shape = replace(benchmark.SHAPES["llama-3.2-1b"], vocab_size=2**20 + 1024, num_hidden_layers=1)
    recipe = benchmark.write_recipe(tmp_path, shape, 256, steps=3, lengths=(256, 256))
    (tmp_path / "rows.jsonl").write_text(json.dumps({"input_ids": list(range(2**20, 2**20 + 1024, 4))}))
    overrides, curves = ["resources.device=cuda", "resources.compile=false", "optimizer.lr=1e-3"], []
    for placement in ({"part_size": 2**26}, {}, {"resident_embedding": True}):
        force_placement(monkeypatch, **placement)
        run_training(load_recipe(str(recipe), overrides), lambda _: None, restart=True)
        curves.append([line[name] for name in ("loss", "grad_norm") for line in read_metrics(tmp_path / "run")])
    assert curves[0][2] < curves[0][0] - 1
    assert curves[1] == pytest.approx(curves[0], rel=0.02) and curves[2] == pytest.approx(curves[0], rel=0.02)


@pytest.mark.slow
def test_the_buffers_do_not_depend_on_the_depth(tmp_path, monkeypatch):
    sizes, make = [], Slot.__init__

    def noting(slot, buffer, *rest):
        sizes[-1].append(len(buffer))
        make(slot, buffer, *rest)

    def starting(event):
        if "Plan:" in getattr(event, "text", ""):
            sizes.append([])

    monkeypatch.setattr(Slot, "__init__", noting)
    for depth in (4, 40):
        sizes.append([])
        events = type("Events", (), {"append": staticmethod(starting)})
        model = save_model(tmp_path / f"model {depth}", num_hidden_layers=depth)
        train(tmp_path / str(depth), model, ROWS, events=events, saved_on_host=depth, layers_kept_on_host=depth)
    assert sizes[1] == sizes[3] != []


def test_nor_does_the_least_that_a_gpu_must_have_but_for_page_tables():
    least = [make_plan(job_of(layout=layout_of("deep", num_hidden_layers=n)), budgets(1, 900)) for n in (28, 180)]
    shallow, deep = (plan.device_bytes - plan.device_memory[RUNTIME] for plan in least)
    assert shallow == deep


def test_a_row_of_512k_fits_where_it_can_be_cut():
    job, limits = job_of(tokens=2**19, row=2**19), budgets(96, 447)
    assert not make_plan(job, limits).fits
    placement = make_plan(replace(job, why_not_chunked=None), limits, H200).placement
    assert placement.micro_batch_tokens == 16384 and placement.keeps_attention and placement.layers_kept_on_host > 20


def test_rows_and_tables_stay_whole_where_there_is_room():
    job = job_of(row=32768, why_not_chunked=None, shards_vocabulary=True)
    roomy, tight = (make_plan(job, budgets(size, 500), H200) for size in (80, 6.5))
    assert (roomy.placement.longest_cut_row, roomy.placement.part_size) == (0, 0)
    assert tight.fits and tight.placement.longest_cut_row == 32768 and tight.placement.part_size
    assert not make_plan(replace(job, shards_vocabulary=False), budgets(6.5, 500)).fits
    whole = replace(job, why_not_chunked="of this")
    assert (
        "stay whole, since of this."
        in memory_shortage(whole, budgets(6.5, 500), make_plan(whole, budgets(6.5, 500))).text
    )


def with_disk(device_gib, host_gib, disk_gib):
    return replace(budgets(device_gib, host_gib), disk_bytes=disk_gib * GIB)


def test_what_goes_to_disk_as_ram_shrinks():
    job, rates = job_of("qwen3-4b"), replace(H200, disk=DiskRates(1.2, 2.1))
    roomy, tight, tighter = (make_plan(job, with_disk(16, size, 500), rates) for size in (64, 32, 20))
    assert roomy == make_plan(job, budgets(16, 64), H200) and not roomy.disk_bytes
    assert tight.fits and not tight.placement.weights_on_disk and 28 * GIB < tight.host_bytes < 31 * GIB
    assert tighter.fits and 0 < tighter.placement.weights_on_disk < tighter.placement.moments_on_disk
    step = step_time(job, tight.placement, rates)
    assert step.disk_traffic.written == step.disk_traffic.read == tight.disk_bytes
    assert 1 < step.seconds / step.disk_traffic.seconds(rates.disk) < 1.25


def test_a_fast_disk_is_read_twice_to_hide_its_writes():
    job, limits = job_of("qwen3-4b", 131072), with_disk(40, 24, 500)
    slow, fast = (make_plan(job, limits, replace(H200, disk=DiskRates(rate, rate))).placement for rate in (1, 20))
    assert (slow.rereads_moments, fast.rereads_moments) == (False, True)


@pytest.mark.parametrize("disk_gib", [0, 5])
def test_a_refusal_names_the_disk_that_would_do(disk_gib):
    job, limits = job_of("qwen3-4b"), replace(with_disk(16, 32, disk_gib), disk_note="it is small" * bool(disk_gib))
    shortage = memory_shortage(job, limits, make_plan(job, limits))
    assert shortage.text.endswith("on disk: it is small.") == bool(disk_gib)
    room = float(shortage.fixes[-1].partition("room for ")[2].partition(" GiB")[0])
    assert make_plan(job, with_disk(16, 32, room)).fits
