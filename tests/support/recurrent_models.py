"""A tiny model of each kind of convolution and recurrence, beside those in families.py."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.families import FAMILIES, FULL, GQA, LINEAR, PLAIN, TOKENS, randomise

_MAMBA2 = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 24, "mamba_chunk_size": 8}
_NO_ROPE = PLAIN | {"intermediate_size": 96, "num_key_value_heads": 2}

# Each has its model type and its settings.
MODELS = {
    "delta-rule": (FAMILIES["qwen3_5"].model_type, FAMILIES["qwen3_5"].settings),
    "convolution": ("lfm2", FAMILIES["lfm2"].settings),
    "channel-decay": (
        "kimi_linear",
        PLAIN
        | {"layer_types": [LINEAR, FULL, LINEAR], "mlp_layer_types": ["dense"] * 3, "intermediate_size": 96}
        | {"linear_head_dim": 16, "linear_num_heads": 2, "num_key_value_heads": 4, "kv_lora_rank": 16}
        | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
    "mamba2": (
        "nemotron_h",
        _NO_ROPE
        | {"layers_block_type": [LINEAR, FULL, "mlp", LINEAR], "num_hidden_layers": 4, "head_dim": 16}
        | {"mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 24, "chunk_size": 8},
    ),
    "mamba2-beside-attention": ("falcon_h1", GQA | _MAMBA2 | {"num_hidden_layers": 2, "mamba_d_ssm": 128}),
    "mamba": (
        "jamba",
        _NO_ROPE | {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 8},
    ),
    # Its layers get no keywords, and none has attention.
    "mamba-alone": ("mamba", TOKENS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}),
}


def config_of(kind, **changes):
    model_type, settings = MODELS[kind]
    return AutoConfig.for_model(model_type, **deepcopy(settings | changes))


def save(kind, folder, **changes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(
            config_of(kind, **changes), dtype=torch.float32, attn_implementation="eager"
        )
        randomise(model)
    model.save_pretrained(folder)
    return folder
