"""Which models are known to train exactly. Every other one is refused."""

from transformers import PreTrainedConfig

from megatrain_cli.errors import InputError

FAMILIES = {"llama": "Llama", "mistral": "Mistral", "ministral": "Ministral", "qwen2": "Qwen2", "qwen3": "Qwen3"}


def check_supported(config: PreTrainedConfig) -> None:
    if config.model_type not in FAMILIES:
        raise InputError(
            f"The architecture {config.model_type} has not been shown to train exactly, so it is refused. "
            f"Use a model of one of these: {', '.join(FAMILIES.values())}."
        )
    if not getattr(config, "is_causal", True):
        raise InputError("The config sets is_causal to false. Only causal language models can be trained.")
    if set(getattr(config, "auto_map", None) or ()) & {"AutoModel", "AutoModelForCausalLM"}:
        raise InputError("This model brings code of its own (auto_map), which megatrain does not run.")
    rope_type = config.rope_parameters["rope_type"]
    if rope_type == "longrope" or "dynamic" in rope_type:
        raise InputError(
            f"RoPE of type {rope_type} depends on the longest example in a batch, so packing would change "
            "the result. Such models are refused."
        )
    if config.num_hidden_layers < 1:
        raise InputError("The config's num_hidden_layers must be 1 or more.")
    if config.num_attention_heads % config.num_key_value_heads:
        raise InputError("The config's num_attention_heads must be a multiple of num_key_value_heads.")
    if not isinstance(config.attention_dropout, int | float) or not 0 <= config.attention_dropout < 1:
        raise InputError("The config's attention_dropout must be a number from 0 to below 1.")
