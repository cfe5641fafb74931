"""Loads, checks and exports the model's tokenizer."""
