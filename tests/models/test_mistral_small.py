"""Mistral Small 3 trains with no override, from tiny copies that have its published names and config keys."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from megatrain_cli.models.source.config import locate_model
from megatrain_cli.models.source.location import Location
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.setup.stored_head import head_differs_from_embedding
from tests.support import families
from tests.support.converting import convert
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.oracle import generate_plainly, load_plainly, train_plainly
from tests.support.tiny import OPTIMIZER, assert_matches, edit_config, in_steps, random_rows, tensors_in, train

ROWS = random_rows(8)
TEXT = {
    "model_type": "mistral",
    "attention_dropout": 0.0,
    "head_dim": 16,
    "hidden_act": "silu",
    "hidden_size": 40,
    "intermediate_size": 64,
    "max_position_embeddings": 512,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-05,
    "rope_theta": 1e9,
    "sliding_window": None,
    "use_cache": True,
    "vocab_size": 128,
}
# The release of January 2025 reads only text. Those after it, 3.1 and 3.2, say nowhere whether the head is tied.
TEXT_ONLY = TEXT | {"architectures": ["MistralForCausalLM"], "tie_word_embeddings": False, "torch_dtype": "bfloat16"}
WITH_VISION = {
    "architectures": ["Mistral3ForConditionalGeneration"],
    "model_type": "mistral3",
    "image_token_index": 120,
    "multimodal_projector_bias": False,
    "projector_hidden_act": "gelu",
    "spatial_merge_size": 2,
    "text_config": TEXT,
    "torch_dtype": "bfloat16",
    "vision_config": families.TOWER | families.IMAGES | {"model_type": "pixtral", "head_dim": 16, "rope_theta": 1e4},
    "vision_feature_layer": -1,
}
HEAD = "language_model.lm_head.weight"
INDEX = "model.safetensors.index.json"


def publish(folder, config_json, without=(), *, copied_head=False):
    """Two shards with their index, beside the file of Mistral's own format."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_json))
    config = AutoConfig.from_pretrained(folder, tie_word_embeddings=False)
    torch.manual_seed(0)
    model = families.auto_class(config).from_config(config, dtype=torch.float32)
    families.randomise(model)
    if copied_head:
        model.lm_head.weight = model.get_input_embeddings().weight
    tensors = {}
    for name, tensor in model.state_dict().items():
        if "text_config" in config_json:
            name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
            name = name.replace("lm_head.weight", HEAD)
        if name not in without:
            tensors[name] = tensor.bfloat16()
    shards = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    save_file({}, folder / "consolidated.safetensors")
    return folder


def is_tied(model, **settings):
    return locate_model(ModelSettings(path=str(model), **settings)).config.tie_word_embeddings


@pytest.mark.slow
@pytest.mark.parametrize("config_json", [TEXT_ONLY, WITH_VISION], ids=["2501", "3.1 and 3.2"])
def test_it_trains_and_exports_its_own_names(tmp_path, config_json):
    model = publish(tmp_path / "model", config_json)
    assert_matches(train(tmp_path, model, ROWS), train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))
    assert tensors_in(tmp_path / "run/model").keys() == tensors_in(model).keys()
    assert not AutoConfig.from_pretrained(tmp_path / "run/model").tie_word_embeddings


@pytest.mark.slow
@pytest.mark.parametrize("copied_head", [True, False], ids=["a copy", "its own"])
def test_the_values_decide_and_a_resume_follows(tmp_path, copied_head):
    """A head that is a copy of the embedding stays tied, as in transformers and in runs that earlier releases began."""
    model = publish(tmp_path / "model", WITH_VISION, copied_head=copied_head)
    settings = {"output.checkpoint_every": 1, "optimizer.schedule": "constant"}
    train(tmp_path, model, ROWS, settings | {"train.max_steps": 1})
    recorded = json.loads((tmp_path / "run/run.json").read_text())["identity"]["config"]
    assert recorded == (WITH_VISION if copied_head else WITH_VISION | {"tie_word_embeddings": False})
    oracle = train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER, schedule="constant")
    assert_matches(train(tmp_path, model, ROWS, settings), oracle)


def test_comparing_downloads_only_the_shards_of_the_head_and_the_embedding(tmp_path, monkeypatch):
    model = publish(tmp_path / "model", WITH_VISION)
    index = json.loads((model / INDEX).read_text())
    index["weight_map"]["language_model.model.norm.weight"] = "not yet downloaded.safetensors"
    (model / INDEX).write_text(json.dumps(index))
    fetched = set()
    monkeypatch.setattr(Location, "fetch_weights", lambda _, names: fetched.update(names))
    assert head_differs_from_embedding(Location(model, "some/model", WITH_VISION))
    assert fetched == {index["weight_map"][name] for name in (HEAD, "language_model.model.embed_tokens.weight")}


@pytest.mark.slow
def test_its_store_generates(tmp_path):
    model = publish(tmp_path / "model", WITH_VISION)
    convert(model, tmp_path / "store")
    plain = load_plainly(model)
    assert generate(tmp_path / "store") == [generate_plainly(plain, prompt, NEW) for prompt in PROMPTS]


def test_the_index_tells_before_any_weight_is_downloaded(tmp_path):
    model = publish(tmp_path / "model", WITH_VISION)
    save_file(tensors_in(model), tmp_path / "model.safetensors")
    for shard in model.glob("*.safetensors"):
        shard.unlink()
    assert not is_tied(model)
    (model / INDEX).unlink()
    (tmp_path / "model.safetensors").rename(model / "model.safetensors")
    assert not is_tied(model)


def test_a_head_stays_tied_where_the_files_or_the_config_say_so(tmp_path):
    assert is_tied(publish(tmp_path / "no head", WITH_VISION, without=[HEAD]))
    model = publish(tmp_path / "model", WITH_VISION)
    assert is_tied(model, overrides={"tie_word_embeddings": True})
    edit_config(model, text_config=TEXT | {"tie_word_embeddings": True})
    assert is_tied(model)
