"""The cache folder, and where compiled code goes."""

import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

import megatrain_cli
from megatrain_cli.hardware.compiler import OPERATOR_PACKAGES
from megatrain_cli.system import caches

PACKAGE = Path(megatrain_cli.__file__).parent
VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"MEGATRAIN_CACHE": str(tmp_path / "cache")})
    monkeypatch.setattr(caches, "_LEAST_FREE_BYTES", 1)
    return tmp_path / "cache" / f"compiled-{os.getuid()}"


def placed():
    caches.keep_compiled_graphs()
    return [os.environ.get(name) for name in VARIABLES]


def test_the_default_folder_follows_xdg(monkeypatch, tmp_path):
    monkeypatch.delenv("MEGATRAIN_CACHE")
    monkeypatch.setenv("HOME", str(tmp_path))
    for base, expected in ((str(tmp_path), "megatrain"), ("", ".cache/megatrain")):
        monkeypatch.setenv("XDG_CACHE_HOME", base)
        assert caches.cache_folder() == tmp_path / expected


@pytest.mark.parametrize(("machine", "place"), [("", ""), ("0", ""), ("10", "machine-10")])
def test_compiled_graphs_go_to_a_private_folder(folder, machine, place):
    os.environ["GROUP_RANK"] = machine
    folder.mkdir(0o777, parents=True)
    assert placed() == [str(folder / place / "inductor"), str(folder / place / "triton")]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and not list(folder.iterdir())


def test_the_users_own_folders_win(folder):
    os.environ["TRITON_CACHE_DIR"] = "triton"
    assert placed() == [str(folder / "inductor"), "triton"]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = "inductor"
    del os.environ["TRITON_CACHE_DIR"]
    assert placed() == ["inductor", None]


@pytest.mark.parametrize("name", ["my cache", "o'brien"])
def test_inductor_is_spared_a_path_that_it_would_split(folder, tmp_path, name):
    os.environ["MEGATRAIN_CACHE"] = str(tmp_path / name)
    assert placed() == [None, str(tmp_path / name / folder.name / "triton")]


@pytest.mark.parametrize("fault", ["a file", "full", "no programs", "another's"])
def test_a_folder_that_cannot_serve_leaves_torchs_default(folder, monkeypatch, fault):
    if fault == "a file":
        folder.parent.touch()
    elif fault == "another's":
        monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    else:
        disk = SimpleNamespace(f_bavail=fault != "full", f_frsize=4096, f_flag=0 if fault == "full" else os.ST_NOEXEC)
        monkeypatch.setattr(os, "statvfs", lambda _: disk)
    assert placed() == [None, None]


def test_the_digest_follows_the_source(tmp_path, monkeypatch):
    digest = caches.source_digest.__wrapped__
    before = digest("optim")
    shutil.copytree(PACKAGE / "optim", tmp_path / "optim")
    monkeypatch.setattr(megatrain_cli, "__file__", str(tmp_path / "__init__.py"))
    assert digest("optim") == before
    (tmp_path / "optim" / "rules" / "intrinsics.py").write_text("changed")
    assert digest("optim") != before


def test_the_graphs_key_covers_every_custom_operator():
    marks = ("torch.library", "allow_in_graph")
    defining = [path for path in PACKAGE.rglob("*.py") if any(mark in path.read_text() for mark in marks)]
    assert defining and {path.relative_to(PACKAGE).parts[0] for path in defining} <= set(OPERATOR_PACKAGES)
