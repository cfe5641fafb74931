"""Tiny models that hash their tokens: into a table of n-grams, as Qwen4 does, or to experts, as DeepSeek-V4 does."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support import families

QWEN4 = {name: value for name, value in families.QWEN3_5_MOE.items() if name != "partial_rotary_factor"} | {
    "layer_types": [families.LINEAR, families.LINEAR, "indexed_attention"],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 2,
    "ple_layer_ids": [2],
    "ple_embed_dim": 32,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 500,
    "split_ngram_parts": 4,
}
DEEPSEEK_V4 = families.TOKENS | {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 32,
    "q_lora_rank": 16,
    "o_lora_rank": 16,
    "o_groups": 2,
    "hc_mult": 2,
    "hc_sinkhorn_iters": 2,
    "moe_intermediate_size": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "layer_types": 2 * [families.SLIDING],
    "mlp_layer_types": ["hash_moe", "moe"],
    "sliding_window": 8,
}
SETTINGS = {"qwen4_moe_text": QWEN4, "qwen4_exp_text": QWEN4, "deepseek_v4": DEEPSEEK_V4}


def config_of(model_type, **changes):
    return AutoConfig.for_model(model_type, **(SETTINGS[model_type] | changes))


def save(model_type, folder, **changes):
    """Its integers are not those that the config would give, so they must come from the files."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_of(model_type, **changes), dtype=torch.float32)
        families.randomise(model)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_multipliers"):
                buffer.random_(2**54, 2**55)
            elif name.endswith("tid2eid"):
                buffer.copy_(torch.rand(len(buffer), model.config.n_routed_experts).topk(buffer.shape[1]).indices)
    model.save_pretrained(folder)
    return folder
