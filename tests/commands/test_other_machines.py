"""`profile --gpu`, `--disk` and `--disk-rate`."""

import json
from dataclasses import astuple, replace

import pytest
from typer.testing import CliRunner

from megatrain_cli.cli.app import app
from megatrain_cli.commands import profile as sizing
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.models.source import hub
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cards import CARDS, DEFAULT_CARD, find_card
from megatrain_cli.plan.projection import read_projection
from megatrain_cli.plan.report import forecast
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup import planning
from scripts.benchmarks import train
from tests.commands.test_profile import quick_probes, without_a_gpu  # noqa: F401
from tests.plan.test_plan import GIB
from tests.support.tiny import random_rows, save_model, write_recipe

PROBES = ("measure_rates", "host_copy_gb_per_s", "open_link_probe", "check_for_training", "with_layers_measured")
DISK_PROBES = ("disk_gb_per_s", "state_disk_rates", "source_gb_per_s")
SAVING = ("output.export=true", "output.checkpoint_every=1")


def forbid(monkeypatch, names):
    for name in names:
        monkeypatch.setattr(sizing, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    """Eight layers of Qwen3-8B's shape, on a machine that has a full disk and allows no probe."""
    forbid(monkeypatch, PROBES + DISK_PROBES)
    monkeypatch.setattr(planning, "free_bytes", lambda _: 0)
    monkeypatch.setattr(forecast, "tokens_that_hide_streaming", lambda *_: None)  # which makes many more plans
    return train.write_recipe(tmp_path, replace(train.SHAPES["qwen3-8b"], num_hidden_layers=8), 16384, steps=2)


def outlook_of(recipe, *overrides, gpus=1, **flags):
    projection = read_projection(gpus, 1, None, None, **flags)
    return sizing.profile_recipe(load_recipe(str(recipe), overrides), None, lambda _: None, projection)[1]


def run(*arguments):
    return CliRunner().invoke(app, ["profile", *map(str, arguments)])


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4090", "RTX 4090"),
        ("rtx-3080", "RTX 3080"),
        ("NVIDIA GeForce RTX 5090", "RTX 5090"),
        ("h200", "H200"),
        ("gh200", "GH200"),
        ("dgx_spark", "DGX Spark"),
    ],
)
def test_a_card_is_found_as_people_write_it(typed, name):
    assert find_card(typed).name == name


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpu": "3080 Ti"}, "one of RTX 3080, .*DGX Spark, not `3080 Ti`"),
        ({"gpu": ""}, "must be one of"),
        ({"gpu": "2"}, "use --gpus"),
        ({"gpu": "spark"}, "Use --machines"),
        ({"disk": "500"}, "--disk must be a size"),
        ({"disk": "0GB"}, "--disk must be a size"),
        ({"disk_rate": "3Gb/s"}, "--disk-rate must be a rate"),
    ],
)
def test_bad_flags(flags, message):
    with pytest.raises(InputError, match=message):
        read_projection(2, 1, None, None, **flags)


@pytest.mark.parametrize("element_bytes", [2, 4])
def test_the_h200_s_peaks_give_its_measured_rates_and_no_card_passes_its_peaks(element_bytes):
    link, *rates = astuple(DEFAULT_CARD.rates(element_bytes))[:6]
    measured_link, *measured = astuple(default_gpu.RATES[element_bytes])[:6]
    assert [*link, *rates] == pytest.approx([*measured_link, *measured], rel=0.02)
    for card in CARDS:
        projected = card.rates(element_bytes)
        assert 0 < projected.matmul_tflops < card.peak_bf16_tflops
        assert 0 < projected.link.duplex_gb_per_s <= projected.link.h2d_gb_per_s < card.link.peak_gb_per_s
        assert 0 <= projected.optimizer_gparams_per_second_link_busy <= projected.optimizer_gparams_per_second


@pytest.mark.slow
def test_a_named_card_sets_the_memory_and_the_speed(recipe, monkeypatch):
    opened = []
    open_device = sizing.open_device
    monkeypatch.setattr(sizing, "open_device", lambda name: opened.append(name) or open_device(name))
    settings = (*SAVING, "resources.device=cuda", "resources.device_memory=24GB", "resources.host_memory=1TB")
    small, large, spark = (outlook_of(recipe, *settings, gpu=name) for name in ("3080", "H100", "spark"))
    assert opened == ["cpu"] * 3 and not (small.shortages or large.shortages or spark.shortages)
    assert 9 * GIB < small.budgets.device_bytes < 10 * GIB and large.budgets.device_bytes == 24 * 10**9
    assert 30 < small.tflops < 59.5 and small.pace.step.seconds > 5 * large.pace.step.seconds
    assert spark.budgets.host_bytes < 128 * 10**9
    assert spark.plan.host_memory["the arithmetic"] == spark.plan.device_bytes
    assert outlook_of(recipe, *settings, gpu="5090", gpus=2).pace.step.rank_wait > 0


@pytest.mark.slow
def test_the_command_says_that_it_projects(recipe):
    arguments = recipe, *SAVING, "resources.host_memory=64GB", "--gpu", "RTX 4090"
    printed = run(*arguments).stdout
    assert "Speed of an RTX 4090" in printed and "projected from the vendor's peaks" in printed
    assert "This machine" not in printed and "any\n" in printed
    found = json.loads(run(*arguments, "--disk-rate", "500MB/s", "--json").stdout)
    assert found["hardware"]["matmul_tflops"] is None and found["hardware"]["disk_write_gb_per_s"] is None
    assumed = found["plan"]["assumed"]
    assert (assumed["device"], assumed["disk_write_gb_per_s"]) == ("RTX 4090", 0.5) and found["plan"]["fits"]
    assert set(assumed) < set(found["hardware"]) and "vendor's peaks" in found["plan"]["timed_on"]
    error = run(*arguments, "--disk", "20GB").exception
    assert isinstance(error, DoesNotFitError) and "The disk given with --disk has room for 18.6 GiB" in str(error)


@pytest.mark.slow
def test_one_disk_holds_the_state_and_the_run_s_files(recipe, tmp_path):
    settings = ("output.export=true", "resources.host_memory=24GiB", f"resources.disk_dir={tmp_path / 'state'}")
    slow, fast = (outlook_of(recipe, *settings, gpu="3080", disk="1TB", disk_rate=rate) for rate in ("1GB/s", "7GB/s"))
    assert not slow.shortages and slow.plan.disk_bytes and astuple(slow.rates.disk) == (1, 1)
    assert slow.pace.step.disk_wait > 3 * fast.pace.step.disk_wait
    assert outlook_of(recipe, *settings, gpu="3080", disk=f"{slow.disk.byte_count + GIB}B").shortages


@pytest.mark.slow
def test_another_machine_must_download_what_this_one_has(tmp_path, monkeypatch):
    forbid(monkeypatch, PROBES + DISK_PROBES)
    model = save_model(tmp_path / "model")
    monkeypatch.setattr(hub, "download", lambda *_, **__: model)
    outlook = outlook_of(write_recipe(tmp_path, "someone/model", random_rows(4)), "lora.rank=2", gpu="A100")
    assert outlook.disk.by_purpose["download"] == pytest.approx((model / "model.safetensors").stat().st_size, rel=0.05)


@pytest.mark.slow
@without_a_gpu
def test_without_a_name_an_h200_stands_in_beside_this_machine_s_disk(recipe):
    settings = (*SAVING, "resources.device_memory=200GB", "resources.host_memory=64GB")
    outlook = outlook_of(recipe, *settings)
    assert outlook.fields()["timed_on"] == "an H200 on PCIe 5 with 16 Xeon cores"
    assert outlook.budgets.device_bytes == 200 * 10**9 and not outlook.disk.fits
    assert not outlook_of(recipe, *settings, disk="1TB").shortages


@pytest.mark.slow
@pytest.mark.usefixtures("quick_probes")
def test_a_disk_alone_leaves_the_rest_to_be_measured(tmp_path, monkeypatch):
    forbid(monkeypatch, DISK_PROBES)
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model"), random_rows(4))
    outlook = outlook_of(recipe, "resources.device=cpu", disk="1KB")
    assert outlook.fields()["timed_on"] == "this machine" and not outlook.budgets.on_gpu and not outlook.disk.fits
