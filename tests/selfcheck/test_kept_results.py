"""The self-check's result, as it is kept between runs."""

import os
import sys
from dataclasses import replace
from types import ModuleType

import pytest
import torch
from transformers import LlamaConfig

from megatrain_cli.errors import UnsupportedError
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.lora.transform import Lora
from megatrain_cli.selfcheck import kept_results
from megatrain_cli.selfcheck.check import Request
from megatrain_cli.setup import run_setup
from tests.support.tiny import assert_identical, random_rows, save_model, train

REQUEST = Request(24, True, False, torch.float32, transforms=(Lora(4, 8, idle=frozenset("abc")),))
RESULT = ExecutionConfig("megatrain", packing=True, transforms=REQUEST.transforms)


def module_at(path):
    path.write_text("")
    module = ModuleType(path.stem)
    module.__file__ = str(path)
    return module


@pytest.fixture
def is_checked(tmp_path, monkeypatch):
    """Asks for a result, and tells whether the check ran. Only a program and one library count as loaded."""
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path / "cache"))
    python = ModuleType("sys")
    python.version, python.path = sys.version, [str(tmp_path)]
    python.modules = {name: module_at(tmp_path / f"{name}.py") for name in ("__main__", "library")}
    monkeypatch.setattr(kept_results, "sys", python)

    def ask(request=REQUEST, **changes):
        calls = []
        assert (
            kept_results.checked_once(lambda *_: calls.append(1) or RESULT, LlamaConfig(**changes), request) == RESULT
        )
        return bool(calls)

    return ask


def test_the_same_model_is_checked_once_wherever_it_lies(is_checked):
    assert [is_checked(name_or_path=path) for path in ("here", "here", "there")] == [True, False, False]


def test_any_change_to_the_question_is_checked(is_checked):
    assert is_checked() and is_checked(attention_bias=True)
    assert is_checked(rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    assert is_checked(replace(REQUEST, longest_example=25))
    assert is_checked(replace(REQUEST, transforms=(Lora(4, 8, idle=frozenset("abd")),)))
    assert not is_checked(replace(REQUEST, transforms=(Lora(4, 8, idle=frozenset("cba")),)))


CHANGES = {
    "megatrain": lambda _, patch: patch.setattr(kept_results, "source_digest", lambda _: "another"),
    "an edited library": lambda folder, _: (folder / "library.py").write_text("edited"),
    "another copy": lambda folder, _: kept_results.sys.modules.update(library=module_at(folder / "copy.py")),
    "a new package": lambda folder, _: (folder / "kernels-1.0.dist-info").mkdir(),
    "a variable": lambda _, patch: patch.setenv("USE_HUB_KERNELS", "YES"),
    "a damaged entry": lambda folder, _: os.truncate(next(folder.glob("cache/*/self-check/*")), 99),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_to_the_software_is_checked(is_checked, tmp_path, monkeypatch, change):
    assert is_checked()
    CHANGES[change](tmp_path, monkeypatch)
    assert [is_checked(), is_checked()] == [True, False]


def test_a_library_that_only_the_check_loads_counts_too(is_checked, tmp_path):
    assert is_checked()
    del kept_results.sys.modules["library"]
    assert not is_checked()
    (tmp_path / "library.py").write_text("edited")
    assert is_checked()


def test_what_no_key_could_cover_is_checked_every_time(is_checked):
    for changes in ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, {"hook": lambda: None}):
        assert is_checked(**changes) and is_checked(**changes)
    del kept_results.sys.modules["__main__"].__file__
    assert is_checked() and is_checked()


def test_a_refusal_is_not_kept(is_checked, tmp_path):
    def refuse(*_):
        raise UnsupportedError("it differs")

    with pytest.raises(UnsupportedError):
        kept_results.checked_once(refuse, LlamaConfig())
    assert not list(tmp_path.glob("cache/*/self-check/*"))


def test_a_second_run_on_a_gpu_trains_the_same_without_the_check(is_checked, tmp_path, monkeypatch):
    checks, choose, set_up = [], run_setup.choose_execution, run_setup.set_up

    def as_on_a_gpu(*arguments, **options):
        with monkeypatch.context() as patch:
            patch.setattr(Device, "is_gpu", True)
            return set_up(*arguments, **options)

    monkeypatch.setattr("megatrain_cli.train.run.set_up", as_on_a_gpu)
    monkeypatch.setattr(run_setup, "choose_execution", lambda *given: checks.append(1) or choose(*given))
    model = save_model(tmp_path / "model", num_hidden_layers=1)
    assert_identical(*(train(tmp_path / start, model, random_rows(4)) for start in ("first", "second")))
    assert len(checks) == 1
