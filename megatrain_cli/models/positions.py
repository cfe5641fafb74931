"""How far a model's positions reach."""

from transformers import PreTrainedConfig

from megatrain_cli.models.sizes import setting


def warn_of_positions(
    config: PreTrainedConfig, longest: int, how_to_shorten: str = "Set data.max_length={}"
) -> str | None:
    text = config.get_text_config()
    reach, rope = setting(text, "max_position_embeddings"), getattr(text, "rope_parameters", None) or {}
    # YaRN's configs may keep the unscaled length.
    unscaled = rope.get("original_max_position_embeddings") or (reach if rope.get("rope_type") == "yarn" else None)
    if reach and unscaled and rope.get("rope_type") in ("yarn", "linear"):
        reach = max(reach, int((rope.get("factor") or 1) * unscaled))
    if not reach or longest <= reach:
        return None
    return (
        f"The longest example has {longest:,} tokens, and the model's positions reach {reach:,}. It has not learnt to "
        f"use later ones. {how_to_shorten.format(reach)}, or scale its RoPE and raise max_position_embeddings under "
        "model.overrides."
    )


def warn_of_rope_switching(config: PreTrainedConfig, longest: int, how_to_shorten: str) -> str | None:
    """For sampled rows. Some kinds of RoPE turn every position differently once the row is past some length."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    switches = {
        "longrope": rope.get("original_max_position_embeddings"),
        "dynamic": setting(text, "max_position_embeddings"),
    }
    switch = switches.get(rope.get("rope_type", ""))
    if not switch or longest <= switch:
        return None
    return (
        f"This model's RoPE changes for a whole sequence once that is over {switch:,} tokens. A completion that ends "
        f"past there is trained with other probabilities than those that sampled it. {how_to_shorten.format(switch)}."
    )
