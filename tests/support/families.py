"""A tiny random model of each supported family, with its quirks set so that they matter on 5 to 40 tokens.

The settings are written out, not derived with `shrink`, so that a fault in it cannot hide a fault in the engine.
"""

from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

VOCABULARY = 128
TEXT_TOKENS = 120  # the ids from here on stand for images, video and sound


@dataclass(frozen=True)
class Family:
    title: str
    model_type: str
    settings: dict[str, Any]
    quirks: str  # for the reader: what the settings turn on


def rope(kind="default", theta=100.0, **more):
    """With the usual base, most of a head would barely turn in 40 tokens."""
    return {"rope_type": kind, "rope_theta": theta, **more}


SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
PLAIN = TOKENS | {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 512}
MHA = PLAIN | {"intermediate_size": 96, "rope_parameters": rope()}
GQA = MHA | {"num_key_value_heads": 2}
WIDE_HEADS = GQA | {"hidden_size": 48, "head_dim": 16}
WINDOWED = {"sliding_window": 8, "layer_types": [SLIDING, FULL, SLIDING]}
QWEN_WINDOWED = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
HALF_ROTARY = {"rope_parameters": rope(partial_rotary_factor=0.5), "partial_rotary_factor": 0.5}
YARN = rope("yarn", factor=32.0, original_max_position_embeddings=16)
LONGROPE = rope(
    "longrope",
    short_factor=[1.0, 1.0, 1.1, 1.1, 1.2, 1.3, 1.5, 2.0],
    long_factor=[1.5, 2.0, 3.0, 4.0, 6.0, 9.0, 14.0, 20.0],
    original_max_position_embeddings=16,
)

TOP_3 = {"num_experts_per_tok": 3}
BALANCED = TOP_3 | {"output_router_logits": True, "router_aux_loss_coef": 0.5}
QWEN_EXPERTS = BALANCED | {"num_experts": 12, "moe_intermediate_size": 32}
SHARED_EXPERT = {"shared_expert_intermediate_size": 48}
GROUPED_EXPERTS = TOP_3 | {
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}

DELTA_NET = WIDE_HEADS | {
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN3_5 = DELTA_NET | {
    "partial_rotary_factor": 0.5,
    "rope_parameters": rope(partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True),
}
QWEN3_5_MOE = {name: value for name, value in QWEN3_5.items() if name != "intermediate_size"}

GEMMA3 = (
    WIDE_HEADS
    | WINDOWED
    | {
        "query_pre_attn_scalar": 9,
        "rope_parameters": {SLIDING: rope(), FULL: rope("linear", 1000.0, factor=2.0)},
    }
)
# Each of the last two layers takes its keys and values from the last earlier layer of its kind.
SHARED_KEYS = WIDE_HEADS | {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "sliding_window": 8,
    "num_kv_shared_layers": 2,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 2.0,
}
GEMMA3N = SHARED_KEYS | {
    "rope_parameters": {SLIDING: rope(), FULL: rope(theta=1000.0)},
    "laurel_rank": 16,
    "activation_sparsity_pattern": [0.8, 0.8, 0.0, 0.0, 0.0],
}
GEMMA4 = SHARED_KEYS | {
    "rope_parameters": {SLIDING: rope(), FULL: rope("proportional", 1000.0, partial_rotary_factor=0.25)},
    "global_head_dim": 32,
    "use_double_wide_mlp": True,
}
GEMMA4_MOE = GEMMA4 | {
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_double_wide_mlp": False,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 12,
    "top_k_experts": 3,
    "moe_intermediate_size": 32,
}
LLAMA4 = WIDE_HEADS | {
    "num_hidden_layers": 4,
    "intermediate_size": 32,
    "intermediate_size_mlp": 96,
    "num_local_experts": 12,
    "num_experts_per_tok": 2,
    "interleave_moe_layer_step": 2,
    "no_rope_layers": [1, 1, 0, 1],
    "attention_chunk_size": 8,
    "floor_scale": 8,
    "attn_scale": 0.5,
}

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
IMAGES = {"image_size": 16, "patch_size": 4}
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
QWEN3_TOWER = QWEN_TOWER | {"out_hidden_size": 48, "num_position_embeddings": 16}
QWEN_PLACEHOLDERS = {
    "image_token_id": 120,
    "video_token_id": 121,
    "vision_start_token_id": 122,
    "vision_end_token_id": 123,
}
PLACEHOLDERS = {"image_token_index": 120, "boi_token_index": 121, "eoi_token_index": 122}

FAMILIES: dict[str, Family] = {
    "llama": Family(
        "Llama",
        "llama",
        GQA
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": rope(
                "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32
            ),
        },
        "scaled RoPE, biases",
    ),
    "mistral": Family("Mistral", "mistral", WIDE_HEADS | {"sliding_window": 8}, "sliding window"),
    "qwen2": Family(
        "Qwen2", "qwen2", GQA | QWEN_WINDOWED | {"tie_word_embeddings": True}, "windows in later layers, tied head"
    ),
    "qwen3": Family("Qwen3", "qwen3", WIDE_HEADS | QWEN_WINDOWED, "query and key norms, windows in later layers"),
    "qwen3_next": Family(
        "Qwen3-Next",
        "qwen3_next",
        DELTA_NET | HALF_ROTARY | QWEN_EXPERTS | SHARED_EXPERT | {"mlp_only_layers": [0]},
        "linear attention, gated attention, experts, balancing loss",
    ),
    "qwen3_5": Family("Qwen3.5", "qwen3_5_text", QWEN3_5, "linear attention, gated attention"),
    "gemma": Family("Gemma", "gemma", WIDE_HEADS | {"num_key_value_heads": 1}, "scaled embedding, one key head"),
    "gemma2": Family(
        "Gemma 2",
        "gemma2",
        WIDE_HEADS
        | WINDOWED
        | {"query_pre_attn_scalar": 9, "attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
        "soft-caps on attention and logits, windows",
    ),
    "gemma3": Family("Gemma 3", "gemma3_text", GEMMA3, "windows, a RoPE for each kind of layer"),
    "gemma3n": Family("Gemma 3n", "gemma3n_text", GEMMA3N, "shared keys, per-layer embeddings, AltUp, soft-cap"),
    "gemma4": Family("Gemma 4", "gemma4_text", GEMMA4, "shared keys, per-layer embeddings, two head sizes, soft-cap"),
    "phi": Family("Phi", "phi", MHA | HALF_ROTARY | {"qk_layernorm": True}, "parallel block, partial RoPE, head bias"),
    "phi3": Family(
        "Phi-3",
        "phi3",
        GQA | {"sliding_window": 8, "original_max_position_embeddings": 512},
        "fused projections, sliding window",
    ),
    "phi3_longrope": Family(
        "Phi-3 (long context)",
        "phi3",
        GQA | {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16},
        "RoPE that depends on the example's length",
    ),
    "granite": Family(
        "Granite",
        "granite",
        GQA
        | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "attention_multiplier": 0.4, "logits_scaling": 2.0},
        "scales on embedding, attention, residual and logits",
    ),
    "cohere": Family(
        "Cohere", "cohere", GQA | {"logit_scale": 0.5, "use_qk_norm": True}, "parallel block, scaled logits"
    ),
    "cohere2": Family(
        "Cohere 2", "cohere2", GQA | WINDOWED | {"logit_scale": 0.5}, "windows, layers without RoPE, scaled logits"
    ),
    "olmo2": Family("OLMo 2", "olmo2", GQA, "norms after the blocks"),
    "olmo3": Family(
        "OLMo 3",
        "olmo3",
        GQA | WINDOWED | {"rope_parameters": {SLIDING: rope(), FULL: YARN}},
        "windows, YaRN in the full layers",
    ),
    "smollm3": Family("SmolLM3", "smollm3", GQA | {"no_rope_layers": [1, 0, 1]}, "layers without RoPE"),
    "glm4": Family("GLM-4", "glm4", WIDE_HEADS | HALF_ROTARY, "partial RoPE, four norms a layer"),
    "starcoder2": Family("StarCoder2", "starcoder2", GQA | {"sliding_window": 8}, "sliding window, biases"),
    "stablelm": Family(
        "StableLM",
        "stablelm",
        GQA | HALF_ROTARY | {"qk_layernorm": True, "use_qkv_bias": True, "use_parallel_residual": True},
        "partial RoPE, a norm for each head, parallel block",
    ),
    "gpt2": Family(
        "GPT-2",
        "gpt2",
        TOKENS
        | {
            "n_embd": 64,
            "n_layer": 3,
            "n_head": 4,
            "n_inner": 96,
            "n_positions": 512,
            "scale_attn_by_inverse_layer_idx": True,
            "embd_pdrop": 0.0,
            "attn_pdrop": 0.0,
            "resid_pdrop": 0.0,
            "summary_first_dropout": 0.0,
        },
        "learned positions, attention scaled by depth",
    ),
    "gpt_neox": Family(
        "GPT-NeoX",
        "gpt_neox",
        MHA | {"rope_parameters": rope(partial_rotary_factor=0.5), "classifier_dropout": 0.0},
        "parallel block, partial RoPE",
    ),
    "opt": Family(
        "OPT",
        "opt",
        PLAIN | {"ffn_dim": 96, "word_embed_proj_dim": 32, "dropout": 0.0},
        "learned positions, projected embedding",
    ),
    "falcon": Family("Falcon (7B)", "falcon", PLAIN | {"rope_parameters": rope()}, "one key head, parallel block"),
    "falcon_new": Family(
        "Falcon (40B and later)",
        "falcon",
        PLAIN | {"rope_parameters": rope(), "new_decoder_architecture": True, "num_kv_heads": 2},
        "grouped keys, parallel block with two norms",
    ),
    "lfm2": Family(
        "LFM2",
        "lfm2",
        GQA | {"layer_types": ["conv", FULL, "conv"], "block_multiple_of": 16, "conv_bias": True},
        "short convolutions",
    ),
    "mixtral": Family(
        "Mixtral",
        "mixtral",
        GQA | BALANCED | {"num_local_experts": 12, "intermediate_size": 32, "sliding_window": 8},
        "experts, balancing loss, sliding window",
    ),
    "qwen2_moe": Family(
        "Qwen2-MoE",
        "qwen2_moe",
        GQA | QWEN_EXPERTS | SHARED_EXPERT | {"mlp_only_layers": [1]},
        "gated shared expert, dense layers, balancing loss",
    ),
    "qwen3_moe": Family(
        "Qwen3-MoE",
        "qwen3_moe",
        WIDE_HEADS | QWEN_EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": True},
        "experts, dense layers, balancing loss",
    ),
    "qwen3_5_moe": Family(
        "Qwen3.5-MoE",
        "qwen3_5_moe_text",
        QWEN3_5_MOE | QWEN_EXPERTS | SHARED_EXPERT,
        "linear attention, gated shared expert, balancing loss",
    ),
    "olmoe": Family(
        "OLMoE",
        "olmoe",
        GQA | BALANCED | {"num_experts": 12, "intermediate_size": 32, "clip_qkv": 1.5},
        "experts, balancing loss, clipped projections",
    ),
    "gpt_oss": Family(
        "gpt-oss",
        "gpt_oss",
        WIDE_HEADS | WINDOWED | BALANCED | {"num_local_experts": 12, "intermediate_size": 32, "rope_parameters": YARN},
        "attention sinks, windows, experts with biases, balancing loss",
    ),
    "deepseek_v3": Family(
        "DeepSeek-V3",
        "deepseek_v3",
        MHA
        | GROUPED_EXPERTS
        | {
            "num_key_value_heads": 4,
            "q_lora_rank": 32,
            "kv_lora_rank": 16,
            "qk_rope_head_dim": 16,
            "qk_nope_head_dim": 16,
            "v_head_dim": 16,
            "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
        },
        "latent attention, grouped routing with a bias, dense layers",
    ),
    "glm4_moe": Family(
        "GLM-4-MoE",
        "glm4_moe",
        WIDE_HEADS | HALF_ROTARY | GROUPED_EXPERTS | {"use_qk_norm": True, "attention_bias": True},
        "grouped routing with a bias, dense layers, partial RoPE",
    ),
    "llama4": Family(
        "Llama 4", "llama4_text", LLAMA4, "chunked attention, layers without RoPE, scale by position, experts"
    ),
    "gemma4_moe": Family("Gemma 4 MoE", "gemma4_text", GEMMA4_MOE, "experts beside a dense block, keys as values"),
    "gemma3_multimodal": Family(
        "Gemma 3 (multimodal)",
        "gemma3",
        PLACEHOLDERS | {"text_config": GEMMA3, "vision_config": TOWER | IMAGES, "mm_tokens_per_image": 4},
        "vision tower",
    ),
    "gemma4_multimodal": Family(
        "Gemma 4 (multimodal)",
        "gemma4",
        {
            "text_config": GEMMA4,
            "vision_config": TOWER
            | {"num_key_value_heads": 2, "head_dim": 16, "patch_size": 4, "position_embedding_size": 16},
            "audio_config": {
                "hidden_size": 32,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "subsampling_conv_channels": [16, 8],
                "output_proj_dims": 32,
            },
            "image_token_id": 120,
            "video_token_id": 121,
            "audio_token_id": 122,
            "boi_token_id": 123,
            "eoi_token_id": 124,
            "boa_token_id": 125,
            "eoa_token_index": 126,
        },
        "vision and audio towers",
    ),
    "llama4_multimodal": Family(
        "Llama 4 (multimodal)",
        "llama4",
        PLACEHOLDERS
        | {
            "text_config": LLAMA4,
            "vision_config": TOWER
            | IMAGES
            | {
                "intermediate_size": 128,
                "projector_input_dim": 32,
                "projector_output_dim": 32,
                "vision_output_dim": 32,
            },
        },
        "vision tower",
    ),
    "qwen3_5_multimodal": Family(
        "Qwen3.5 (multimodal)",
        "qwen3_5",
        QWEN_PLACEHOLDERS | {"text_config": QWEN3_5, "vision_config": QWEN3_TOWER},
        "vision tower",
    ),
    "mistral3": Family(
        "Mistral 3 (multimodal)",
        "mistral3",
        {
            "text_config": WIDE_HEADS | {"model_type": "mistral", "sliding_window": None},
            "vision_config": TOWER | IMAGES | {"model_type": "pixtral"},
            "image_token_index": 120,
            "tie_word_embeddings": False,
        },
        "vision tower",
    ),
    "qwen2_5_vl": Family(
        "Qwen2.5-VL",
        "qwen2_5_vl",
        QWEN_PLACEHOLDERS
        | {
            "text_config": GQA | {"rope_parameters": rope(mrope_section=[2, 3, 3])},
            "vision_config": QWEN_TOWER | {"out_hidden_size": 64, "fullatt_block_indexes": [1]},
        },
        "vision tower, RoPE on three axes",
    ),
    "qwen3_vl_moe": Family(
        "Qwen3-VL-MoE",
        "qwen3_vl_moe",
        QWEN_PLACEHOLDERS
        | {
            "text_config": WIDE_HEADS
            | QWEN_EXPERTS
            | {
                "rope_parameters": rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
                "tie_word_embeddings": False,
            },
            "vision_config": QWEN3_TOWER | {"deepstack_visual_indexes": [0]},
        },
        "vision tower, RoPE on three axes, experts",
    ),
}


def config_of(key: str) -> PreTrainedConfig:
    # Configs edit the dictionaries they are given.
    return AutoConfig.for_model(FAMILIES[key].model_type, **deepcopy(FAMILIES[key].settings))


def auto_class(config: PreTrainedConfig) -> type:
    """The class that loads a checkpoint for text. For Llama 4 and Qwen3.5 it leaves the towers out."""
    causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return AutoModelForCausalLM if causal else AutoModelForImageTextToText


def build(key: str) -> PreTrainedModel:
    """The whole model as the hub has it, towers included."""
    config = config_of(key)
    towers = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = (AutoModelForImageTextToText if towers else AutoModelForCausalLM).from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
        randomise(model)
    return model


def save(key: str, folder: Path) -> Path:
    build(key).save_pretrained(folder)
    return folder


@torch.no_grad()
def randomise(model: PreTrainedModel) -> None:
    """As built, matrices are too small for caps to bite, and scales of one and biases of zero hide mix-ups."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if leaf == "sinks":
            tensor.normal_()
        elif leaf == "A_log":
            tensor.normal_(-2.0, 0.5)  # a slow decay, so that linear attention remembers earlier tokens
        elif tensor.ndim < 2 or "bias" in leaf or "Norm" in type(module).__name__:
            tensor += 0.1 * torch.randn_like(tensor)
        else:
            tensor.normal_(std=fan_in(module, tensor) ** -0.5)


def fan_in(module: torch.nn.Module, weight: torch.Tensor) -> int:
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        return weight[0].numel()
    transposed = isinstance(module, Conv1D) or type(module).__name__ in ("GptOssExperts", "Llama4TextExperts")
    return weight.shape[-2 if transposed else -1]
