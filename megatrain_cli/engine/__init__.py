"""Streams a model through the device: one forward pass and one backward pass."""
