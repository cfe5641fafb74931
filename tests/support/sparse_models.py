"""Tiny models whose attention selects its keys. Each selects among them from about the tenth token on."""

from copy import deepcopy

import torch
from transformers import AutoConfig

from tests.support import families, hashing_models, tiny
from tests.support.families import SLIDING

TOP_K = 10
INDEXED = "indexed_attention"
# Each step has rows on both sides of the top-k.
ROWS = [tiny.random_rows(1, length, length, seed=length)[0] for length in (37, 22, 10, 7, 31, 11, 19, 3)]
SHORT_ROWS = tiny.random_rows(8, 3, TOP_K)
OPTIMIZER = tiny.OPTIMIZER | {"eps": 1e-3}

_EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 16}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
# With few heads, many scores tie at zero.
_INDEXER = {"index_topk": TOP_K, "index_head_dim": 16, "index_n_heads": 2}
_BASE = families.MHA | _EXPERTS | _LATENT | _INDEXER | {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}
_DSA = _BASE | {"q_lora_rank": 24}
_SHARING = {
    "num_hidden_layers": 4,
    "indexer_types": ["full", "shared", "shared", "full"],
    "mlp_layer_types": ["dense", "dense", "dense", "sparse"],
}
_V4_RATES = {"compressed_sparse_attention": 2, "heavily_compressed_attention": 8}


def _without(settings, *names):
    return {name: value for name, value in settings.items() if name not in names}


SETTINGS = {
    "deepseek_v32": _DSA,
    "axk2": _DSA,
    "glm_moe_dsa": _DSA | _SHARING,
    "hy_v4": _DSA | _SHARING | {"hc_mult": 2},
    "dots3_note_text": _DSA
    | {
        "layer_types": [INDEXED, SLIDING],
        "head_dim": 24,
        "sliding_window": 8,
        "shared_experts_intermediate_size": 16,
        "per_layer_config": {},
    },
    "mistral_large4": {
        "text_config": _BASE | _SHARING | {"kv_source_layers": [0, 0, 2, 3], "rope_parameters": families.YARN},
        "vision_config": families.TOWER | families.IMAGES,
        "image_token_index": 120,
    },
    "glm5_next": {
        "text_config": _without(_DSA, "rope_parameters")
        | {"qk_rope_head_dim": 0, "index_topk": 12, "index_kpool": 3, "hc_mult": 2, "hc_sinkhorn_iters": 2}
        | {"layer_types": [INDEXED, INDEXED], "indexer_types": ["full", "shared"]},
        "vision_config": families.QWEN_TOWER | {"out_hidden_size": 64, "projection_intermediate_size": 32},
    },
    "qwen4_moe_text": hashing_models.QWEN4
    | {"num_hidden_layers": 2, "layer_types": [INDEXED, INDEXED], "ple_layer_ids": [], "output_router_logits": False}
    | {"indexer_budget": 12, "indexer_compress_ratio": 4, "indexer_n_heads": 2},
    "minimax_m3_vl_text": families.WIDE_HEADS
    | {"layer_types": [INDEXED, families.FULL, INDEXED], "mlp_layer_types": 3 * ["dense"], "rotary_dim": 8}
    | {"dense_intermediate_size": 32, "index_n_heads": 2, "index_head_dim": 16}
    | {"index_block_size": 4, "index_topk_blocks": 3},
    "kolibri1_1": families.WIDE_HEADS
    | {"layer_types": [INDEXED, SLIDING, INDEXED], "sliding_window": 8, "mlp_only_layers": [0, 1, 2]}
    | {"mlp_only_intermediate_size": 32, "index_layers": [0], "kv_source_layers": [0, 1, 0], "index_num_heads": 2}
    | {"index_topk": TOP_K, "index_pool_size": 16, "index_compression": 4}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "deepseek_v4": hashing_models.DEEPSEEK_V4
    | _INDEXER
    | {"num_hidden_layers": 3, "layer_types": [*_V4_RATES, SLIDING], "mlp_layer_types": 3 * ["moe"]}
    | {"compress_rates": _V4_RATES, "index_topk": TOP_K // 2, "sliding_window": 4},
    "doge": families.GQA | {"num_hidden_layers": 2, "keep_window_size": TOP_K},
}


def config_of(model_type, **changes):
    return AutoConfig.for_model(model_type, **deepcopy(SETTINGS.get(model_type, {}) | changes))


def save(model_type, folder, **changes):
    config = config_of(model_type, **changes)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = families.auto_class(config).from_config(config, dtype=torch.float32)
        families.randomise(model)
    model.save_pretrained(folder)
    return folder
