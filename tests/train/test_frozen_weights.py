"""Frozen weights keep every bit, take no more room than in the source, and are written once a run."""

import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from megatrain_cli.checkpoint.disk_io import bytes_under, remove
from megatrain_cli.checkpoint.frozen_file import FrozenFile, count_copies
from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.checkpoint.source_weights import open_tensors
from megatrain_cli.commands.convert import convert_model
from megatrain_cli.commands.profile import profile_recipe
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import Notice
from megatrain_cli.plan.buffer_list import STATE
from megatrain_cli.plan.projection import Projection
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.run_files import checkpoint_path, list_checkpoints, read_json_object
from tests.commands.test_profile import quick_probes  # noqa: F401
from tests.support.tiny import (
    assert_identical,
    edit_config,
    edit_tensors,
    flip_bit,
    names_in,
    random_rows,
    save_model,
    tensors_in,
    train,
    write_recipe,
)

pytestmark = pytest.mark.slow

ROWS = random_rows(16)
SETTINGS = {
    "model.freeze": ["*embed_tokens*", "*mlp*", "*layers.0.*"],
    "train.precision": "bf16",
    "output.checkpoint_every": 1,
    "output.keep": 2,
}
SHAPE = {"num_hidden_layers": 2, "intermediate_size": 512}
STORED_AS = {torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32"}


def is_frozen(name):
    return any(part in name for part in ("embed_tokens", "mlp", "layers.0."))


def frozen_in(folder):
    return {name: tensor for name, tensor in tensors_in(folder).items() if is_frozen(name)}


def assert_same_values(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_dtype=False)


def mixed_model(folder):
    """Its config says bf16, and its layers have matrices of all three dtypes."""
    model = save_model(folder, dtype=torch.bfloat16, **SHAPE)

    def widen(tensors):
        for part, dtype in (("gate_proj.weight", torch.float32), ("down_proj.weight", torch.float16)):
            tensors |= {name: (0.1 * torch.randn(old.shape)).to(dtype) for name, old in tensors.items() if part in name}

    edit_tensors(model, widen)
    return model


def frozen_files(run):
    return {(checkpoint / "frozen.bin").stat().st_ino for checkpoint in list_checkpoints(run)}


def cut_back(run, *steps):
    for path in (*(checkpoint_path(run, step) for step in steps), run / "model", run / "summary.json"):
        remove(path)


def planned(run):
    return read_json_object(run / "summary.json", "plan")


@pytest.mark.parametrize(
    ("state", "precision", "resident_layers"),
    [("full", "bf16", 0), ("full", "bf16", 2), ("full", "fp32", 0), ("compact", "bf16", 1), ("compact", "fp32", 0)],
)
def test_every_bit_reaches_a_checkpoint_that_opens_alone_and_the_export(
    tmp_path, device, state, precision, resident_layers
):
    model = mixed_model(tmp_path / "model")
    run = tmp_path / "run"
    settings = SETTINGS | {"train.precision": precision, "resources.device": device, "output.dtype": "auto"}
    train(tmp_path, model, ROWS, settings | {"optimizer.state": state}, resident_layers=resident_layers)
    source = frozen_in(model)
    assert_same_values(frozen_in(run / "model"), source)
    assert len(list_checkpoints(run)) == 2 and len(frozen_files(run)) == 1
    assert names_in(run / "checkpoints") == ["step-000003", "step-000004"] and not list(run.glob("beside*"))
    written = bytes_under(run / "checkpoints")
    assert written <= planned(run)["disk_bytes_by_purpose"]["checkpoints"] < 1.6 * written

    exported = tensors_in(run / "model")
    config = read_json_object(run / "model" / "config.json")
    shutil.copytree(checkpoint_path(run, 4), tmp_path / "copy")
    shutil.rmtree(run)
    saved = {tensor.name: tensor.array.dtype for tensor in open_checkpoint(tmp_path / "copy").tensors}
    matrices = {name: STORED_AS[tensor.dtype] for name, tensor in source.items() if tensor.ndim > 1}
    assert {name: saved[name] for name in matrices} == matrices
    convert_model(str(tmp_path / "copy"), tmp_path / "converted", None, None, None, lambda _: None)
    torch.testing.assert_close(tensors_in(tmp_path / "converted"), exported, rtol=0, atol=0)
    assert read_json_object(tmp_path / "converted" / "config.json") == config


def test_a_resume_links_the_same_file(tmp_path):
    model = mixed_model(tmp_path / "model")
    run = tmp_path / "run"
    unbroken = train(tmp_path, model, ROWS, SETTINGS)
    manifest = (checkpoint_path(run, 4) / "megatrain.json").read_bytes()
    before = frozen_files(run)
    cut_back(run, 4)
    assert_identical(train(tmp_path, model, ROWS, SETTINGS), unbroken)
    assert frozen_files(run) == before and count_copies(list_checkpoints(run), machines=1) == 1
    assert count_copies(list_checkpoints(run), machines=2) == 2
    assert (checkpoint_path(run, 4) / "megatrain.json").read_bytes().count(b"frozen") == manifest.count(b"frozen")


def damage(run, how):
    files = [checkpoint / "frozen.bin" for checkpoint in list_checkpoints(run)]
    if how == "flipped":
        flip_bit(files[0], 9)
    elif how == "cut":
        os.truncate(files[0], 100)
    else:
        for file in files:
            file.unlink()


@pytest.mark.parametrize(("how", "init"), [("flipped", "pretrained"), ("gone", "pretrained"), ("cut", "random")])
def test_damaged_frozen_weights_come_from_the_source_and_the_next_checkpoint_is_sound(tmp_path, how, init):
    model = mixed_model(tmp_path / "model")
    run = tmp_path / "run"
    settings = SETTINGS | {"model.init": init, "output.keep": 3}
    unbroken = train(tmp_path, model, ROWS, settings)
    sound = (checkpoint_path(run, 4) / "frozen.bin").read_bytes()
    cut_back(run, 4)
    damage(run, how)
    with pytest.raises(InputError, match=r"(?s)frozen weights of step-000003 are damaged.*megatrain train \S+recipe"):
        convert_model(str(run), tmp_path / "converted", None, None, None, lambda _: None)
    if how == "flipped":  # and the newest checkpoint has damage of its own
        flip_bit(checkpoint_path(run, 3) / "moments.bin", 9)
    events = []
    assert_identical(train(tmp_path, model, ROWS, settings, events=events), unbroken)
    assert sum("instead, and are the same" in event.text for event in events if isinstance(event, Notice)) == 1
    assert (checkpoint_path(run, 4) / "frozen.bin").read_bytes() == sound
    assert not list(run.glob("beside*"))


def test_frozen_weights_that_cannot_be_restored_are_refused_and_nothing_is_deleted(tmp_path, monkeypatch):
    def refused(folder, settings, error, match):
        before = sorted((folder / "run").rglob("*"))
        with pytest.raises(error, match=match):
            train(folder, model, ROWS, settings)
        assert sorted((folder / "run").rglob("*")) == before

    model = mixed_model(tmp_path / "model")
    drawn = SETTINGS | {"model.init": "random"}
    for folder, settings in ((tmp_path / "a", SETTINGS), (tmp_path / "b", drawn)):
        train(folder, model, ROWS, settings | {"train.max_steps": 2})
        cut_back(folder / "run")
        damage(folder / "run", "flipped")
    with monkeypatch.context() as patch:
        patch.setattr("megatrain_cli.setup.model_weights.deviation_of", lambda _: 0.5)
        refused(tmp_path / "b", drawn, InputError, "train.seed now draws other values")
    with monkeypatch.context() as patch:
        one_more = bytes_under(checkpoint_path(tmp_path / "a" / "run", 2)) - 100_000
        patch.setattr("megatrain_cli.setup.planning.free_bytes", lambda _: one_more)
        refused(tmp_path / "a", SETTINGS | {"output.export": False}, DoesNotFitError, "delete frozen.bin from each")
    shutil.rmtree(model)
    refused(tmp_path / "a", SETTINGS, InputError, "holds no weights now. Put them back.*Nothing was deleted")


def test_without_hard_links_each_checkpoint_has_a_copy_and_the_plan_counts_them(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(Path, "hardlink_to", refuse)
    run = tmp_path / "run"
    train(tmp_path, mixed_model(tmp_path / "model"), ROWS, SETTINGS)
    assert len(frozen_files(run)) == 2
    assert len({(checkpoint / "frozen.bin").read_bytes() for checkpoint in list_checkpoints(run)}) == 1
    assert planned(run)["disk_bytes_by_purpose"]["checkpoints"] >= 3 * bytes_under(checkpoint_path(run, 4))


def test_a_checkpoint_with_its_frozen_weights_in_fp32_resumes(tmp_path):
    model = mixed_model(tmp_path / "model")
    run = tmp_path / "run"
    with pytest.MonkeyPatch.context() as patch:  # as earlier releases wrote them
        patch.setattr("megatrain_cli.checkpoint.export_index._frozen_apart", lambda *_: set())
        unbroken = train(tmp_path, model, ROWS, SETTINGS | {"output.keep": 3})
    assert {tensor.array.dtype for tensor in open_checkpoint(checkpoint_path(run, 2)).tensors} == {"F32"}
    cut_back(run, 3, 4)
    assert count_copies(list_checkpoints(run), machines=1) == 2
    assert_identical(train(tmp_path, model, ROWS, SETTINGS), unbroken)
    assert len(frozen_files(run)) == 1


def test_what_a_checkpoint_has_learned_is_kept_when_it_is_frozen(tmp_path):
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, **SHAPE)
    train(tmp_path / "first", model, ROWS[:4], SETTINGS | {"model.freeze": ["*embed_tokens*"]})
    train(tmp_path, checkpoint_path(tmp_path / "first" / "run", 1), ROWS[:4], SETTINGS)
    assert_same_values(frozen_in(tmp_path / "run" / "model"), frozen_in(tmp_path / "first" / "run" / "model"))


@pytest.mark.usefixtures("quick_probes")
def test_profile_and_train_go_by_the_files_dtypes_and_bf16_takes_two_bytes(tmp_path):
    def state_bytes(name, model, **settings):
        settings = SETTINGS | {f"model.{key}": value for key, value in settings.items()}
        recipe = load_recipe(str(write_recipe(tmp_path / name, model, ROWS[:4], settings)), [])
        _, outlook = profile_recipe(recipe, None, lambda _: None, Projection())
        train(tmp_path / name, model, ROWS[:4], settings)
        assert planned(tmp_path / name / "run")["host_bytes_by_purpose"][STATE] == outlook.plan.host_memory[STATE]
        return outlook.plan.host_memory[STATE]

    wide = save_model(tmp_path / "wide", **SHAPE)
    narrow = save_model(tmp_path / "narrow", dtype=torch.bfloat16, **SHAPE)
    edit_config(wide, dtype="bfloat16")
    edit_config(narrow, dtype="float32")
    matrices = sum(-(-tensor.numel() // 128) * 128 for tensor in frozen_in(wide).values() if tensor.ndim > 1)
    least = state_bytes("a", narrow)
    assert state_bytes("b", wide) == least + 2 * matrices
    assert state_bytes("c", wide, init="random") == least
    assert state_bytes("d", checkpoint_path(tmp_path / "a" / "run", 1)) == least


@pytest.mark.parametrize(
    ("dtype", "precision"), [(torch.float16, "bf16"), (torch.float16, "fp32"), (torch.bfloat16, "fp32")]
)
def test_a_source_of_16_bits_takes_two_bytes_and_trains_as_its_copy_in_fp32(tmp_path, device, dtype, precision):
    narrow = save_model(tmp_path / "narrow", dtype=dtype, **SHAPE)
    wide = shutil.copytree(narrow, tmp_path / "wide")

    def widen(name, tensor):
        is_converted = precision == "bf16" and is_frozen(name) and tensor.ndim > 1  # by torch, with ties to even
        return (tensor.bfloat16() if is_converted else tensor).float()

    edit_tensors(wide, lambda tensors: tensors.update({name: widen(name, old) for name, old in tensors.items()}))
    settings = SETTINGS | {"train.precision": precision, "resources.device": device}
    runs = [tmp_path / name / "run" for name in "ab"]
    outcomes = [train(run.parent, model, ROWS[:4], settings) for run, model in zip(runs, (narrow, wide), strict=True)]
    assert (outcomes[0].losses, outcomes[0].norms) == (outcomes[1].losses, outcomes[1].norms)
    assert_same_values(*({name: each for name, each in run.weights.items() if not is_frozen(name)} for run in outcomes))
    assert_same_values(frozen_in(runs[0] / "model"), frozen_in(narrow))
    matrices = sum(-(-tensor.numel() // 128) * 128 for tensor in frozen_in(narrow).values() if tensor.ndim > 1)
    in_ram = [planned(run)["host_bytes_by_purpose"][STATE] for run in runs]
    saved = [(checkpoint_path(run, 1) / "frozen.bin").stat().st_size for run in runs]
    assert in_ram[1] - in_ram[0] == 2 * matrices and saved[0] < 0.6 * saved[1]


def test_random_frozen_weights_resume_exactly(tmp_path):
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, **SHAPE)
    settings = SETTINGS | {"model.init": "random"}
    unbroken = train(tmp_path, model, ROWS[:8], settings)
    cut_back(tmp_path / "run", 2)
    assert_identical(train(tmp_path, model, ROWS[:8], settings), unbroken)


def test_only_an_unchanged_file_of_the_same_tensors_is_linked(tmp_path):
    tensors = open_tensors(save_model(tmp_path / "model", **SHAPE), lambda _: None)
    first, second, third = (tmp_path / name for name in "abc")
    for folder in (first, second, third):
        folder.mkdir()
    file = FrozenFile(machine=1)
    written = file.write(first, tensors, lambda _: None)
    assert file.link(second, tensors[1:], [first]) is None
    assert file.link(second, tensors, [third, first]) == written
    assert (second / "frozen-1.bin").samefile(first / "frozen-1.bin")
    os.utime(first / "frozen-1.bin", ns=(0, 0))
    assert file.link(third, tensors, [second, first]) is None and not names_in(third)
