"""How long a sequence a model can take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Reach:
    """A model's context length, and how it might be extended."""

    positions: int | None = None  # None where the config states no limit
    has_rope: bool = False  # which can be scaled, unlike a table of learned positions
    rope_switch: int | None = None  # past this length, `longrope` turns every position of a sequence differently

    def or_extend(self) -> str:
        """The sentence that offers more positions, with a space before it, where the model can be given them."""
        if not self.has_rope:
            return ""
        return " Or scale the model's RoPE and raise max_position_embeddings under model.overrides."
