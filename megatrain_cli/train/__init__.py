"""The training loop, from a recipe to an exported model."""
