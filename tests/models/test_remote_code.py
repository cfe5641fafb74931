"""A model that brings Python code of its own."""

import json
import os
import shutil
import subprocess
import sys
from fnmatch import fnmatch

import pytest
from transformers import LlamaConfig, dynamic_module_utils

from megatrain_cli.errors import InputError
from megatrain_cli.models.source import hub
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.train.run import run_training
from tests.support.converting import assert_same_bits, convert
from tests.support.tiny import (
    edit_config,
    edit_tensors,
    megatrain,
    random_rows,
    save_model,
    tensors_in,
    train,
    write_recipe,
)

CODE = {
    "configuration_mine.py": """
from pathlib import Path
from transformers import LlamaConfig

Path({marker!r}).touch()

class MineConfig(LlamaConfig):
    model_type = "mine"
    boost: float = 1.0
""",
    "modeling_mine.py": """
import torch
from transformers import LlamaForCausalLM
from .configuration_mine import MineConfig

class MineForCausalLM(LlamaForCausalLM):
    config_class = MineConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.norm.gain = torch.nn.Parameter(torch.ones(config.hidden_size))
        self.model.norm.register_forward_hook(lambda norm, _, hidden: hidden * norm.gain * config.boost)
""",
}
AUTO_MAP = {"AutoConfig": "configuration_mine.MineConfig", "AutoModelForCausalLM": "modeling_mine.MineForCausalLM"}
ROWS = random_rows(4)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:  # from another cache
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("It prompted."))
    folder = save_model(tmp_path / "model", num_hidden_layers=2)
    edit_config(folder, model_type="mine", auto_map=AUTO_MAP, boost=2.0)
    edit_tensors(folder, lambda held: held.update({"model.norm.gain": held["model.norm.weight"].clone()}))
    for name, code in CODE.items():
        (folder / name).write_text(code.format(marker=str(tmp_path / "ran")))
    yield folder
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        del sys.modules[name]


@pytest.fixture
def fetched(model, monkeypatch):
    """The hub serves `model`. Lists the revision that each file was asked for at."""
    snapshot = model.parent / "snapshots" / "c0ffee"
    revisions = {}
    snapshot.mkdir(parents=True)

    def download(_, revision, allow_patterns, **__):
        for path in model.iterdir():
            if path.name not in revisions and any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                (snapshot / path.name).symlink_to(shutil.copy(path, model.parent / f"blob-{len(revisions)}"))
                revisions[path.name] = revision
        return snapshot

    monkeypatch.setattr(hub, "hf_hub_download", lambda _, name, revision: download(_, revision, [name]) / name)
    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.get_cached_repo_tree", lambda *_, **__: [])
    return revisions


def code_in(folder):
    return {path.name: path.read_text() for path in folder.glob("*.py")}


def test_untrusted_code_is_neither_fetched_nor_run(tmp_path, fetched):
    with pytest.raises(InputError, match=r"no architecture named mine.*set model.trust_remote_code=true"):
        train(tmp_path, "some/model", ROWS)
    with pytest.raises(InputError, match="add --trust-remote-code"):
        convert("some/model", tmp_path / "store")
    assert fetched.keys() == {"config.json", "generation_config.json"} and not (tmp_path / "ran").exists()


def test_a_known_architecture_uses_transformers_code_and_exports_no_auto_map(tmp_path, model):
    edit_config(model, model_type="llama")
    config = locate_model(ModelSettings(path=str(model))).config
    assert type(config) is LlamaConfig and not hasattr(config, "auto_map")
    train(tmp_path, model, ROWS)
    assert "auto_map" not in json.loads((tmp_path / "run" / "model" / "config.json").read_text())
    assert not (tmp_path / "ran").exists() and not code_in(tmp_path / "run" / "model")


def test_trusted_code_trains_and_travels(tmp_path, model, fetched):
    settings = {"model.trust_remote_code": True, "model.revision": "v2", "output.checkpoint_every": 1}
    recipe = write_recipe(tmp_path, "some/model", ROWS, settings | {"model.overrides": {"boost": 3.0}})
    run_training(load_recipe(str(recipe), []), lambda _: None)
    assert [fetched[name] for name in ("config.json", *CODE, "model.safetensors")] == ["v2", *["c0ffee"] * 3]
    result = tmp_path / "run" / "model"
    converted = convert(tmp_path / "run", tmp_path / "converted")
    assert code_in(result) == code_in(converted) == code_in(model)
    assert not tensors_in(result)["model.norm.gain"].equal(tensors_in(model)["model.norm.gain"])
    load = (
        "import sys; from transformers import AutoModelForCausalLM as Auto\n"
        "model, info = Auto.from_pretrained(sys.argv[1], trust_remote_code=True, output_loading_info=True)\n"
        "print(type(model).__name__, model.config.boost, any(info.values()))"
    )
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "other-modules")}
    loaded = subprocess.run([sys.executable, "-c", load, result], capture_output=True, text=True, env=environment)
    assert loaded.stdout == "MineForCausalLM 3.0 False\n", loaded.stderr


@pytest.mark.slow
def test_convert_needs_the_flag_only_to_read_the_architecture(tmp_path, model):
    done = megatrain("convert", model, tmp_path / "store", "--trust-remote-code", stdin=subprocess.DEVNULL)
    assert done.returncode == 0, done.stderr
    (tmp_path / "ran").unlink()
    back = convert(tmp_path / "store", tmp_path / "back")
    assert_same_bits(tensors_in(back), tensors_in(model))
    with pytest.raises(InputError, match="add --trust-remote-code"):
        convert(tmp_path / "store", tmp_path / "rounded", dtype="bf16")
    assert code_in(back) == code_in(model) and not (tmp_path / "ran").exists()


def test_code_that_does_not_load_is_named(model):
    (model / "configuration_mine.py").write_text("from transformers import LongGone")
    with pytest.raises(InputError, match=r"configuration_mine.MineConfig .* does not load: ImportError.*LongGone"):
        locate_model(ModelSettings(path=str(model), trust_remote_code=True))
