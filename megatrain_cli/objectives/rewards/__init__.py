"""GRPO's rewards: the built-in ones, and the user's own functions."""
