"""What fp32 arithmetic has learnt is kept by the export, by `convert` and by `generate`."""

import json

import pytest
import torch

from megatrain_cli.commands import generate as generating
from megatrain_cli.hardware.device import Device
from megatrain_cli.plan.disk_space import DiskJob, disk_settings_that_fit
from megatrain_cli.recipe.schema import OutputSettings
from megatrain_cli.setup import fixed_model, planning
from tests.support.converting import assert_same_bits, convert
from tests.support.generating import generate
from tests.support.oracle import train_plainly
from tests.support.paths import FIXTURES
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    edit_tensors,
    in_steps,
    random_rows,
    save_model,
    tensors_in,
    train,
)

ROWS = random_rows(8)
DEFAULTS = {"output.dtype": "auto", "output.checkpoint_every": "auto"}
LAST = "checkpoints/step-000002"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A bf16 model in `source`, and its runs in `fp32/run` and `bf16/run`."""
    folder = tmp_path_factory.mktemp("runs")
    source = save_model(folder / "source", dtype=torch.bfloat16, num_hidden_layers=1)
    for precision in ("fp32", "bf16"):
        train(folder / precision, source, ROWS, DEFAULTS | {"train.precision": precision})
    return folder


def read_json(path):
    return json.loads(path.read_text())


def dtypes_of(model):
    """Those of the tensors, and the one that the config names."""
    return {str(tensor.dtype) for tensor in tensors_in(model).values()}, read_json(model / "config.json")["dtype"]


FP32 = ({"torch.float32"}, "float32")
BF16 = ({"torch.bfloat16"}, "bfloat16")


def test_the_export_of_an_fp32_run_has_all_that_was_trained(runs, tmp_path):
    outcome = train(tmp_path, runs / "source", ROWS, DEFAULTS)
    assert_matches(outcome, train_plainly(runs / "source", in_steps(ROWS, 4), **OPTIMIZER))


@pytest.mark.parametrize(("precision", "dtypes", "setting"), [("fp32", FP32, "fp32"), ("bf16", BF16, "auto")])
def test_the_files_the_summary_and_the_plan_agree(runs, tmp_path, precision, dtypes, setting):
    run = runs / precision / "run"
    summary = read_json(run / "summary.json")
    assert (dtypes_of(run / "model"), summary["dtype"]) == (dtypes, setting)
    written = sum(path.stat().st_size for path in (run / "model").iterdir())
    assert summary["plan"]["disk_bytes_by_purpose"]["export"] == pytest.approx(written, rel=0.06)
    converted = convert(run, tmp_path / "converted")
    assert_same_bits(tensors_in(converted), tensors_in(run / "model"))
    assert dtypes_of(converted) == dtypes


@pytest.mark.slow
def test_a_bf16_run_that_trains_only_fp32_tensors_converts_with_the_config_of_its_export(tmp_path):
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=1)
    edit_tensors(model, lambda found: found.update({name: found[name].float() for name in found if "norm" in name}))
    frozen = ["*proj.weight", "*embed_tokens*", "lm_head*"]
    train(tmp_path, model, ROWS[:4], DEFAULTS | {"train.precision": "bf16", "model.freeze": frozen})
    for result in (tmp_path / "run/model", convert(tmp_path / "run", tmp_path / "converted")):
        assert dtypes_of(result) == ({"torch.bfloat16", "torch.float32"}, "bfloat16")


def test_an_earlier_fp32_checkpoint_converts_to_fp32_by_way_of_a_store_too(tmp_path):
    run = FIXTURES / "version-1" / "run"
    exact = tensors_in(convert(run, tmp_path / "exact", dtype="fp32"))
    for source in (run, convert(run, tmp_path / "store", "store")):
        result = convert(source, tmp_path / f"from-{source.name}")
        assert dtypes_of(result) == FP32
        assert all(torch.equal(tensors_in(result)[name], tensor) for name, tensor in exact.items())
    assert dtypes_of(convert(run, tmp_path / "rounded", dtype="bf16"))[1] == "bfloat16"


def test_an_fp32_checkpoint_as_the_source_of_a_bf16_run_is_not_rounded(runs, tmp_path, monkeypatch):
    planned = []
    plan_disk = planning.plan_disk
    monkeypatch.setattr(planning, "plan_disk", lambda job: planned.append(job.export_bytes) or plan_disk(job))
    train(tmp_path, runs / "fp32/run" / LAST, ROWS, DEFAULTS | {"train.precision": "bf16", "optimizer.lr": 0})
    for result in (tmp_path / "run/model", convert(tmp_path / "run", tmp_path / "converted")):
        assert_same_bits(tensors_in(result), tensors_in(runs / "fp32/run/model"))
        assert dtypes_of(result) == FP32
    by_config, by_files = planned  # `profile` makes only the first
    assert by_config == by_files


@pytest.mark.parametrize(
    ("model", "native_bf16", "dtype", "weights"),
    [
        ("fp32/run", True, torch.float32, "fp32/run/model"),
        ("fp32/run/model", True, torch.float32, "fp32/run/model"),
        ("bf16/run", False, torch.float32, "bf16/run/model"),
        ("source", True, torch.bfloat16, "source"),
    ],
)
def test_generate_answers_as_the_export_does(runs, monkeypatch, model, native_bf16, dtype, weights):
    make_device = Device.__init__
    open_generator = generating.open_generator
    fill = fixed_model.fill_from_files
    seen = {}

    def making(device):
        make_device(device)
        device.native_bf16 = native_bf16

    def opening(streamed_model, plan, dtype, *others):
        seen["dtype"] = dtype
        return open_generator(streamed_model, plan, dtype, *others)

    def filling(store, source, report):
        seen["head"] = source.stored_values("lm_head.weight")(0, 1000).tolist()
        return fill(store, source, report)

    monkeypatch.setattr(Device, "__init__", making)
    monkeypatch.setattr(generating, "open_generator", opening)
    monkeypatch.setattr(fixed_model, "fill_from_files", filling)
    generate(runs / model, [[5, 6, 7]], "train.precision=auto", max_new_tokens=1)
    assert seen == {"dtype": dtype, "head": tensors_in(runs / weights)["lm_head.weight"].flatten()[:1000].tolist()}


@pytest.mark.parametrize(
    ("export", "every", "room", "advice"),
    [
        (True, "auto", 5, []),
        (True, None, 5, []),
        (False, "auto", 5, []),
        (False, "auto", 50, ["output.checkpoint_every=null output.export=true"]),
        (True, "auto", 50, ["output.checkpoint_every=null"]),
    ],
)
def test_no_advice_leaves_a_run_with_nothing_saved(tmp_path, export, every, room, advice):
    settings = OutputSettings(dir=tmp_path, export=export, checkpoint_every=every)
    assert disk_settings_that_fit(DiskJob(settings, range(1, 101), 100, 10, 0, 0, 0, room)) == advice
