from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, PreTrainedConfig

from megatrain_cli.models.config_settings import random_settings
from megatrain_cli.selfcheck.shrink import LONGEST_PROBE, VOCABULARY, shrink
from tests.support.families import FAMILIES, TEXT_TOKENS, auto_class, config_of, randomise

LONGROPE = {
    "max_position_embeddings": 131072,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [1.0 + i for i in range(48)]},
}


def real(model_type, **settings):
    return AutoConfig.for_model(model_type, **deepcopy(settings))


def small(model_type, longest=1000, **settings):
    return shrink(real(model_type, **settings), longest)


def streamed_model(config):
    with torch.device("meta"):
        return auto_class(config).from_config(deepcopy(config))


def logits(config, tokens=LONGEST_PROBE):
    torch.manual_seed(0)
    model = auto_class(config).from_config(deepcopy(config), attn_implementation="eager").train()
    randomise(model)
    return model(input_ids=torch.arange(10, 10 + tokens)[None], use_cache=False).logits


def change_when(config, **settings):
    other = deepcopy(config)
    other.update(settings)
    return (logits(config) - logits(other)).abs().max().item()


@pytest.mark.parametrize("key", FAMILIES)
def test_a_family_runs_when_shrunk_and_its_config_is_left_alone(key):
    config = config_of(key)
    before = config.to_dict()
    assert logits(shrink(config, 40)).isfinite().all()
    assert config.to_dict() == before


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma3n_text", "gemma4", "qwen3_next", "mistral3", "bamba"])
def test_a_full_size_model_becomes_small_and_keeps_its_names(model_type):
    shrunk = streamed_model(small(model_type))
    assert shrunk.num_parameters() < 10e6
    assert list(shrunk.state_dict()) == list(streamed_model(real(model_type)).state_dict())


@pytest.mark.parametrize(("keys", "expected"), [(32, 4), (8, 2), (1, 1)])
def test_the_kind_of_key_sharing_is_kept(keys, expected):
    config = small("llama", num_key_value_heads=keys)
    assert (config.num_attention_heads, config.num_key_value_heads) == (4, expected)


@pytest.mark.parametrize(("hidden", "divides"), [(4096, True), (2560, False)])
def test_heads_divide_the_hidden_size_only_if_they_did(hidden, divides):
    config = small("qwen3", hidden_size=hidden)
    assert (config.head_dim * config.num_attention_heads == config.hidden_size) == divides


def test_unequal_head_sizes_stay_unequal():
    latent = small("deepseek_v3")
    layers = small("gemma4_text").per_layer_config
    assert latent.qk_nope_head_dim + latent.qk_rope_head_dim == latent.qk_head_dim != latent.v_head_dim
    assert (layers["sliding_attention"].head_dim, layers["full_attention"].head_dim) == (16, 32)


@pytest.mark.parametrize("width", [512, 768])
def test_an_embedding_is_projected_only_if_it_was(width):
    config = small("opt", word_embed_proj_dim=width)
    assert (config.word_embed_proj_dim == config.hidden_size) == (width == 768)


def test_routing_still_has_a_choice_to_make():
    config = small("deepseek_v3")
    assert config.topk_group < config.n_group
    assert 1 < config.num_experts_per_tok < config.topk_group * config.n_routed_experts // config.n_group


def test_nested_parts_follow_their_parent():
    attention = {"kv_n_heads": 8, "clip_qkv": 8.0, "rope_theta": 5e5}
    config = small("dbrx", attn_config=attention, ffn_config={"moe_num_experts": 16, "hidden_size": 2048})
    assert (config.attn_config.kv_n_heads, config.attn_config.clip_qkv) == (2, 1.0)
    assert (config.ffn_config.moe_num_experts, config.ffn_config.hidden_size) == (12, config.d_model)


def test_rotary_sections_fill_the_smaller_head():
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24]}
    config = small("qwen2_5_vl", text_config={"rope_parameters": rope}).text_config
    assert config.rope_parameters["mrope_section"] == [3, 3, 2]


def test_token_ids_move_into_the_vocabulary():
    text = {"bos_token_id": None, "pad_token_id": 200_000, "eos_token_id": [1, 200_000, 200_001]}
    config = small("mistral3", text_config=text | {"vocab_size": 201_000}, image_token_index=10)
    text = config.text_config
    assert (text.vocab_size, text.bos_token_id, text.eos_token_id[:2]) == (VOCABULARY, None, [1, text.pad_token_id])
    assert len(set(text.eos_token_id)) == 3
    assert max(text.eos_token_id) < TEXT_TOKENS <= config.image_token_index < VOCABULARY


@pytest.mark.parametrize(
    ("model_type", "name", "first_reached_at"),
    [
        ("mistral", "sliding_window", 4097),
        ("llama4_text", "attention_chunk_size", 8193),
        ("llama4_text", "floor_scale", 8192),
    ],
)
def test_a_length_matters_exactly_when_the_data_reaches_it(model_type, name, first_reached_at):
    assert change_when(small(model_type, first_reached_at, num_hidden_layers=4), **{name: 1000}) > 1e-2
    assert change_when(small(model_type, first_reached_at - 1, num_hidden_layers=4), **{name: 1000}) == 0


def test_a_window_that_no_example_fills_is_filled_by_a_packed_row():
    assert small("mistral", 4096).sliding_window == LONGEST_PROBE


@pytest.mark.parametrize(("longest", "expected"), [(4096, (24, 36)), (4097, (8, 24)), (200_000, (8, 10))])
def test_the_original_context_stays_shorter_than_the_extended_one(longest, expected):
    config = small("phi3", longest, num_hidden_layers=1, **LONGROPE)
    assert (config.rope_parameters["original_max_position_embeddings"], config.max_position_embeddings) == expected
    assert config.original_max_position_embeddings == expected[0]
    assert logits(config).isfinite().all()


@pytest.mark.parametrize(
    ("model_type", "settings", "positions"), [("gpt2", {}, 1024), ("roberta", {"is_decoder": True}, 510)]
)
def test_a_table_of_positions_overflows_only_if_the_real_one_would(model_type, settings, positions):
    assert logits(small(model_type, positions, num_hidden_layers=1, **settings)).isfinite().all()
    with pytest.raises((IndexError, RuntimeError)):
        logits(small(model_type, positions + 1, num_hidden_layers=1, **settings))


@pytest.mark.parametrize(("longest", "tokens"), [(2048, LONGEST_PROBE), (2049, 8)])
def test_sparse_attention_counted_in_blocks_is_a_length_too(longest, tokens):
    config = small("minimax_m3_vl_text", longest)  # 16 blocks of 128 tokens
    assert config.index_topk_blocks * config.index_block_size == tokens


@pytest.mark.parametrize("name", ["attn_logit_softcapping", "final_logit_softcapping"])
def test_a_cap_bites_unless_it_was_off(name):
    assert change_when(small("gemma2", num_hidden_layers=2), **{name: None}) > 0.1
    assert getattr(small("gemma2", **{name: None}), name) is None


def test_randomness_is_reported_and_turned_off():
    config = real("gpt2", attn_pdrop=0.0, resid_pdrop=0.2)
    assert random_settings(config) == {"embd_pdrop": 0.1, "resid_pdrop": 0.2}
    assert random_settings(shrink(config, 100)) == {}
    assert random_settings(real("mixtral", router_jitter_noise=0.01)) == {"router_jitter_noise": 0.01}
    assert random_settings(real("gemma3", vision_config={"attention_dropout": 0.1})) == {}


def test_a_config_from_remote_code_keeps_its_class_and_its_origin():
    class RemoteConfig(PreTrainedConfig):
        model_type = "remote"
        attribute_map = {"hidden_size": "width"}  # noqa: RUF012

        def __init__(self, width=4096, **settings):
            self.width = width
            super().__init__(**settings)

    kept = {"auto_map": {"AutoConfig": "remote.RemoteConfig"}, "quantization_config": {"block_size": 128}}
    config = RemoteConfig(name_or_path="some/model", seq_length=2048, attn_config={"attn_pdrop": 0.1}, **kept)
    shrunk = shrink(config, 3000)
    assert (type(shrunk), shrunk.name_or_path) == (RemoteConfig, "some/model")
    assert {name: getattr(shrunk, name) for name in kept} == kept
    assert (shrunk.width, shrunk.seq_length, shrunk.attn_config) == (64, 8, {"attn_pdrop": 0.0})


def test_a_layer_with_heads_of_its_own_keeps_a_key_head_for_each():
    small = shrink(AutoConfig.for_model("dots3_note_text"), 100)
    assert {(layer.num_attention_heads, layer.num_key_value_heads) for layer in small.per_layer_config} == {(4, 4)}


def test_an_indexer_that_picks_for_each_key_head_still_does():
    config = small("minimax_m3_vl_text")
    assert config.index_n_heads == config.num_key_value_heads < config.num_attention_heads
