"""How far a model's positions reach."""

import re

from transformers import PreTrainedConfig

from megatrain_cli.core.capabilities import Reach
from megatrain_cli.models.config_settings import setting

# These count their positions from the padding id on, so that their tables have rows that no token uses.
POSITIONS_AFTER_PADDING = re.compile(r".*roberta.*|camembert|data2vec-text|xmod")


def position_count(config: PreTrainedConfig) -> int | None:
    """The limit that the config states, if any."""
    positions = setting(config.get_text_config(), "max_position_embeddings", "max_seq_len", "max_target_positions")
    return positions if isinstance(positions, int) and positions > 0 else None  # XLNet writes -1 for no limit


def reach_of(config: PreTrainedConfig) -> Reach:
    positions = position_count(config)
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kind = rope.get("rope_type")
    unscaled = rope.get("original_max_position_embeddings")
    if positions and kind == "yarn":  # its configs may keep the unscaled length
        unscaled = unscaled or positions
    if positions and unscaled and kind in ("yarn", "linear"):
        positions = max(positions, int((rope.get("factor") or 1) * unscaled))
    if positions and POSITIONS_AFTER_PADDING.fullmatch(config.model_type):
        positions -= config.pad_token_id + 1
    return Reach(positions, has_rope=bool(rope), rope_switch=unscaled if kind == "longrope" else None)
