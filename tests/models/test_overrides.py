"""`model.overrides` and the small files, for configs of every form."""

import json
import re

import pytest
from transformers import AutoConfig

from megatrain_cli.errors import InputError
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.models.source.auxiliary_files import is_auxiliary_file, read_auxiliary_files, with_dtype
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.models.source.location import locate
from megatrain_cli.recipe.schema import ModelSettings
from tests.support.families import FAMILIES, FULL, SLIDING, config_of
from tests.support.tiny import edit_config


def overridden(folder, key, overrides):
    """The config that the run uses, which must be the one that the export gives."""
    if key is not None:
        config_of(key).save_pretrained(folder)
    source = locate_model(ModelSettings(path=str(folder), overrides=overrides))
    (folder / "export").mkdir()
    (folder / "export" / "config.json").write_bytes(read_auxiliary_files(source)["config.json"])
    assert AutoConfig.from_pretrained(folder / "export").to_diff_dict() == source.config.to_diff_dict()
    return source.config


@pytest.mark.parametrize("depth", [2, 7])
@pytest.mark.parametrize("key", FAMILIES)
def test_every_family_takes_another_depth(tmp_path, key, depth):
    unshared = {"num_kv_shared_layers": 0} if hasattr(config_of(key).get_text_config(), "num_kv_shared_layers") else {}
    config = overridden(tmp_path, key, {"num_hidden_layers": depth} | unshared)
    names = [name for name in build_on_meta(config).state_dict() if "vis" not in name and "audio" not in name]
    numbers = {int(match[2]) for name in names if (match := re.search(r"\b(layers|h)\.(\d+)\.", name))}
    assert numbers == set(range(depth))
    if "vision_config" in FAMILIES[key].settings:
        assert config.vision_config.to_dict() | {"_name_or_path": ""} == config_of(key).vision_config.to_dict()


@pytest.mark.parametrize(
    ("key", "overrides", "expected"),
    [
        ("gpt2", {"num_hidden_layers": 2, "hidden_size": 32}, {"n_layer": 2, "n_embd": 32}),
        ("gpt2", {"n_layer": 2}, {"num_hidden_layers": 2}),
        ("qwen3_moe", {"num_experts": 6}, {"num_experts": 6, "num_local_experts": 6}),
        ("qwen3_moe", {"num_local_experts": 6}, {"num_experts": 6, "num_local_experts": 6}),
        ("qwen2_moe", {"num_hidden_layers": 5}, {"mlp_only_layers": [1, 4]}),
        ("llama4", {"num_hidden_layers": 6}, {"moe_layers": [1, 3, 5], "no_rope_layers": [1, 1, 0, 1, 1, 1]}),
        ("llama4", {"interleave_moe_layer_step": 1}, {"moe_layers": [0, 1, 2, 3]}),
        ("smollm3", {"no_rope_layer_interval": 3}, {"no_rope_layers": [1, 1, 0]}),
        ("gemma3n", {"num_hidden_layers": 3}, {"intermediate_size": [96] * 3}),
        ("gemma2", {"num_hidden_layers": 2, "layer_types": [FULL, FULL]}, {"layer_types": [FULL, FULL]}),
        ("gemma3_multimodal", {"text_config": {"num_hidden_layers": 2}}, {"layer_types": [SLIDING, FULL]}),
        ("gemma3_multimodal", {"sliding_window": 5}, {"sliding_window": 5}),
        ("mistral3", {"rope_theta": 7.0}, {"rope_parameters": {"rope_type": "default", "rope_theta": 7.0}}),
    ],
)
def test_an_override_reaches_the_text_model(tmp_path, key, overrides, expected):
    text = overridden(tmp_path, key, overrides).get_text_config()
    assert {name: getattr(text, name) for name in expected} == expected


def test_settings_of_single_layers_follow_the_layers_kind(tmp_path):
    config = overridden(tmp_path, "gemma4", {"num_hidden_layers": 4, "num_kv_shared_layers": 0})
    assert config.layer_types == [SLIDING, SLIDING, FULL, FULL]
    assert [layer.head_dim for layer in config.per_layer_config] == [16, 16, 32, 32]


def test_a_list_that_is_as_long_as_the_model_by_chance_stays(tmp_path):
    config_of("llama").save_pretrained(tmp_path)
    edit_config(tmp_path, eos_token_id=[2, 4, 5])
    assert overridden(tmp_path, None, {"num_hidden_layers": 1}).eos_token_id == [2, 4, 5]


@pytest.mark.parametrize("nested_too", [False, True])
def test_an_older_multimodal_config_with_the_text_settings_at_the_top(tmp_path, nested_too):
    written = config_of("qwen2_5_vl").to_dict()
    text = written["text_config"] if nested_too else written.pop("text_config")
    (tmp_path / "config.json").write_text(json.dumps(text | written))
    config = overridden(tmp_path, None, {"num_hidden_layers": 2}).text_config
    assert (config.num_hidden_layers, config.hidden_size) == (2, 64)


@pytest.mark.parametrize(
    ("key", "overrides", "message"),
    [
        ("gemma3_multimodal", {"text_config": {"hiden_size": 8}}, r"text_config.hiden_size .* mean hidden_size\?"),
        ("gemma3_multimodal", {"patch_size": 8}, r"Did you mean vision_config.patch_size\?"),
        ("gemma3_multimodal", {"head_dim": 8, "text_config": {"head_dim": 4}}, "head_dim is given twice"),
        ("gpt2", {"n_layer": 1, "num_hidden_layers": 2}, "n_layer is given twice"),
        ("gpt2", {"rope_theta": 1.0}, "rope_theta is not a setting of gpt2"),
        ("llama", {"auto_map": {"AutoConfig": "a.B"}}, "auto_map is not a setting"),
    ],
)
def test_an_override_that_would_be_ignored_is_refused(tmp_path, key, overrides, message):
    with pytest.raises(InputError, match=message):
        overridden(tmp_path, key, overrides)


def test_a_depth_that_follows_from_a_list_is_refused(tmp_path):
    AutoConfig.for_model("nemotron_h").save_pretrained(tmp_path)
    edit_config(tmp_path, num_hidden_layers=4)
    overrides = {"num_hidden_layers": 2, "layers_block_type": ["mlp"] * 3}
    with pytest.raises(InputError, match="asks for 2 layers, but nemotron_h models take their depth from other"):
        overridden(tmp_path, None, overrides)


def test_processor_files_travel_and_take_a_new_template(tmp_path):
    config_of("gemma3_multimodal").save_pretrained(tmp_path)
    names = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
    for name in (*names, "chat_template.json"):
        (tmp_path / name).write_text('{"chat_template": "old"}' if name.startswith(("chat", "proc")) else "{}")
    assert read_auxiliary_files(locate(str(tmp_path))).keys() == {*names, "chat_template.json", "config.json"}
    files = read_auxiliary_files(locate(str(tmp_path)), "new")
    assert files.keys() == {*names, "chat_template.jinja", "config.json"}
    assert json.loads(files["processor_config.json"]) == {"chat_template": "new"}


def test_a_new_dtype_reaches_nested_configs():
    written = {"text_config": {"torch_dtype": "float32"}, "vision_config": {"dtype": "float32"}, "audio_config": {}}
    changed = json.loads(with_dtype({"config.json": json.dumps(written).encode()}, "bfloat16")["config.json"])
    nested = {"text_config": {"torch_dtype": "bfloat16"}, "vision_config": {"dtype": "bfloat16"}, "audio_config": {}}
    assert changed == nested | {"dtype": "bfloat16"}


LLAMA3 = FAMILIES["llama"].settings["rope_parameters"]
OLD_LLAMA = {
    "model_type": "llama",
    "rope_theta": 5e5,
    "rope_scaling": {k: v for k, v in LLAMA3.items() if k != "rope_theta"},
}
LINEAR = {"type": "linear", "factor": 8.0}


def written(folder, config):
    if isinstance(config, dict):
        (folder / "config.json").write_text(json.dumps(config))
    return None if isinstance(config, dict) else config


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        (OLD_LLAMA, {"rope_scaling": LINEAR}, {"rope_type": "linear", "factor": 8.0}),
        (OLD_LLAMA | {"rope_scaling": LINEAR}, {"rope_scaling": {"rope_type": "yarn"}}, {"rope_type": "yarn"}),
        ("llama", {"rope_parameters": LINEAR}, {"rope_type": "linear"}),
        ("phi", {"partial_rotary_factor": 0.25}, {"partial_rotary_factor": 0.25}),
    ],
)
def test_rope_in_any_spelling(tmp_path, config, overrides, expected):
    assert overridden(tmp_path, written(tmp_path, config), overrides).rope_parameters.items() >= expected.items()


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        (
            {"model_type": "gpt_neox", "rotary_emb_base": 10000},
            {"rope_theta": 5e5},
            "no effect.*it has rotary_emb_base",
        ),
        ({"model_type": "gemma3_text", "rope_theta": 1e6}, {"rope_parameters": {FULL: {"rope_theta": 5}}}, "no effect"),
        ("gemma3", {"rope_theta": 5.0}, "Name the kind, as in rope_parameters.full_attention.rope_theta"),
        ("llama", {"rope_parameters": {"rope_thetta": 5.0}}, "Did you mean rope_theta"),
    ],
)
def test_rope_that_would_be_ignored_is_refused(tmp_path, config, overrides, message):
    with pytest.raises(InputError, match=message):
        overridden(tmp_path, written(tmp_path, config), overrides)


def test_code_is_the_exports_only_if_its_config_names_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "configuration_x.XConfig"}}))
    names = ("configuration_x.py", "preprocessing_data.py", "modeling_notes.py")
    assert [is_auxiliary_file(tmp_path / name) for name in names] == [True, False, False]
