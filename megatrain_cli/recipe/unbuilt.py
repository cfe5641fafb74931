"""Keys and values that are planned but do nothing yet. To build one, remove it here and add it to the schema."""

from typing import Any

NOT_AVAILABLE = "is not available in this version"

# Each is accepted only at the value given here, which asks for nothing.
UNBUILT_KEYS: dict[str, Any] = {
    "objective.beta": None,
    "objective.rewards": [],
    "objective.group_size": 8,
    "objective.max_new_tokens": 256,
    "objective.temperature": 1.0,
}

UNBUILT_CHOICES = {
    "data.format": ("preference", "prompt"),
    "objective.name": ("dpo", "grpo"),
}
